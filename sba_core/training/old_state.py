"""Reads the training state that release 0.1.0 stored."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..adapter import Layer
from ..sdxl import target_set
from .optimizer import bases_pace
from .parameters import Parameters

MERGED_PROJECTIONS = "merged_projections"  # a key that `old_run` adds to such a state


def trained_layers(names: Iterable[str], merged_projections: bool) -> list[str]:
    """Those of a look's layers that 0.1.0 trained. It merged a LoRA's others into the model.

    They were all outside the target sets, and projections that the LoRA held as convolutions.
    """
    merged = (".proj_in", ".proj_out") if merged_projections else ()
    return [name for name in names if target_set(name) and not name.endswith(merged)]


def is_old(state: dict[str, Tensor]) -> bool:
    return "weights" in state


def migrated(state: dict[str, Tensor], parameters: Parameters) -> dict[str, Tensor]:
    """`state` with its values and Adam's moments under today's names and in today's layout."""
    try:
        return state | _relaid(state, parameters)
    except KeyError as error:
        raise ValueError(f"it has no {error.args[0]}") from None
    except RuntimeError:
        raise ValueError("its weights are of another size than this run's") from None


def _relaid(state: dict[str, Tensor], parameters: Parameters) -> dict[str, Tensor]:
    values = parameters.values.detach().to("cpu", copy=True)
    names = trained_layers(parameters.start.layers, MERGED_PROJECTIONS in state)
    parameters.fill(values, _layers(state["weights"], names, parameters, 1), state["gate"])
    new = {"values": values}
    for name, old_name, power in (("momentum", "exp_avg", -1), ("variance", "exp_avg_sq", -2)):
        new[name] = torch.zeros_like(values)
        if "adam.0.step" in state:  # It is absent until a step has been taken.
            layers = _layers(state[f"adam.0.{old_name}"], names, parameters, power)
            parameters.fill(new[name], layers, state[f"adam.1.{old_name}"])
    return new


def _layers(flat: Tensor, names: list[str], parameters: Parameters, power: int) -> dict[str, Layer]:
    """`flat` holds every A, then every B, then all bases, each with the layers sorted by rank.

    The bases were held divided by their pace, so they are multiplied by it to this `power`.
    """
    start = parameters.start
    names = sorted(names, key=lambda name: start.layers[name].rank)

    sizes = [start.layers[name].down.numel() for name in names]
    sizes += [start.layers[name].up.numel() for name in names]
    *factors, all_bases = flat.split([*sizes, len(flat) - sum(sizes)])

    layers = {}
    for i, name in enumerate(names):
        layer = start.layers[name]
        size = layer.bases.numel()
        pace = bases_pace(layer.rank) if start.gate.shared else 1
        layers[name] = Layer(factors[i], factors[len(names) + i], all_bases[:size] * pace**power)
        last_of_its_rank = i + 1 == len(names) or start.layers[names[i + 1]].rank != layer.rank
        if last_of_its_rank or not parameters.shared_bases:
            all_bases = all_bases[size:]
    if len(all_bases):
        raise RuntimeError("values are left over")
    return layers
