"""What the pack adds to the host."""

from comfy_api.latest import ComfyExtension, io

from . import apply, demo, explore, folders, lora_export, lora_mix, panel, save, train


class SBAExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        folders.register()  # here, because ComfyUI 0.3.75 never calls `on_load`
        panel.register_route()
        return [
            apply.LoadSBAAdapter,
            apply.ApplySBAAdapter,
            apply.CreateSBAHook,
            apply.SBABlockWeights,
            demo.LoadSBADemoModel,
            explore.InspectSBAGates,
            explore.SBABasisSheet,
            save.SaveSBAAdapter,
            train.SBADataset,
            train.SBADatasetFromLatents,
            train.SBATrainingSettings,
            train.TrainSBAAdapter,
            lora_mix.SBAMixEntry,
            lora_mix.MixLoRAsAsSBA,
            lora_export.ExportSBAAsLoRA,
        ]
