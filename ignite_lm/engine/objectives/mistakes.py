"""The mistakes that are easy to make in an Objective of one's own, each named before it does harm."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ignite_lm.engine.objectives.base import Objective
from ignite_lm.errors import InputError


def check_declarations(objective: Objective) -> None:
    if not isinstance(objective, Objective):
        raise InputError(f"build_objective() returns a {type(objective).__name__}. Wrap it in an Objective.")
    pairs = objective.terms.values() if isinstance(objective.terms, Mapping) else [None]
    if not all(
        isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[1], str) for pair in pairs
    ):
        raise InputError('`terms` gives each term a weight and a count, as in {"loss": (1.0, "examples")}.')
    counts = objective.logged.values() if isinstance(objective.logged, Mapping) else [None]
    if not all(isinstance(count, str) for count in counts):
        raise InputError('`logged` gives each sum a count, as in {"correct": "examples"}.')


def named_sums(output: Any) -> Any:
    if not isinstance(output, Mapping):
        raise InputError(
            f'forward() returns a {type(output).__name__}. Return a dict, as in {{"loss": total}}.'
        )
    return output


def encoded_rows(output: Mapping[str, Any]) -> Tensor:
    if not (isinstance(rows := output.get("encoded"), Tensor) and rows.ndim == 2):
        raise InputError('A GlobalObjective\'s forward() returns {"encoded": a tensor of [rows, width]}.')
    return rows.float()


def check_terms(objective: Objective, output: Mapping[str, Any], counts: Mapping[str, int]) -> None:
    for name, (_, per) in objective.terms.items():
        if not (isinstance(term := output.get(name), Tensor) and term.ndim == 0):
            raise InputError(
                f"forward() must return {name!r} as a tensor of one number: the sum over the micro-batch."
            )
        if per not in counts:
            raise InputError(
                f"`terms` divides {name} by {per!r}. Return that from count(), or use one of {list(counts)}."
            )
    for name, per in objective.logged.items():
        if name not in output or per not in counts:
            raise InputError(
                f"`logged` divides {name!r} by {per!r}. Return those from forward() and count()."
            )
