"""Mixes on the demo model with a real CLIP, and the host's own Load LoRA to compare them with."""

from safetensors.torch import save_file

from tests.graph import PROMPT, real_clip
from tests.loras import text_tensors, unet_tensors


class Mixer:
    """A *pair* is a model and a CLIP."""

    def __init__(self, demo):
        self.demo, self.comfy = demo, demo.comfy
        self.plain = demo.model, real_clip()
        self.folder = demo.comfy.base / "models" / "loras"

    def file(self, tensors):
        name = f"file{next(self.demo.numbers)}.safetensors"
        save_file(tensors, self.folder / name)
        return name

    def whole(self, kind="lora"):
        """A file of this kind on the UNet's layers of each shape, and on the text encoders."""
        return self.file(unet_tensors(self.demo.linears, kind) | text_tensors(kind))

    def loaded(self, name, strength=1.0, clip_strength=None, on=None):
        """The pair from Load LoRA."""
        model, clip = on or self.plain
        clip_strength = strength if clip_strength is None else clip_strength
        return self.comfy.LoraLoader(
            model=model,
            clip=clip,
            lora_name=name,
            strength_model=strength,
            strength_clip=clip_strength,
        )

    def mix(self, *entries):
        """The pair and the adapter. An entry is a LoRA's name, or an entry node's values."""
        chain = ()
        for entry in entries:
            values = {"lora_name": entry} if isinstance(entry, str) else entry
            node = self.comfy.SBAMixEntry if "lora_name" in values else self.comfy.SBAMixAdapter
            (chain,) = node(loras=chain, **values)
        model, clip = self.plain
        model, clip, adapter = self.comfy.MixLoRAsAsSBA(model=model, clip=clip, loras=chain)
        return (model, clip), adapter

    def applied(self, adapter, on=None, **values):
        model, clip = on or self.plain
        return self.comfy.ApplySBAAdapter(model=model, clip=clip, adapter=adapter, **values)

    def draw(self, pair=None, prompt=PROMPT, negative="blurry", **settings):
        settings = {"steps": 1, "cfg": 7.0} | settings
        return self.demo.draw(*(pair or self.plain), prompt, negative, **settings)
