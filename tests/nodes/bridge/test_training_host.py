"""Models that training would get wrong are refused before anything is encoded."""

import pytest
import torch


class Packed(torch.Tensor):
    """As GGUF loaders hold a weight: in a tensor class of their own."""


def host_for(demo, model):
    return demo.comfy.pack("nodes.bridge.training_host").ComfyHost(model, demo.clip, demo.vae)


@pytest.mark.parametrize("sampling", ["x0", "img_to_img"])
def test_a_model_that_predicts_neither_eps_nor_v_is_refused(demo, comfy, sampling):
    (model,) = comfy.ModelSamplingDiscrete(model=demo.model, sampling=sampling)
    with pytest.raises(ValueError, match="eps or v_prediction"):
        host_for(demo, model)


@pytest.mark.parametrize("sampling", ["eps", "v_prediction"])
def test_eps_and_v_are_trained_as_what_they_are(demo, comfy, sampling):
    (model,) = comfy.ModelSamplingDiscrete(model=demo.model, sampling=sampling)
    denoiser = host_for(demo, model).denoiser(torch.float32)
    assert denoiser.v_prediction == (sampling == "v_prediction")


@pytest.mark.parametrize(
    "weight",
    [
        pytest.param(torch.zeros(64, 68, dtype=torch.uint8).as_subclass(Packed), id="GGUF Q8"),
        pytest.param(torch.zeros(64, 64, dtype=torch.float16).as_subclass(Packed), id="GGUF F16"),
        pytest.param(torch.zeros(64, 64, dtype=torch.int8), id="integers"),
    ],
)
def test_packed_weights_are_refused_in_a_line(demo, weight, monkeypatch):
    layer = demo.linears["middle_block.1.proj_in"]
    packed = torch.nn.Parameter(weight, requires_grad=False)
    monkeypatch.setitem(layer._parameters, "weight", packed)
    with pytest.raises(ValueError, match="^Training can't unpack .*GGUF.*VRAM.$"):
        host_for(demo, demo.model)
