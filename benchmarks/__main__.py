"""Every benchmark that a GPU changes, in one command: `python -m benchmarks`."""

import subprocess
import sys

for benchmark in ("sampling --wide", "training", "waits"):
    subprocess.run([sys.executable, "-m", *f"benchmarks.{benchmark}".split()], check=True)
