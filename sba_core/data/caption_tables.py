"""Reads files that list many pictures' captions: `metadata.jsonl` and `metadata.csv`."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ..errors import SBAError
from ..storage import parse_json
from .files import read_text

NAME_COLUMNS = ("file_name", "filename", "file", "image")
TEXT_COLUMNS = ("text", "caption", "prompt", "tags")
EXPECTED = "file_name and one of text, caption, prompt or tags"
TITLE_LINES = 20  # that may stand above a spreadsheet's header


class TableRow(NamedTuple):
    line: int
    name: str  # of the picture, relative to the table
    text: str


def is_table(file: Path) -> bool:
    """Whether the file's name says that it lists captions, in a form that is read."""
    return bool(re.fullmatch(r"(metadata|captions?)\.(jsonl|csv|tsv)", file.name.lower()))


def read_table(file: Path) -> list[TableRow]:
    """Its rows. A spreadsheet that has no column of captions has none."""
    if file.suffix.lower() == ".jsonl":
        return list(_read_jsonl(file))
    return list(_read_csv(file))


def _read_jsonl(file: Path) -> Iterator[TableRow]:
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if not line.strip():
            continue
        fields = parse_json(line)
        columns = _find_columns(fields) if isinstance(fields, dict) else None
        name = text = None
        if columns:
            values = list(fields.values())
            name, text = values[columns[0]], values[columns[1]]
        if not isinstance(name, str) or not isinstance(text, str | None):
            raise SBAError(
                f"{file.name}, line {number}: expected a JSON object with the texts {EXPECTED}."
            )
        yield TableRow(number, name, text or "")


def _read_csv(file: Path) -> Iterator[TableRow]:
    text = read_text(file)
    delimiter = _find_delimiter(text)
    if not delimiter:
        return
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = next(filter(_find_columns, reader), [])
        columns = _find_columns(header)
        if not columns:
            return
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise SBAError(
                    f"{file.name}, line {reader.line_num} has more cells than the header. "
                    f"Put a caption that holds {delimiter!r} in double quotes."
                )
            cells += [""] * (len(header) - len(cells))
            name, caption = cells[columns[0]].strip(), cells[columns[1]]
            if name and cells != header:
                yield TableRow(reader.line_num, name, caption)
    except csv.Error as error:
        raise SBAError(f"{file.name}, line {reader.line_num} can't be read: {error}.") from None


def _find_delimiter(text: str) -> str:
    """The one that parts the header, or "" with no header. Commas in captions mislead a guess."""
    for line in islice(io.StringIO(text), TITLE_LINES):
        for delimiter in ",;\t|":
            if _find_columns(line.split(delimiter)):
                return delimiter
    return ""


def _find_columns(titles: Iterable[str]) -> tuple[int, int] | None:
    """The places of the picture's name and of its caption."""
    plain = ["_".join(re.findall(r"[^\W_]+", title.lower())) for title in titles]
    names = [plain.index(title) for title in NAME_COLUMNS if title in plain]
    texts = [plain.index(title) for title in TEXT_COLUMNS if title in plain]
    return (names[0], texts[0]) if names and texts else None
