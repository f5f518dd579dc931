"""What an adapter is, for `sba info` and for the Load node. Metadata may be a stranger's."""

from collections import Counter
from typing import Any

import torch

from ..adapter import Adapter
from ..gates.study import Movement
from ..sdxl import target_set
from ..storage import parse_json

MAX_TEXT = 500


def describe(adapter: Adapter) -> dict[str, Any]:
    """Plain values that JSON can carry."""
    gate, metadata = adapter.gate, adapter.metadata
    ranks = [layer.rank for layer in adapter.layers.values()]
    summary = _json_as(dict, metadata.get("sba.gate_summary"))
    moved = _numbers(summary.get("movement"), 1)
    return {
        "name": adapter.name,
        "family": adapter.family,
        "rank": str(ranks[0]) if len(set(ranks)) == 1 else f"{min(ranks)} to {max(ranks)}",
        "bases": list(adapter.labels),
        "targets": dict(Counter(target_set(name) or "other" for name in adapter.layers)),
        "parameters": sum(tensor.numel() for tensor in adapter.tensors()),
        "activation": adapter.activation,
        "rule": gate.rule,
        "gates": len(gate.bias),
        "model": metadata.get("ss_sd_model_name", "")[:MAX_TEXT],
        "trigger": metadata.get("modelspec.trigger_phrase", "")[:MAX_TEXT],
        "remainders": [str(n)[:MAX_TEXT] for n in _json_as(list, metadata.get("sba.remainders"))],
        "verdict": Movement(*moved).verdict if len(moved) == 2 else "",
        "curve": _curve(adapter, summary),
    }


def as_text(adapter: Adapter) -> str:
    facts = describe(adapter)
    training = _json_as(dict, adapter.metadata.get("sba.training"))
    gates = "one for all layers" if facts["gates"] == 1 else "one for each layer"
    rows = {
        "Family": facts["family"],
        "Rank": facts["rank"],
        "Bases": ", ".join(facts["bases"]),
        "Targets": ", ".join(f"{name} ({n} layers)" for name, n in facts["targets"].items()),
        "Parameters": f"{facts['parameters']:,}",
        "Activation": facts["activation"],
        "Gate": f"{facts['rule']}, {gates}. {facts['verdict']}".strip(),
        "Trigger words": facts["trigger"],
        "Trained on": facts["model"],
        "Training": ", ".join(f"{key}={value}" for key, value in training.items()),
        "Also load as LoRA": ", ".join(facts["remainders"]),
    }
    lines = [adapter.name, *(f"  {key + ':':19}{value}" for key, value in rows.items() if value)]
    # Control characters in a label must not reach the terminal.
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def _curve(adapter: Adapter, summary: dict[str, Any]) -> dict[str, Any] | None:
    """The gate's logits over the schedule, where the file tells them."""
    if adapter.gate.weight is None:
        return {"timesteps": [999, 0], "logits": adapter.gate.bias.tolist() * 2}
    timesteps, logits = _numbers(summary.get("timesteps"), 1), _numbers(summary.get("logits"), 2)
    if logits and len(logits) == len(timesteps) and len(logits[0]) == adapter.num_bases:
        return {"timesteps": timesteps, "logits": logits}
    return None


def _json_as(kind: type, text: str | None) -> Any:
    value = parse_json(text)
    return value if isinstance(value, kind) else kind()


def _numbers(value: Any, dimensions: int) -> list[Any]:
    """`value` if it is a small array of finite numbers, and otherwise nothing."""
    try:
        array = torch.tensor(value, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return []
    sound = array.ndim == dimensions and len(array) <= 1000 and array.isfinite().all()
    return array.tolist() if sound else []
