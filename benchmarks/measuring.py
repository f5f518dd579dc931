"""Measuring in ways that are fair to each contender, and tables of the results."""

import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

CUDA = torch.cuda.is_available()


class Silent:
    """A training `Observer` that notes when each step ended."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def stepped(self, *_: object) -> None:
        self.times.append(time.perf_counter())

    def progress(self, *_: object) -> None:
        pass

    reported = progress


def wall_ms(work: Callable[[], object]) -> float:
    if CUDA:
        torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    if CUDA:
        torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1e3


def cpu_ms(work: Callable[[], object]) -> float:
    """This process's CPU time, which other programs on the machine disturb least."""
    began = time.process_time()
    work()
    return (time.process_time() - began) * 1e3


def median_and_spread(values: Sequence[float], digits: int = 1) -> str:
    """The median, and in brackets the range of the middle half."""
    low, middle, high = statistics.quantiles([*values, *values], n=4, method="inclusive")
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def gpu_ms(work: Callable[[], object]) -> float:
    """The time that kernels ran for. Wall time also counts the GPU's waits for Python."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        wall_ms(work)
    return sum(event.self_device_time_total for event in profile.key_averages()) / 1e3


def in_turns(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Medians. They take turns, so that a drift in the machine's speed reaches them all."""
    results = [{name: run() for name, run in contenders.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(result[name] for result in results[1:]) for name in contenders}


def best_rate(loss_at: Callable[[float], float], first: float) -> float:
    """Steps by factors of two until the best learning rate has a worse one on either side."""
    losses: dict[float, float] = {}
    best = first
    while untried := [lr for lr in (best / 2, best, best * 2) if lr not in losses]:
        losses |= {lr: loss_at(lr) for lr in untried}
        best = min(losses, key=losses.__getitem__)
    return best


def hardware() -> str:
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return f"{torch.cuda.get_device_name() if CUDA else cpu}, torch {torch.__version__}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, each row as soon as it is ready."""
    print("\n|", " | ".join(header), "|\n|" + " --- |" * len(header))
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
