"""The grid of saves, strengths and prompts."""

import numpy as np
import pytest
from PIL import Image

from sba_core.adapter import Adapter
from sba_core.errors import SBAError
from sba_core.file_format import save_adapter
from sba_core.report import comparison
from sba_core.report.comparison import Comparison, with_saves
from sba_core.training.saves import save_path
from tests.adapters import random_look


@pytest.fixture
def run(tmp_path):
    """Two saves and the finished adapter, whose word is zorb."""
    output = tmp_path / "my.v2.safetensors"
    files = [save_path(output, 1, 1), save_path(output, 1, 2), output]
    for step, file in enumerate(files, 1):
        look = random_look({"layer": (4, 4)}, words="zorb")
        save_adapter(Adapter((look,), metadata={"ss_steps": str(step)}), file)
    return files


def colour_of(step, strength, prompt):
    return 250, 10 * step + round(4 * strength), len(prompt)


def drawn(grid, side=16):
    """The colours of the page's pictures row by row, and how many the host had to draw."""
    calls = []

    def draw(adapter, strength, prompt):
        calls.append(prompt)
        step = int(adapter.metadata["ss_steps"]) if adapter else 0
        return Image.new("RGB", (side, side), colour_of(step, strength, prompt))

    page = np.asarray(grid.draw(draw, lambda *_: None))
    inside = (page[..., 0] == 250) & (page[..., 1] < 100)
    corners = inside & ~np.roll(inside, 1, 0) & ~np.roll(inside, 1, 1)
    return list(map(tuple, page[corners].tolist())), len(calls), inside.sum()


def test_each_picture_is_in_its_place_and_none_is_drawn_twice(run):
    grid = Comparison(run, [0, 0.5, 1], ["a zorb", "a cat"])
    expected = []
    for prompt in grid.prompts:
        for strength in grid.strengths:
            base = colour_of(0, 0, prompt)
            acts = strength and "zorb" in prompt
            expected += [
                base,
                *(colour_of(n, strength, prompt) if acts else base for n in (1, 2, 3)),
            ]
    assert drawn(grid)[:2] == (expected, 2 + 3 * 2)
    (remark,) = grid.remarks()
    assert remark.startswith('"a cat" calls no look') and remark.endswith("zorb")


def test_a_word_in_the_negative_prompt_counts(run):
    assert drawn(Comparison(run, [1], ["a cat"], negative="zorb"))[1] == 4


def test_a_large_grid_is_scaled_down(run, monkeypatch):
    monkeypatch.setattr(comparison, "MAX_PIXELS", 4 * 32**2)
    assert drawn(Comparison(run, [1], ["zorb"]), side=64)[2] == 4 * 32**2


def test_any_file_of_a_run_leads_to_all_of_it(run):
    assert all(with_saves(file) == run for file in run)
    replaced = run[0].with_name("my.v2-finished-1.safetensors")
    assert with_saves(replaced) == [replaced, *run]
    run[-1].unlink()
    assert with_saves(run[0]) == run[:2]


@pytest.mark.parametrize(
    ("strengths", "prompts", "message"),
    [([float("nan")], ["a"], "strength is nan"), ([1], [], "one prompt"), ([1], "a" * 101, "404")],
)
def test_a_bad_grid_is_refused(run, strengths, prompts, message):
    with pytest.raises(SBAError, match=message):
        Comparison(run, strengths, prompts)
