"""What the pretend card is doing, for its parts to share and for tests to read and set."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


class BrokenRule(RuntimeError):
    """What a real card would have refused too."""


@dataclass
class Launch:
    """One operation as a graph keeps it: with the very tensors that it read and made."""

    operation: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    made: dict[int, Tensor]  # by place among the outputs; views of the inputs are not made


@dataclass
class Card:
    installed: bool = False
    float64: bool = True  # Apple's MPS has none.
    tape: list[Launch] | None = None  # while a graph is being captured
    launches: int = 0
    pooled: bool = False  # Whether the driver keeps memory for graphs, present or past.
    graphs: set[int] = field(default_factory=set)  # the ids of those that hold memory

    def wait(self, cause: object) -> None:
        """The host waits for the card, which a capture does not allow."""
        if self.tape is not None:
            raise BrokenRule(f"operation not permitted when stream is capturing: {cause}")


card = Card()
