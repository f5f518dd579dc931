"""The one error that is meant for users to read."""

from collections.abc import Iterable


class SBAError(ValueError):
    """Bad input. The message names the file or setting, and the cause."""


def some_of(names: Iterable[str], limit: int = 3) -> str:
    """`a, b, c and 4 more`, for messages about many things at once."""
    listed = sorted(names)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more
