"""What a stopped run refuses to go on with, and that release 0.1.0's runs do go on."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from sba_core.data.dataset import read_dataset
from sba_core.errors import SBAError
from sba_core.file_format import load_adapter
from sba_core.lora.mixing import read_looks
from sba_core.storage import read_tensors, write_tensors
from sba_core.training.state import parse_state, state_path, write_state
from tests.adapters import random_adapter
from tests.release import RELEASE
from tests.runs import Watcher, altered, assert_same_files, pictures, run


@pytest.fixture(scope="module")
def finished(host, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run(host, pictures(folder / "pictures", count=2), folder / "my.safetensors", steps=1)
    return folder


@pytest.fixture
def resume(host, finished, tmp_path, output):
    """Goes on with a copy of the finished run. A refusal must leave its files as they were."""
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)

    def go_on(host=host, trigger="", **settings):
        before = output.read_bytes(), state_path(output).read_bytes()
        try:
            dataset = read_dataset(tmp_path / "pictures", trigger)
            return run(host, dataset, output, "resume", **{"steps": 2} | settings)
        except SBAError:
            assert (output.read_bytes(), state_path(output).read_bytes()) == before
            raise

    return go_on


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rank": 3}, "rank was 2 and is now 3"),
        ({"flip": True}, "flip was off and is now on"),
        ({"trigger": "zorb"}, 'trigger was "" and is now "zorb"'),
    ],
)
def test_a_changed_setting_is_named_with_both_values_before_a_model_loads(resume, change, cause):
    with pytest.raises(SBAError, match=f"{cause}.*if_exists at overwrite.*start_from"):
        resume(lambda _: pytest.fail("The model was loaded."), **change)


def test_other_pictures_or_another_start_are_refused(resume, tmp_path):
    with pytest.raises(SBAError, match="start_from was none and is now"):
        resume(start_from=random_adapter({"a": (2, 2)}))
    pictures(tmp_path / "pictures" / "more", count=1)
    with pytest.raises(SBAError, match="captions have changed .2 pictures then, 3 pictures now"):
        resume()


def test_another_model_clip_vae_or_prediction_type_is_refused(resume, host, denoiser):
    other_layers = {name: torch.nn.Linear(64, 1) for name in denoiser.linears}
    hosts = {
        "the CLIP has changed": altered(host, encode_text=lambda t: host.encode_text(t[::-1])),
        "the VAE has changed": altered(host, encode_pixels=lambda p: host.encode_pixels(p) * 1.2),
        "type was v and is now epsilon": altered(host, denoiser={"v_prediction": False}),
        "the noise schedule has": altered(host, denoiser={"alphas_cumprod": torch.rand(1000)}),
        "the model has changed.*is now x": altered(host, None, {"linears": other_layers}, name="x"),
    }
    for cause, other in hosts.items():
        with pytest.raises(SBAError, match=cause):
            resume(other)
    resume(altered(host, encode_pixels=lambda p: host.encode_pixels(p).bfloat16().float()))


@pytest.mark.parametrize("damage", ["a stretch of zeros", "cut short", "all zeros"])
def test_a_damaged_state_is_refused(resume, output, damage):
    data = bytearray(state_path(output).read_bytes())
    if damage == "cut short":
        del data[-10:]
    else:
        start = 0 if damage == "all zeros" else len(data) * 3 // 4
        data[start:] = bytes(len(data) - start)
    state_path(output).write_bytes(data)
    with pytest.raises(SBAError, match="my.sba-state is damaged"):
        resume()


def test_a_run_from_before_a_setting_existed_goes_on_at_its_default(resume, output):
    state = parse_state(*read_tensors(state_path(output)))
    del state.record.identity["flip"]
    write_state(state_path(output), state)
    with pytest.raises(SBAError, match="flip was off"):
        resume(flip=True)
    assert len(resume()[1]) == 2


def released(kind, folder):
    folder.mkdir(exist_ok=True)
    for file in (RELEASE / "runs").glob(f"{kind}.*"):
        shutil.copy(file, folder)
    return folder / f"{kind}.safetensors"


def test_a_0_1_0_folder_run_goes_on_as_one_look_under_its_gate(host, tmp_path):
    dataset = read_dataset(RELEASE / "data", folders_as_bases=True)
    whole, broken = released("folders", tmp_path / "a"), released("folders", tmp_path / "b")
    (old,) = load_adapter(whole).looks
    same = run(host, dataset, released("folders", tmp_path), "resume", rank=1, steps=4)[0]
    torch.testing.assert_close(same.tensors(), old.tensors(), rtol=0, atol=1e-3)

    adapter, losses = run(host, dataset, whole, "resume", rank=1, steps=8)
    (look,) = adapter.looks
    assert (look.basis_names, look.words) == (("ink", "neon"), "")
    assert torch.equal(look.gate.weight, old.gate.weight)
    assert losses[:4] == json.loads((RELEASE / "runs/losses.json").read_bytes())["folders"][:4]
    assert not whole.with_suffix(".saves").exists()  # Its own unfinished save is simply replaced.

    with pytest.raises(KeyboardInterrupt):  # which leaves a state of today's version
        run(host, dataset, broken, "overwrite", Watcher(stop_at=6), rank=1, steps=8)
    run(host, dataset, broken, "resume", rank=1, steps=8)
    assert_same_files(whole, broken)


def test_a_finished_0_1_0_adapter_is_kept_when_its_workflow_runs_again(host, tmp_path):
    output = released("trigger", tmp_path)
    tensors, metadata = read_tensors(output)
    write_tensors(output, tensors, metadata | {"sba.training": '{"steps": 4}'})
    always_on = output.read_bytes()
    run(host, read_dataset(RELEASE / "data", "sks style"), output, "resume", rank=1, steps=4)
    assert load_adapter(output).looks[0].words == "sks style"
    assert (tmp_path / "trigger.saves/trigger-finished-1.safetensors").read_bytes() == always_on


def test_a_0_1_0_run_keeps_its_default_length_and_is_checked_too(host, tmp_path):
    dataset, output = read_dataset(RELEASE / "data", "sks style"), released("trigger", tmp_path)
    with pytest.raises(SBAError, match="captions have changed"):
        run(host, replace(dataset, trigger="other"), output, "resume", rank=1)

    tensors, metadata = read_tensors(state_path(output))
    write_tensors(state_path(output), tensors | {"weights": tensors["weights"] * 0}, metadata)
    with pytest.raises(SBAError, match="damaged: its weights for .* are all zero"):
        run(host, dataset, output, "resume", rank=1)

    write_tensors(state_path(output), tensors, metadata)
    with pytest.raises(KeyboardInterrupt):
        run(host, dataset, output, "resume", Watcher(stop_at=5), rank=1, steps=-1)
    assert load_adapter(output).metadata["ss_max_train_steps"] == "1000"


def test_a_0_1_0_run_from_a_lora_goes_on_with_the_convolutions_that_it_merged(host, tmp_path):
    tensors, metadata = read_tensors(RELEASE / "loras" / "plain.safetensors")
    channels = host.unet.conv_out.in_channels
    tensors["lora_unet_out_2.lora_down.weight"] = torch.randn(1, channels, 3, 3) / 30
    tensors["lora_unet_out_2.lora_up.weight"] = torch.randn(4, 1, 1, 1) / 30
    write_tensors(tmp_path / "locon.safetensors", tensors, metadata)
    (lora,) = read_looks(tmp_path / "locon.safetensors").looks
    output = released("lora", tmp_path)
    adapter, losses = run(host, RELEASE / "data", output, "resume", None, lora, rank=1, steps=5)
    assert len(losses) == 5 and adapter.looks[0].layers["out.2"].up.any()


def test_a_0_1_0_run_from_a_lora_goes_on_with_the_projections_that_it_merged(host, tmp_path):
    tensors, metadata = read_tensors(RELEASE / "loras" / "plain.safetensors")
    for key, tensor in tensors.items():
        if "_proj_" in key and tensor.ndim == 2:
            tensors[key] = tensor[..., None, None]
    write_tensors(tmp_path / "4d.safetensors", tensors, metadata)
    (lora,) = read_looks(tmp_path / "4d.safetensors").looks
    output = released("projections", tmp_path)
    (old,) = load_adapter(output).looks

    adapter, losses = run(host, RELEASE / "data", output, "resume", None, lora, rank=1, steps=4)
    (look,) = adapter.looks
    assert len(losses) == 4 and old.layers.keys() < look.layers.keys() == lora.layers.keys()
    for name, layer in old.layers.items():
        torch.testing.assert_close(look.layers[name][:2], layer[:2], check_dtype=False)
    assert len(run(host, RELEASE / "data", output, "resume", None, lora, rank=1, steps=5)[1]) == 5
