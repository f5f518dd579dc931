"""Reads from the graph which prompts an adapter will meet, where the host's own nodes tell."""

from typing import NamedTuple

from ..bridge.graph import ENCODERS, Graph, OnlyARunCanTell, sources, typed_text, users

HEARING = ("LoadSBAAdapter", "ApplySBAAdapter", "MixLoRAsAsSBA", "TrainSBAAdapter")
CLIP_LOADERS = ("CheckpointLoaderSimple", "DualCLIPLoader", "LoadSBADemoModel")
KEEP_WORDS = (
    "ConditioningCombine", "ConditioningConcat", "ConditioningSet", "PairConditioning",
    "ControlNetApply",
)  # fmt: skip


class Texts(NamedTuple):
    positives: list[str | None]  # None for one whose CLIP passes through no SBA node
    negative: str


def texts_for(graph: Graph, node_id: str) -> Texts | None:
    """The prompts that will call the looks of this node, or None if only a run can tell."""
    positives: list[str | None] = []
    negatives: list[str | None] = []
    try:
        if "gate_prompt" in sources(graph, node_id):
            positives = _behind(graph, node_id, "gate_prompt")[:1]
            return None if None in positives else Texts(positives, "")
        for user in _downstream(graph, node_id):
            for name in sources(graph, user):
                if name.startswith(("positive", "cond")):
                    positives += _behind(graph, user, name)
                elif name.startswith("negative"):
                    negatives += _behind(graph, user, name)
    except (OnlyARunCanTell, RecursionError):
        return None
    return Texts(positives, ", ".join(filter(None, negatives))) if positives else None


def _downstream(graph: Graph, node_id: str) -> list[str]:
    """The nodes that this one's first output, a model or hooks, reaches."""
    found = users(graph, node_id)
    for user in found:  # which grows
        for later in users(graph, user):
            names = [name for name, source in sources(graph, later).items() if source == user]
            if later not in found and any(name.startswith(("model", "hooks")) for name in names):
                found.append(later)
    return found


def _behind(graph: Graph, node_id: str, name: str) -> list[str | None]:
    """The texts in the conditioning that comes to this input."""
    source, output = graph[node_id]["inputs"][name]
    kind = graph[source]["class_type"]
    if kind == "ConditioningZeroOut":
        return [None]
    if kind in ENCODERS:
        text = typed_text(graph, source)
        if text is None:
            raise OnlyARunCanTell
        return [text if name == "gate_prompt" or _is_heard(graph, source) else None]
    if not kind.startswith(KEEP_WORDS):
        raise OnlyARunCanTell
    found = []
    for earlier in sources(graph, source):
        if earlier.startswith(("cond", "negative" if output else "positive")):
            found += _behind(graph, source, earlier)
    return found


def _is_heard(graph: Graph, node_id: str) -> bool:
    kind = graph[node_id]["class_type"]
    if kind in HEARING or kind in CLIP_LOADERS:
        return kind in HEARING
    earlier = sources(graph, node_id).get("clip")
    if earlier is None:
        raise OnlyARunCanTell
    return _is_heard(graph, earlier)
