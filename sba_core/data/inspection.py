"""Checks picture files, and remembers the result so that a second run need not read them."""

import hashlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path

from PIL import Image

from ..errors import SBAError
from ..storage import digest, parse_json
from .files import MAX_FILE_BYTES, stamp
from .pictures import Size, decode

READERS = min(8, os.cpu_count() or 1)
# A disk's clock may tick only every two seconds, so a second edit that soon can leave no trace.
SETTLING_SECONDS = 2

Facts = dict[str, tuple[int, int, str]]  # from a file's stamp to its width, height and digest


@dataclass(frozen=True, slots=True)
class PictureFile:
    """A file that was found to hold a whole picture."""

    path: Path
    size: Size  # upright
    digest: str  # of its bytes
    record: Path | None = field(default=None, compare=False, kw_only=True)  # which remembers it

    def read(self) -> BytesIO:
        """The bytes that `digest` stands for, so that no others are cached under it."""
        try:
            data = self.path.read_bytes()
        except OSError as error:
            raise SBAError(f"{self.path.name} can no longer be read: {error.strerror}.") from None
        if hashlib.sha256(data).hexdigest() != self.digest:
            if self.record:  # It may have missed the change, and would then miss it again.
                self.record.unlink(missing_ok=True)
            raise SBAError(f"{self.path.name} was changed while the pictures loaded. Run again.")
        return BytesIO(data)


def inspect_files(folder: Path, paths: list[Path], cache: Path | None) -> dict[Path, PictureFile]:
    """Checks pictures of `folder`, and raises one error that names all that can't be read.

    With a `cache` folder, only the files that changed since the last call are read.
    """
    record = cache / "folders" / f"{digest(str(folder))}.json" if cache else None
    known = _load(record) if record else {}
    settled: Facts = {}
    problems = {}
    found = {}

    def inspect(path: Path) -> None:
        try:
            key = digest(stamp(path))
            is_settled = abs(time.time() - path.stat().st_mtime) > SETTLING_SECONDS
            width, height, content = known.get(key) or _decoded(path)
        except (SBAError, OSError) as error:
            problems[path] = f"{path.relative_to(folder).as_posix()}: {error}"
            return
        found[path] = PictureFile(path, (width, height), content, record=record)
        if is_settled:
            settled[key] = width, height, content

    with ThreadPoolExecutor(READERS) as pool:
        list(pool.map(inspect, paths))
    if record and settled.keys() != known.keys():
        _save(record, settled)
    if problems:
        raise unusable(folder, [problems[path] for path in paths if path in problems])
    return found


def unusable(folder: Path, problems: list[str]) -> SBAError:
    """One error for several pictures, with a line for each."""
    return SBAError("\n  ".join([f"Some pictures in {folder.name} can't be used:", *problems]))


def _decoded(path: Path) -> tuple[int, int, str]:
    """Width, height and digest. The whole file is decoded, as only that shows a cut-off one."""
    if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        raise SBAError("it is not a plain file of at most 1 GiB.")
    data = path.read_bytes()
    try:
        width, height = decode(BytesIO(data), 1)[1]
    except Image.UnidentifiedImageError:
        raise SBAError("it is no picture that can be read. Save it as PNG or JPEG.") from None
    except Exception as error:  # Pillow's decoders raise all kinds.
        raise SBAError(f"it can't be read ({error}).") from None
    return width, height, hashlib.sha256(data).hexdigest()


def _load(record: Path) -> Facts:
    """Empty if the record is absent, or was cut short by a crash."""
    try:
        return parse_json(record.read_text(encoding="ascii", errors="replace")) or {}
    except OSError:
        return {}


def _save(record: Path, facts: Facts) -> None:
    with suppress(OSError):  # Without the record, the next run is only slower.
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(facts), encoding="ascii")
