"""What a user should know about how a folder was read."""

from typing import NamedTuple

from ..errors import some_of


class Note(NamedTuple):
    """One remark, and the files or folders that it is about."""

    text: str
    names: tuple[str, ...] = ()

    def line(self, limit: int) -> str:
        """The remark with at most `limit` of its names."""
        if not self.names:
            return f"{self.text}."
        return f"{self.text} ({len(self.names)}): {some_of(self.names, limit)}"
