"""A trained model in use: queries in, and one prediction out for each."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ignite_lm import console
from ignite_lm.config.option import flag
from ignite_lm.data.files import records, text_encoding
from ignite_lm.data.files.names import CONLL
from ignite_lm.engines.precision import Precision, choose_precision
from ignite_lm.errors import InputError
from ignite_lm.inference.opening import open_any
from ignite_lm.models.generation import Decoding
from ignite_lm.objectives.output_layer import probing
from ignite_lm.parallel.ranks import choose_device
from ignite_lm.patches import global_state
from ignite_lm.store.folder import RunFolder
from ignite_lm.workloads.base import Query, Workload


class Prediction(NamedTuple):
    query: Query
    outputs: list[str]  # several with --num-return-sequences


class Trained:
    """Made by `load`."""

    def __init__(
        self, workload: Workload, folder: RunFolder | None, device: str, precision: str | None
    ) -> None:
        self.workload, self.config, self._folder = workload, workload.config, folder
        self.dir, where = folder and folder.path, choose_device(device)
        self.model, self.tokenizer = workload.objective.to(where).eval().model, workload.tokenizer
        name = choose_precision(precision or workload.config.precision, where, self.model.config.model_type)
        self._precision = Precision(name, where)

    @property
    def metrics(self) -> dict[str, Any]:
        """What the run's metrics.json holds."""
        return self._folder.result() if self._folder else {}

    @property
    def history(self) -> list[dict[str, Any]]:
        """The rows of the run's history.jsonl, which `pandas.DataFrame` takes as they are."""
        return self._folder.rows() if self._folder else []

    def generate(self, texts: str | Sequence[str], **decoding: Any) -> list[str]:
        """What the `generate` command would answer."""
        queries = list(map(self.workload.to_query, [texts] if isinstance(texts, str) else texts))
        return [text for each in self.answer(queries, Decoding.of(decoding)) for text in each.outputs]

    def read(self, path: Path, column: str | None, encoding: str | None) -> list[Query]:
        """One query for each row of a table, or for each line of a text file."""
        if not path.is_file():
            raise InputError(f"--input {path} is not a file. Check its path.")
        if column or records.is_table(path, encoding) or text_encoding.suffix(path) in CONLL:
            return self.workload.table_queries(path, column, encoding)
        return list(map(self.workload.to_query, text_encoding.lines(path, encoding)))

    def answer(self, queries: Sequence[Query], decoding: Decoding) -> list[Prediction]:
        """In order. An empty query gets empty outputs."""
        decoding, size = self._usable(decoding), self.config.eval_batch_size
        filled = [at for at, query in enumerate(queries) if query.text.strip()]
        filled.sort(key=lambda at: -len(queries[at].text))
        outputs = [[""] * (decoding.num_return_sequences or 1) for _ in queries]
        # A bar would draw over what a streamer prints.
        with (
            console.progress("Generating", len(filled), "row", delay=1e9 if decoding.streamer else 1) as bar,
            console.quiet_libraries(),
            probing(self.workload.objective),
            self._precision.backend_settings(),
        ):
            spoke = time.monotonic()
            for start in range(0, len(filled), size):
                batch = filled[start : start + size]
                with self._precision.autocast():
                    texts = self.workload.answer_queries([queries[at] for at in batch], decoding)
                each = len(texts) // len(batch)
                for number, at in enumerate(batch):
                    outputs[at] = texts[number * each : (number + 1) * each]
                bar.update(len(batch))
                if bar.disable and time.monotonic() - spoke > 15:
                    spoke = time.monotonic()
                    console.notice(f"Generated for {start + len(batch):,} of {len(filled):,} rows.")
        return list(map(Prediction, queries, outputs))

    def _usable(self, decoding: Decoding) -> Decoding:
        if self.workload.takes_decoding():
            return decoding
        if given := [
            flag(name) for name, v in vars(decoding).items() if v is not None and name != "streamer"
        ]:
            verb = "has" if len(given) == 1 else "have"
            console.notice(f"{console.some(given, 12)} {verb} no effect on a model that generates no text.")
        return Decoding()


def load(
    path: str | Path, workload: Any = None, device: str = "auto", precision: str | None = None, **changes: Any
) -> Trained:
    """A run's best model with its history. `path` may also be a checkpoint, a model's folder or a hub name.

    `workload` names a workload of your own, and `changes` are settings such as `system` or `prefix`.
    """
    changes = {name: value for name, value in changes.items() if value is not None}
    with console.quiet_libraries(), global_state.preserved(torch.device("cpu")):
        return Trained(*open_any(path, workload, changes), device, precision)
