"""Training on a real, tiny SDXL pipeline."""

import json

import pytest
import torch

from sba_core.cli.main import main
from sba_core.errors import SBAError
from sba_core.file_format import load_adapter
from sba_core.integrations.diffusers_training import PipelineHost
from tests.pipelines import tiny_pipeline
from tests.runs import pictures


@pytest.fixture
def pipeline(tmp_path):
    return tiny_pipeline(tmp_path)


def test_captions_are_encoded_as_the_pipeline_does_and_long_ones_whole(pipeline):
    host = PipelineHost(pipeline, "tiny", torch.device("cpu"))
    context, _, pooled, _ = pipeline.encode_prompt(
        "miku (series)", do_classifier_free_guidance=False
    )
    torch.testing.assert_close(host.encode_text(r"miku \(series\)"), (context[0], pooled[0]))
    one, other = (host.encode_text("a " * 160 + last)[0] for last in "xy")
    assert len(one) == 3 * 77 and not torch.equal(one, other)


def test_the_command_trains_on_a_diffusers_folder(pipeline, tmp_path, capsys):
    pipeline.save_pretrained(tmp_path / "model")
    data = pictures(tmp_path / "data")
    output = tmp_path / "a.safetensors"
    shared = ["--model", str(tmp_path / "model"), "--data", str(data), "--cache", str(tmp_path)]
    main(["train", *shared, "--output", str(output), "--steps", "20", "--min-snr", "5"])
    losses = []
    for flags in ([], ["--adapter", str(output)]):
        capsys.readouterr()
        main(["evaluate", *shared, "--json", *flags])
        losses.append(json.loads(capsys.readouterr().out)["loss"])
    assert losses[1] < losses[0]
    metadata = load_adapter(output).metadata
    assert metadata["ss_sd_model_name"] == "model"
    assert metadata["modelspec.prediction_type"] == "epsilon"


@pytest.mark.parametrize(
    ("name", "cause"), [("a.ckpt", "pickles"), ("a.safetensors", "can't be loaded")]
)
def test_a_bad_checkpoint_is_named(tmp_path, name, cause):
    (tmp_path / name).write_bytes(b"<html>")
    with pytest.raises(SBAError, match=f"{name}.*{cause}"):
        PipelineHost.load(str(tmp_path / name), torch.device("cpu"), torch.float32)


def test_a_model_that_predicts_x0_is_refused(pipeline):
    pipeline.scheduler.register_to_config(prediction_type="sample")
    with pytest.raises(SBAError, match="tiny is not an eps or v_prediction model"):
        PipelineHost(pipeline, "tiny", torch.device("cpu"))
