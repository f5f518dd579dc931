import ctypes
import os
import re
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from sba_core import storage
from sba_core.errors import SBAError
from sba_core.storage import DTYPES, partial_files, read_tensors, replacing, write_tensors

ONE = {"a": torch.ones(1)}


@st.composite
def any_tensor(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=3))
    tensor = (torch.rand(shape) * 3).to(draw(st.sampled_from(list(DTYPES.values()))))
    return tensor.permute(draw(st.permutations(range(len(shape)))))


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        assert found[key].dtype == tensor.dtype
        assert found[key].double().equal(tensor.double())


@given(
    st.dictionaries(st.text(min_size=1), any_tensor(), max_size=4),
    st.dictionaries(st.text(), st.text(), max_size=2),
)
def test_the_library_and_the_pack_read_each_others_files(tmp_path, monkeypatch, tensors, metadata):
    monkeypatch.setattr(storage, "CHUNK", 5)
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    write_tensors(ours, tensors, metadata, durable=False)
    assert_same(safetensors.torch.load_file(ours), tensors)
    assert read_tensors(ours)[1] == metadata
    safetensors.torch.save_file({key: t.contiguous() for key, t in tensors.items()}, theirs)
    assert_same(read_tensors(theirs)[0], tensors)


def peak_growth(work):
    """In bytes of this process's resident memory."""

    def kilobytes(name):
        return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)  # Memory that earlier tests freed would hide the growth.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = kilobytes("VmRSS")
    work()
    return 1024 * (kilobytes("VmHWM") - before)


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux")
def test_writing_holds_no_copy_and_reading_one(tmp_path):
    large = torch.ones(2**25)
    path = tmp_path / "a"
    assert peak_growth(lambda: write_tensors(path, {"a": large}, {})) < 0.5 * large.nbytes
    assert 0.5 * large.nbytes < peak_growth(lambda: read_tensors(path)) < 1.2 * large.nbytes
    path.unlink()


@pytest.mark.parametrize("refusals", [2, 99])
def test_a_refused_rename_is_tried_again_and_then_leaves_the_old_file(
    tmp_path, monkeypatch, refusals
):
    path, tries, rename = tmp_path / "a", [], Path.replace
    path.write_text("old")

    def scanned(source, target):
        tries.append(source)
        if len(tries) <= refusals:
            raise PermissionError(13, "Access is denied")
        return rename(source, target)

    monkeypatch.setattr(Path, "replace", scanned)
    monkeypatch.setattr(storage, "RENAME_WAITS", (0, 0, 0))
    if refusals == 2:
        write_tensors(path, ONE, {})
        assert_same(read_tensors(path)[0], ONE)
    else:
        with pytest.raises(SBAError, match="a can't be written: Access is denied"):
            write_tensors(path, ONE, {})
        assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_only_abandoned_partial_files_are_removed(tmp_path):
    abandoned, strangers = tmp_path / f".{'0' * 32}.partial", tmp_path / ".download.partial"
    for file in (abandoned, strangers):
        file.touch()
        os.utime(file, (0, time.time() - 2 * storage.ABANDONED_AFTER))
    with replacing(tmp_path / "slow"):
        write_tensors(tmp_path / "a", ONE, {})
        assert len(partial_files(tmp_path, of=tmp_path / "slow")) == 1
        assert not partial_files(tmp_path, of=tmp_path / "a")
    assert {path.name for path in tmp_path.iterdir()} == {"slow", "a", strangers.name}
