"""An exported LoRA, loaded by Diffusers itself, gives the adapter's picture."""

import re

import pytest
from safetensors.torch import save_file

from sba_core.adapter import Adapter
from sba_core.cli.main import main
from sba_core.file_format import save_adapter
from sba_core.integrations.diffusers import attach, detach
from sba_core.integrations.diffusers_unet import unet_linears, z_width
from sba_core.lora.mixing import Tuning, read_looks
from tests.adapters import assert_same_effect, random_look, sizes_of
from tests.loras import unet_tensors
from tests.pipelines import latents_of, tiny_pipeline

CONVOLUTIONS = ["input_blocks.1.0.in_layers.2", "input_blocks.3.0.op", "output_blocks.2.2.conv"]


@pytest.fixture
def pipeline(tmp_path):
    """Saved as `model`, beside `both`: an adapter of a trained look and a LoCon."""
    pipeline = tiny_pipeline(tmp_path)
    pipeline.save_pretrained(tmp_path / "model")
    linears = unet_linears(pipeline.unet)
    sizes = sizes_of(linears)
    trained = random_look(sizes, z_width(pipeline.unet), gate="constant", name="pen", words="ink")
    for layer in trained.layers.values():
        layer.down.mul_(0.3)  # where SiLU is nearer to a line
    save_file(unet_tensors(linears, layers=[*sizes, *CONVOLUTIONS]), tmp_path / "glow.safetensors")
    lora = Tuning(-0.5, words="neon").on(read_looks(tmp_path / "glow.safetensors", 2))
    save_adapter(Adapter((trained, *lora.looks)), tmp_path / "both.safetensors")
    return pipeline


def export(folder, *flags):
    files = [f"--adapter={folder / 'both.safetensors'}", f"--output={folder / 'out.safetensors'}"]
    main(["export", f"--model={folder / 'model'}", "--resolution=64", *files, *flags])


def pictures(pipeline, folder, lora, prompt):
    """With the exported LoRA, with the adapter, and with neither."""
    base = latents_of(pipeline, prompt)
    attach(pipeline, folder / "both.safetensors")
    seen = latents_of(pipeline, prompt)
    detach(pipeline)
    pipeline.load_lora_weights(folder / lora)
    exported = latents_of(pipeline, prompt)
    pipeline.unload_lora_weights()
    return exported, seen, base


def test_each_called_look_becomes_a_lora_with_its_picture(pipeline, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sba_core.cli.export.STEPS", 3)
    export(tmp_path, "--prompt", "a cat, ink", "a cat, neon")
    said = capsys.readouterr().out
    assert "It is glow exactly" in said
    assert_same_effect(*pictures(pipeline, tmp_path, "out.glow.safetensors", "a cat, neon"))
    lost = int(re.search(r"misses (\d+)% of pen's effect at CFG 5", said)[1]) / 100
    assert_same_effect(*pictures(pipeline, tmp_path, "out.pen.safetensors", "a cat, ink"), 2 * lost)


def test_a_look_is_chosen_by_its_words_or_its_name(pipeline, tmp_path, capsys):
    with pytest.raises(SystemExit, match=r'No look .* acts.*"ink".*"neon"'):
        export(tmp_path, "--prompt=a cat")
    with pytest.raises(SystemExit, match="no look 'oil'. It has pen, glow"):
        export(tmp_path, "--prompt=a cat", "--look=oil")
    export(tmp_path, "--prompt=a cat, ink", "--look=glow")
    said = capsys.readouterr().out
    assert "It is glow exactly" in said and "pen" not in said.replace(str(tmp_path), "")
    assert [path.name for path in tmp_path.glob("out*")] == ["out.safetensors"]
    with pytest.raises(SystemExit, match="exists already"):
        export(tmp_path, "--prompt=neon")
