"""What users stored with release 0.1.0 still opens whole, and gives the same pictures."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from sba_core.cli.main import main
from sba_core.storage import read_tensors
from tests import release
from tests.release import RELEASE, SIDE

NODES = json.loads((RELEASE / "nodes.json").read_bytes())


def assert_same_picture(path, name, tolerance=0.2):
    """In levels of 255. A sheet's labels are left out, as another font may write them."""
    rows = SIDE if name in ("sba_demo", "sba_explore_bases") else None
    now = np.asarray(Image.open(path), float)[:rows]
    then = np.asarray(Image.open(RELEASE / "pictures" / f"{name}.png"), float)[:rows]
    assert np.abs(now - then).mean() < tolerance


@pytest.mark.parametrize("node", NODES)
def test_widgets_and_outputs_keep_their_places_and_no_new_input_is_required(server, node):
    now, then = release.layout(server.request(f"/object_info/{node}")[node]), NODES[node]
    for part in ("widgets", "outputs"):
        assert now[part][: len(then[part])] == then[part]
    assert set(now["sockets"]) >= set(then["sockets"])
    assert set(now["required"]) <= set(then["required"])


@pytest.mark.parametrize("name", release.WORKFLOWS)
def test_each_workflow_gives_its_picture(server, name):
    release.install_files(server.base)
    assert_same_picture(release.picture_of(release.small_prompt(name, server), server), name)


def test_a_saved_mix_gives_its_picture_beside_its_remainder(server):
    release.install_files(server.base)
    remainder = "mix.locon.remainder.safetensors"
    shutil.copy(RELEASE / "adapters" / "mix.safetensors", server.base / "models" / "sba")
    shutil.copy(RELEASE / "loras" / remainder, server.base / "models" / "loras")
    prompt = release.small_prompt("sba_stack_and_second_pass", server)
    prompt["3"]["inputs"]["lora_name"] = remainder
    prompt["6"]["inputs"]["adapter_name"] = "mix.safetensors"
    assert_same_picture(release.picture_of(prompt, server), "mix")


@pytest.mark.parametrize("kind", release.RUNS)
def test_a_stopped_run_goes_on_as_it_would_have(tmp_path, kind):
    for file in (RELEASE / "runs").glob(f"{kind}.*"):
        shutil.copy(file, tmp_path)
    output = tmp_path / f"{kind}.safetensors"
    paths = [f"--data={RELEASE / 'data'}", f"--output={output}", f"--cache={tmp_path / 'cache'}"]
    main(["train", "--model=demo", "--resume", *paths, *release.SHARED_FLAGS, *release.RUNS[kind]])
    losses = read_tensors(output.with_suffix(".sba-state"))[0]["losses"].tolist()
    expected = json.loads((RELEASE / "runs" / "losses.json").read_bytes())[kind]
    assert len(losses) == len(expected)
    same = 4 if kind == "folders" else 8  # 0.1.0 would also have trained blends of the folders.
    assert losses[:same] == pytest.approx(expected[:same], rel=1e-3)


@pytest.mark.parametrize("kind", release.CLUTTERED_RUNS)
def test_a_run_whose_folder_now_reads_differently_goes_on_unless_it_changed(tmp_path, kind):
    for file in (RELEASE / "runs").glob(f"{kind}.*"):
        shutil.copy(file, tmp_path)
    data, state = release.cluttered_data(tmp_path / "data"), tmp_path / f"{kind}.sba-state"
    before = read_tensors(state)[0]["losses"].tolist()
    command = ["train", "--model=demo", "--resume", f"--data={data}", f"--cache={tmp_path / 'c'}"]
    command += [f"--output={state.with_suffix('.safetensors')}"]
    command += [*release.SHARED_FLAGS, *release.CLUTTERED_RUNS[kind]]

    caption = data / "ink" / "000.txt"
    written = caption.read_bytes()
    caption.write_bytes(b"another caption")
    with pytest.raises(SystemExit, match="the pictures or captions have changed"):
        main(command)
    caption.write_bytes(written)

    for steps in (8, 9):  # The second goes on from today's state.
        main([*command, f"--steps={steps}"])
        losses = read_tensors(state)[0]["losses"].tolist()
        assert len(losses) == steps and losses[:4] == before
