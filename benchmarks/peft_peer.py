"""LoRA training as Diffusers with PEFT does it."""

import torch
from peft import LoraConfig

from sba_core.training.batches import Batch
from sba_core.training.host import Denoiser

TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "proj_in", "proj_out"]


class PeftTrainer:
    def __init__(self, denoiser: Denoiser, rank: int, lr: float, checkpointing: bool) -> None:
        self.denoiser, self.dtype = denoiser, denoiser.dtype
        unet: torch.nn.Module = denoiser.unet
        unet.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=TARGETS))  # type: ignore[operator]
        if checkpointing:
            unet.enable_gradient_checkpointing()  # type: ignore[operator]
        self.trained = [p for p in unet.train().parameters() if p.requires_grad]
        for parameter in self.trained:
            parameter.data = parameter.data.float()
        self.optimizer = torch.optim.AdamW(self.trained, lr, (0.9, 0.99), weight_decay=0)

    def step(self, batch: Batch) -> float:
        device = self.denoiser.device
        with torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32):
            loss = batch.to(device).errors(self.denoiser).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()
