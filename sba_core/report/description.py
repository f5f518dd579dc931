"""What an adapter is, for `sba info` and for the nodes.

It needs only the file's header, whose metadata may be a stranger's.
"""

from collections import Counter
from dataclasses import astuple
from typing import Any

import torch

from .. import metadata as keys
from ..adapter import Adapter, Look
from ..errors import printable
from ..gates.study import Movement, unused_bases
from ..lora.host_parts import merged_kinds, sides_of
from ..sdxl import block_of, target_set
from ..storage import parse_json

MAX_TEXT = 500  # characters that are shown of any one value
MAX_JSON = 100_000  # characters of a value that is parsed
MAX_ITEMS = 64


def describe(adapter: Adapter) -> dict[str, Any]:
    """Plain values that JSON can carry."""
    metadata = adapter.metadata
    layers = {name for look in adapter.looks for name in look.layers}
    remainders = _json_as(list, metadata.get(keys.V1_REMAINDERS))[:MAX_ITEMS]
    return {
        "name": adapter.name,
        "family": adapter.family,
        "model": metadata.get(keys.MODEL_NAME, "")[:MAX_TEXT],
        "trigger": adapter.trigger[:MAX_TEXT],
        "parameters": sum(tensor.numel() for tensor in adapter.tensors()),
        "targets": dict(Counter(target_set(name) or "other" for name in sorted(layers))),
        "blocks": sorted({block_of(name)[:MAX_TEXT] for name in layers})[:MAX_ITEMS],
        "remainders": [str(name)[:MAX_TEXT] for name in remainders],
        "sliders": list(adapter.slider_names),
        "looks": [_describe_look(look) for look in adapter.looks],
    }


def as_text(adapter: Adapter) -> str:
    facts = describe(adapter)
    targets = [f"{name} ({count} layers)" for name, count in facts["targets"].items()]
    lines = [adapter.name]
    lines += _table({
        "Family": facts["family"],
        "Targets": ", ".join(targets),
        "Parameters": f"{facts['parameters']:,}",
        "Trigger words": facts["trigger"],
        "Trained on": facts["model"],
        "Also load as LoRA": ", ".join(facts["remainders"]),
    })  # fmt: skip
    for number, look in enumerate(adapter.looks, 1):
        lines.append(f"Look {number}: {look.name}")
        lines += _table(_rows_of(look))
    return printable("\n".join(" ".join(line.splitlines()) for line in lines))


def _describe_look(look: Look) -> dict[str, Any]:
    ranks = sorted({layer.rank for layer in look.layers.values()})
    summary = _json_as(dict, look.metadata.get(keys.GATE_SUMMARY))
    moved = _numbers(summary.get("movement"), 1)
    curve = _curve(look, summary)
    return {
        "name": look.name,
        "words": look.words,
        "window": list(astuple(look.window)),
        "bases": list(look.basis_labels),
        "rule": look.gate.rule,
        "rank": f"{ranks[0]} to {ranks[-1]}" if len(ranks) > 1 else "".join(map(str, ranks)),
        "verdict": Movement(*moved).verdict if len(moved) == 2 and look.gated else "",
        "curve": curve,
        "unused": unused_bases(curve["logits"], look.gate.rule) if curve else [],
        "host_part": look.host_part is not None,
    }


def _rows_of(look: Look) -> dict[str, str]:
    facts = _describe_look(look)
    training = _json_as(dict, look.metadata.get(keys.TRAINING))
    settings = [f"{key}={value}"[:MAX_TEXT] for key, value in training.items()]
    gates = "one for all layers" if look.gate.shared else "one for each layer"
    window = look.window
    return {
        "Called by": look.words or "any prompt",
        "Schedule": "" if window.whole else f"{window.start:.0%} to {window.end:.0%}",
        "Rank": facts["rank"],
        "Bases": ", ".join(facts["bases"]),
        "Activation": look.activation,
        "Gate": f"{look.gate.rule}, {gates}. {facts['verdict']}".strip() if look.gated else "",
        "Other parts": _other_parts(look),
        "Training": ", ".join(settings[:MAX_ITEMS]),
    }


def _other_parts(look: Look) -> str:
    """What a LoRA had beside the layers that run unmerged."""
    parts = ["text encoders"] if sides_of(look).text else []
    if sides_of(look).unet:
        parts.append(f"{merged_kinds(look)}, merged into the weights")
    return "; ".join(parts)


def _table(rows: dict[str, str]) -> list[str]:
    return [f"  {key + ':':19}{value}" for key, value in rows.items() if value]


def _curve(look: Look, summary: dict[str, Any]) -> dict[str, Any] | None:
    """The gate's logits over the schedule, where the file tells them."""
    if not look.gated:
        return {"timesteps": [999, 0], "logits": [[0.0], [0.0]]}
    timesteps, logits = _numbers(summary.get("timesteps"), 1), _numbers(summary.get("logits"), 2)
    if logits and len(logits) == len(timesteps) and len(logits[0]) == look.num_bases:
        return {"timesteps": timesteps, "logits": logits}
    return None


def _json_as(kind: type, text: str | None) -> Any:
    value = parse_json((text or "")[:MAX_JSON])
    return value if isinstance(value, kind) else kind()


def _numbers(value: Any, dimensions: int) -> list[Any]:
    """`value` if it is a small array of finite numbers, and otherwise nothing."""
    try:
        array = torch.tensor(value, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return []
    sound = array.ndim == dimensions and len(array) <= 1000 and array.isfinite().all()
    return array.tolist() if sound else []
