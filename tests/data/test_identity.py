"""The digests here were made by release 0.1.0, whose stopped runs store them."""

import pytest
import torch

from sba_core.data.cache import Cache
from sba_core.data.examples import from_tensors
from tests.folders import encoded, write
from tests.release import RELEASE

CAPTIONS = {
    "2_ink/a": r"miku \(series\), bird ||| reeds",
    "2_ink/b": "一只猫\nin snow",
    "oil/c": "",
    "oil/d": "Miku (series), oil",
}


@pytest.mark.parametrize(
    ("trigger", "folders", "identity"),
    [
        ("miku (series)", False, "7d8debdc999967317c25384997cbd2e6"),
        ("猫", False, "317e397c94ad8d76e2f0a2c85dff1bce"),
        ("猫", True, "54dce86f5482d8822c881d4248a24fd2"),
    ],
)
def test_a_folder_keeps_its_identity(host, tmp_path, trigger, folders, identity):
    for name, caption in CAPTIONS.items():
        write(tmp_path, f"data/{name}.png", (RELEASE / "data/ink/000.png").read_bytes())
        write(tmp_path, f"data/{name}.txt", caption)
    examples = encoded(host, tmp_path / "data", trigger=trigger, folders_as_bases=folders)
    assert examples.identity == identity


def test_latents_keep_their_identity(host, tmp_path):
    tensors = torch.ones(4, 8, 8), torch.ones(16, 64), torch.ones(1280)
    examples = from_tensors([tensors], Cache(tmp_path, host))
    assert examples.identity == "6c6daba641c2d381abfc8638966d42b5"
