"""What a LoRA file holds for one layer, in each of the kinds that ComfyUI's Load LoRA applies."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from einops import einsum
from torch import Tensor

from ..adapter import Layer
from ..errors import SBAError
from .names import is_linear_map, kernel_of, kohya_stem, layer_named

Pieces = dict[str, Tensor]
"""One layer's tensors, by the endings of their names in kohya's naming."""

UP, DOWN, MID, ALPHA = "lora_up.weight", "lora_down.weight", "lora_mid.weight", "alpha"
LOHA = frozenset({"hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"})
GLORA = frozenset({"a1.weight", "a2.weight", "b1.weight", "b2.weight"})
BIAS = "diff_b"
OTHER_ENDINGS = {"w_norm": "diff", "b_norm": BIAS, "bias.diff": BIAS}
KEY = re.compile(
    r"(?P<stem>.+?)(?:"
    r"[._](?:lora|lora_linear_layer)[._](?P<side>up|down|A|B)(?:(?:\.[\w-]+)?\.weight)?"
    r"|\.(?P<ending>alpha|lora_mid\.weight|dora_scale|hada_(?:w[12]_[ab]|t[12])"
    r"|lokr_(?:w[12](?:_[ab])?|t2)|[ab][12]\.weight|oft_blocks|rescale|(?:bias\.)?diff|diff_b"
    r"|[wb]_norm|set_weight))"
)

# The piece by which each kind is known. These kinds change a weight according to what it is.
RESHAPING = {
    "dora_scale": "DoRA",
    "oft_blocks": "OFT",
    "a1.weight": "GLoRA",
    "set_weight": "replaced weights",
}
# These add a change that is in proportion to that piece.
ADDING = {
    "diff": "norm or weight differences",
    "lokr_w1": "LoKr",
    "lokr_w1_a": "LoKr",
    "hada_w1_a": "LoHa",
    UP: "LoRA",
    BIAS: "bias differences",
}

# A LoHa of rank r is a LoRA of rank r². Past this, that is nearly as large as the model.
MAX_LOHA_RANK = 256


def split_key(key: str) -> tuple[str, str] | None:
    """The layer's name in the file and the piece's ending, or None if it is no piece of a LoRA."""
    match = KEY.fullmatch(key)
    if not match:
        return None
    if match["side"]:
        return match["stem"], UP if match["side"] in ("up", "B") else DOWN
    return match["stem"], OTHER_ENDINGS.get(match["ending"], match["ending"])


def by_layer(
    tensors: Mapping[str, Tensor], resnets_per_level: int = 2
) -> tuple[dict[str, Pieces], list[str]]:
    """Each layer's pieces under ComfyUI's name, and the tensors that change no layer."""
    layers: dict[str, Pieces] = defaultdict(dict)
    keys = defaultdict(list)
    strays = []
    for key, tensor in tensors.items():
        stem, ending = split_key(key) or ("", "")
        layer = layer_named(stem, resnets_per_level)
        if layer is None:
            strays.append(key)
            continue
        if ending in layers[layer]:
            raise SBAError(f"it holds two LoRAs for the layer {layer}.")
        layers[layer][ending] = tensor
        keys[layer].append(key)
    for layer, pieces in list(layers.items()):
        if kinds_of(pieces):
            _check_whole(layer, pieces)
        else:
            strays += keys[layer]
            del layers[layer]
    return dict(layers), strays


def as_tensors(layers: Mapping[str, Pieces]) -> dict[str, Tensor]:
    """As a LoRA file in kohya's naming holds them."""
    tensors = {}
    for layer, pieces in layers.items():
        stem = kohya_stem(layer)
        for ending, tensor in pieces.items():
            tensors[f"{stem}.{ending}"] = tensor
    return tensors


def kinds_of(*layers: Pieces) -> list[str]:
    """In words, such as `LoKr`. A DoRA is not also counted as the LoRA that it is built on."""
    found = set()
    for pieces in layers:
        kinds = [kind for ending, kind in ADDING.items() if ending in pieces]
        if kinds or pieces.keys() & RESHAPING.keys() - {"dora_scale"}:
            found.update([kind for ending, kind in RESHAPING.items() if ending in pieces] or kinds)
    return sorted(found)


def reshapes(pieces: Pieces) -> bool:
    """Whether its change depends on the weight, and so on what was merged before it."""
    return not pieces.keys().isdisjoint(RESHAPING)


def is_plain_lora(tensors: Mapping[str, Tensor]) -> bool:
    layers, _ = by_layer(tensors)
    return kinds_of(*layers.values()) in ([], ["LoRA"])


def outputs_of(pieces: Pieces) -> int | None:
    """How many outputs its layer has, where the kind shows that."""
    for ending in ("diff", UP, BIAS):
        if ending in pieces:
            return len(pieces[ending])
    if "hada_w1_a" in pieces:
        return pieces["hada_w1_a"].shape[1 if "hada_t1" in pieces else 0]
    return None


def as_layer(name: str, pieces: Pieces) -> Layer | None:
    """The same change to the weight as a look's layer with one basis, if it has that form."""
    endings = pieces.keys() - {ALPHA, BIAS}
    if not is_linear_map(name):
        return None
    if endings - {MID} == {UP, DOWN}:
        down, up = _through(pieces.get(MID), pieces[DOWN]), pieces[UP].flatten(1)
        scale = scale_of(pieces, len(pieces[DOWN]))
    elif endings - {"hada_t1", "hada_t2"} == LOHA and _loha_rank(pieces) <= MAX_LOHA_RANK:
        down, up = _loha_as_lora(pieces)
        scale = scale_of(pieces, len(pieces["hada_w1_b"]))
    else:
        return None
    down = down.reshape(len(down), -1, *kernel_of(name))
    return Layer(down, up, torch.full((1, len(down)), scale))


def scale_of(pieces: Pieces, rank: int) -> float:
    return float(pieces[ALPHA]) / rank if ALPHA in pieces else 1.0


def scaled(pieces: Pieces, factor: float) -> Pieces:
    """Pieces that add `factor` times as much. They must not be of a kind that `reshapes`."""
    if factor == 1:
        return pieces
    return pieces | {ending: pieces[ending].float() * factor for ending in pieces.keys() & ADDING}


def added(layers: Iterable[Pieces]) -> Pieces:
    """The sum of several plain LoRAs and differences for one layer."""
    total: Pieces = {}
    downs, ups = [], []
    for pieces in layers:
        if UP in pieces:
            down = _through(pieces.get(MID), pieces[DOWN])
            downs.append(down.float())
            ups.append(pieces[UP].float() * scale_of(pieces, len(pieces[DOWN])))
        for ending in pieces.keys() & {"diff", BIAS}:
            total[ending] = pieces[ending].float() + total.get(ending, 0)
    if ups:
        total |= {DOWN: torch.cat(downs), UP: torch.cat(ups, 1)}
    return total


def _check_whole(layer: str, pieces: Pieces) -> None:
    needed: set[str] = set()
    for group in ({UP, DOWN}, LOHA, {"hada_t1", "hada_t2"}, GLORA):
        if pieces.keys() & group:
            needed |= group
    if "lokr_w1" in pieces or "lokr_w1_a" in pieces:
        for half in {"lokr_w1", "lokr_w2"} - pieces.keys():
            needed |= {f"{half}_a", f"{half}_b"}
    missing = needed - pieces.keys()
    if missing:
        raise SBAError(f"the layer {layer} lacks its {min(missing)}.")
    if any(pieces[ending].ndim < 2 for ending in needed):
        raise SBAError(f"the layer {layer} has a matrix with too few dimensions.")
    if ALPHA in pieces and pieces[ALPHA].numel() != 1:
        raise SBAError(f"the alpha of {layer} is not a number.")
    if UP in pieces and pieces[UP].shape[1:].numel() != len(pieces.get(MID, pieces[DOWN])):
        raise SBAError(f"the up and down matrices of {layer} don't match.")


def _through(core: Tensor | None, down: Tensor) -> Tensor:
    """One convolution for a 1 × 1 `down` and the `core` that follows it in a Tucker form."""
    if core is None:
        return down
    return einsum(core.float(), down.flatten(1).float(), "r s h w, s c -> r c h w").to(down.dtype)


def _loha_half(pieces: Pieces, half: int) -> tuple[Tensor, Tensor]:
    """A `[r, d_in]` and B `[d_out, r]` of one of the two LoRAs whose product a LoHa is."""
    core, up = pieces.get(f"hada_t{half}"), pieces[f"hada_w{half}_a"].float()
    down = _through(core, pieces[f"hada_w{half}_b"].float()).flatten(1)
    return down, up if core is None else up.T


def _loha_rank(pieces: Pieces) -> int:
    return len(pieces["hada_w1_b"]) * len(pieces["hada_w2_b"])


def _loha_as_lora(pieces: Pieces) -> tuple[Tensor, Tensor]:
    """`(B₁ A₁) ⊙ (B₂ A₂) = B A`, where A has each product of a row of A₁ and a row of A₂."""
    (down_1, up_1), (down_2, up_2) = _loha_half(pieces, 1), _loha_half(pieces, 2)
    down = (down_1[:, None] * down_2).flatten(0, 1)
    up = (up_1[..., None] * up_2[:, None]).flatten(1)
    if pieces["hada_w1_a"].dtype == torch.float32:
        return down, up
    # Products of small numbers can underflow in fp16, so give A and B the same size.
    balance = (up.abs().max().clamp(min=1e-12) / down.abs().max().clamp(min=1e-12)).sqrt()
    return (down * balance).half(), (up / balance).half()
