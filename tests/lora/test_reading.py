import pytest
import torch
from safetensors.torch import save_file

from sba_core.errors import SBAError
from sba_core.lora.mixing import lora_source
from sba_core.lora.reading import read_lora
from tests.loras import named, pieces_of
from tests.release import RELEASE

LAYER = "input_blocks.8.1.transformer_blocks.9.attn1.to_out.0"
STEM = f"diffusion_model.{LAYER}"
UP, DOWN, ALPHA = (f"{STEM}.{end}" for end in ("lora_up.weight", "lora_down.weight", "alpha"))


def lora(stem=STEM, d_in=1280, d_out=1280, kind="lora"):
    return named(stem, pieces_of(kind, (d_out, d_in)))


def read(tensors, folder):
    save_file(tensors, folder / "a.safetensors")
    return lora_source(read_lora(folder / "a.safetensors"))


@pytest.mark.parametrize(
    ("down", "up"),
    [
        (".lora.down.weight", ".lora.up.weight"),
        ("_lora.down.weight", "_lora.up.weight"),
        (".lora_A.weight", ".lora_B.weight"),
        (".lora_A", ".lora_B"),
        (".lora_A.my-style.weight", ".lora_B.my-style.weight"),
        (".lora_linear_layer.down.weight", ".lora_linear_layer.up.weight"),
    ],
)
def test_the_endings_that_loras_have(tmp_path, down, up):
    tensors = lora()
    source = read({STEM + down: tensors[DOWN], STEM + up: tensors[UP]}, tmp_path)
    layer = source.looks[0].layers[LAYER]
    assert layer.down.equal(tensors[DOWN]) and layer.up.equal(tensors[UP]) and not source.notes


@pytest.mark.parametrize(
    "stray",
    [
        {"lora_unet_middle_block_1_proj_in.alpha": torch.tensor(4)},
        {"v_pred": torch.empty(0)},
        {"bundle_emb.sks.clip_l": torch.ones(1, 768)},
        {"lora_unet_middle_block_1_proj_in.dora_scale": torch.ones(1280, 1)},
        {"head.lora_down.weight": torch.ones(1, 4)},
    ],
)
def test_a_stray_tensor_is_named_and_the_rest_is_read(tmp_path, stray):
    source = read(lora() | stray, tmp_path)
    assert list(source.looks[0].layers) == [LAYER] and source.looks[0].host_part is None
    assert next(iter(stray)) in source.notes[0]


def test_a_layer_of_rank_0_changes_nothing(tmp_path):
    empty = {"lora_down.weight": torch.empty(0, 1280), "lora_up.weight": torch.empty(1280, 0)}
    source = read(lora() | named("lora_unet_middle_block_1_proj_in", empty), tmp_path)
    assert list(source.looks[0].layers) == [LAYER]


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (lora("lora_unet_double_blocks_0_img_attn_proj"), "Flux"),
        (lora("lora_unet_mid_block_attentions_0_transformer_blocks_0_attn2_to_k", 768), "SD 1.5"),
        (lora("lora_unet_mid_block_attentions_0_transformer_blocks_0_attn2_to_v", 1024), "SD 2"),
        (
            lora("lora_unet_down_blocks_0_attentions_0_transformer_blocks_0_attn1_to_q", 320, 320),
            "SD 1.5 or SD 2",
        ),
        (lora("diffusion_model.blocks.0.self_attn.q"), "another model"),
        ({"weight": torch.ones(1)}, "not a LoRA"),
        ({UP: torch.ones(4, 4)}, "lacks its lora_down"),
        ({f"{STEM}.hada_w1_a": torch.ones(4, 4)}, "lacks its hada_w1_b"),
        ({f"{STEM}.lokr_w1": torch.ones(4, 4)}, "lacks its lokr_w2"),
        (lora() | {UP: torch.ones(1280, 3)}, "don't match"),
        (lora() | lora("lora_unet_" + LAYER.replace(".", "_")), "two LoRAs"),
        (lora("diffusion_model.input_blocks.0.0", 4, 320), "don't fit"),
        (lora() | {ALPHA: torch.ones(2)}, "alpha .* not a number"),
        (lora() | {ALPHA: torch.tensor(torch.nan)}, "alpha .* not finite"),
        (lora() | {ALPHA: torch.tensor(1e9)}, "alpha .* too large"),
        (lora() | {UP: torch.full((1280, 2), torch.inf).half()}, "not finite"),
        (lora() | {UP: torch.ones(1280, 1, dtype=torch.uint8)}, "fp4"),
    ],
)
def test_other_things_are_named_for_what_they_are(tmp_path, tensors, cause):
    with pytest.raises(SBAError, match=f"a.safetensors.*{cause}"):
        read(tensors, tmp_path)


def test_native_fp4_is_named(tmp_path):
    header = f'{{"{UP}": {{"dtype": "F4", "shape": [2, 2], "data_offsets": [0, 2]}}}}'.encode()
    (tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"00")
    with pytest.raises(SBAError, match=r"a\.safetensors.*F4"):
        read_lora(tmp_path / "a.safetensors")


def test_an_adapter_is_sent_to_the_node_that_takes_it():
    with pytest.raises(SBAError, match="Adapter for SBA Mix"):
        read_lora(RELEASE / "adapters" / "trained.safetensors")
