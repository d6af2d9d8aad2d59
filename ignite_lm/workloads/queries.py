"""What a trained model is asked: an input, and the form of the answer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ignite_lm.config.option import flag
from ignite_lm.errors import InputError


class Texts(NamedTuple):
    """Of a row of data."""

    inputs: Sequence[str]  # which the model reads together
    targets: Sequence[str] = ()  # each of which it should write


class Cut(str):
    """A generated text that reached --max-new-tokens before its end."""


class Query(NamedTuple):
    """One input of a trained model."""

    text: str
    content: Any  # in the workload's own form, such as a conversation or a pair of texts
    fields: Mapping[str, Any] = {}  # the columns of the row that it came from
    form: Mapping[str, Any] = {}  # the fields in which its prediction has another type than the workload's


class Searcher(NamedTuple):
    """What a search needs of a model."""

    fits: Callable[[str], bool]  # whether it reads the whole of a passage
    vectors: Callable[
        [Sequence[str], str], Any
    ]  # of length 1, for texts that are each a `query` or `passage`
    settings: Any  # what decides them beside the weights


class Wanted(NamedTuple):
    """The options of `predict` that only some workloads have."""

    threshold: float | None = None
    prompt_name: str | None = None
    dims: int | None = None

    def refuse_but(self, workload: str, *taken: str) -> None:
        for name, value in self._asdict().items():
            if value is not None and name not in taken:
                purpose = "probabilities" if name == "threshold" else "vectors"
                raise InputError(
                    f"{flag(name)} is for {purpose}, and this {workload} model gives none. Drop it."
                )
