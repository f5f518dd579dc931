"""What the pack adds to the host."""

from comfy_api.latest import ComfyExtension, io

from . import apply, compare, dataset, demo, explore, lora_export, lora_mix, save, train
from .bridge import folders
from .panels import route


class SBAExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        folders.register()  # here, because ComfyUI 0.3.75 never calls `on_load`
        route.register()
        return [
            apply.LoadSBAAdapter,
            apply.ApplySBAAdapter,
            apply.CreateSBAHook,
            apply.SBABlockWeights,
            demo.LoadSBADemoModel,
            explore.InspectSBAGates,
            explore.SBABasisSheet,
            save.SaveSBAAdapter,
            dataset.SBADataset,
            dataset.SBADatasetFromLatents,
            train.SBATrainingSettings,
            train.TrainSBAAdapter,
            compare.CompareSBASaves,
            lora_mix.SBAMixEntry,
            lora_mix.SBAMixAdapter,
            lora_mix.MixLoRAsAsSBA,
            lora_export.ExportSBAAsLoRA,
        ]
