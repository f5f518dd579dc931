"""These tests need a card: the pretend one, which tests/scripts starts, or a real one and --gpu."""

from functools import cache
from importlib import import_module

import pytest
import torch

from scripts.pretend_card import dynamic_vram
from scripts.pretend_card.state import card as pretend_card

CPU = torch.device("cpu")


def pytest_ignore_collect():
    return None if torch.cuda.is_available() else True


@pytest.fixture
def card():
    """The pretend card's state, for what a real one can't show."""
    if not pretend_card.installed:
        pytest.skip("needs the pretend card")
    return pretend_card


@pytest.fixture
def replays(monkeypatch):
    """Grows by one at each replay of a CUDA graph."""
    counted = []
    real_replay = torch.cuda.CUDAGraph.replay

    def replay(graph):
        counted.append(id(graph))
        real_replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", replay)
    return counted


@pytest.fixture(autouse=True)
def no_float64(monkeypatch):
    """The pack has no need of float64 on any card, so Apple's rule holds in every test."""
    monkeypatch.setattr(pretend_card, "float64", False)


@pytest.fixture(scope="session")
def comfy(comfy):
    if pretend_card.installed:
        dynamic_vram.switch_on()
    return comfy


@pytest.fixture(scope="session")
def model_in(demo):
    """Gives the demo's MODEL in a type, as Load Checkpoint would hold it, or on the CPU."""
    demo_model = demo.comfy.pack("nodes.bridge.demo_model")

    def build(dtype, on_cpu=False, disable_dynamic=False):
        config = demo_model.DemoConfig(demo_model.UNET_CONFIG)
        config.set_inference_dtype(dtype, None)
        model = config.get_model({"v_pred": None})
        weights = demo.model.model.diffusion_model.state_dict()
        copies = {key: weight.to(CPU, dtype, copy=True) for key, weight in weights.items()}
        model.diffusion_model.load_state_dict(copies)
        patchers = import_module("comfy.model_patcher")
        kind = patchers.ModelPatcher if disable_dynamic else patchers.CoreModelPatcher
        patcher = kind(model, CPU if on_cpu else demo.model.load_device, CPU)
        patcher.cached_patcher_init = (
            build,
            (dtype, on_cpu),
        )  # Hooks need a copy that isn't dynamic.
        return patcher

    return cache(build)
