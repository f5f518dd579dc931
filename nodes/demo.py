"""The node that gives the demo model."""

from comfy_api.latest import io

from .bridge import inputs
from .bridge.demo_model import DemoVAE, load_demo_clip, load_demo_unet


class LoadSBADemoModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LoadSBADemoModel",
            display_name="Load SBA Demo Model",
            category=inputs.CATEGORY,
            description="A tiny model of SDXL's architecture that needs no download. At 192 x 192 "
            'it draws prompts such as "a red heart in the meadow".',
            inputs=[],
            outputs=[io.Model.Output(), io.Clip.Output(), io.Vae.Output()],
        )

    @classmethod
    def execute(cls) -> io.NodeOutput:
        return io.NodeOutput(load_demo_unet(), load_demo_clip(), DemoVAE())
