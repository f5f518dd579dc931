"""Which of the files beside an adapter are its saves."""

from sba_core.training.saves import save_path, saves_of
from tests.folders import write


def test_an_earlier_runs_saves_are_not_taken_for_those_of_a_short_run(tmp_path, output):
    first = [write(tmp_path, save_path(output, 1, step), "") for step in (250, 1_000_000)]
    assert saves_of(output) == first
    write(tmp_path, save_path(output, 2, 100).with_suffix(".png"), "")
    assert saves_of(output) == []
