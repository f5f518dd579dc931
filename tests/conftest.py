import os
import shutil

import pytest
import torch
from hypothesis import HealthCheck, settings

from sba_core.demo.host import DemoHost
from scripts.environment import comfyui
from scripts.in_process import Comfy
from scripts.server import install_pack, serving

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# Workers and servers share the cores, and threads that wait for each other are many times slower.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="use a CUDA card, in ComfyUI too")


def pytest_configure(config):
    if not config.getoption("gpu"):  # Tolerances and exact resumption are a CPU's.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA card and --gpu")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def host():
    return DemoHost(torch.device("cpu"))


@pytest.fixture(scope="session")
def denoiser(host):
    return host.denoiser(torch.float32)


@pytest.fixture(scope="session")
def comfy(tmp_path_factory):
    return Comfy(tmp_path_factory.mktemp("comfy"))


@pytest.fixture(scope="session")
def demo(comfy):
    from tests.graph import DemoGraph

    return DemoGraph(comfy)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    base = tmp_path_factory.mktemp("server")
    install_pack(base)
    for folder in ("input", "models/loras", "models/checkpoints"):
        (base / folder).mkdir(parents=True)
    with serving(comfyui(), base, ["--cpu", "--use-pytorch-cross-attention"]) as running:
        yield running
    shutil.rmtree(base / "models")  # It may hold a checkpoint of gigabytes.
