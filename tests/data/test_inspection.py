"""Pictures are checked once, and again whenever they change."""

import os

import pytest
from PIL import Image

from sba_core.data import inspection
from sba_core.data.dataset import read_dataset
from sba_core.errors import SBAError
from tests.folders import put, write


def test_one_error_names_every_unreadable_picture(tmp_path):
    put(tmp_path, "good.png", "x")
    for name in ("cut.jpg", "sub/cut.png"):
        path = put(tmp_path, name, "x", Image.effect_noise((256, 256), 50))
        path.write_bytes(path.read_bytes()[:9000])
    (tmp_path / "empty.webp").touch()
    with pytest.raises(SBAError, match=r"(?s)cut.jpg.*empty.webp.*sub/cut.png") as error:
        read_dataset(tmp_path)
    assert "good" not in str(error.value)


@pytest.fixture
def opened(monkeypatch):
    """Grows by one for each picture that is decoded."""
    calls, decode = [], inspection.decode
    monkeypatch.setattr(inspection, "decode", lambda *args: calls.append(1) or decode(*args))
    return calls


def put_long_ago(folder, name, colour):
    os.utime(put(folder, name, "x", Image.new("RGB", (64, 64), colour)), (1e9, 1e9))


def test_only_changed_pictures_are_read_again(tmp_path, opened):
    data, cache = tmp_path / "data", tmp_path / "cache"
    for name in ("a.bmp", "b.bmp"):
        put_long_ago(data, name, "red")
    first = read_dataset(data, cache=cache)
    assert read_dataset(data, cache=cache) == first
    assert len(opened) == 2

    put(data, "b.bmp", "x", Image.new("RGB", (64, 64), "blue"))  # of the same size in bytes
    edited = read_dataset(data, cache=cache)
    assert len(opened) == 3
    assert edited == read_dataset(data) != first


def test_a_picture_that_was_just_written_is_not_trusted_to_its_clock(tmp_path, opened, monkeypatch):
    monkeypatch.setattr(inspection, "SETTLING_SECONDS", 600)
    put(tmp_path, "data/a.png", "x")
    for _ in range(2):
        read_dataset(tmp_path / "data", cache=tmp_path / "cache")
    assert len(opened) == 2


def test_a_record_that_is_cut_short_or_cannot_be_written_only_costs_time(tmp_path):
    data = tmp_path / "data"
    put_long_ago(data, "a.png", "red")
    expected = read_dataset(data, cache=tmp_path / "cache")
    (record,) = (tmp_path / "cache").rglob("*.json")
    record.write_bytes(record.read_bytes()[:20])
    assert read_dataset(data, cache=tmp_path / "cache") == expected
    assert read_dataset(data, cache=write(tmp_path, "a file", "")) == expected


def test_a_change_that_the_record_missed_stops_one_run_only(tmp_path, monkeypatch):
    monkeypatch.setattr(inspection, "stamp", str)  # as if size and times had stayed the same
    data, cache = tmp_path / "data", tmp_path / "cache"
    put_long_ago(data, "a.png", "red")
    read_dataset(data, cache=cache)
    put_long_ago(data, "a.png", "blue")
    with pytest.raises(SBAError, match="Run again"):
        read_dataset(data, cache=cache).pictures[0].read()
    assert (
        read_dataset(data, cache=cache).pictures[0].read().read() == (data / "a.png").read_bytes()
    )
