"""Finds each picture's caption: in a file beside it, in a table, or under a name that is close."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from ..errors import SBAError
from .caption_tables import is_table, read_table
from .files import composed, portable_name, read_text
from .pictures import SUFFIXES

MAX_CAPTION = 10_000  # characters
CAPTION_SUFFIXES = frozenset({".txt", ".caption"})
# Text files that people keep among their pictures, and that are nobody's caption.
NOTES = re.compile(
    r"(read_?me|licen[cs]e|credits|notes?|todo|urls?|links|sources?|info|requirements|classes"
    r"|(sample_|test_)?prompts?|(dataset_)?tags|triggers?)\b",
    re.IGNORECASE,
)
# Files that look as if they hold captions. Those that give none must not pass in silence.
UNREAD = re.compile(
    r"(metadata|captions?|meta_cap|meta_lat)\.(json|jsonl|csv|tsv|parquet|xlsx)|.+\.(tags|wd14)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class CaptionSource:
    """One place that gives a caption: a file of its own, or a row of a table."""

    file: Path
    target: Path  # the picture that it names, with or without its suffix
    line: int = 0  # in a table,
    listed: str = ""  # with the row's caption

    def text(self) -> str:
        return self.listed if self.line else read_text(self.file)

    def describe(self, folder: Path) -> str:
        name = self.file.relative_to(folder).as_posix()
        return f"{name} (line {self.line}, {self.target.name})" if self.line else name


class CaptionIndex:
    """The captions among a folder's files. A picture's own file is read when it is asked for."""

    def __init__(self, folder: Path, files: list[Path], more_suffixes: Iterable[str] = ()) -> None:
        self._folder = folder
        self._suffixes = CAPTION_SUFFIXES.union(more_suffixes)
        self._sidecars: dict[str, list[CaptionSource]] = defaultdict(list)
        self._rows: dict[str, list[CaptionSource]] = defaultdict(list)
        self._unread: list[CaptionSource] = []
        for file in files:
            self._add(file)

        self._sources = {}
        for file in files:
            if file.suffix.lower() in SUFFIXES:
                self._sources[file] = self._sources_of(file)

    def has(self, picture: Path) -> bool:
        """Whether a file or a row is this picture's, even an empty one."""
        return bool(self._sources[picture])

    def caption(self, picture: Path) -> str:
        """Its text, with its lines as they were written. Empty if it has none."""
        distinct: dict[str, tuple[CaptionSource, str]] = {}
        for source in self._sources[picture]:
            text = composed(source.text()).strip()
            if len(text) > MAX_CAPTION:
                name = source.describe(self._folder)
                raise SBAError(f"its caption in {name} is over {MAX_CAPTION:,} characters.")
            if text:
                distinct[" ".join(text.split())] = source, text
        if len(distinct) > 1:
            names = sorted(source.describe(self._folder) for source, _ in distinct.values())
            raise SBAError(f"{' and '.join(names)} give it different captions. Keep one.")
        for _, text in distinct.values():
            return text
        return ""

    def strays(self) -> list[CaptionSource]:
        """What looks like a caption, but belongs to no picture."""
        strays = self._unread + self._unclaimed()
        return [source for source in strays if not NOTES.match(source.file.name)]

    def adopt(self, pictures: list[Path]) -> dict[Path, CaptionSource]:
        """Gives strays to pictures that lack a caption, where only one pairing is possible.

        Their names must agree but for letter case, suffixes and folders. A stray under a folder
        such as `ink` stays with the pictures under a folder of that name, if there are any.
        """
        folders = {picture: _folder_names(picture) for picture in pictures}
        all_folders = set().union(*folders.values())
        namesakes = defaultdict(list)
        for picture in pictures:
            namesakes[self._bare_name(picture)].append(picture)

        offers = defaultdict(list)
        for stray in self._unclaimed():
            home = _folder_names(stray.target) & all_folders
            candidates = namesakes[self._bare_name(stray.target)]
            fitting = [picture for picture in candidates if home <= folders[picture]]
            if len(fitting) == 1 and not self.has(fitting[0]):
                offers[fitting[0]].append(stray)
        self._sources.update(offers)  # Two that differ are refused when the caption is read.
        return {picture: sources[0] for picture, sources in offers.items()}

    def _unclaimed(self) -> list[CaptionSource]:
        claimed = set(chain.from_iterable(self._sources.values()))
        known = chain(*self._sidecars.values(), *self._rows.values())
        return [source for source in known if source not in claimed]

    def _add(self, file: Path) -> None:
        if file.suffix.lower() in self._suffixes:
            source = CaptionSource(file, file.with_suffix(""))
            self._sidecars[portable_name(source.target).casefold()].append(source)
            return
        rows = read_table(file) if is_table(file) else []
        for row in rows:
            source = CaptionSource(
                file, file.parent / row.name.replace("\\", "/"), row.line, row.text
            )
            self._rows[portable_name(source.target)].append(source)
        if not rows and UNREAD.fullmatch(file.name):
            self._unread.append(CaptionSource(file, file))

    def _sources_of(self, picture: Path) -> list[CaptionSource]:
        name = portable_name(picture)
        sources = list(self._rows.get(name, []))
        for stem in (name.removesuffix(picture.suffix), name):  # a.txt, a.png.txt
            alike = self._sidecars.get(stem.casefold(), [])
            exact = [source for source in alike if portable_name(source.target) == stem]
            sources += exact or alike
        return sources

    def _bare_name(self, path: Path) -> str:
        """`a` for `A.PNG`, `a.txt` and `a.png.txt`."""
        while path.suffix.lower() in SUFFIXES or path.suffix.lower() in self._suffixes:
            path = path.with_suffix("")
        return composed(path.name).strip().casefold()


def _folder_names(path: Path) -> set[str]:
    return set(portable_name(path.parent).casefold().split("/"))
