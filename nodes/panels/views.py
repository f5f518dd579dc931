"""What each of the pack's nodes shows, given the graph as it is now and the workflow's last run.

Beside `class_type` and `inputs`, each node of the graph has `off` if it is muted or bypassed,
its `memory` of looks, and the numbers of the sliders that were just `moved`.
"""

from collections import defaultdict
from contextlib import suppress
from typing import Any

from ...sba_core.errors import SBAError
from ..bridge.graph import Graph, ancestors, sources, users
from ..bridge.inputs import SLIDERS
from ..bridge.results import Execution
from .elements import Element, line, plot
from .forecast import forecast
from .looks import LooksView, last_calls, last_reason, reports_on

SIDES = {"input_blocks": "down", "middle_block": "middle", "output_blocks": "up"}


def views(graph: Graph, execution: Execution) -> dict[str, Element]:
    """A view has `lines`, and may have `widgets`, `buttons`, `looks`, a `plot` and `edits`."""
    found = {}
    for node_id, node in graph.items():
        if "SBA" not in node["class_type"]:
            continue
        # An id is used again when a node is replaced.
        ran = execution.graph.get(node_id, node)["class_type"] == node["class_type"]
        its_execution = execution if ran else Execution()
        view = _own_view(graph, node_id, its_execution)
        said = _results_view(graph, node_id, its_execution)
        errors = _errors(node_id, its_execution, view["lines"])
        found[node_id] = said | view | {"lines": [*errors, *said["lines"], *view["lines"]]}
    return found


def _own_view(graph: Graph, node_id: str, execution: Execution) -> Element:
    kind = graph[node_id]["class_type"]
    if _has_sliders(graph, node_id):
        return _with_sliders(graph, node_id, execution)
    if kind == "MixLoRAsAsSBA":
        return _mix(graph, node_id, execution)
    if kind == "SBABlockWeights":
        return _block_weights(graph, node_id)
    return {"lines": []}


def _with_sliders(graph: Graph, node_id: str, execution: Execution) -> Element:
    inputs = graph[node_id]["inputs"]
    reports = execution.results.get(node_id, {}).get("sampling")
    try:
        facts = forecast(graph, node_id)
        if facts is None and reports and _fed_alike(graph, execution.graph, node_id):
            facts = reports[-1]["facts"]
        if facts:
            return LooksView(graph, node_id, facts, execution).view()
        fed = inputs.keys() & {"adapter", "adapter_name"}
        said = line("Run once to see its looks." if fed else "Connect an adapter.", "quiet")
    except (SBAError, OSError) as error:
        said = line(str(error), "error")
    # Until the looks are known, any control that has been changed may be acting.
    widgets = {name: {"hidden": inputs.get(name) == 1} for name in SLIDERS}
    widgets["always_on"] = {"hidden": not inputs.get("always_on")}
    return {"widgets": widgets, "lines": [said]}


def _fed_alike(now: Graph, then: Graph, node_id: str) -> bool:
    one, other = sources(now, node_id), sources(then, node_id)
    return all(one.get(name) == other.get(name) for name in ("adapter", "adapter_name"))


def _mix(graph: Graph, node_id: str, execution: Execution) -> Element:
    """It has a report of its own when it feeds a sampler with no Apply node between."""
    with suppress(SBAError, OSError):  # The run will say what is wrong with an entry.
        facts = forecast(graph, node_id)
        reports = reports_on(execution, node_id, facts) if facts else []
        if facts and reports:
            lines = last_calls(reports)
            for i, look in enumerate(facts["looks"]):
                lines.append(line(f"{look['name']}. {last_reason(reports, i)}", "quiet"))
            return {"lines": lines}
    return {"lines": []}


def _block_weights(graph: Graph, node_id: str) -> Element:
    """Hides the controls of blocks in which no connected adapter has a layer."""
    acting = _acting_blocks(graph, node_id)
    widgets = {}
    for name in graph[node_id]["inputs"]:
        widgets[name] = {"hidden": bool(acting) and name not in acting}
    text = "Only the blocks in which the adapter has layers are shown."
    return {"widgets": widgets, "lines": [line(text, "quiet")] if acting else []}


def _acting_blocks(graph: Graph, node_id: str) -> set[str]:
    """The names of the controls that act on some adapter. Empty if any adapter is unknown."""
    acting = set()
    for user in users(graph, node_id):
        try:
            facts = forecast(graph, user)
        except (SBAError, OSError):
            return set()
        if not facts or not facts["blocks"]:
            return set()
        for block in facts["blocks"]:
            acting |= {block.replace(".", "_"), SIDES.get(block.partition(".")[0], "")}
    return acting


def _results_view(graph: Graph, node_id: str, execution: Execution) -> Element:
    """What the node itself said in the last run."""
    said = defaultdict(list, execution.results.get(node_id, {}))
    view: Element = {}
    texts = said["text"][-1] if said["text"] else []
    if said["training"]:
        state = said["training"][-1]
        texts = [state["status"], state.get("gate"), *texts]
        view["plot"] = _loss_plot(state)
    lines = [line(text) for text in texts if text]
    if lines and _changed(graph, execution.graph, node_id):
        lines = [line(text, "quiet") for text in ("Before the last change:", *texts) if text]
    return view | {"lines": lines}


def _changed(now: Graph, then: Graph, node_id: str) -> bool:
    """Whether this node, or one of the pack's that feeds it, has changed since the run."""
    for current in (node_id, *ancestors(now, node_id)):
        if current not in then:
            return True
        for name, value in now[current]["inputs"].items():
            before = then[current]["inputs"].get(name)
            # A Primitive node is a link in a run's graph, and only its value in the page's.
            primitive = isinstance(before, list) and not isinstance(value, list)
            if before != value and not primitive and "SBA" in now[current]["class_type"]:
                return True
    return False


def _loss_plot(state: dict[str, Any]) -> Element | None:
    total = max(1, state["total"])
    curves = []
    for kind in ("loss", "held_out"):
        curves.append([(step / total, value) for step, value in state[kind]])
    return plot(curves, ("0", str(total)), keys=("loss", "held out"))


def _errors(node_id: str, execution: Execution, shown: list[Element]) -> list[Element]:
    """A failure's cause. One that an adapter raised in a sampler shows on the adapter's node."""
    lines = []
    graph = execution.graph
    for failed, failure in execution.failures.items():
        here = failed == node_id
        if failure.ours and "SBA" not in graph[failed]["class_type"]:
            here = node_id in ancestors(graph, failed) and _has_sliders(graph, node_id)
        if here and line(failure.message, "error") not in shown:
            lines.append(line(f"The last run stopped. {failure.message}", "error"))
    return lines


def _has_sliders(graph: Graph, node_id: str) -> bool:
    return SLIDERS[0] in graph[node_id]["inputs"]
