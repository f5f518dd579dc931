"""Fits a linear gate to wanted shares."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..adapter import Gate
from ..formula import Rule


def fit_gate(z: Tensor, wanted: Tensor, rule: Rule, decay: float = 1e-4) -> Gate:
    """A shared gate whose shares for z `[n, d_z]` come close to `wanted` `[n, K]`.

    It minimises cross-entropy with weight decay. Least squares on the logits fits as well, but
    leans on tiny directions of z, which fp8 weights or a merged LoRA then disturb.
    """
    with torch.inference_mode(False), torch.enable_grad():
        z, wanted = z.double().clone(), wanted.double().clone()
        center = z.mean(0)
        spread = (z - center).norm(dim=1).square().mean().sqrt().clamp(min=1e-6)
        u = (z - center) / spread
        weight = u.new_zeros(wanted.shape[1], z.shape[1], requires_grad=True)
        bias = u.new_zeros(wanted.shape[1], requires_grad=True)
        optimizer = torch.optim.LBFGS(
            [weight, bias], max_iter=200, history_size=20, line_search_fn="strong_wolfe"
        )

        def objective() -> Tensor:
            optimizer.zero_grad()
            logits = F.linear(u, weight, bias)
            if rule == "softmax":
                misfit = F.cross_entropy(logits, wanted)
            else:
                misfit = F.binary_cross_entropy_with_logits(logits, wanted) * wanted.shape[1]
            loss = misfit + decay * weight.square().sum()
            loss.backward()
            return loss

        optimizer.step(objective)
        raw = weight.detach() / spread
        return Gate((bias.detach() - raw @ center).float()[None], raw.float()[None], rule=rule)
