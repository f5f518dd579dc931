"""The layouts of 0.1.0 that tests/released has no run of. It has the default one."""

import pytest
import torch

from sba_core.training.optimizer import bases_pace
from tests.trainers import random_examples, stepped, trainer_for


def as_0_1_0_stored_it(trainer):
    parameters = trainer.parameters
    pace = bases_pace(2) if parameters.start.gate.shared else 1

    def flat(tensor, scale):
        downs, ups, bases = zip(*parameters.layers(tensor).values(), strict=True)
        bases = [one * scale for one in bases[: 1 if parameters.shared_bases else None]]
        return torch.cat([part.flatten() for part in (*downs, *ups, *bases)])

    state = trainer.state()
    state["adam.0.step"] = torch.tensor(2.0)
    for ours, weights, gate, scale in [
        ("values", "weights", "gate", 1 / pace),
        ("momentum", "adam.0.exp_avg", "adam.1.exp_avg", pace),
        ("variance", "adam.0.exp_avg_sq", "adam.1.exp_avg_sq", pace**2),
    ]:
        tensor = state.pop(ours)
        state[weights], state[gate] = flat(tensor, scale), parameters.split(tensor)[-1]
    return state


@pytest.mark.parametrize("changes", [{"shared_bases": True}, {"gate": "author"}], ids=str)
def test_an_old_state_is_taken_whole_under_adamw_or_refused(host, denoiser, tmp_path, changes):
    examples = random_examples(host, tmp_path)
    changes = changes | {"adaptive_rank": False}
    then = stepped(trainer_for(examples, denoiser, optimizer="adamw", **changes), 2)
    now = trainer_for(examples, denoiser, **changes)
    old = as_0_1_0_stored_it(then)
    for damaged in (old["weights"] * 0, old["weights"][1:], old["weights"].repeat(2)):
        with pytest.raises(ValueError):
            now.restore(old | {"weights": damaged})
    assert now.settings.optimizer == "muon"

    now.restore(old)
    torch.testing.assert_close(stepped(now, 1).state(), stepped(then, 1).state(), rtol=0, atol=0)
