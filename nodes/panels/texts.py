"""Reads from the graph which prompts an adapter will meet, where the host's own nodes tell."""

from typing import NamedTuple

from ..bridge.prompt_graph import ENCODERS, Prompt, sources, typed_text, users

HEARING = ("LoadSBAAdapter", "ApplySBAAdapter", "MixLoRAsAsSBA", "TrainSBAAdapter")
CLIP_LOADERS = ("CheckpointLoaderSimple", "DualCLIPLoader", "LoadSBADemoModel")
KEEP_WORDS = (
    "ConditioningCombine", "ConditioningConcat", "ConditioningSet", "PairConditioning",
    "ControlNetApply",
)  # fmt: skip


class Texts(NamedTuple):
    positives: list[str | None]  # None for one whose CLIP passes through no SBA node
    negative: str


class _Unknown(Exception):
    """Only a run can tell."""


def texts_for(prompt: Prompt, node_id: str) -> Texts | None:
    """The prompts that will call the looks of this node, or None if only a run can tell."""
    positives: list[str | None] = []
    negatives: list[str | None] = []
    try:
        if "gate_prompt" in sources(prompt, node_id):
            positives = _behind(prompt, node_id, "gate_prompt")[:1]
            return None if None in positives else Texts(positives, "")
        for user in _downstream(prompt, node_id):
            for name in sources(prompt, user):
                if name.startswith(("positive", "cond")):
                    positives += _behind(prompt, user, name)
                elif name.startswith("negative"):
                    negatives += _behind(prompt, user, name)
    except (_Unknown, RecursionError):
        return None
    return Texts(positives, ", ".join(filter(None, negatives))) if positives else None


def _downstream(prompt: Prompt, node_id: str) -> list[str]:
    """The nodes that this one's first output, a model or hooks, reaches."""
    found = users(prompt, node_id)
    for user in found:  # which grows
        for later in users(prompt, user):
            names = [name for name, source in sources(prompt, later).items() if source == user]
            if later not in found and any(name.startswith(("model", "hooks")) for name in names):
                found.append(later)
    return found


def _behind(prompt: Prompt, node_id: str, name: str) -> list[str | None]:
    """The texts in the conditioning that comes to this input."""
    source, output = prompt[node_id]["inputs"][name]
    kind = prompt[source]["class_type"]
    if kind == "ConditioningZeroOut":
        return [None]
    if kind in ENCODERS:
        text = typed_text(prompt, source)
        if text is None:
            raise _Unknown
        return [text if name == "gate_prompt" or _is_heard(prompt, source) else None]
    if not kind.startswith(KEEP_WORDS):
        raise _Unknown
    found = []
    for earlier in sources(prompt, source):
        if earlier.startswith(("cond", "negative" if output else "positive")):
            found += _behind(prompt, source, earlier)
    return found


def _is_heard(prompt: Prompt, node_id: str) -> bool:
    kind = prompt[node_id]["class_type"]
    if kind in HEARING or kind in CLIP_LOADERS:
        return kind in HEARING
    earlier = sources(prompt, node_id).get("clip")
    if earlier is None:
        raise _Unknown
    return _is_heard(prompt, earlier)
