"""What the pack adds to the host."""

from comfy_api.latest import ComfyExtension, io

from . import apply, demo, explore, folders, lora_export, lora_mix, panel, save, train


class SBAExtension(ComfyExtension):
    async def on_load(self) -> None:
        folders.register()
        panel.register_route()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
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
