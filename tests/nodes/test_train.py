"""Training in the host, and that it is the same as in Diffusers."""

import gc
import re

import pytest
import torch
from PIL import Image

from sba_core.data.pictures import to_pixels
from sba_core.file_format import load_adapter
from sba_core.training.batches import Batches
from sba_core.training.evaluation import AdaptedModel
from sba_core.training.settings import Settings
from tests.adapters import assert_same_effect
from tests.folders import encoded
from tests.graph import real_clip
from tests.loras import text_tensors
from tests.runs import assert_same_files, loss_on, pictures, run, step_in


@pytest.fixture(scope="module")
def folder(comfy):
    return pictures(comfy.base / "input" / "blue", count=12, side=128)


def train(demo, name, dataset=None, model=None, more=None, **inputs):
    comfy = demo.comfy
    (settings,) = comfy.SBATrainingSettings(**{"resolution": 64, "samples": 0} | (more or {}))
    dataset = dataset or comfy.SBADataset(folder="blue")[0]
    models = {"model": model or demo.model, "clip": demo.clip, "vae": demo.vae}
    inputs = {"steps": 6, "rank": 2} | inputs
    return comfy.TrainSBAAdapter(**models | inputs, dataset=dataset, name=name, settings=settings)


def status(comfy):
    return comfy.ui["sba_training"][0]["status"]


def test_the_node_learns_a_look_that_only_its_word_calls(demo, comfy, host, folder, tmp_path):
    (dataset,) = comfy.SBADataset(folder="blue", trigger="zorb")
    more = {"resolution": 128, "samples": 1}
    adapter, losses, model, clip = train(demo, "styles/blue", dataset, more=more, steps=80, rank=8)
    assert len(losses["loss"]) == 80 and len(comfy.ui["images"]) == 1
    assert status(comfy).endswith("Saved blue.safetensors after 80 steps.")
    held_out = pictures(tmp_path / "held out", count=3, side=128, seed=1)
    saved = load_adapter(comfy.base / "models/sba/styles/blue.safetensors")
    assert loss_on(host, held_out, saved, trigger="zorb") < loss_on(host, held_out, None) / 2

    applied = comfy.ApplySBAAdapter(model=model, adapter=adapter)[0]
    latent = demo.draw(applied, clip, f"zorb, {demo.prompt}", side=128, steps=8)
    red, _, blue = demo.vae.decode(latent).mean((0, 1, 2))
    assert red < 0.4 < blue
    assert torch.equal(demo.draw(applied, clip, demo.prompt), demo.base)
    assert torch.equal(demo.sample(demo.model), demo.base)


def test_both_front_ends_take_the_same_steps(demo, comfy, host, folder, tmp_path):
    _, losses, *_ = train(demo, "same", more={"checkpointing": "on", "min_snr": 5.0}, batch_size=2)
    assert losses["loss"] == pytest.approx(
        run(host, folder, tmp_path / "a.safetensors", batch_size=2, min_snr=5.0)[1], rel=1e-3
    )


def test_one_file_gives_one_output_in_both_hosts(demo, host, denoiser, folder):
    adapter = demo.adapter(sets=("attention", "feed_forward", "time"))
    batch = Batches(encoded(host, folder), denoiser, Settings(), 2)[0]
    with torch.no_grad(), AdaptedModel(denoiser, adapter).adapted(batch.timesteps, batch.pooled):
        expected = batch.predicted(denoiser)

    patcher = demo.load(adapter)
    model, sigma = patcher.model, patcher.model.model_sampling.sigma(batch.timesteps)
    x = batch.noisy * (1 + sigma.view(-1, 1, 1, 1) ** 2).sqrt()
    y = torch.cat([model.encode_adm(pooled_output=row[None]) for row in batch.pooled])
    with torch.inference_mode():
        demo.host("model_management").load_models_gpu([patcher])
        actual = model.apply_model(
            x, sigma, c_crossattn=batch.context, y=y, **patcher.model_options
        )
    expected, base = (
        model.model_sampling.calculate_denoised(sigma, v, x)
        for v in (expected, batch.predicted(denoiser))
    )
    assert_same_effect(actual, expected, base)


def test_cancel_saves_and_says_so_and_the_same_node_goes_on(demo, comfy, folder, monkeypatch):
    utils, management = demo.host("utils"), demo.host("model_management")
    monkeypatch.setattr(utils, "PROGRESS_THROTTLE_MIN_INTERVAL", 0)
    monkeypatch.setattr(comfy.pack("nodes.bridge.training_view"), "SECONDS_BETWEEN_UPDATES", 0)
    shown = []
    results = comfy.pack("nodes.bridge.results")
    monkeypatch.setattr(results, "keep", lambda _, state: shown.append(state))

    def cancel_after_two(done, total, *_, **__):
        if (done, total) == (2, 5):
            management.interrupt_current_processing()

    train(demo, "unbroken", steps=5)
    with monkeypatch.context() as patch, pytest.raises(management.InterruptProcessingException):
        patch.setattr(utils, "PROGRESS_BAR_HOOK", cancel_after_two)
        train(demo, "cancelled", steps=5, if_exists="overwrite")
    assert re.search(r"Training: 2 of 5, \d+ s left", shown[-3]["status"])
    assert "Stopped and saved at step 3." in shown[-1]["status"]
    assert "Training:" not in shown[-1]["status"]
    files = [comfy.base / f"models/sba/{name}.safetensors" for name in ("unbroken", "cancelled")]
    assert step_in(files[1]) == 3
    assert torch.equal(demo.sample(demo.model), demo.base)

    train(demo, "cancelled", steps=5, if_exists="overwrite")
    assert "Resuming from step 3." in status(comfy)
    assert_same_files(*files)


def test_the_node_runs_again_for_a_deleted_file_but_not_for_its_own(demo, comfy, folder):
    node = comfy.nodes.NODE_CLASS_MAPPINGS["TrainSBAAdapter"]
    before = node.fingerprint_inputs(name="deleted")
    train(demo, "deleted", steps=0)
    assert node.fingerprint_inputs(name="deleted") == before
    (comfy.base / "models/sba/deleted.safetensors").unlink()
    assert node.fingerprint_inputs(name="deleted") != before


def test_it_goes_on_from_a_kept_save(demo, comfy, folder):
    train(demo, "day 1", steps=2, more={"save_every": 1})
    name = "SBA: day 1.saves/day 1-000001.safetensors"
    comfy.LoadSBAAdapter(model=demo.model, adapter_name=name.removeprefix("SBA: "))
    node = comfy.nodes.NODE_CLASS_MAPPINGS["TrainSBAAdapter"]
    assert name in node.INPUT_TYPES()["optional"]["start_from"][1]["options"]
    train(demo, "day 2", steps=0, start_from=name)
    models = comfy.base / "models/sba"
    assert_same_files(models / "day 2.safetensors", models / name.removeprefix("SBA: "))


def test_the_hosts_own_dataset_nodes_can_feed_it(demo, comfy, folder):
    images = [
        to_pixels(Image.open(path)).movedim(1, -1) for path in sorted(folder.glob("*.png"))[:3]
    ]
    lists = comfy.MakeTrainingDataset(
        images=images, vae=[demo.vae], clip=[demo.clip], texts=["a", "b", "c"]
    )
    for i, (latents, texts) in enumerate(
        (lists, comfy.ResolutionBucket(latents=lists[0], conditioning=lists[1]))
    ):
        (dataset,) = comfy.SBADatasetFromLatents(latents=latents, conditioning=texts)
        train(demo, f"from host {i}", dataset)
    assert_same_files(*(comfy.base / f"models/sba/from host {i}.safetensors" for i in (0, 1)))


def test_step_0_from_a_lora_is_that_lora_and_training_sees_all_of_it(demo, comfy, folder):
    norm = demo.model.model.diffusion_model.out[0]
    more = text_tensors() | {
        "lora_unet_out_0.diff": torch.full_like(norm.weight, 0.05),
        "lora_unet_out_2.lora_down.weight": torch.randn(2, norm.num_channels, 3, 3) / 30,
        "lora_unet_out_2.lora_up.weight": torch.randn(4, 2, 1, 1) / 10,
    }
    name, clip = demo.lora(rank=[2, 3], extra=more), real_clip()
    merged, merged_clip = comfy.LoraLoader(model=demo.model, clip=clip, lora_name=name)
    expected = demo.draw(merged, merged_clip, demo.prompt)
    base = demo.draw(demo.model, clip, demo.prompt)

    adapter, _, model, its_clip = train(demo, "from lora", clip=clip, start_from=name, steps=0)
    applied = comfy.ApplySBAAdapter(model=model, adapter=adapter)[0]
    assert_same_effect(demo.draw(applied, its_clip, demo.prompt), expected, base)
    assert torch.equal(demo.draw(model, its_clip, demo.prompt), base)

    first = []
    for inputs in ({"start_from": name}, {"model": merged, "clip": merged_clip}, {"model": merged}):
        inputs = {"clip": clip, "steps": 1, "if_exists": "overwrite"} | inputs
        first += train(demo, "first", **inputs)[1]["loss"]
    assert first[0] == pytest.approx(first[1], rel=1e-4) != first[2]


@pytest.mark.parametrize("form", ["fp8", "quantised"])
def test_narrow_weights_train_and_the_copy_is_freed(demo, comfy, folder, form):
    def unets():
        return sum(type(thing).__name__ == "UNetModel" for thing in gc.get_objects())

    model, exact = demo.stored_as(form), train(demo, "exact", steps=2)[1]["loss"]
    before = unets()
    assert train(demo, form, model=model, steps=2)[1]["loss"] == pytest.approx(exact, rel=0.15)
    assert unets() == before


def test_what_training_would_not_see_is_refused(demo, comfy, folder):
    with pytest.raises(ValueError, match="from before it"):
        train(demo, "refused", model=demo.load(demo.adapter()))
    with pytest.raises(ValueError, match="all 1,000 timesteps"):
        train(
            demo, "refused", model=comfy.ModelSamplingDiscrete(model=demo.model, sampling="lcm")[0]
        )
