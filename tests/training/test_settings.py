import math

import pytest

from sba_core.errors import SBAError
from sba_core.training.settings import Settings


def test_the_default_length_follows_the_dataset_and_shows_every_picture():
    lengths = [Settings().planned_steps(epoch) for epoch in (1, 20, 80, 50_000)]
    assert lengths == [100, 500, 1000, 50_000]
    assert Settings(optimizer="adamw").planned_steps(20) == 1000


def test_steps_and_epochs_are_taken_as_given():
    assert [Settings(steps=steps).planned_steps(20) for steps in (0, 1000)] == [0, 1000]
    assert Settings(steps=1000, epochs=3).planned_steps(20) == 60
    with pytest.raises(SBAError, match="2,000,000 steps"):
        Settings(epochs=100_000).planned_steps(20)


@pytest.mark.parametrize(
    "name, value",
    [("steps", -2), ("lr", math.nan), ("optimizer", "sgd"), ("gate", 1), ("resolution", 8)],
)
def test_a_wrong_value_is_refused_by_name(name, value):
    with pytest.raises(SBAError, match=name):
        Settings(**{name: value})
