"""The one error that is meant for users to read, and help in wording it."""

from collections.abc import Iterable


class SBAError(ValueError):
    """Bad input. The message names the file or setting, and the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


def printable(text: str) -> str:
    """The text with `?` for each control character but newlines, so a terminal only shows it."""
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in text)


def some_of(names: Iterable[str], limit: int = 3) -> str:
    """`a, b, c and 4 more`, for messages about many things at once."""
    listed = sorted(names)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(name[:200] for name in listed[:limit]) + more
