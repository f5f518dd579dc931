"""The demo's UNet as a Diffusers model. The weights are stored under Diffusers' names."""

from diffusers import UNet2DConditionModel

from . import CHANNELS, CONTEXT_WIDTH, POOLED_WIDTH, RESOLUTION


def build_unet() -> UNet2DConditionModel:
    """SDXL's layout with fewer channels, one ResNet a level and one block a transformer."""
    return UNet2DConditionModel(
        sample_size=RESOLUTION // 8,
        block_out_channels=CHANNELS,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        # Diffusers reads this as the number of heads. ComfyUI insists on 64 channels a head.
        attention_head_dim=tuple(width // 64 for width in CHANNELS),
        cross_attention_dim=CONTEXT_WIDTH,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=POOLED_WIDTH + 6 * 256,
    )
