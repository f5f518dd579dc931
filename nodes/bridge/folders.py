"""Names in workflows to files. Nothing here leads outside the host's own folders."""

import re
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

import folder_paths

from ...sba_core.adapter import Adapter
from ...sba_core.demo import ADAPTER_FOLDER, LORA_FOLDER
from ...sba_core.errors import SBAError
from ...sba_core.file_format import load_adapter

# What Windows forbids is refused everywhere, so that a shared workflow runs everywhere.
BAD_PART = re.compile(
    r'^$|^[. ]|[. ]$|[<>:"|?*\x00-\x1f]|.{150}|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.I
)

# Nodes that load one file share one adapter, for as long as any of them holds it.
_loaded: WeakValueDictionary[object, Adapter] = WeakValueDictionary()


def register() -> None:
    own = Path(folder_paths.models_dir, "sba")
    with suppress(OSError):  # A read-only install can still load adapters from other folders.
        own.mkdir(parents=True, exist_ok=True)
    folder_paths.add_model_folder_path("sba", str(own))
    folder_paths.add_model_folder_path("sba", str(ADAPTER_FOLDER))
    folder_paths.folder_names_and_paths["sba"][1].add(".safetensors")
    folder_paths.add_model_folder_path("loras", str(LORA_FOLDER))  # for the mix workflow


def stamp(path: Path) -> tuple[object, ...]:
    """Changes whenever the file does."""
    status = path.stat()
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def find(folder: str, name: str) -> Path:
    """Only what the host lists. A linked input gets here without the host's own check."""
    path = name in folder_paths.get_filename_list(folder) and folder_paths.get_full_path(
        folder, name
    )
    if not path:
        raise SBAError(f"{name} is not in models/{folder}.")
    return Path(path)


def adapter_named(name: str) -> Adapter:
    path = find("sba", name)
    key = stamp(path)
    return _loaded.get(key) or _loaded.setdefault(key, load_adapter(path))


def output_stamp(folder: str, name: str | None) -> object:
    """The fingerprint of a node that writes this file. It never repeats while there is none."""
    try:
        return str(stamp(output_path(folder, name or "")))
    except (SBAError, OSError):
        return float("nan")


def output_folder(folder: str) -> Path:
    """`models/<folder>`, unless `extra_model_paths.yaml` puts another first."""
    return Path(folder_paths.get_folder_paths(folder)[0])


def output_path(folder: str, name: str) -> Path:
    parts = name.strip().removesuffix(".safetensors").replace("\\", "/").split("/")
    if any(map(BAD_PART.search, parts)):
        raise SBAError(f"{name!r} is not a plain name inside models/{folder}, such as styles/ink.")
    return output_folder(folder).joinpath(*parts[:-1], f"{parts[-1]}.safetensors")


def input_folders() -> list[str]:
    """The folders in the host's input folder, two levels deep."""

    def below(folder: Path) -> list[Path]:
        return [p for p in folder.glob("*/") if p.is_dir() and not p.name.startswith((".", "__"))]

    root = Path(folder_paths.get_input_directory())
    found = [folder for top in below(root) for folder in (top, *below(top))]
    return sorted(folder.relative_to(root).as_posix() for folder in found)


def input_folder(name: str) -> Path:
    if name not in input_folders():
        raise SBAError(f"{name} is not a folder in ComfyUI's input folder.")
    return Path(folder_paths.get_input_directory(), name)
