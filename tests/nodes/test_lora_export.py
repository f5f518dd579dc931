"""An exported LoRA, loaded by the host, gives the picture that the user saw."""

import pytest
import torch

from sba_core.adapter import Layer, weight_shape
from sba_core.storage import read_header
from tests.adapters import assert_same_effect
from tests.graph import PROMPT
from tests.loras import draw, norm_tensors, text_tensors, unet_tensors
from tests.mixes import Mixer


@pytest.fixture(scope="module")
def mixer(demo):
    return Mixer(demo)


@pytest.fixture
def few_steps(comfy, monkeypatch):
    monkeypatch.setattr(comfy.pack("nodes.bridge.exporting"), "STEPS", 3)


def export(mixer, pair, adapter, name, prompts=PROMPT, **values):
    """What is lost, and the node's text."""
    (latent,) = mixer.comfy.EmptyLatentImage(width=64, height=64)
    model, clip = pair
    (lost,) = mixer.comfy.ExportSBAAsLoRA(
        model=model, clip=clip, adapter=adapter, latent=latent, prompts=prompts, name=name, **values
    )
    return lost, "\n".join(mixer.comfy.ui["sba_text"])


def loaded(mixer, file, **values):
    """The pair and the adapter from the Load node."""
    model, clip = mixer.plain
    model, adapter, clip = mixer.comfy.LoadSBAAdapter(
        model=model, clip=clip, adapter_name=file.name, **values
    )
    return (model, clip), adapter


def test_each_called_lora_of_a_mix_comes_out_exactly_at_the_models_sliders(mixer, demo):
    locon = mixer.file(unet_tensors(demo.linears) | text_tensors() | norm_tensors())
    names = locon, mixer.whole("lokr"), mixer.whole()
    pair, adapter = mixer.mix(
        {"lora_name": names[0], "text_strength": 0.5, "prompt": "heart"},
        names[1],
        {"lora_name": names[2], "prompt": "woodcut"},
    )
    seen = mixer.applied(adapter, pair, strength=0.5, basis_1=-1.5)
    lost, text = export(mixer, seen, adapter, "sub/mix")
    assert lost == 0 and 'doesn\'t have "woodcut"' in text
    files = sorted(path.name for path in (mixer.folder / "sub").iterdir())
    assert files == sorted(f"mix.{name}" for name in names[:2])
    both = mixer.loaded(f"sub/{files[0]}", on=mixer.loaded(f"sub/{files[1]}"))
    assert_same_effect(mixer.draw(both), mixer.draw(seen), mixer.draw())

    _, metadata = read_header(mixer.folder / "sub" / f"mix.{locon}")
    required = {"sai_model_spec", "architecture", "implementation", "title"}
    assert {f"modelspec.{key}" for key in required} <= metadata.keys()
    assert metadata["modelspec.trigger_phrase"] == "heart"


def test_a_dora_comes_out_with_the_strengths_to_load_it_at(mixer):
    pair, adapter = mixer.mix({"lora_name": mixer.whole("dora"), "text_strength": 0.5})
    seen = mixer.applied(adapter, pair, basis_1=0.6)
    _, text = export(mixer, seen, adapter, "rescaling")
    assert "strength_model 0.6 and strength_clip 0.3" in text
    exported = mixer.loaded("rescaling.safetensors", 0.6, 0.3)
    assert_same_effect(mixer.draw(exported), mixer.draw(seen), mixer.draw())


def test_a_moved_widget_of_its_own_replaces_that_one_setting(mixer, demo):
    file = demo.adapter(activation="none", gate="constant")
    pair, adapter = loaded(mixer, file, strength=2.0, basis_2=3.0)
    export(mixer, pair, adapter, "steady", strength=0.8, basis_3=-1.0)
    wanted, _ = loaded(mixer, file, strength=0.8, basis_2=3.0, basis_3=-1.0)
    exported = mixer.loaded("steady.safetensors")
    assert_same_effect(mixer.draw(exported), mixer.draw(wanted), mixer.draw())


def test_the_loss_of_a_fit_is_that_of_the_picture_convolutions_included(mixer, demo, few_steps):
    look = demo.look(gate="constant")
    for name in ("input_blocks.1.0.in_layers.2", "input_blocks.2.0.op"):
        d_out, *d_in = weight_shape(demo.linears[name])
        look.layers[name] = Layer(draw(4, *d_in), draw(d_out, 4, size=0.5), draw(3, 4, 4))
    pair, adapter = loaded(mixer, demo.adapter(look), basis_1=2.0)
    lost, text = export(mixer, pair, adapter, "fitted", cfg=7.0, negative="blurry")
    assert f"misses {lost:.0%}" in text and "CFG 7" in text
    exported, seen, base = map(mixer.draw, (mixer.loaded("fitted.safetensors"), pair, None))
    assert 0.4 * lost < (exported - seen).norm() / (seen - base).norm() < 2 * lost < 0.8


def test_a_fit_that_loses_most_of_the_effect_is_refused(mixer, demo, few_steps):
    pair, adapter = mixer.mix({"lora_name": demo.lora(), "end_percent": 0.1, "fade": 0})
    with pytest.raises(ValueError, match=r"misses \d+% .* at CFG 5"):
        export(mixer, pair, adapter, "brief")
    assert not (mixer.folder / "brief.safetensors").exists()


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"prompts": "a cat"}, 'doesn\'t have "heart"'),
        ({"strength": 0.0}, "slider is at 0"),
        ({"prompts": " \n"}, "Give 1 to 64 prompts"),
        ({"cfg": torch.nan}, "cfg is nan"),
        ({"basis_1": torch.nan}, "is nan"),
    ],
)
def test_an_export_that_could_do_nothing_is_an_error(mixer, demo, values, cause):
    pair, adapter = loaded(mixer, demo.adapter(words="heart"))
    with pytest.raises(ValueError, match=cause):
        export(mixer, pair, adapter, "nothing", **values)


def test_a_namesake_in_any_lora_folder_is_kept_and_the_run_goes_on(mixer, demo, comfy, tmp_path):
    import folder_paths

    pair, adapter = mixer.mix(demo.lora())
    (tmp_path / "taken.safetensors").write_bytes(b"mine")
    folder_paths.add_model_folder_path("loras", str(tmp_path))
    try:
        _, text = export(mixer, pair, adapter, "taken")
    finally:
        folder_paths.folder_names_and_paths["loras"][0].remove(str(tmp_path))
    assert text.startswith("Not saved") and not (mixer.folder / "taken.safetensors").exists()


def test_the_node_stays_cached_until_a_file_is_deleted_and_then_writes_it(mixer, demo, comfy):
    fingerprint = comfy.nodes.NODE_CLASS_MAPPINGS["ExportSBAAsLoRA"].fingerprint_inputs
    before, lora = fingerprint(name="cached"), demo.lora()
    mix = mixer.mix(lora, demo.lora())
    export(mixer, *mix, "cached")
    assert fingerprint(name="cached") == before
    (mixer.folder / f"cached.{lora}").unlink()
    assert fingerprint(name="cached") != before
    export(mixer, *mix, "cached")
    assert (mixer.folder / f"cached.{lora}").exists()
