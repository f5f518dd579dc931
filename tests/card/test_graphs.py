"""A CUDA graph gives the eager answer, or steps aside."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sba_core.training import graphs
from sba_core.training.graphs import Graphed

CUDA = torch.device("cuda")
GAVE_UP = "Training goes on without CUDA graphs"


class Sum:
    """Weighs its input and sums it into `result`. `weigh` is where faults are planted."""

    def __init__(self):
        self.weight = torch.ones(1, device=CUDA)
        self.result = torch.zeros(1, device=CUDA)
        self.calls = 0

    def __call__(self, inputs):
        self.calls += 1
        self.result.copy_(self.weigh(inputs[0].to(CUDA)).sum())

    def weigh(self, x):
        return x * self.weight

    def graphed(self):
        return Graphed(self, CUDA, [self.result])

    def check(self, graphed, sizes):
        """Calls with inputs of these sizes, and a weight that changes as training's do."""
        for number, size in enumerate(sizes, 1):
            self.value = float(number)
            self.weight.fill_(number)
            graphed([torch.full((size,), 2.0 * number)])
            assert self.result.item() == 2 * size * number**2


class ReadsANumberBack(Sum):
    def weigh(self, x):
        return x * float(self.weight)


class FreezesAPythonValue(Sum):
    def weigh(self, x):
        return x * self.value


@given(st.lists(st.integers(1, 3), max_size=12))
def test_shapes_in_any_order_give_the_eager_answers(sizes):
    function = Sum()
    graphed = function.graphed()
    function.check(graphed, sizes)
    assert not graphed.closed and len(graphed.recordings) == len(set(sizes))
    graphed.close()


def test_once_checked_a_graph_runs_no_python():
    function = Sum()
    graphed = function.graphed()
    function.check(graphed, [2] * graphs.CHECKED_REPLAYS)
    function.calls = 0
    function.check(graphed, [2] * 5)
    assert function.calls == 0
    graphed.close()


@pytest.mark.parametrize("fault", [ReadsANumberBack, FreezesAPythonValue])
def test_a_function_that_cannot_be_a_graph_runs_eagerly(fault, caplog):
    function = fault()
    function.check(function.graphed(), [2] * 4)
    (line,) = caplog.messages
    assert line.startswith(GAVE_UP) and "\n" not in line


def test_a_first_replay_that_does_nothing_is_noticed(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    function = Sum()
    function.check(function.graphed(), [2])
    assert "another answer" in caplog.text


def test_an_overflow_is_passed_on_and_does_not_count_against_the_graph():
    function = Sum()
    graphed = function.graphed()
    graphed([torch.full((2,), torch.inf)])
    assert function.result.isinf().all()
    function.check(graphed, [2] * 3)
    assert not graphed.closed
    graphed.close()


@pytest.mark.parametrize("replays_before", [0, 3])
def test_out_of_memory_at_a_replay_frees_the_graphs_and_goes_on(
    card, replays_before, monkeypatch, caplog
):
    def fail(graph):
        raise torch.AcceleratorError("CUDA error: out of memory\nCUDA kernel errors might be ...")

    function = Sum()
    graphed = function.graphed()
    function.check(graphed, [2] * replays_before)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", fail)
    function.check(graphed, [2] * 3)
    assert caplog.messages == [f"{GAVE_UP}: CUDA error: out of memory"]
    assert not card.pooled


def test_another_error_at_a_replay_is_not_hidden(monkeypatch):
    def fail(graph):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", fail)
    graphed = Sum().graphed()
    with pytest.raises(RuntimeError, match="illegal memory access"):
        graphed([torch.ones(2)])
    graphed.close()


def test_shapes_past_the_limit_run_eagerly(monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 2)
    function = Sum()
    graphed = function.graphed()
    function.check(graphed, [1, 2, 3, 1, 2, 3])
    assert len(graphed.recordings) == 2
    graphed.close()


def test_closing_gives_the_drivers_pool_back(card):
    function = Sum()
    graphed = function.graphed()
    function.check(graphed, [1, 2])
    assert card.pooled
    graphed.close()
    function.check(graphed, [1, 2])
    assert not card.pooled
