"""What nodes had to say in a run, kept so that a page can ask for it at any time.

The host's own `ui` results are lost on undo and reload, go to whichever tab is open, and skip
most cached nodes. So each result is kept here under its node's signature, as the host's cache
keeps outputs: whenever the host takes a node from its cache, the result that goes with it is found.
"""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from comfy_execution.utils import get_executing_context
from server import PromptServer

from .graph import Graph, signatures

MAX_KEPT = 1024


@dataclass
class _Said:
    """What one node said when it last ran, by the signature of the node that it is about."""

    prompt_id: str
    about: dict[str, dict[str, Any]] = field(default_factory=dict)


_kept: OrderedDict[str, _Said] = OrderedDict()
_lock = threading.Lock()  # Nodes write from the host's worker thread, and routes read.


def text(lines: Sequence[str]) -> dict[str, Any]:
    """Shows lines on the running node, and returns them as its `ui` result."""
    keep("text", list(lines))
    return {"sba_text": list(lines)}


def training(state: dict[str, Any]) -> dict[str, Any]:
    """Shows `{status, total, loss, held_out, gate}` on the running node; also a `ui` result."""
    keep("training", dict(state))
    return {"sba_training": [state]}


def keep(kind: str, value: object, node_id: str | None = None) -> None:
    """Keeps a result about `node_id`, or the running node. Scripts use nodes with no server."""
    server, context = getattr(PromptServer, "instance", None), get_executing_context()
    if server is None or context is None:
        return
    for _, prompt_id, graph, *_ in server.prompt_queue.get_current_queue_volatile()[0]:
        signed = signatures(graph)
        speaker, subject = signed.get(context.node_id), signed.get(node_id or context.node_id)
        if prompt_id != context.prompt_id or not speaker or not subject:
            continue
        with _lock:
            said = _kept.pop(speaker, None)
            if said is None or said.prompt_id != prompt_id:
                said = _Said(prompt_id)
            said.about.setdefault(subject, {})[kind] = value
            _kept[speaker] = said
            if len(_kept) > MAX_KEPT:
                _kept.popitem(last=False)
        server.send_sync("sba.changed", {})


class Failure(NamedTuple):
    message: str
    ours: bool = False  # raised by the pack, though perhaps inside another's node


@dataclass(frozen=True)
class Execution:
    """One run of a workflow. `results` has, for each node, each kind's values."""

    graph: Graph = field(default_factory=dict)
    results: dict[str, dict[str, list[Any]]] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)


def refused(node_errors: dict[str, Any]) -> Execution:
    """A run that the host would not queue, from its answer."""
    failures = {}
    for node_id, node in node_errors.items():
        causes = [f"{error['message']}: {error['details']}" for error in node["errors"]]
        failures[node_id] = Failure("\n".join(causes))
    return Execution(failures=failures)


def latest(workflow_id: str | None) -> Execution:
    """The workflow's run in progress, or else its last in the host's history."""
    queue = PromptServer.instance.prompt_queue
    running = [{"prompt": item} for item in queue.get_current_queue_volatile()[0]]
    for entry in reversed([*queue.get_history().values(), *running]):
        _, prompt_id, graph, extra, *_ = entry["prompt"]
        if workflow_id and _workflow_id(extra) == workflow_id:
            messages = dict((entry.get("status") or {}).get("messages", []))
            # The host tells which nodes were cached only once the run has ended.
            cached = messages.get("execution_cached", {}).get("nodes", graph)
            failures = {}
            error = messages.get("execution_error")
            if error:
                ours = "sba_core" in error["exception_type"]
                failures[error["node_id"]] = Failure(error["exception_message"], ours)
            return Execution(graph, _results(prompt_id, graph, cached), failures)
    return Execution()


def _workflow_id(extra: dict[str, Any]) -> object:
    try:
        return extra["extra_pnginfo"]["workflow"]["id"]
    except (KeyError, TypeError):  # A prompt from the API needs no workflow.
        return None


def _results(prompt_id: str, graph: Graph, cached: Any) -> dict[str, dict[str, list[Any]]]:
    signed = signatures(graph)
    by_subject: dict[str, dict[str, list[Any]]] = {}
    with _lock:
        for node_id, signature in signed.items():
            said = _kept.get(signature)
            if said is None or (said.prompt_id != prompt_id and node_id not in cached):
                continue
            _kept.move_to_end(signature)
            for subject, kinds in said.about.items():
                for kind, value in kinds.items():
                    by_subject.setdefault(subject, {}).setdefault(kind, []).append(value)
    return {node_id: by_subject.get(signature, {}) for node_id, signature in signed.items()}
