"""ComfyUI's entry point to the pack."""

WEB_DIRECTORY = "web"


async def comfy_entrypoint() -> object:
    from .nodes.extension import SBAExtension

    return SBAExtension()
