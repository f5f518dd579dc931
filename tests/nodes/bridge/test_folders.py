"""Which of the host's folders the pack writes to, and which lists its files are in."""

from importlib import import_module

import pytest

from sba_core.demo import LORA_FOLDER


@pytest.mark.parametrize("is_default", [False, True])
def test_an_extra_folder_takes_the_output_only_if_it_is_the_default(
    comfy, tmp_path, monkeypatch, is_default
):
    config = tmp_path / "paths.yaml"
    config.write_text(f"mine:\n  is_default: {is_default}\n  sba: elsewhere\n")
    folder_paths, folders = import_module("folder_paths"), comfy.pack("nodes.bridge.folders")
    monkeypatch.delitem(folder_paths.folder_names_and_paths, "sba")
    monkeypatch.setattr(folders.host_flags, "extra_model_paths_config", [[str(config)]])
    import_module("utils.extra_config").load_extra_path_config(config)  # as the host starts
    folders.register()
    expected = tmp_path / "elsewhere" if is_default else comfy.base / "models" / "sba"
    assert folders.output_path("sba", "a") == expected / "a.safetensors"
    assert str(tmp_path / "elsewhere") in folder_paths.get_folder_paths("sba")


def test_the_demo_loras_are_only_in_the_packs_own_lists(comfy):
    folders, name = comfy.pack("nodes.bridge.folders"), "sba_demo_ink.safetensors"
    assert name not in import_module("folder_paths").get_filename_list("loras")
    assert name in folders.lora_names()
    assert folders.find_lora(name) == LORA_FOLDER / name
    with pytest.raises(ValueError, match="is not in models/loras"):
        folders.find_lora(f"../loras/{name}")
