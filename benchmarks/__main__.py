"""Every benchmark that a GPU changes, in one command: `python -m benchmarks`.

With SBA_REHEARSAL=1 each runs at the least size, which shows in a minute that all of them work.
"""

import runpy
import subprocess
import sys

from .models import REHEARSAL

COMMANDS = (
    "benchmarks.sampling --wide",
    "benchmarks.looks",
    "benchmarks.training",
    "benchmarks.optimizer",
    "benchmarks.waits",
)

for command in COMMANDS:
    arguments = command.split()
    if REHEARSAL:  # in this process, which may hold a pretend card
        sys.argv = arguments
        runpy.run_module(arguments[0], run_name="__main__")
    else:  # each in its own, so that none finds another's memory in use
        subprocess.run([sys.executable, "-m", *arguments], check=True)
