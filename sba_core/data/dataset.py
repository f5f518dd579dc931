"""Reads a training folder: which pictures it has, with what captions, how often."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from ..adapter import MAX_LOOKS
from ..errors import SBAError, some_of
from .captions import CaptionIndex
from .files import list_files
from .inspection import PictureFile, inspect_files, unusable
from .kohya_config import read_config
from .layout import Layout, plain_name
from .notes import Note
from .pictures import Size, shape_difference
from .tags import KEEP_MARK, with_words, without_marks

MASK_SHAPE_TOLERANCE = 0.02


@dataclass(frozen=True, slots=True)
class Picture(PictureFile):
    """One picture to train on."""

    name: str  # relative to the dataset, with forward slashes
    written: str  # its caption as it was found, on one line
    caption: str  # the same with the trigger, and without keep marks
    kept_tags: frozenset[str]  # those that the marks keep
    repeats: int
    look: str  # its name, if each subfolder is one
    mask: PictureFile | None

    @property
    def training_caption(self) -> str:
        """The caption with all the words that call its look."""
        return with_words(self.caption, self.look)

    def is_small(self, bucket: Size) -> bool:
        """Whether it must be enlarged enough to blur."""
        return max(bucket[0] / self.size[0], bucket[1] / self.size[1]) > 1.25


@dataclass(frozen=True)
class Dataset:
    """A folder's pictures, checked but not yet encoded."""

    pictures: list[Picture]
    trigger: str = ""
    look_names: tuple[str, ...] = ()  # set if each subfolder is a look
    regularisation: tuple[Picture, ...] = ()
    notes: tuple[Note, ...] = ()
    folder: Path = Path()
    regularisation_folder: Path | None = None  # if one was chosen

    def pictures_of(self, look: str) -> list[Picture]:
        return [picture for picture in self.pictures if picture.look == look]


def read_dataset(
    folder: Path,
    trigger: str = "",
    folders_as_bases: bool = False,
    regularisation: Path | None = None,
    cache: Path | None = None,
) -> Dataset:
    """Reads and checks a folder. With a `cache` folder, unchanged pictures are not read again."""
    trigger = " ".join(trigger.split())
    others: dict[Path, Picture] = {}
    notes: list[Note] = []
    if regularisation:
        apart = _Folder(regularisation, regularising=True)
        others = {picture.path: picture for picture in apart.read(cache)}
        notes = apart.notes()

    main = _Folder(folder, trigger, folders_as_bases, leaving_out=frozenset(others))
    pictures = []
    for picture in main.read(cache):
        if main.layout.pictures[picture.path].regularising:
            others[picture.path] = picture
        elif picture.repeats or not folders_as_bases:
            pictures.append(picture)
    notes = main.notes() + notes
    if not any(picture.repeats for picture in pictures):
        raise _no_pictures(folder, notes)

    names = tuple(main.look_names()) if folders_as_bases else ()
    return Dataset(
        pictures=pictures,
        trigger=trigger,
        look_names=names,
        regularisation=tuple(others.values()),
        notes=tuple(notes),
        folder=main.folder,
        regularisation_folder=regularisation.resolve() if regularisation else None,
    )


def look_names(folder: Path) -> list[str]:
    """The looks that a folder of folders gives, in the sliders' order. No picture is opened."""
    return _Folder(folder, folders_as_looks=True).look_names()


class _Folder:
    """One chosen folder, with its files sorted and its captions found."""

    def __init__(
        self,
        folder: Path,
        trigger: str = "",
        folders_as_looks: bool = False,
        regularising: bool = False,
        leaving_out: frozenset[Path] = frozenset(),  # One chosen folder may lie inside the other.
    ) -> None:
        self.folder = folder.resolve()
        self.trigger = trigger
        self.folders_as_looks = folders_as_looks
        self.regularising = regularising
        files = list_files(self.folder)
        config = read_config(self.folder, files)
        self.captions = CaptionIndex(self.folder, files, config.caption_suffixes if config else ())
        self.layout = Layout(self.folder, files, config, self.captions.has)
        for path in leaving_out:
            self.layout.pictures.pop(path, None)
        self.top = self.layout.top()
        self.remarks: dict[str, list[str]] = defaultdict(list)  # the names that each is about

    def read(self, cache: Path | None) -> list[Picture]:
        """Its pictures, or one error that names all that can't be used."""
        layout = self.layout
        if self.regularising and not layout.pictures:
            raise _no_pictures(self.folder, self.notes())
        files = inspect_files(self.folder, [*layout.pictures, *layout.masks.values()], cache)
        self._place_stray_captions()
        pictures, problems = [], []
        for path in layout.pictures:
            mask = files[layout.masks[path]] if path in layout.masks else None
            try:
                pictures.append(self._picture(files[path], mask))
            except (SBAError, OSError) as error:
                problems.append(f"{layout.name(path)}: {error}")
        if problems:
            raise unusable(self.folder, problems)
        return pictures

    def notes(self) -> list[Note]:
        remarks = [Note(text, tuple(names)) for text, names in self.remarks.items()]
        return remarks + self.layout.notes()

    def look_of(self, picture: Path) -> str:
        """The name of its subfolder, or "" if it lies in none."""
        folders = picture.parent.parts[len(self.top.parts) :]
        return plain_name(folders[0]) if folders else ""

    def look_names(self) -> list[str]:
        by_look = defaultdict(list)
        for path, subset in self.layout.pictures.items():
            if subset.repeats and not subset.regularising:
                by_look[self.look_of(path)].append(self.layout.name(path))
        if "" in by_look:
            raise SBAError(
                f"Each subfolder is to be a look, but there are pictures in none: "
                f"{some_of(by_look[''])}. Move them into one, or train without folders as bases."
            )
        if len(by_look) > MAX_LOOKS:
            raise SBAError(
                f"{self.folder.name} has {len(by_look)} subfolders; an adapter holds up to "
                f"{MAX_LOOKS} looks."
            )
        return sorted(by_look)

    def _place_stray_captions(self) -> None:
        """Pairs captions that match no picture with pictures that lack one, or refuses both."""
        layout, captions = self.layout, self.captions
        for picture, source in captions.adopt(list(layout.pictures)).items():
            pair = f"{source.describe(self.folder)} for {layout.name(picture)}"
            self.remarks["Captions found under another name"].append(pair)

        strays = []
        for source in captions.strays():
            if layout.holds_subject(source.file):
                strays.append(source.describe(self.folder))
        lacking = []
        for path, subset in layout.pictures.items():
            if subset.repeats and not subset.regularising and not captions.has(path):
                lacking.append(layout.name(path))
        if strays and lacking:
            raise SBAError(
                f"In {self.folder.name}, no caption was found for {some_of(lacking)}, and no "
                f"picture for {some_of(strays)}. Name each caption as its picture (a.txt beside "
                "a.png), or move those that aren't needed out of the folder. A table must be "
                "metadata.csv or metadata.jsonl, with the columns file_name and text."
            )
        if strays:
            self.remarks["Captions with no picture"] = strays

    def _picture(self, file: PictureFile, mask: PictureFile | None) -> Picture:
        name = self.layout.name(file.path)
        subset = self.layout.pictures[file.path]
        if mask and shape_difference(file.size, mask.size) > MASK_SHAPE_TOLERANCE:
            sizes = "{}x{} and the picture {}x{}".format(*mask.size, *file.size)
            raise SBAError(f"its mask {mask.path.name} has another shape: it is {sizes}.")
        if not subset.repeats:
            self.remarks["Not trained on, as their folder has 0 repeats"].append(name)

        is_subject = not (subset.regularising or self.regularising)
        look = self.look_of(file.path) if is_subject and self.folders_as_looks else ""
        written = self._written_caption(file.path, subset.class_caption or look)
        caption, kept_tags = without_marks(written)
        if is_subject:
            caption = with_words(caption, self.trigger)
        if not caption:
            remedy = "give a trigger word" if is_subject else "name its folder like 1_cat"
            raise SBAError(f"it has no caption. Add {file.path.stem}.txt, or {remedy}.")
        return Picture(
            path=file.path,
            size=file.size,
            digest=file.digest,
            record=file.record,
            name=name,
            written=written,
            caption=caption,
            kept_tags=kept_tags,
            repeats=subset.repeats,
            look=look,
            mask=mask,
        )

    def _written_caption(self, picture: Path, stand_in: str) -> str:
        """Its caption on one line, or `stand_in` if it has none."""
        name = self.layout.name(picture)
        text = self.captions.caption(picture)
        if not text:
            source = "their folder's name" if stand_in else "the trigger word alone"
            self.remarks[f"No caption, so they train on {source}"].append(name)
        if "\n" in text:
            self.remarks["Captions of several lines, read whole as one line"].append(name)
        if KEEP_MARK in text:
            self.remarks[f"Captions in which {KEEP_MARK} marks tags to keep"].append(name)
        return " ".join(text.split()) or stand_in


def _no_pictures(folder: Path, notes: list[Note]) -> SBAError:
    lines = [note.line(3) for note in notes]
    return SBAError("\n  ".join([f"{folder.name} has no pictures to train on.", *lines]))
