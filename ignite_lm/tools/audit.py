"""How much each row's label is in doubt, judged by a model that was not trained on that row.

The run's best model judges the validation and test rows. For the training rows the run is repeated in
folds, without its teacher and handlers: a teacher may have memorised the very rows.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from ignite.engine import Events

from ignite_lm import console
from ignite_lm.config.option import Values
from ignite_lm.data import sampling
from ignite_lm.data.labelled.layout import Labelled
from ignite_lm.data.mixture import Mixture
from ignite_lm.data.rows import Rows
from ignite_lm.data.source import Source
from ignite_lm.data.stored import Stored, as_bytes
from ignite_lm.engine.assembly import build_update
from ignite_lm.engine.handlers import position
from ignite_lm.engine.handlers.schedule import Schedule
from ignite_lm.engine.head import Head
from ignite_lm.engine.parallel.ranks import Ranks, choose_device, world_size
from ignite_lm.engine.trainer import Trainer
from ignite_lm.errors import InputError, RunError
from ignite_lm.running.model.assembly import assemble
from ignite_lm.running.resume import exported, identity, origins, trained_rows
from ignite_lm.running.startup.datasets import dataset
from ignite_lm.running.using import opening
from ignite_lm.running.using.trained import Trained, load
from ignite_lm.store import exports
from ignite_lm.store.folder import RunFolder, run_around
from ignite_lm.workloads.labelling import LabellingWorkload


class Judged(NamedTuple):
    split: str
    row: Labelled
    found: dict[str, Any]  # the prediction's fields, and `doubt`


def _judge(model: Trained, rows: Sequence[Labelled]) -> Iterator[bytes]:
    workload: Any = model.workload
    for start in range(0, len(rows), 1024):
        chunk = [rows[at] for at in range(start, min(len(rows), start + 1024))]
        order = sorted(range(len(chunk)), key=lambda at: -sum(map(len, chunk[at].texts)))
        with model.in_use():
            guesses = dict(zip(order, workload.guess([chunk[at] for at in order]), strict=True))
        for at, row in enumerate(chunk):
            if not all(map(math.isfinite, guesses[at]["doubts"])):
                raise RunError("A fold's model diverged. Audit a run that has a lower --lr.")
            yield as_bytes(workload.judgement(guesses[at], row))


class Audit:
    def __init__(self, folder: RunFolder, folds: int, changes: Values) -> None:
        workload_class, self._config = opening.stored_settings(folder, None, changes)
        if not issubclass(workload_class, LabellingWorkload):
            raise InputError(
                f"{folder.path} is a {workload_class.name} run, and has no labels. "
                "Audit a classify or tag run."
            )
        if world_size() > 1:
            raise InputError("`audit` runs in one process. Start it without torchrun.")
        is_elsewhere = self._config.model != folder.require()["settings"]["model"]
        if is_elsewhere and not origins.same_files(workload_class.schema, changes, folder.require()):
            raise InputError(
                f"--model {changes['model']} is not the model that the run started from. Name that."
            )
        self._folder, self._folds, config = folder, folds, self._config
        self._device = changes.get("device", "auto")
        self._source = Source(
            config, lambda: workload_class.find_data(config), trained_rows.before(folder, config)
        )
        identity.check_data(folder.require(), self._source, folder)
        self._best = load(folder.path, None, self._device, config.precision, cache_dir=config.cache_dir)
        workload: Any = self._best.workload
        workload.data_source = self._source
        self.rows: list[tuple[str, Rows]] = workload.labelled_rows()
        self._start = self._unspoilt_model()
        made_up = {"predicted": ["0"], "scores": [1.0], "doubts": [1.0]}
        self.form = workload.judgement(made_up, Labelled(("a",), ("0",)))  # for the types of its fields

    def _unspoilt_model(self) -> str | None:
        """What the folds start from. A model that has learnt some of these rows would repeat their labels."""
        parts, model = self._source.each, self._config.model
        own = np.concatenate([part.trained_rows for part in parts])
        while (parent := run_around(model)) and np.isin(own, trained_rows.after(parent)).any():
            if not (model := parent.require()["settings"]["model"]):
                raise InputError(f"{parent.path} has learnt some of these rows from scratch. Audit that run.")
        return model

    def _trained_without(self, fold: int) -> Trained:
        config = replace(self._config, model=self._start, teacher=None, shard=False, compile=False)
        config = replace(config, schedule="constant") if config.schedule == "none" else config
        workload: Any = assemble(type(self._best.workload), config, self._source, self._best.workload.codec)
        prepared = [workload.prepare_source(source).examples for source in self._source.each]
        parts = [own["train"] for own in prepared]
        kept = [
            sampling.Subset(own, [at for at, hash_ in enumerate(own.hashes()) if hash_ % self._folds != fold])
            for own in parts
        ]
        examples = Mixture({str(at): own for at, own in enumerate(kept)})
        if not len(examples):
            raise InputError("The run has too few training rows for folds. Audit one that has more.")
        ranks = Ranks(choose_device(self._device))
        update, loader = build_update(workload.objective, config, dataset(workload, examples), ranks)
        head = Head(update.strategy, update.precision, config.eval_batch_size)
        if workload.objective.fits_head:
            head.fit(loader.dataset)
        made = self._folder.result().get("step") or self._folder.require()["plan"]["updates"]
        made *= self._folder.result().get("best_step") != 0  # where training only harmed the start
        trainer = Trainer(update, len(loader), math.ceil(made * len(examples) / sum(map(len, parts))))
        trainer.add_event_handler(Events.EPOCH_STARTED, position.seek_data, loader)
        trainer.add_event_handler(Events.ITERATION_STARTED, Schedule(update.optimizer, config))
        console.status(
            f"Fold {fold + 1} of {self._folds}: {trainer.total:,} updates on {len(examples):,} examples."
        )
        with (
            console.progress("Training", trainer.total, "update") as bar,
            update.precision.backend_settings(),
        ):
            trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: bar.update())
            if trainer.total:
                trainer.train(loader)
        loader.close()
        if workload.objective.calibrates:
            workload.objective.take_over(head.temperature(dataset(workload, prepared[0]["valid"])))
        return Trained(workload, None, self._device, config.precision)

    def _of_fold(self, fold: int, rows: Sequence[Labelled], identities: list[str]) -> Stored:
        """In the cache, so that an audit that was stopped goes on at its fold."""
        stored = self._folder.require()
        key = (
            stored["settings"],
            stored.get("origins"),
            self._config.precision,
            self._folder.result().get("step"),
            identities,
            self._folds,
            fold,
        )
        return self._stored(key, lambda: _judge(self._trained_without(fold), rows))

    def _stored(self, key: Any, judge: Callable[[], Iterator[bytes]]) -> Stored:
        return Stored(self._source.cache, ("audit", self._config.label_names, key), lambda account: judge())

    def _groups(self) -> Iterator[tuple[str, Sequence[Labelled], Stored]]:
        trains = self._config.trains
        started_from = exported.read(self._start).get("data", {})
        if trains and exported.was_trained_on(
            started_from, self._source.splits.contents("train", self._source.cache)
        ):
            raise InputError(
                f"{self._start} was trained on these rows, so it may have memorised their wrong "
                "labels. Audit the run that it is from."
            )
        train: list[Any] = [rows for split, rows in self.rows if split == "train" and trains]
        joined: Any = Mixture({str(at): rows for at, rows in enumerate(train)}) if train else []
        hashes = np.fromiter((row.keys()[0] for row in joined), np.int64) % self._folds
        for fold in range(self._folds):
            if len(own := sampling.Subset(joined, np.flatnonzero(hashes == fold).tolist())):
                yield "train", own, self._of_fold(fold, own, [rows.identity for rows in train])
        weights = exports.record(self._folder.best).get("crc32")
        for split, rows in self.rows:
            if split != "train" or not trains:
                yield (
                    split,
                    rows,
                    self._stored(
                        (weights, self._config.precision, rows.identity),
                        functools.partial(_judge, self._best, rows),
                    ),
                )

    def worst_first(self) -> Iterator[Judged]:
        groups = list(self._groups())
        doubts = np.fromiter((found["doubt"] for *_, judged in groups for found in judged), float)
        starts = np.cumsum([0, *(len(rows) for _, rows, _ in groups)])
        for number in np.argsort(-doubts, kind="stable"):
            split, rows, judged = groups[at := int(starts.searchsorted(number, "right")) - 1]
            yield Judged(split, rows[int(number - starts[at])], judged[int(number - starts[at])])
