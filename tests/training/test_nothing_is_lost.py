"""However a run ends, it can go on, and no finished file is lost."""

import math
import shutil
from types import SimpleNamespace

import pytest
import torch

from sba_core.data.dataset import read_dataset
from sba_core.errors import SBAError
from sba_core.file_format import load_adapter
from sba_core.training import saver
from sba_core.training.output import claimed
from sba_core.training.saves import saves_of
from tests.runs import Watcher, altered, assert_same_files, run, step_in


def stop_at(step, host, data, output, if_exists="resume", **settings):
    with pytest.raises(KeyboardInterrupt):
        run(host, data, output, if_exists, Watcher(step), **settings)


def kept(output):
    return sorted(path.stem for path in output.with_suffix(".saves").glob("*.safetensors"))


def never_loaded(_):
    pytest.fail("The refusal came after the model was loaded.")


@pytest.mark.parametrize(
    ("by_folder", "settings"),
    [
        (False, {"accumulation": 2, "optimizer": "adamw"}),
        (True, {"batch_size": 2}),
        (False, {"gate": "author", "sparsity": 0.01}),
    ],
)
def test_resuming_any_number_of_times_gives_the_unbroken_runs_tensors(
    host, data, output, by_folder, settings, caplog
):
    dataset = read_dataset(data, folders_as_bases=by_folder)
    whole = output.with_stem("whole")
    _, losses = run(host, dataset, whole, steps=7, **settings)
    settings = settings | {"steps": 7, "save_every": 4}  # Looks then take other turns.
    for step in (1, 3, 5):
        stop_at(step, host, dataset, output, **settings)
        assert step_in(output) == step
        assert f"Stopped and saved at step {step}." in caplog.text
    assert sorted(run(host, dataset, output, "resume", **settings)[1]) == sorted(losses)
    assert "Resuming from step 5." in caplog.text
    assert_same_files(whole, output)


def test_a_deleted_result_is_written_again_from_the_state(host, data, output):
    run(host, data, output, steps=2)
    first = output.rename(output.with_stem("first"))
    for _ in range(2):
        watcher = Watcher()
        run(host, data, output, "resume", watcher, steps=2)
        assert not watcher.steps
    assert_same_files(first, output)
    assert not kept(output)


def test_a_name_in_use_is_refused_before_the_model_loads(host, data, output):
    run(host, data, output, steps=1)
    with pytest.raises(SBAError, match="has a run already.*if_exists at resume"):
        run(never_loaded, data, output)
    other = output.with_stem("other")
    run(host, data, other, steps=1)
    shutil.copy(other, output)
    with pytest.raises(SBAError, match="exists already"):
        run(never_loaded, data, output, "resume")
    output.with_suffix(".sba-state").unlink()
    with pytest.raises(SBAError, match="exists already"):
        run(never_loaded, data, output, "resume")


def test_overwrite_leaves_the_finished_file_until_the_end_and_then_keeps_it(host, data, output):
    run(host, data, output, steps=2, save_every=1)
    finished = output.read_bytes()
    again = {"steps": 4, "seed": 1, "save_every": 2}
    stop_at(3, host, data, output, "overwrite", **again)
    assert output.read_bytes() == finished

    watcher = Watcher()
    run(host, data, output, "overwrite", watcher, **again)
    assert watcher.steps == [4]
    assert step_in(output) == 4
    assert kept(output) == ["my-000001", "my-finished-1", "my-run2-000002", "my-run2-000003"]
    assert (output.with_suffix(".saves") / "my-finished-1.safetensors").read_bytes() == finished


def test_overwrite_starts_again_where_it_cannot_go_on(host, data, output, caplog):
    stop_at(2, host, data, output)
    for _ in ("stopped with another rank", "finished"):
        watcher = Watcher()
        run(host, data, output, "overwrite", watcher, steps=1, rank=1)
        assert watcher.steps == [1]
    assert "Starting again from step 0, as rank was 2 and is now 1." in caplog.text


def test_training_a_finished_run_further_keeps_the_finished_file(host, data, output):
    run(host, data, output, steps=1)
    stop_at(2, host, data, output, steps=3)
    assert step_in(output) == 1
    run(host, data, output, "resume", steps=3)
    assert step_in(output) == 3
    assert step_in(output.with_suffix(".saves") / "my-finished-1.safetensors") == 1


def test_a_diverged_run_warns_and_replaces_no_finished_file(host, data, output, caplog):
    run(host, data, output, steps=3, lr=1)
    assert "Training has diverged" in caplog.text
    finished = output.read_bytes()
    stop_at(3, host, data, output, "overwrite", steps=3, lr=0.9)  # with nothing left but to finish
    with pytest.raises(SBAError, match="diverged.*stays as it was"):
        run(host, data, output, "overwrite", steps=3, lr=0.9)
    assert output.read_bytes() == finished


def test_one_bad_step_is_skipped_but_mostly_bad_steps_are_no_adapter(host, data, output):
    once = altered(host, lambda y, step: y * math.nan if step == 2 else y)
    assert sum(map(math.isnan, run(once, data, output, steps=3)[1])) == 1
    mostly = altered(host, lambda y, step: y * math.nan if step in (1, 2) else y)
    with pytest.raises(SBAError, match="not finite for 2 of 3 steps"):
        run(mostly, data, output.with_stem("bad"), steps=3)
    assert not output.with_stem("bad").exists()


def test_weights_that_give_no_finite_loss_replace_no_save(host, data, output, caplog, monkeypatch):
    monkeypatch.setattr("sba_core.training.trainer.MAX_BAD_STEPS", 4)
    broken = altered(host, lambda y, step: y * math.inf if step > 2 else y)
    with pytest.raises(SBAError, match="not finite for 4 steps in a row"):
        run(broken, data, output, steps=99, save_every=2)
    assert step_in(output) == 2
    assert "Stopped at step 5. The last save is of step 2." in caplog.text


def test_out_of_memory_saves_and_its_first_advice_allows_a_resume(host, data, output, denoiser):
    def exhaust(y, step):
        if step == 3:
            raise RuntimeError("CUDA error: out of memory")
        return y

    with pytest.raises(SBAError, match="Out of memory") as caught:
        run(altered(host, exhaust), data, output, checkpointing="off")
    assert step_in(output) == 2
    assert not any("forward" in vars(module) for module in denoiser.unet.modules())
    going_on, new_run = str(caught.value).split("If that is not enough")
    assert "checkpointing" in going_on and "cuda_graphs" in going_on
    assert "batch_size" in new_run and "start_from" in new_run
    run(host, data, output, "resume", steps=3, checkpointing="on", cuda_graphs=False)


def test_a_failed_save_is_a_warning_and_the_next_tries_again(
    host, data, output, monkeypatch, caplog
):
    write_state = saver.write_state

    def refusing(path, state):
        if len(state.losses) in (1, 4):
            raise SBAError("my.sba-state can't be written.")
        write_state(path, state)

    monkeypatch.setattr(saver, "write_state", refusing)
    stop_at(4, host, data, output, save_every=1)
    assert "The save of step 1 failed" in caplog.text
    assert kept(output) == ["my-000002", "my-000003"]
    assert "Stopped and saved" not in caplog.text
    assert "Stopped at step 4. The last save is of step 3." in caplog.text


def test_only_the_last_saves_are_kept_each_as_the_run_then_was(host, data, output):
    run(host, data, output, steps=5, save_every=1, keep_saves=2)
    assert [step_in(save) for save in saves_of(output)] == [3, 4]
    stopped = output.with_stem("stopped")
    stop_at(3, host, data, stopped, steps=5)
    assert_same_files(saves_of(output)[0], stopped)


def test_a_second_run_on_one_name_is_refused(data, output):
    with claimed(output), pytest.raises(SBAError, match="Another run is training my.safetensors"):
        run(never_loaded, data, output, "overwrite")
    assert not list(output.parent.glob(".*"))


def test_an_output_that_cannot_be_written_is_refused_before_training(
    host, data, output, monkeypatch
):
    with pytest.raises(SBAError, match="my.safetensors can't be written in"):
        run(never_loaded, data, data / "ink" / "000.png" / output.name)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(SBAError, match="0 MB free, and saving this run needs"):
        run(host, data, output, observer=Watcher(stop_at=1))


def test_a_file_holds_captions_only_if_asked(host, data, output):
    for caption in data.rglob("*.txt"):
        caption.write_text("mybirthday, athome")
    run(host, data, output, steps=1, sample_prompt="mysecret")
    for word in (b"mybirthday", b"athome", b"mysecret"):
        assert word not in output.read_bytes()
    run(host, data, output, "resume", steps=1, share_captions=True)
    assert '"mybirthday": 4' in load_adapter(output).metadata["ss_tag_frequency"]


def test_another_seed_gives_another_adapter(host, data, output):
    one = run(host, data, output, steps=1)[0]
    other = run(host, data, output.with_stem("other"), steps=1, seed=1)[0]
    assert not torch.equal(one.tensors()[-2], other.tensors()[-2])
