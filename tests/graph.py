"""The demo model in the real ComfyUI, with short ways to adapt it and sample from it."""

from contextlib import contextmanager
from importlib import import_module
from itertools import count

import torch

from sba_core.adapter import linears_of
from sba_core.file_format import save_adapter
from tests.adapters import literally, random_adapter, sizes_of, write_lora

FP8 = torch.float8_e4m3fn
PROMPT = "a red heart in the meadow"


class DemoGraph:
    def __init__(self, comfy):
        self.comfy, self.numbers = comfy, count()
        self.model, self.clip, self.vae = comfy.LoadSBADemoModel()
        self.linears = linears_of(self.model.model.diffusion_model)
        self.sizes = sizes_of(self.linears)
        self.base = self.sample(self.model)

    def text(self, text):
        return self.comfy.CLIPTextEncode(clip=self.clip, text=text)[0]

    def adapter(self, sets=("attention",), **options):
        """A random adapter, saved under its `name`."""
        name = f"random{next(self.numbers)}.safetensors"
        adapter = random_adapter(sizes_of(self.linears, sets), name=name, **options)
        save_adapter(adapter, self.comfy.base / "models" / "sba" / name)
        return adapter

    def lora(self, sizes=None, **options):
        path = self.comfy.base / "models" / "loras" / f"lora{next(self.numbers)}.safetensors"
        return write_lora(path, sizes or self.sizes, **options)

    def load(self, adapter, model=None, **values):
        name = getattr(adapter, "name", adapter)
        return self.comfy.LoadSBAAdapter(model=model or self.model, adapter_name=name, **values)[0]

    def stored_as(self, form):
        """A second copy of the model: in fp32, in fp8, or quantised with scales."""
        module = self.comfy.pack("nodes.bridge.demo_model")
        config = module.DemoConfig(module.UNET_CONFIG)
        config.set_inference_dtype(FP8 if form == "fp8" else torch.float32, torch.float32)
        weights = dict(self.model.model.diffusion_model.state_dict())
        if form == "quantised":
            config.quant_config = {"mixed_ops": True}
            mark = torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8)
            for name in self.sizes:
                scale = weights[f"{name}.weight"].abs().max() / 400
                weights[f"{name}.weight"] = (weights[f"{name}.weight"] / scale).to(FP8)
                weights |= {f"{name}.weight_scale": scale, f"{name}.comfy_quant": mark}
        inner = config.get_model({"v_pred": None})
        inner.diffusion_model.load_state_dict(weights)
        return type(self.model)(inner, self.model.load_device, self.model.offload_device)

    def sample(self, model, positive=None, negative=None, side=64, batch=1, **settings):
        (latent,) = self.comfy.EmptyLatentImage(width=side, height=side, batch_size=batch)
        prompts = {"positive": positive or self.text(PROMPT), "negative": negative or self.text("")}
        settings = {"steps": 3, "cfg": 2.0} | settings
        return self.comfy.KSampler(model=model, latent_image=latent, **prompts, **settings)[0][
            "samples"
        ]

    @contextmanager
    def literally(self, adapter, model=None, rows=lambda name, x, z: z, **controls):
        """The adapter by plain hooks, with z taken from inside the UNet."""
        unet, seen = (model or self.model).model.diffusion_model, {}
        handles = [
            unet.time_embed.register_forward_hook(lambda _, __, t: seen.update(t=t)),
            unet.label_emb.register_forward_hook(lambda _, y, __: seen.update(c=y[0][:, :1280])),
        ]

        def z_of(name, x):
            return rows(name, x, torch.cat([seen["t"], seen["c"]], 1))

        with literally(adapter, linears_of(unet), z_of, **controls):
            yield
        for handle in handles:
            handle.remove()

    def host(self, module):
        return import_module(f"comfy.{module}")
