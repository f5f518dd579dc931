"""Training really learns, and leaves a gate that means something."""

import json

import pytest
import torch

from sba_core.cli.main import main
from sba_core.controls import Controls, solo
from sba_core.data.dataset import read_dataset
from sba_core.demo import ADAPTER_FOLDER, styles
from sba_core.demo.host import DemoHost
from sba_core.file_format import load_adapter
from sba_core.formula import shares
from sba_core.gates.spectrum import band_powers
from sba_core.gates.study import TIMESTEPS, logits_over, movement, z_grid
from sba_core.training.trainer import sparsity_penalty
from tests.runs import assert_same_files, loss_on, pictures, run

UNSEEN = ["a lighthouse at dusk, oil on canvas", "zebra", "blurry, low quality " * 5]


def grid(host, prompts):
    pooled = torch.stack([host.encode_text(prompt)[1] for prompt in prompts])
    return z_grid(host.denoiser(torch.float32).embed_time(TIMESTEPS), pooled)


def alpha(host, adapter, prompts):
    return shares(logits_over(adapter.gate, grid(host, prompts)), "softmax")[0]


def test_the_command_learns_a_new_style_with_a_moving_gate(host, tmp_path, capsys):
    data, output = pictures(tmp_path / "data", count=20, side=128), tmp_path / "blue.safetensors"
    shared = [
        "--model",
        "demo",
        "--resolution",
        "128",
        "--cache",
        str(tmp_path / "cache"),
        "--trigger",
        "sks",
    ]
    main(["train", *shared, "--data", str(data), "--output", str(output), "--steps", "200"])
    held_out, losses = pictures(tmp_path / "held out", count=6, side=128, seed=1), []
    for flags in ([], ["--adapter", str(output)]):
        capsys.readouterr()
        main(["evaluate", *shared, "--data", str(held_out), "--json", *flags])
        losses.append(json.loads(capsys.readouterr().out)["loss"])
    assert losses[1] < losses[0] / 2

    adapter = load_adapter(output)
    assert movement(adapter.gate, grid(host, ["sks, a red star in the sea"])).timestep > 0.1
    assert len(set(adapter.labels)) == 4
    metadata = adapter.metadata
    assert (metadata["modelspec.trigger_phrase"], metadata["ss_output_name"]) == ("sks", "blue")
    assert json.loads(metadata["ss_tag_frequency"])["dataset"]["sks"] == 20
    assert (tmp_path / "blue.logs" / "step-000200-1.png").exists()


@pytest.mark.parametrize("count", [1, 6])
def test_one_caption_leaves_the_gate_sane_on_unseen_prompts(host, tmp_path, count):
    data = pictures(tmp_path / "data", count=count)
    for caption in data.glob("*.txt"):
        caption.write_text("a drawing")
    adapter, _ = run(host, data, tmp_path / "a.safetensors", steps=60, batch_size=2)
    seen, unseen = (logits_over(adapter.gate, grid(host, p)) for p in (["a drawing", ""], UNSEEN))
    assert unseen.abs().max() < 1.5 * seen.abs().max()


def check_bases(host, adapter, looks, folder):
    """Each basis alone is best on its own look, its name calls it up, and pairs show both."""
    count = len(looks)
    held_out = [pictures(folder / look.__name__, look, 2, side=128, seed=9) for look in looks]
    losses = torch.tensor([
        [loss_on(host, data, adapter, Controls(sliders=solo(k, adapter))) for k in range(count)]
        for data in held_out
    ])  # fmt: skip
    assert losses.argmin(1).tolist() == list(range(count))
    called = alpha(host, adapter, [f"a blue star in the snow, {name}" for name in adapter.labels])
    assert (called.diagonal(dim1=1, dim2=2) > 0.85).all()
    assert alpha(host, adapter, ["", "a blue star in the snow"]).max() < 2 / count

    pair = Controls(gate_override=1, sliders=[1, 1] + [0] * 14)
    for k in (0, 1):  # On each look, the pair is well on the way from the other basis to its own.
        assert loss_on(host, held_out[k], adapter, pair) < (losses[k, 0] + losses[k, 1]) / 2


def test_folders_become_bases(host, tmp_path):
    looks = styles.ink, styles.neon, styles.sunset
    for look in looks:
        pictures(tmp_path / "data" / look.__name__, look, 10, side=128)
    dataset = read_dataset(tmp_path / "data", folders_as_bases=True)
    adapter, _ = run(
        host, dataset, tmp_path / "a.safetensors", steps=150, batch_size=2, rank=8, resolution=128
    )
    assert adapter.labels == ("ink", "neon", "sunset")
    check_bases(host, adapter, looks, tmp_path)


def test_a_folders_own_word_for_its_look_calls_it_up(host, tmp_path):
    pictures(tmp_path / "data" / "a", styles.ink, 8, word="sumi drawing")
    pictures(tmp_path / "data" / "b", styles.neon, 8, word="glowing drawing")
    dataset = read_dataset(tmp_path / "data", folders_as_bases=True)
    adapter, _ = run(host, dataset, tmp_path / "a.safetensors", steps=0)
    assert alpha(host, adapter, ["a glowing heart", "a sumi heart"])[0].argmax(1).tolist() == [1, 0]


def test_the_shipped_adapter_has_four_styles(host, tmp_path):
    adapter = load_adapter(ADAPTER_FOLDER / "demo_styles.safetensors")
    check_bases(host, adapter, [getattr(styles, name) for name in adapter.labels], tmp_path)


def test_checkpointing_changes_nothing(host, tmp_path):
    data = pictures(tmp_path / "data")
    for mode in ("on", "off"):
        run(
            host,
            data,
            tmp_path / f"{mode}.safetensors",
            checkpointing=mode,
            targets="attention+feed_forward+time",
        )
    assert_same_files(tmp_path / "on.safetensors", tmp_path / "off.safetensors", 1e-4)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32(host, tmp_path, precision):
    data = pictures(tmp_path / "data")
    _, exact = run(host, data, tmp_path / "a.safetensors", steps=3)
    _, half = run(
        DemoHost(host.device), data, tmp_path / "b.safetensors", steps=3, precision=precision
    )
    assert half == pytest.approx(exact, rel=0.05)


@pytest.mark.gpu
def test_cuda_graphs_give_the_eager_steps_over_several_buckets(tmp_path, caplog):
    data, results = pictures(tmp_path / "data", word="and so on " * 9), []
    pictures(data / "short", seed=1)
    for graphs in (True, False):
        settings = {"steps": 20, "precision": "fp32", "checkpointing": "on", "cuda_graphs": graphs}
        output = tmp_path / f"{graphs}.safetensors"
        results.append(run(DemoHost(torch.device("cuda")), data, output, **settings)[1])
    assert "without CUDA graphs" not in caplog.text
    assert results[0] == pytest.approx(results[1], rel=1e-2)


def test_the_authors_form_has_a_gate_for_each_layer_on_raw_z(host, tmp_path):
    run(host, pictures(tmp_path / "data"), tmp_path / "a.safetensors", gate="author")
    gate = load_adapter(tmp_path / "a.safetensors").gate
    assert (gate.weight.shape, gate.projection) == ((70, 4, 1536), None)
    assert not torch.equal(gate.weight[0], gate.weight[1])


def test_sparsity_makes_each_call_use_few_bases_and_keeps_all_in_use(host, tmp_path):
    data, top = pictures(tmp_path / "data", count=8), []
    prompts = [path.read_text() for path in data.glob("*.txt")]
    for sparsity in (0, 0.1):
        adapter, _ = run(
            host, data, tmp_path / f"{sparsity}.safetensors", steps=40, sparsity=sparsity
        )
        used = alpha(host, adapter, prompts)
        top.append(used.amax(-1).mean())
    assert top[1] > top[0] + 0.1
    assert used.mean((0, 1)).min() > 0.1
    assert sparsity_penalty(99 * torch.eye(4)[None]) < sparsity_penalty(
        99 * torch.eye(4)[None, [0] * 4]
    )


def test_the_frequency_gate_lines_the_bases_up_from_coarse_to_fine(host, tmp_path):
    noise = band_powers(list(torch.randn(200, 4, 16, 16)), 4)
    assert noise.tolist() == pytest.approx([1] * 4, rel=0.1)
    data = pictures(tmp_path / "data", side=128)
    adapter, _ = run(
        host, data, tmp_path / "a.safetensors", gate="frequency", steps=2, resolution=128
    )
    leaders = alpha(host, adapter, ["a star"])[:, 0].argmax(1).tolist()
    assert leaders == sorted(leaders) and len(set(leaders)) == 4
    assert adapter.labels[0] == "early steps" and adapter.labels[-1].startswith("late steps")


def test_shared_bases_are_one_trained_bank(host, tmp_path):
    adapter, _ = run(
        host, pictures(tmp_path / "data"), tmp_path / "a.safetensors", shared_bases=True
    )
    (bank,) = torch.stack([layer.bases for layer in adapter.layers.values()]).unique(dim=0)
    assert not any(torch.equal(basis.float(), torch.eye(2)) for basis in bank)


def test_adaptive_rank_spends_the_same_budget_unevenly(host, tmp_path):
    data, sizes = pictures(tmp_path / "data"), []
    for adaptive in (False, True):
        adapter, _ = run(
            host,
            data,
            tmp_path / f"{adaptive}.safetensors",
            steps=20,
            rank=4,
            adaptive_rank=adaptive,
        )
        sizes.append(sum(tensor.numel() for tensor in adapter.tensors()))
    assert 0.99 * sizes[0] < sizes[1] <= sizes[0]
    ranks = [layer.rank for layer in adapter.layers.values()]
    assert min(ranks) < 4 < max(ranks)
