"""The demo model in the real ComfyUI, with short ways to adapt it and sample from it."""

from contextlib import contextmanager
from importlib import import_module
from itertools import count

import torch

from sba_core.adapter import Adapter, linears_of
from sba_core.file_format import save_adapter
from tests.adapters import literally, random_look, sizes_of, write_lora

FP8 = torch.float8_e4m3fn
PROMPT = "a red heart in the meadow"


class DemoGraph:
    prompt = PROMPT

    def __init__(self, comfy):
        self.comfy, self.numbers = comfy, count()
        self.model, self.clip, self.vae = comfy.LoadSBADemoModel()
        self.linears = linears_of(self.model.model.diffusion_model)
        self.sizes = sizes_of(self.linears)
        self.base = self.sample(self.model)

    def text(self, text, clip=None):
        return self.comfy.CLIPTextEncode(clip=clip or self.clip, text=text)[0]

    def look(self, sets=("attention",), **options):
        return random_look(sizes_of(self.linears, sets), **options)

    def adapter(self, *looks, **options):
        """An adapter of these looks, or of one random one, saved under its `name`."""
        name = f"random{next(self.numbers)}.safetensors"
        adapter = Adapter(looks or (self.look(**options),), name=name)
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

    def draw(self, model, clip, positive, negative="", **settings):
        """Samples two texts, as encoded by this CLIP."""
        return self.sample(model, self.text(positive, clip), self.text(negative, clip), **settings)

    @contextmanager
    def literally(self, adapter, model=None, prompt=PROMPT, **controls):
        """The adapter by plain hooks. t comes from inside the UNet, and c from `prompt`."""
        pooled = self.text(prompt)[0][1]["pooled_output"][0].cpu()
        unet, seen = (model or self.model).model.diffusion_model, {}
        handle = unet.time_embed.register_forward_hook(lambda _, __, t: seen.update(t=t))

        def z_of(name, x):
            return torch.cat([seen["t"][0].cpu(), pooled]).expand(len(x), -1)

        with literally(adapter, linears_of(unet), z_of, **controls):
            yield
        handle.remove()

    def host(self, module):
        return import_module(f"comfy.{module}")


def real_clip():
    """SDXL's own tokenizer and text encoder classes, with small random weights.

    Its outputs have the demo model's widths. ComfyUI must have been imported.
    """
    sdxl_clip = import_module("comfy.sdxl_clip")
    small = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    small |= {"num_hidden_layers": 3}
    target = import_module("comfy.supported_models_base").ClipTarget(
        sdxl_clip.SDXLTokenizer, sdxl_clip.SDXLClipModel
    )
    options = {"clip_l_model_config": small, "clip_g_model_config": small, "dtype": torch.float32}
    clip = import_module("comfy.sd").CLIP(target, model_options=options)
    transformer = clip.cond_stage_model.clip_g.transformer
    transformer.text_projection = type(transformer.text_projection)(32, 1280, bias=False)
    generator = torch.Generator().manual_seed(0)
    for name, module in clip.cond_stage_model.named_modules():
        for weight in module.parameters(recurse=False):
            if weight.ndim > 1:
                weight.data = torch.randn(weight.shape, generator=generator) / 32**0.5
            else:
                weight.data.fill_("norm" in name and weight is module.weight)
    return clip
