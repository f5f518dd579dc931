"""What a folder's names say of its pictures: which train and how often, and which are masks."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from ..errors import SBAError, some_of
from .files import composed, is_hidden
from .kohya_config import KohyaConfig, Subset
from .notes import Note
from .pictures import SUFFIXES

# kohya's `10_red fox`. Four digits are a year, and digits alone after the mark are a date.
COUNTED_FOLDER = re.compile(r"(\d{1,3})_(?=.*[^\W\d_])(.+)")
PICTURE_FOLDERS = ("img", "image", "images")
OUTPUT_FOLDERS = ("model", "models", "log", "logs", "output", "outputs")  # beside kohya's img
REGULARISATION_FOLDER = re.compile(r"reg(s|ulari[sz]ation)?([ _-](img|images|data))?", re.I)
MASK_FOLDER = re.compile(r"_?masks?", re.I)
MASK_NAME = re.compile(r"(.+)[._-]mask(label)?", re.I)
SAMPLE_FOLDER = re.compile(r"samples?", re.I)
# The names that kohya, OneTrainer and ai-toolkit give their samples.
SAMPLE_NAME = re.compile(r"_e?\d{6}_\d\d_\d{14}|-training-sample-|^\d{13}__\d{9}_\d")
OTHER_MEDIA = {
    ".psd", ".xcf", ".kra", ".clip", ".svg", ".tga", ".exr", ".dng", ".cr2", ".cr3", ".nef", ".arw",
    ".raf", ".orf", ".rw2", ".pef", ".srw", ".nrw", ".raw",
    ".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi", ".wmv", ".mpg", ".mpeg", ".zip",
}  # fmt: skip

# Why a file is skipped.
CONTROLS = "as control pictures"
SAMPLES = "as a trainer's own samples"
SPARE_MASKS = "as masks with no picture"
UNSUPPORTED = "as a kind of file that is not read"


def plain_name(folder_name: str) -> str:
    """A folder's name without its repeat count."""
    counted = COUNTED_FOLDER.fullmatch(folder_name)
    return composed(counted[2] if counted else folder_name)


class Layout:
    """Sorts a folder's files into pictures to train on, their masks, and files to skip."""

    def __init__(
        self,
        folder: Path,
        files: list[Path],
        config: KohyaConfig | None,
        has_caption: Callable[[Path], bool],
    ) -> None:
        self.folder = folder
        self.pictures: dict[Path, Subset] = {}
        self.masks: dict[Path, Path] = {}  # by picture
        self.skipped: dict[str, list[Path]] = defaultdict(list)  # by reason

        self._config = config
        self._listed = config.subsets if config else {}
        self._has_caption = has_caption
        self._by_stem: dict[tuple[Path, str], list[Path]] = defaultdict(list)
        self._is_kohya_project = False
        self._numbered: set[Path] = set()  # folders whose subfolders count from 00_
        pictures = [file for file in files if file.suffix.lower() in SUFFIXES]
        for picture in pictures:
            self._by_stem[picture.parent, composed(picture.stem).casefold()].append(picture)
        for parent in {picture.parent for picture in pictures}:
            self._notice_conventions(parent)

        self._subsets: dict[Path, Subset] = {}
        for picture in pictures:
            self._sort(picture)
        self._skip_spare_masks()
        self._refuse_unpaired_masks()
        for file in files:
            if file.suffix.lower() in OTHER_MEDIA:
                self.skipped[UNSUPPORTED].append(file)

    def name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def holds_subject(self, file: Path) -> bool:
        """Whether a file lies outside the regularisation pictures and other trainers' output."""
        if file.parent in self._listed:
            return not self._listed[file.parent].regularising
        if any(map(SAMPLE_FOLDER.fullmatch, self._folder_names(file.parent))):
            return False
        return not self._folder_reason(file.parent) and not self._subset(file.parent).regularising

    def top(self) -> Path:
        """The folder whose subfolders are the looks: the chosen one, or a kohya project's img."""
        tops = set()
        for picture, subset in self.pictures.items():
            if not subset.regularising:
                names = self._folder_names(picture.parent)
                is_inside = len(names) > 1 and names[0].lower() in PICTURE_FOLDERS
                tops.add(self.folder / names[0] if is_inside else self.folder)
        return tops.pop() if len(tops) == 1 else self.folder

    def notes(self) -> list[Note]:
        """What was skipped and why, and which conventions were followed."""
        notes = []
        for reason, files in self.skipped.items():
            notes.append(Note(f"Skipped {reason}", tuple(map(self.name, files))))
        empty = self._empty_folders()
        if empty:
            notes.append(Note("Folders with no pictures", empty))
        if self._numbered:
            notes.append(Note("Folders numbered from 00_ are in an order, and are not repeated"))
        if self._config:
            name = self.name(self._config.file)
            notes.append(Note(f"Folders and repeats are as {name} says"))
            if self._config.unapplied:
                notes.append(Note(f"Options in {name} not applied", tuple(self._config.unapplied)))
        return notes

    def _empty_folders(self) -> tuple[str, ...]:
        occupied: set[Path] = set()
        for parent, _ in self._by_stem:
            occupied.update(self._lineage(parent))
        empty = []
        for entry in self.top().iterdir():
            if entry not in occupied and entry.is_dir() and not is_hidden(entry.name):
                empty.append(f"{self.name(entry)}/")
        return tuple(empty)

    def _notice_conventions(self, parent: Path) -> None:
        names = self._folder_names(parent)
        if len(names) > 1 and names[0].lower() in PICTURE_FOLDERS:
            self._is_kohya_project |= bool(COUNTED_FOLDER.fullmatch(names[1]))
        for folder in self._lineage(parent):
            if folder.name.startswith(("00_", "000_")) and COUNTED_FOLDER.fullmatch(folder.name):
                self._numbered.add(folder.parent)

    def _sort(self, picture: Path) -> None:
        reason = self._folder_reason(picture.parent) or self._name_reason(picture)
        owners = [] if reason else self._masked_by(picture)
        for owner in owners:
            if owner in self.masks:
                names = f"{self.name(self.masks[owner])} and {self.name(picture)}"
                raise SBAError(f"{names} are both masks of {owner.name}. Keep one.")
            self.masks[owner] = picture
        if owners:
            return

        if picture.stem.lower().endswith("-masklabel"):
            reason = SPARE_MASKS
        if self._config and picture.parent not in self._listed:
            reason = reason or f"as {self._config.file.name} does not list their folder"
        if reason:
            self.skipped[reason].append(picture)
        else:
            self.pictures[picture] = self._subset(picture.parent)

    def _skip_spare_masks(self) -> None:
        """What is left in a folder of masks is a mask too, whose picture is gone."""
        folders = {mask.parent for owner, mask in self.masks.items() if mask.parent != owner.parent}
        for picture in list(self.pictures):
            if picture.parent in folders and not self._has_caption(picture):
                del self.pictures[picture]
                self.skipped[SPARE_MASKS].append(picture)

    def _refuse_unpaired_masks(self) -> None:
        """A folder named `masks` that fits no pictures may hold masks, or pictures of masks."""
        unpaired = []
        for picture in self.pictures:
            in_masks = any(map(MASK_FOLDER.fullmatch, self._folder_names(picture.parent)))
            if in_masks and picture.parent not in self._listed and not self._has_caption(picture):
                unpaired.append(self.name(picture))
        if unpaired:
            raise SBAError(
                f"In {self.folder.name}, no picture was found for the masks {some_of(unpaired)}. "
                "Put the folder of masks inside the folder of their pictures, and name each as its "
                "picture. If they are pictures to train on, caption them or name their folder "
                "1_masks."
            )

    def _folder_reason(self, parent: Path) -> str:
        """Why nothing in this folder trains, or ""."""
        if parent in self._listed:
            return ""
        names = [name.lower() for name in self._folder_names(parent)]
        if "_controls" in names:
            return CONTROLS
        is_output = self._is_kohya_project and bool(names) and names[0] in OUTPUT_FOLDERS
        if is_output or any(name.endswith((".logs", ".saves")) for name in names):
            return SAMPLES
        return ""

    def _name_reason(self, picture: Path) -> str:
        """Why this picture doesn't train, or "". One with a caption was put there on purpose."""
        if picture.stem.lower().endswith("-condlabel"):
            return CONTROLS
        in_samples = any(map(SAMPLE_FOLDER.fullmatch, self._folder_names(picture.parent)))
        if (in_samples or SAMPLE_NAME.search(picture.name)) and not self._has_caption(picture):
            return SAMPLES
        return ""

    def _masked_by(self, mask: Path) -> list[Path]:
        """The pictures that this is the mask of: none, unless it is a mask."""
        stem = composed(mask.stem).casefold()
        places = []
        named = MASK_NAME.fullmatch(stem)
        if named and (named[2] or not self._has_caption(mask)):
            places.append((mask.parent, named[1]))
        if not self._has_caption(mask):
            for folder in self._mirrored_by(mask.parent):
                places.append((folder, named[1] if named else stem))
        for folder, subset in self._listed.items():
            if subset.masks == mask.parent != folder:
                places.append((folder, stem))
        return [picture for place in places for picture in self._by_stem.get(place, [])]

    def _mirrored_by(self, parent: Path) -> list[Path]:
        """The folders whose masks this one may hold: `ink` and `img/ink` for `masks/ink`."""
        names = self._folder_names(parent)
        folders = []
        for place, name in enumerate(names):
            if MASK_FOLDER.fullmatch(name):
                for other in ("", *PICTURE_FOLDERS):
                    folders.append(self.folder.joinpath(*names[:place], other, *names[place + 1 :]))
        return folders

    def _subset(self, parent: Path) -> Subset:
        if parent in self._listed:
            return self._listed[parent]
        if parent not in self._subsets:
            self._subsets[parent] = self._subset_by_name(parent)
        return self._subsets[parent]

    def _subset_by_name(self, parent: Path) -> Subset:
        """The innermost folder with a count gives the repeats and the caption."""
        names = map(plain_name, self._folder_names(parent))
        regularising = any(map(REGULARISATION_FOLDER.fullmatch, names))
        for folder in self._lineage(parent):
            counted = COUNTED_FOLDER.fullmatch(folder.name)
            if counted:
                repeats = 1 if folder.parent in self._numbered else int(counted[1])
                return Subset(repeats, plain_name(folder.name), regularising)
        return Subset(regularising=regularising)

    def _folder_names(self, parent: Path) -> tuple[str, ...]:
        """Those below the chosen folder, down to `parent`."""
        return parent.parts[len(self.folder.parts) :]

    def _lineage(self, parent: Path) -> list[Path]:
        """`parent` and the folders above it, up to the chosen one."""
        return [parent, *parent.parents][: len(self._folder_names(parent)) + 1]
