"""The pretend card fails on what a real one would fail on, and a CPU lets pass."""

from importlib import import_module

import pytest
import torch

from scripts.pretend_card.state import BrokenRule

pytestmark = pytest.mark.usefixtures("card")


def test_an_adapter_that_is_left_on_the_host(demo, model_in, monkeypatch):
    gate = demo.comfy.pack("sba_core.adapter").Gate
    monkeypatch.setattr(gate, "to", lambda gate, *_: gate)
    with pytest.raises(BrokenRule, match="found cuda:0 and cpu"):
        demo.sample(demo.load(demo.adapter(), model_in(torch.float16)), steps=1)


def test_a_text_encoder_with_no_weights_under_dynamic_vram(demo, monkeypatch):
    sd = import_module("comfy.sd")
    real_clip = sd.CLIP
    monkeypatch.setattr(sd, "CLIP", lambda target, **_: real_clip(target))
    _, clip, _ = demo.comfy.LoadSBADemoModel()
    with pytest.raises(MemoryError, match="VBAR allocation failed"):
        demo.comfy.CLIPTextEncode(clip=clip, text="a star")


def test_a_weight_that_is_kept_past_an_unload(demo, model_in):
    model = model_in(torch.float16)
    demo.sample(model, steps=1)
    kept = model.model.diffusion_model.middle_block[1].proj_in._v_weight
    assert kept.is_cuda and kept.isfinite().all()
    demo.host("model_management").unload_all_models()
    assert kept.isnan().all()


def test_float64_before_the_move_to_the_host():
    x = torch.ones(2, device="cuda")
    assert x.cpu().double().sum() == x.to("cpu", torch.float64).sum() == 2
    with pytest.raises(TypeError, match="float64"):
        x.double().cpu()


def test_numpy_or_a_hosts_generator_on_the_card():
    with pytest.raises(TypeError, match="numpy"):
        torch.ones(2, device="cuda").numpy()
    with pytest.raises(BrokenRule, match="generator"):
        torch.randn(2, device="cuda", generator=torch.Generator())


@pytest.mark.parametrize(
    "wait",
    [
        pytest.param(lambda x: float(x[0]), id="float"),
        pytest.param(lambda x: x.tolist(), id="tolist"),
        pytest.param(lambda x: x[x > 0], id="a mask"),
        pytest.param(lambda x: x[[1, 0]], id="a list of indices"),
        pytest.param(lambda x: x + torch.ones(2).to(x.device), id="a copy from the host"),
        pytest.param(lambda x: x * torch.tensor([1.0, 2.0], device=x.device), id="a new tensor"),
    ],
)
def test_a_wait_during_a_capture(wait):
    x = torch.ones(2, device="cuda")
    wait(x)
    graph = torch.cuda.CUDAGraph()
    with pytest.raises(BrokenRule, match="when stream is capturing"), torch.cuda.graph(graph):
        wait(x)
    graph.reset()
