"""How a run's steps are shared among its looks.

Looks take turns between saves, so each save has all of them equally far on. They share no weights,
so the order of their steps changes no result.
"""

from collections.abc import Sequence


def even_shares(total: int, count: int) -> list[int]:
    """`count` lengths that add up to `total`."""
    share, spare = divmod(total, count)
    return [share + (i < spare) for i in range(count)]


def next_turns(taken: Sequence[int], lengths: Sequence[int], steps: int) -> list[int]:
    """How many of the next `steps` each look takes. Each goes to the look that is least far on."""
    reached = list(taken)

    def progress(look: int) -> float:
        return (reached[look] + 0.5) / lengths[look]

    for _ in range(steps):
        unfinished = [look for look, length in enumerate(lengths) if reached[look] < length]
        if not unfinished:
            break
        reached[min(unfinished, key=progress)] += 1
    return [after - before for before, after in zip(taken, reached, strict=True)]
