"""Names in workflows to files. Nothing here leads outside the host's own folders."""

import re
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

import folder_paths
import yaml
from comfy.cli_args import args as host_flags

from ...sba_core.adapter import Adapter
from ...sba_core.data.files import stamp as stamp
from ...sba_core.demo import ADAPTER_FOLDER, LORA_FOLDER
from ...sba_core.errors import SBAError
from ...sba_core.file_format import load_adapter

# What Windows forbids is refused everywhere, so that a shared workflow runs everywhere.
BAD_PART = re.compile(
    r'^$|^[. ]|[. ]$|[<>:"|?*\x00-\x1f]|.{150}|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.I
)

# Nodes that load one file share one adapter, for as long as any of them holds it.
_loaded: WeakValueDictionary[object, Adapter] = WeakValueDictionary()
_watched: dict[Path, tuple[object, int]] = {}  # a file's last stamp, and its outside changes


def register() -> None:
    """Makes `models/sba` one of the host's model folders."""
    own = Path(folder_paths.models_dir, "sba")
    with suppress(OSError):  # A read-only install can still load adapters from other folders.
        own.mkdir(parents=True, exist_ok=True)
    folder_paths.add_model_folder_path("sba", str(own), is_default=not _has_other_default())
    folder_paths.add_model_folder_path("sba", str(ADAPTER_FOLDER))
    folder_paths.folder_names_and_paths["sba"][1].add(".safetensors")


def _has_other_default() -> bool:
    """Whether an `extra_model_paths.yaml` has an `sba` folder under `is_default`.

    The host has listed its folders before ours, and has not kept which were marked so.
    """
    files = [Path(folder_paths.__file__).resolve().with_name("extra_model_paths.yaml")]
    for group in host_flags.extra_model_paths_config or []:
        files += map(Path, group)
    for file in filter(Path.is_file, files):
        for section in (yaml.safe_load(file.read_bytes()) or {}).values():
            if section and section.get("is_default") and section.get("sba"):
                return True
    return False


def find(folder: str, name: str) -> Path:
    """A file that the host lists. A linked input gets here without the host's own check."""
    listed = name in folder_paths.get_filename_list(folder)
    path = listed and folder_paths.get_full_path(folder, name)
    if not path:
        raise SBAError(f"{name} is not in models/{folder}.")
    return Path(path)


def lora_names() -> list[str]:
    """The LoRAs that the pack's nodes offer: the user's own, and then the demo's."""
    own = folder_paths.get_filename_list("loras")
    return own + [name for name in _demo_loras() if name not in own]


def find_lora(name: str) -> Path:
    """The file of one of `lora_names`."""
    if name in _demo_loras() and name not in folder_paths.get_filename_list("loras"):
        return LORA_FOLDER / name
    return find("loras", name)


def _demo_loras() -> list[str]:
    return sorted(path.name for path in LORA_FOLDER.glob("*.safetensors"))


def adapter_named(name: str) -> Adapter:
    """The adapter that a name in the Load node's list stands for."""
    path = find("sba", name)
    key = stamp(path)
    return _loaded.get(key) or _loaded.setdefault(key, load_adapter(path))


def output_stamp(folder: str, name: str | None) -> object:
    """The fingerprint of a node that writes this file. It never repeats while there is none."""
    try:
        return str(stamp(output_path(folder, name or "")))
    except (SBAError, OSError):
        return float("nan")


def outside_changes(path: Path) -> int:
    """How often a file was seen to change, come or go, other than by `note_own_change`.

    As a fingerprint, it runs a node again for a deleted file, but not for the one that it wrote.
    """
    now = _stamp_if_any(path)
    seen, changes = _watched.get(path, (now, 0))
    _watched[path] = now, changes + (now != seen)
    return _watched[path][1]


def all_outside_changes() -> int:
    return sum(map(outside_changes, list(_watched)))


def note_own_change(path: Path) -> None:
    _, changes = _watched.get(path, (None, 0))
    _watched[path] = _stamp_if_any(path), changes


def _stamp_if_any(path: Path) -> object:
    return stamp(path) if path.exists() else None


def output_folder(folder: str) -> Path:
    """`models/<folder>`, unless `extra_model_paths.yaml` marks another with `is_default`."""
    return Path(folder_paths.get_folder_paths(folder)[0])


def output_path(folder: str, name: str) -> Path:
    """The file that a node's `name` widget stands for."""
    parts = name.strip().removesuffix(".safetensors").replace("\\", "/").split("/")
    if any(map(BAD_PART.search, parts)):
        raise SBAError(f"{name!r} is not a plain name inside models/{folder}, such as styles/ink.")
    return output_folder(folder).joinpath(*parts[:-1], f"{parts[-1]}.safetensors")
