"""Every metadata key that the pack reads or writes. docs/file-format.md describes them."""

from collections.abc import Mapping

# What a file does.
VERSION = "sba.version"
FAMILY = "sba.family"
LOOKS = "sba.looks"
V1_ACTIVATION = "sba.activation"
V1_RULE = "sba.gate"
V1_BASIS_NAMES = "sba.basis_names"
V1_REMAINDERS = "sba.remainders"

# About one look. They stay with it when it moves to another file.
GATE_SUMMARY = "sba.gate_summary"
TRAINING = "sba.training"

# About a training run.
RUN = "sba.run"
STATE_VERSION = "sba.state_version"
STATE_CHECKSUM = "sba.state_checksum"

# For model managers.
TITLE = "modelspec.title"
TRIGGER = "modelspec.trigger_phrase"
RESOLUTION = "modelspec.resolution"
PREDICTION_TYPE = "modelspec.prediction_type"
OUTPUT_NAME = "ss_output_name"
MODEL_NAME = "ss_sd_model_name"
STEPS = "ss_steps"
PLANNED_STEPS = "ss_max_train_steps"
PICTURE_COUNT = "ss_num_train_images"
CAPTIONS = "ss_tag_frequency"
KOHYA_LORA = {"ss_network_module": "networks.lora", "ss_base_model_version": "sdxl_base_v1-0"}


def model_spec(kind: str, title: str) -> dict[str, str]:
    """The four keys that must come with any `modelspec` key. `kind` is `sba` or `lora`."""
    return {
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": f"stable-diffusion-xl-v1-base/{kind}",
        "modelspec.implementation": "comfyui-sba",
        TITLE: title,
    }


def for_a_copy(metadata: Mapping[str, str], title: str) -> dict[str, str]:
    """A file's metadata under a new title, less its captions and its tie to a training run."""
    kept = {key: value for key, value in metadata.items() if key not in (CAPTIONS, RUN)}
    return kept | {TITLE: title, OUTPUT_NAME: title}
