"""Collectives that one rank needs and the others do not know of."""

from collections.abc import Callable
from typing import Any

from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.errors import RunError, first_line

_NOTHING = 1 << 40


class Requests:
    """A rank asks for a numbered action, and all ranks do it. They listen whenever they wait for each other.

    So ranks may generate texts of different lengths from a sharded model, and one may do so alone. The lowest
    number goes first, which brings ranks that run the same layers into step.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._actions: list[Callable[[], Any]] = []

    def add(self, action: Callable[[], Any]) -> int:
        """Every rank adds the same actions in the same order."""
        self._actions.append(action)
        return len(self._actions) - 1

    def ask(self, number: int) -> Any:
        try:
            self._serve_until(number)
        except RuntimeError as error:
            raise RunError(
                f"A sharded model needs all ranks, and one has gone: {first_line(error)}. "
                "After fit(), use the model on every rank, or open the run with ignite_lm.load."
            ) from None
        return self._actions[number]()

    def serve(self) -> None:
        """Return when no rank wants anything more."""
        self._serve_until(_NOTHING)

    def _serve_until(self, wanted: int) -> None:
        while (due := -self._ranks.max([-wanted])[0]) != wanted:
            self._actions[due]()
