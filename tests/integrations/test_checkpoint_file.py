"""One generated checkpoint, read by the `sba` command and by ComfyUI's stock loader."""

from importlib import import_module

import pytest
import torch
from diffusers import UNet2DConditionModel
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.torch import save_file

from sba_core.cli.main import main
from sba_core.errors import SBAError
from sba_core.file_format import load_adapter
from sba_core.integrations import checkpoint_file
from sba_core.integrations.checkpoint_file import NEEDED, UNET_PREFIX, clip_tokenizers
from sba_core.integrations.diffusers_training import PipelineHost, token_chunks
from tests.checkpoint import UNET, write_checkpoint
from tests.runs import pictures

CPU = torch.device("cpu")
NAME = "vega.safetensors"


@pytest.fixture(scope="module", autouse=True)
def offline():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        yield


@pytest.fixture(scope="module")
def path(comfy):
    path = comfy.base / "models" / "checkpoints" / NAME
    write_checkpoint(path)
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def stock(comfy, path):
    """The MODEL, CLIP and VAE."""
    yield comfy.CheckpointLoaderSimple(ckpt_name=NAME)
    import_module("comfy.model_management").unload_all_models()


def assert_near(actual, expected):
    assert (actual - expected).norm() < 1e-3 * expected.norm()


def test_both_hosts_make_the_same_of_every_part(comfy, path, stock):
    """Heads, activations and scales are in no weight's shape: only outputs show a wrong one."""
    pixels = torch.rand(1, 3, 64, 64)
    noisy = torch.randn(1, 4, 8, 8)
    sizes = torch.tensor([[64.0, 96, 8, 0, 64, 64]])

    @torch.no_grad()
    def outputs_of(host):
        context, pooled = host.encode_text("k-on! (series), wow!!")
        denoiser = host.denoiser(torch.float32)
        label = denoiser.label(pooled[None], sizes)
        predicted = denoiser.predict(noisy, torch.tensor([500]), context[None], label)
        assert denoiser.v_prediction and denoiser.alphas_cumprod[-1] < 1e-6
        return context, pooled, host.encode_pixels(pixels), predicted, denoiser.alphas_cumprod

    ours = PipelineHost.load(str(path), CPU, torch.float32)
    theirs = comfy.pack("nodes.bridge.training_host").ComfyHost(*stock)
    assert (ours.name, ours.resolution) == (theirs.name, theirs.resolution) == (NAME, 1024)
    for actual, expected in zip(outputs_of(ours), outputs_of(theirs), strict=True):
        assert_near(actual, expected)


def test_the_command_trains_an_adapter_that_acts_in_comfyui(comfy, path, stock, tmp_path):
    output = comfy.base / "models" / "sba" / "from a file.safetensors"
    data = pictures(tmp_path / "data", count=1)
    main([
        "train", "--model", str(path), "--data", str(data), "--output", str(output),
        "--cache", str(tmp_path), "--steps", "1", "--lr", "0.01", "--resolution", "64",
        "--samples", "0",
    ])  # fmt: skip
    metadata = load_adapter(output).metadata
    assert (metadata["ss_sd_model_name"], metadata["modelspec.prediction_type"]) == (NAME, "v")

    text = [[torch.randn(1, 77, 2048), {"pooled_output": torch.randn(1, 1280)}]]
    (latent,) = comfy.EmptyLatentImage(width=64, height=64)

    def picture(model):
        settings = {"positive": text, "negative": text, "steps": 1, "cfg": 1.0}
        return comfy.KSampler(model=model, latent_image=latent, **settings)[0]["samples"]

    model = stock[0]
    adapted = comfy.LoadSBAAdapter(model=model, adapter_name=output.name)[0]
    assert (picture(adapted) - picture(model)).abs().mean() > 1e-3
    with pytest.raises(ValueError, match="demo_styles.safetensors was made for another model"):
        comfy.LoadSBAAdapter(model=model, adapter_name="demo_styles.safetensors")


@pytest.mark.parametrize(
    ("down", "middle", "up"),
    [
        pytest.param([2, 2, 10, 10], 10, [2, 2, 2, 10, 10, 10], id="SDXL"),
        pytest.param([2, 2, 4, 4], -1, [1, 1, 2, 10, 4, 4], id="SSD-1B"),
    ],
)
def test_the_larger_unets_get_a_place_for_every_weight(comfy, down, middle, up):
    from diffusers.loaders.single_file_utils import convert_ldm_unet_checkpoint

    depths = {
        "transformer_depth": [0, 0, *down],
        "transformer_depth_middle": middle,
        "transformer_depth_output": [0, 0, 0, *up],
    }
    config = import_module("comfy.supported_models").SDXL(UNET | depths)
    config.set_inference_dtype(torch.float16, None)
    theirs = config.get_model({}, device=torch.device("meta")).diffusion_model
    weights = theirs.state_dict(prefix=UNET_PREFIX)
    with torch.device("meta"):
        ours = UNet2DConditionModel(
            **checkpoint_file.UNET, **checkpoint_file.transformer_depths(weights)
        )
    ours.load_state_dict(convert_ldm_unet_checkpoint(weights, ours.config), assign=True)
    assert len(ours.state_dict()) == len(weights)


@pytest.fixture(scope="module")
def tokenizers(comfy, tmp_path_factory):
    """Our two, and ComfyUI's."""
    ours = clip_tokenizers(tmp_path_factory.mktemp("tokenizer"))
    return *ours, import_module("comfy.sdxl_clip").SDXLTokenizer()


def test_the_vocabulary_is_comfyuis(tokenizers):
    first, _, theirs = tokenizers
    assert first.get_vocab() == theirs.clip_l.tokenizer.get_vocab()


@given(caption=st.text(st.sampled_from("ab! !?,.()\\'éネ\n7"), max_size=200))
@example(caption="k-on!, love live! sunshine!!, ! a!b")
@example(caption="wow! " * 75)
def test_a_caption_gets_the_tokens_that_comfyui_gives_it(tokenizers, caption):
    first, second, theirs = tokenizers
    expected = theirs.tokenize_with_weights(caption, disable_weights=True)
    for key, tokenizer in (("l", first), ("g", second)):
        chunks = [[token for token, _ in chunk] for chunk in expected[key]]
        assert token_chunks(caption, first, tokenizer.pad_token_id).tolist() == chunks


def header_of_sdxl(channels=4, label=2816):
    """Only the tensors that tell what a checkpoint is."""
    tensors = {key: torch.zeros(1) for key in NEEDED.values()}
    tensors[f"{UNET_PREFIX}input_blocks.0.0.weight"] = torch.zeros(1, channels)
    tensors[f"{UNET_PREFIX}label_emb.0.0.weight"] = torch.zeros(1, label)
    return tensors


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"lora_unet_a.alpha": torch.zeros(1)}, "not an SDXL checkpoint"),
        (header_of_sdxl(channels=9), "inpainting"),
        (header_of_sdxl(label=2560), "refiner"),
        (header_of_sdxl() | {"edm_mean": torch.zeros(1)}, "timesteps 0 to 999"),
        (header_of_sdxl() | {"a.weight_scale": torch.zeros(1)}, "quantised"),
        (dict(list(header_of_sdxl().items())[1:]), "it has no VAE"),
        (header_of_sdxl(), "can't be loaded|not a whole"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_in_a_line(tmp_path, tensors, cause):
    save_file(tensors, tmp_path / "a.safetensors")
    with pytest.raises(SBAError, match=f"a.safetensors.*({cause})"):
        PipelineHost.load(str(tmp_path / "a.safetensors"), CPU, torch.float32)
