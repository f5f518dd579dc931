"""Finds the stopped run that a job goes on with, or says why it can't."""

from pathlib import Path

from .. import metadata as keys
from ..errors import SBAError
from ..storage import parse_json, read_header, read_tensors
from . import old_run
from .job import IfExists, Job, Spell
from .output import run_of
from .state import VERSION, State, parse_state, state_path


class CantResume(SBAError):
    """The state under the output's name is another run's, or is damaged."""

    def __init__(self, job: Job, *causes: str, damaged: bool = False) -> None:
        self.cause = "; ".join(causes)
        undo = "" if damaged else "Put that back to go on. "
        keep = (
            f", and set {job.spell('start_from')} to {job.output.name} to keep what it has learnt"
        )
        super().__init__(
            f"The run of {job.output.name} can't be resumed, as {self.cause}. {undo}"
            f"For a new run, choose another name or run with {job.spell('overwrite')}"
            f"{keep if job.output.exists() else ''}."
        )


def damaged(job: Job, error: Exception) -> CantResume:
    return CantResume(job, f"{state_path(job.output).name} is damaged: {error}", damaged=True)


def check_name(output: Path, if_exists: IfExists, spell: Spell) -> None:
    """Refuses an output that a run may not take."""
    if output.suffix != ".safetensors":
        raise SBAError(f"{output.name} must end in .safetensors.")
    if output.is_dir():
        raise SBAError(f"{output.name} is a folder. Choose another name.")
    has_run = state_path(output).exists()
    if if_exists == "stop" and has_run:
        raise SBAError(
            f"{output.name} has a run already. Go on with {spell('resume')}, start again with "
            f"{spell('overwrite')}, or choose another name."
        )
    if if_exists != "overwrite" and output.exists() and not has_run:
        raise _name_taken(output, spell)


def stopped_run(job: Job) -> State | None:
    """The state to go on from. Overwrite goes on too, but only with a run that didn't finish."""
    path = state_path(job.output)
    if not path.exists():
        return None
    state = _read(job)
    record = state.record
    if job.if_exists == "overwrite":
        record.overwrites = True
        return None if record.finished else state
    may_replace = record.overwrites and not record.finished
    if job.output.exists() and run_of(job.output) != record.id and not may_replace:
        raise _name_taken(job.output, job.spell)  # by another adapter, since the run stopped
    return state


def _read(job: Job) -> State:
    path = state_path(job.output)
    try:
        version = read_header(path)[1].get(keys.STATE_VERSION, "")
    except SBAError:
        raise damaged(job, ValueError("it can't be read whole")) from None
    if version not in ("1", VERSION):
        cause = f"{path.name} has version {version[:20]!r}, and this release reads up to {VERSION}"
        raise CantResume(job, cause, damaged=True)
    tensors, metadata = read_tensors(path)
    try:
        if version == "1":
            return old_run.migrated(tensors, parse_json(metadata.get(keys.RUN)), job)
        return parse_state(tensors, metadata)
    except ValueError as error:
        raise damaged(job, error) from None


def _name_taken(output: Path, spell: Spell) -> SBAError:
    return SBAError(
        f"{output.name} exists already. Choose another name, or run with {spell('overwrite')}, "
        "which keeps it among the saves."
    )
