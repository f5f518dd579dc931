"""`sba sample`, on the demo model."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from sba_core.adapter import Adapter
from sba_core.cli.main import main
from sba_core.controls import Controls
from sba_core.data.pictures import to_picture
from sba_core.file_format import save_adapter
from sba_core.training.evaluation import AdaptedModel, EncodedPrompt, sample
from sba_core.training.saves import save_path
from tests.adapters import random_look, sizes_of
from tests.grids import cells_of

QUICK = ["sample", "--model=demo", "--resolution=64", "--steps=2"]


@pytest.fixture
def adapter(denoiser):
    return Adapter((random_look(sizes_of(denoiser.linears), words="zorb"),))


def test_the_grid_shows_each_save_where_its_word_calls_it(
    adapter, host, denoiser, tmp_path, capsys
):
    file, output = tmp_path / "my.safetensors", tmp_path / "new" / "grid.png"
    for path in (file, save_path(file, 1, 5)):
        save_adapter(adapter, path)
    flags = ["--prompt", "a zorb", "a heart", "--strengths", "0.5", "1", "--negative=a star"]
    flags += ["--saves", "--seed=3", "--cfg=4"]
    main([*QUICK, f"--adapter={file}", f"--output={output}", *flags])
    assert '"a heart" calls no look' in capsys.readouterr().err

    half, full, _, uncalled = cells_of(Image.open(output))
    assert len({cell.tobytes() for cell in (*half, *full)}) == 3
    assert len(uncalled) == 3 and len({cell.tobytes() for cell in uncalled}) == 1
    prompts = [EncodedPrompt(text, *host.encode_text(text)) for text in ("a zorb", "a star")]
    latent = sample(AdaptedModel(denoiser, adapter, Controls(0.5)), *prompts, 64, 3, 4, 2)
    assert np.array_equal(half[2], to_picture(host.decode(latent)[0]))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--cfg=nan", "cfg is nan"),
        ("--steps=0", "steps is 0"),
        ("--strengths=inf", "strength is inf"),
        ("--output=grid.jpg", "must end in .png"),
        ("--output=taken.png", "exists already"),
        ("--adapter=absent.safetensors", "absent.safetensors"),
        ("--adapter=other.safetensors", "other.safetensors was made for another model"),
    ],
)
def test_bad_flags_are_refused_and_nothing_is_written(
    adapter, tmp_path, monkeypatch, flag, message
):
    monkeypatch.chdir(tmp_path)
    save_adapter(adapter, "my.safetensors")
    save_adapter(Adapter((random_look({"layer": (4, 4)}),)), "other.safetensors")
    (tmp_path / "taken.png").touch()
    before = set(tmp_path.iterdir())
    with pytest.raises(SystemExit, match=message):
        main([*QUICK, "--adapter=my.safetensors", "--prompt=zorb", "--output=grid.png", flag])
    assert set(tmp_path.iterdir()) == before


def test_an_install_without_torchvision_is_not_told_to_add_it(adapter, tmp_path):
    save_adapter(adapter, tmp_path / "my.safetensors")
    program = "import sys; sys.modules['torchvision'] = None; import sba_core.__main__"
    flags = [f"--adapter={tmp_path / 'my.safetensors'}", f"--output={tmp_path / 'grid.png'}"]
    command = [sys.executable, "-c", program, *QUICK, *flags, "--prompt=a zorb"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (tmp_path / "grid.png").exists() and "torchvision" not in result.stderr
