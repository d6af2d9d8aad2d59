"""`generate`: text through a run's best model, in the run's own format."""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from ignite_lm import console
from ignite_lm.config.schema import RULES, Config, FinetuningConfig
from ignite_lm.data.files import records
from ignite_lm.data.files import text_encoding as files
from ignite_lm.data.files.columns import Table
from ignite_lm.data.files.fields import Field
from ignite_lm.data.paired.conversation import Context, Conversation, Turn
from ignite_lm.data.paired.reading import read_inputs
from ignite_lm.engines.precision import Precision, choose_precision
from ignite_lm.errors import InputError
from ignite_lm.models.generation import Decoding
from ignite_lm.objectives.output_layer import probing
from ignite_lm.parallel.ranks import choose_device
from ignite_lm.store import atomic, exports
from ignite_lm.store.folder import RunFolder
from ignite_lm.training.startup import reopen
from ignite_lm.workloads.dialogue import Dialogue
from ignite_lm.workloads.finetuning import Finetuning

# best/ has all of these in it already.
_BAKED_IN = {"weights": None, "generator": None, "lora_rank": None}


class TextGenerator:
    def __init__(
        self, run: Path, spec: str | None, decoding: Decoding, device: str, precision: str | None
    ) -> None:
        folder = RunFolder(run.parent if run.name == "best" else run)
        folder.require()
        if not folder.best.is_dir():
            raise InputError(f"{folder.path} has no best/ yet. Let it train until its first evaluation.")
        if damaged := exports.damaged_file(folder.best):
            raise InputError(
                f"{damaged} is damaged. Run the training command again with --run-dir {folder.path}, which "
                "makes it again if a checkpoint has that model."
            )
        self.workload = workload = reopen(folder, spec, model=str(folder.best), **_BAKED_IN)
        where, self._decoding = choose_device(device), decoding
        family = workload.objective.to(where).model.config.model_type
        self._precision = Precision(
            choose_precision(precision or workload.config.precision, where, family), where
        )

    def _batch(self, contexts: Sequence[Conversation]) -> list[str]:
        with probing(self.workload.objective), self._precision.autocast(), self._precision.backend_settings():
            if isinstance(self.workload, Finetuning):
                return self.workload.generate(contexts, self._decoding)
            return self.workload.respond([context.source for context in contexts], self._decoding)

    def __call__(self, contexts: Sequence[Conversation]) -> list[str]:
        """One output for each context, in order. An empty one gets an empty output."""
        filled = [row for row, context in enumerate(contexts) if context.source.strip()]
        filled.sort(key=lambda row: -len(contexts[row].source))
        outputs, size = [""] * len(contexts), self.workload.config.eval_batch_size
        with console.progress("Generating", len(filled), "row", delay=1) as bar:
            for rows in (filled[start : start + size] for start in range(0, len(filled), size)):
                for row, text in zip(rows, self._batch([contexts[row] for row in rows]), strict=True):
                    outputs[row] = text
                bar.update(len(rows))
        return outputs


def _said(text: str) -> Conversation:
    return Conversation((Turn("user", text.rstrip("\n")),))


def _read(path: Path, source: str | None, encoding: str | None, run: Config) -> list[Conversation]:
    if not path.is_file():
        raise InputError(f"--input {path} is not a file. Check its path.")
    if not (source or records.is_table(path, encoding)):
        return [_said(line) for line in files.lines(path, encoding)]
    config = run if isinstance(run, FinetuningConfig) else FinetuningConfig(no_header=run.no_header)
    config = dataclasses.replace(config, encoding=encoding, rules=RULES)
    if run.source and not source:
        trained_on = Field(run.source, "--source")
        # A template's text is part of the run's format, so its columns must be there.
        if trained_on.is_template or Table(path, records.Reading.of(config)).find(run.source, "translation"):
            source = run.source
    return read_inputs(path, dataclasses.replace(config, source=source))


def _chat(generator: TextGenerator) -> None:
    console.say("Type a line and press Enter. Ctrl-D ends.")
    history: Context = ()
    while True:
        try:
            line = input("> ")
        except EOFError:
            return
        if line.strip():
            reply = generator([Conversation(history + _said(line).context)])[0]
            console.say(reply)
            if isinstance(generator.workload, Dialogue):
                history += (*_said(line).context, Turn("assistant", reply))


def _save(output: Path, contexts: list[Conversation], outputs: list[str]) -> None:
    pairs = [{"source": c.source, "prediction": text} for c, text in zip(contexts, outputs, strict=True)]
    as_json = output.suffix.lower() in records.JSON
    atomic.write_text(output, "".join(map(atomic.json_line, pairs) if as_json else map(_one_line, outputs)))
    console.say(f"Wrote {len(outputs):,} rows to {output}.")


def _one_line(text: str) -> str:
    return " ".join(text.splitlines()) + "\n"


def generate(
    generator: TextGenerator,
    texts: Sequence[str],
    table: Path | None,
    source: str | None,
    encoding: str | None,
    output: Path | None,
    seed: int | None,
) -> None:
    if table and texts:
        raise InputError("Give text or --input, not both.")
    if output and (output.is_dir() or (table and output.resolve() == table.resolve())):
        raise InputError(f"--output {output} is a folder or the input. Name another file.")
    torch.manual_seed(torch.seed() if seed is None else seed)
    if table:
        contexts = _read(table, source, encoding, generator.workload.config)
    elif texts or not sys.stdin.isatty():
        contexts = [_said(text) for text in texts or sys.stdin]
    else:
        _chat(generator)
        return
    outputs = generator(contexts)
    if output:
        _save(output, contexts, outputs)
    else:
        for text in outputs:
            console.say(text if len(texts) == 1 else _one_line(text)[:-1])
