import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from sba_core import metadata as keys
from sba_core.adapter import Adapter, Window
from sba_core.cli.main import main
from sba_core.file_format import load_adapter, save_adapter
from sba_core.lora.host_parts import sides_of
from sba_core.lora.pieces import DOWN, UP
from tests.adapters import random_look, write_lora
from tests.loras import norm_tensors, text_tensors
from tests.release import RELEASE

SIZES = {"middle_block.1.proj_in": (128, 128)}


def combined(folder, *files):
    main(["combine", *map(str, files), "--output", str(folder / "all.safetensors")])
    return load_adapter(folder / "all.safetensors")


def test_looks_of_both_versions_and_a_lora_come_through_exactly_without_captions(tmp_path):
    looks = (
        random_look(SIZES, name="ink", words="ink", window=Window(0, 0.5, 0.1)),
        random_look(SIZES, name="trained", gate="per layer", seed=1),
    )
    captions = {keys.CAPTIONS: '{"my street": 1}', "ss_datasets": "my street"}
    save_adapter(Adapter(looks, metadata=captions), tmp_path / "new.safetensors")
    write_lora(tmp_path / "lora.safetensors", SIZES, extra=text_tensors())
    files = tmp_path / "new.safetensors", RELEASE / "adapters" / "trained.safetensors"
    adapter = combined(tmp_path, *files, tmp_path / "lora.safetensors")

    assert adapter.slider_names == ("ink", "trained 2", "trained 3", "lora")
    originals = [look for file in files for look in load_adapter(file).looks]
    for look, original in zip(adapter.looks, originals, strict=False):
        assert all(map(torch.equal, look.tensors(), original.tensors()))
        assert (look.words, look.window) == (original.words, original.window)
    assert len(sides_of(adapter.looks[3]).text) == 4
    assert b"my street" not in (tmp_path / "all.safetensors").read_bytes()
    assert keys.CAPTIONS not in adapter.metadata


def test_a_released_mixs_remainders_go_inside_and_add_up(tmp_path):
    old = load_adapter(RELEASE / "adapters" / "mix.safetensors")
    names = ["a.remainder.safetensors", "b.remainder.safetensors"]
    metadata = {keys.V1_REMAINDERS: json.dumps(names)}
    save_adapter(replace(old, metadata=metadata), tmp_path / "old.safetensors")
    remainders = [text_tensors() | norm_tensors() for _ in names]
    save_file(remainders[0], tmp_path / names[0])
    with pytest.raises(SystemExit, match=f"needs {names[1]}"):
        combined(tmp_path, tmp_path / "old.safetensors")
    save_file(remainders[1], tmp_path / names[1])
    adapter = combined(tmp_path, tmp_path / "old.safetensors")

    assert keys.V1_REMAINDERS not in adapter.metadata
    sides = sides_of(adapter.looks[0])
    norms = [each["diffusion_model.middle_block.1.norm.diff"] for each in remainders]
    torch.testing.assert_close(sides.unet["middle_block.1.norm"]["diff"], sum(norms))
    stem = "lora_te1_text_model_encoder_layers_0_mlp_fc2"
    changes = [0.75 * each[f"{stem}.{UP}"] @ each[f"{stem}.{DOWN}"] for each in remainders]
    parts = sides.text["clip_l.transformer.text_model.encoder.layers.0.mlp.fc2"]
    torch.testing.assert_close(parts[UP] @ parts[DOWN], sum(changes))


def test_what_cannot_be_combined_is_refused_and_nothing_is_replaced(tmp_path):
    trained = shutil.copy(RELEASE / "adapters" / "trained.safetensors", tmp_path)
    wide = tmp_path / write_lora(tmp_path / "wide.safetensors", dict.fromkeys(SIZES, (64, 64)))
    with pytest.raises(SystemExit, match="different models"):
        combined(tmp_path, trained, wide)
    with pytest.raises(SystemExit, match="16 looks"):
        combined(tmp_path, *[wide] * 17)
    combined(tmp_path, wide)
    with pytest.raises(SystemExit, match="exists already"):
        combined(tmp_path, trained)
    with pytest.raises(SystemExit, match="one of the files to read"):
        main(["combine", trained, "--output", trained, "--overwrite"])
