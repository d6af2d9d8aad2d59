"""--choices: the questions, with the scorer that suits the model, shared out among the ranks."""

from typing import Any, NamedTuple

from ignite.engine import Engine
from ignite.metrics import Metric

from ignite_lm import console
from ignite_lm.config.groups import ChoicesOptions
from ignite_lm.config.schema import Config
from ignite_lm.data import sampling
from ignite_lm.data.cache import digest
from ignite_lm.data.choices import Question, read_questions
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.engine.metrics.choices import choice_scores
from ignite_lm.engine.objectives import choices as scorers
from ignite_lm.engine.parallel.strategies import Strategy
from ignite_lm.engine.precision import Precision
from ignite_lm.errors import InputError
from ignite_lm.models.loading import usable_positions
from ignite_lm.models.patches.probe import probing

SCORE = "choices_accuracy"
_AN_EXAMPLE = 128  # tokens of a pass, for each of --eval-batch-size
_RELATIVE_POSITIONS = 2048  # for a model that has no limit


class Choices(NamedTuple):
    questions: list[Question]
    scorer: scorers.Scorer

    def identity(self) -> str:
        return digest([question[:3] for question in self.questions])

    def likelihoods(self, strategy: Strategy, precision: Precision, batch_size: int) -> list[list[float]]:
        """Every rank calls it, and gets all of them."""
        ranks, tokens, own = strategy.ranks, self.scorer.tokens, list[Any]()
        sizes = [len(context) + sum(map(len, choices)) for context, choices in tokens]
        every = list(scorers.in_batches(range(len(tokens)), sizes.__getitem__, batch_size * _AN_EXAMPLE))
        batches = every[ranks.rank :: ranks.size]
        with probing(strategy.objective), strategy.repeated_use(), precision.autocast():
            for numbers in console.watched("Scoring batches of choices", batches, len(batches), "batch"):
                own += zip(
                    numbers,
                    self.scorer([tokens[at] for at in numbers], batch_size * _AN_EXAMPLE),
                    strict=True,
                )
            return [values for _, values in sorted(pair for part in ranks.gather(own) for pair in part)]


def prepare(
    options: ChoicesOptions, config: Config, objective: Any, codec: Codec, limit: int | None = None
) -> Choices:
    if not objective.judges_by:
        raise InputError("--choices is for language models, and this one predicts no tokens. Name another.")
    model, questions = objective.model, list(sampling.limited(read_questions(options, config), limit))
    given = (codec, usable_positions(model) or _RELATIVE_POSITIONS, questions)
    scorer: scorers.Scorer
    if objective.judges_by == "detection":
        scorer = scorers.ByDetection(model, *given)
    elif objective.judges_by == "masked":
        scorer = scorers.ByMasking(objective, *given)
    else:
        scorer = scorers.ByLikelihood(
            model, *given, whole_layers=config.shard or config.activation_checkpointing
        )
    if scorer.cut:
        console.remark(f"To fit the model, {scorer.cut:,} of {len(questions):,} questions lose their start.")
    return Choices(questions, scorer)


class ChoicesAccuracy(Metric):
    """A part of each validation. Where nothing trains, it is a part of each split's scores."""

    def __init__(self, choices: Choices, strategy: Strategy, precision: Precision, config: Config) -> None:
        super().__init__(output_transform=lambda output: None)
        self._choices = choices
        self._arguments = (strategy, precision, config.eval_batch_size)
        self._trains = config.trains

    def reset(self) -> None: ...

    def update(self, output: Any) -> None: ...

    def compute(self) -> float:
        return choice_scores(self._choices.questions, self._choices.likelihoods(*self._arguments))["accuracy"]

    def completed(self, engine: Engine, name: str) -> None:
        if getattr(engine.state, "split", None) == "valid" or not self._trains:
            super().completed(engine, name)
