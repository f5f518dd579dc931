"""Finds each picture's caption, and adds or removes words in it."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ..errors import SBAError

MAX_CAPTION = 10_000  # characters
MAX_FILE_BYTES = 2**30
JSONL_KEYS = ("text", "caption", "prompt")


def composed(text: str) -> str:
    """macOS stores accents in names as separate characters, and other systems don't."""
    return unicodedata.normalize("NFC", text)


class CaptionIndex:
    """The caption files among `files`, read when asked for."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._sidecars: dict[str, list[Path]] = defaultdict(list)
        self._listed: dict[str, dict[Path, str]] = defaultdict(dict)
        for file in files:
            if file.suffix.lower() in (".txt", ".caption"):
                self._sidecars[_key(file.with_suffix("")).casefold()].append(file)
            elif file.name.lower() == "metadata.jsonl":
                for name, text in _read_jsonl(file):
                    self._listed[_key(file.parent / name.replace("\\", "/"))][file] = text

    def caption(self, picture: Path) -> str:
        """Empty if it has none."""
        found = dict(self._listed.get(_key(picture), {}))
        for stem in (_key(picture.with_suffix("")), _key(picture)):  # a.txt, a.png.txt
            alike = self._sidecars.get(stem.casefold(), [])
            exact = [file for file in alike if _key(file.with_suffix("")) == stem]
            found |= {file: _read_text(file) for file in exact or alike}
        texts = {" ".join(composed(text).split()): file for file, text in found.items()}
        texts.pop("", None)
        if len(texts) > 1:
            names = " and ".join(sorted(file.name for file in texts.values()))
            raise SBAError(f"{names} give it different captions. Keep one.")
        for text, file in texts.items():
            if len(text) > MAX_CAPTION:
                raise SBAError(f"its caption in {file.name} is over {MAX_CAPTION:,} characters.")
        return next(iter(texts), "")


def _key(path: Path) -> str:
    return composed(path.as_posix())


def _read_text(file: Path) -> str:
    if file.stat().st_size > MAX_FILE_BYTES:
        raise SBAError(f"{file.name} is over 1 GiB.")
    try:
        text = file.read_text(encoding="utf-8-sig")
        if "\0" not in text:  # UTF-16 without a byte order mark is valid UTF-8, full of these.
            return text
    except UnicodeDecodeError:
        pass
    raise SBAError(f"{file.name} is not UTF-8. Save it as UTF-8.")


def _read_jsonl(file: Path) -> Iterable[tuple[str, str]]:
    for number, line in enumerate(_read_text(file).split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            name, text = row["file_name"], next(row[key] for key in JSONL_KEYS if key in row)
        except (ValueError, LookupError, TypeError, StopIteration, RecursionError):
            name = text = None
        if not isinstance(name, str) or not isinstance(text, str):
            raise SBAError(
                f"{file.name}, line {number}: expected a JSON object with the texts file_name "
                f"and one of {', '.join(JSONL_KEYS)}."
            )
        yield name, text


def _mention(phrase: str) -> re.Pattern[str]:
    return re.compile(rf"(?<!\w){re.escape(phrase)}(?!\w)", re.IGNORECASE)


def with_phrase(caption: str, phrase: str) -> str:
    if not phrase or _mention(phrase).search(caption):
        return caption
    return f"{phrase}, {caption}" if caption else phrase


def without_phrase(caption: str, phrase: str) -> str:
    if not _mention(phrase).search(caption):
        return caption
    parts = (" ".join(part.split()) for part in _mention(phrase).sub("", caption).split(","))
    return ", ".join(filter(None, parts))
