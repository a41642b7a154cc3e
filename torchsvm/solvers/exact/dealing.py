"""Which process works on which stack. Every process keeps the same account."""

from collections import deque
from collections.abc import Iterable


class Deal:
    """A process that has finished its stack takes the next one that waits.

    Attributes:
        held: Each process's stack, or None once there is none left for it.
    """

    def __init__(self, stacks: Iterable[int], processes: int) -> None:
        self.waiting = deque(stacks)
        self.held = [self._next() for _ in range(processes)]

    @property
    def unfinished(self) -> list[int]:
        """In the order in which they were dealt, or will be."""
        return sorted(stack for stack in self.held if stack is not None) + list(self.waiting)

    def finish(self, process: int) -> None:
        self.held[process] = self._next()

    def _next(self) -> int | None:
        return self.waiting.popleft() if self.waiting else None
