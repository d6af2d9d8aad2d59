"""A metric over only one source of a mixture."""

from collections.abc import Callable, Iterable
from typing import Any

from ignite.engine import Engine, Events
from ignite.metrics import Metric, MetricUsage

from ignite_lm.engine.metrics.directions import SEPARATOR


def _attach(metric: Metric, evaluator: Engine, name: str, source: str) -> None:
    """Its score is called `name/source`. A split that has nothing of that source has no such score."""

    def mixture(engine: Engine) -> Any:
        """None too where a handler runs the evaluator on data of its own."""
        return getattr(getattr(engine.state.dataloader, "dataset", None), "mixture", None)

    def has_source(engine: Engine, _: int) -> bool:
        return bool(mixture(engine)) and source in mixture(engine).names

    def is_from_source(engine: Engine, _: int) -> bool:
        batch: Any = engine.state.batch
        return has_source(engine, 0) and mixture(engine).source_of(int(batch["index"][0])) == source

    usage = MetricUsage(
        Events.EPOCH_STARTED,
        Events.EPOCH_COMPLETED(event_filter=has_source),  # type: ignore[arg-type]
        Events.ITERATION_COMPLETED(event_filter=is_from_source),
    )
    metric.attach(evaluator, f"{name}{SEPARATOR}{source}", usage)


def attach_for_sources(
    build: Callable[[], dict[str, Metric]], evaluator: Engine, sources: Iterable[str]
) -> None:
    for source in sources:
        for name, metric in build().items():
            _attach(metric, evaluator, name, source)
