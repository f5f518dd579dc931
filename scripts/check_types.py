"""Runs mypy on the source.

The pack's imports are relative to its folder, whose name need not be a module's. So mypy sees a
copy under a valid name, beside the packages that the scripts import by theirs.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .environment import CACHE, ROOT

with tempfile.TemporaryDirectory() as scratch:
    copy = Path(scratch)
    for name in ("pack/nodes", "pack/sba_core", "sba_core", "scripts", "benchmarks"):
        shutil.copytree(ROOT / Path(name).name, copy / name)
    shutil.copy(ROOT / "__init__.py", copy / "pack")
    for script in ("demo", "test"):
        shutil.copy(ROOT / "scripts" / script, copy / "scripts" / f"{script}.py")
    options = "--config-file", ROOT / "pyproject.toml", "--cache-dir", CACHE / "mypy"
    command = [sys.executable, "-m", "mypy", *map(str, options), "pack", "scripts", "benchmarks"]
    sys.exit(subprocess.run(command, cwd=copy, check=False).returncode)
