"""Training in the host, and that it is the same as in Diffusers."""

import gc

import pytest
import torch
from PIL import Image

from sba_core.data.pictures import to_pixels
from sba_core.file_format import load_adapter
from sba_core.training.batches import Batches
from sba_core.training.evaluation import acting
from sba_core.training.settings import Settings
from tests.adapters import assert_same_effect
from tests.nodes.test_lora_nodes import chained, remainder
from tests.runs import assert_same_files, encoded, loss_on, pictures, run


@pytest.fixture(scope="module")
def folder(comfy):
    return pictures(comfy.base / "input" / "blue", count=12, side=128)


def train(demo, name, dataset=None, model=None, more=None, **inputs):
    comfy = demo.comfy
    (settings,) = comfy.SBATrainingSettings(**{"resolution": 64, "samples": 0} | (more or {}))
    dataset = dataset or comfy.SBADataset(folder="blue")[0]
    models = {"model": model or demo.model, "clip": demo.clip, "vae": demo.vae}
    inputs = {"steps": 6, "rank": 2} | inputs
    return comfy.TrainSBAAdapter(**models, dataset=dataset, name=name, settings=settings, **inputs)


def test_the_node_learns_a_style_that_diffusers_then_shows(demo, comfy, host, folder, tmp_path):
    more = {"resolution": 128, "samples": 1}
    adapter, losses, *_ = train(demo, "styles/blue", more=more, steps=200, rank=8)
    assert len(losses["loss"]) == 200 and len(comfy.ui["images"]) == 1
    held_out = pictures(tmp_path / "held out", count=6, side=128, seed=1)
    saved = load_adapter(comfy.base / "models/sba/styles/blue.safetensors")
    assert loss_on(host, held_out, saved) < loss_on(host, held_out, None) / 2

    (applied,) = comfy.ApplySBAAdapter(model=demo.model, adapter=adapter)
    latent = demo.sample(applied, side=128, steps=8)
    assert torch.equal(latent, demo.sample(demo.load("styles/blue.safetensors"), side=128, steps=8))
    red, _, blue = demo.vae.decode(latent).mean((0, 1, 2))
    assert red < 0.4 < blue
    assert torch.equal(demo.sample(demo.model), demo.base)


def test_both_front_ends_take_the_same_steps(demo, comfy, host, folder, tmp_path):
    _, losses, *_ = train(demo, "same", more={"checkpointing": "on", "min_snr": 5.0}, batch_size=2)
    assert losses["loss"] == pytest.approx(
        run(host, folder, tmp_path / "a.safetensors", batch_size=2, min_snr=5.0)[1], rel=1e-3
    )


def test_one_file_gives_one_output_in_both_hosts(demo, host, denoiser, folder):
    adapter = demo.adapter(("attention", "feed_forward", "time"))
    batch = Batches(encoded(host, folder), denoiser, Settings(), 2)[0]
    with torch.no_grad(), acting(denoiser, adapter)(batch.timesteps, batch.pooled):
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


def test_cancel_saves_and_the_same_node_resumes_exactly(demo, comfy, folder, monkeypatch):
    utils, management = demo.host("utils"), demo.host("model_management")
    monkeypatch.setattr(utils, "PROGRESS_THROTTLE_MIN_INTERVAL", 0)
    train(demo, "unbroken", steps=7)
    utils.set_progress_bar_global_hook(
        lambda done, total, *_, **__: total == 7 and management.interrupt_current_processing()
    )
    try:
        with pytest.raises(management.InterruptProcessingException):
            train(demo, "cancelled", steps=7)
    finally:
        utils.set_progress_bar_global_hook(None)
    files = [comfy.base / f"models/sba/{name}.safetensors" for name in ("unbroken", "cancelled")]
    assert load_adapter(files[1]).metadata["ss_steps"] == "2"
    assert torch.equal(demo.sample(demo.model), demo.base)
    train(demo, "cancelled", steps=7)
    assert_same_files(*files)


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


def test_step_0_from_a_lora_is_that_lora_and_training_sees_its_remainder(demo, comfy, folder):
    name = demo.lora(rank=[2, 3], extra=remainder())
    adapter, _, model, _ = train(demo, "from lora", start_from=name, steps=0)
    (applied,) = comfy.ApplySBAAdapter(model=model, adapter=adapter)
    merged = chained(demo, (name, 1))
    assert_same_effect(demo.sample(applied), demo.sample(merged), demo.base)
    first = [
        train(demo, "first", steps=1, if_exists="overwrite", **inputs)[1]["loss"][0]
        for inputs in ({"start_from": name}, {"model": merged}, {})
    ]
    assert first[0] == pytest.approx(first[1], rel=1e-4) != first[2]


@pytest.mark.parametrize("form", ["fp8", "quantised"])
def test_narrow_weights_train_and_the_copy_is_freed(demo, comfy, folder, form):
    def unets():
        return sum(type(thing).__name__ == "UNetModel" for thing in gc.get_objects())

    model, exact = demo.stored_as(form), train(demo, "exact", steps=2)[1]["loss"]
    before = unets()
    assert train(demo, form, model=model, steps=2)[1]["loss"] == pytest.approx(exact, rel=0.15)
    assert unets() == before


def test_what_training_would_not_see_or_may_not_reach_is_refused(demo, comfy, folder):
    with pytest.raises(ValueError, match="from before it"):
        train(demo, "refused", model=demo.load(demo.adapter()))
    with pytest.raises(ValueError, match="all 1,000 timesteps"):
        train(
            demo, "refused", model=comfy.ModelSamplingDiscrete(model=demo.model, sampling="lcm")[0]
        )
    for name in ("..", "../models", str(folder)):
        with pytest.raises(ValueError, match="not a folder in ComfyUI's input folder"):
            comfy.SBADataset(folder=name)


def test_the_dataset_node_runs_again_when_a_caption_changes(comfy):
    data = pictures(comfy.base / "input" / "edited")
    node = comfy.nodes.NODE_CLASS_MAPPINGS["SBADataset"]
    before = node.fingerprint_inputs(folder="edited")
    assert node.fingerprint_inputs(folder="edited") == before
    (data / "000.txt").write_text("another caption")
    assert node.fingerprint_inputs(folder="edited") != before
