"""Without --model: the encoder whose frozen vectors say the most about a sample of the labels."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from transformers.utils import cached_file

from ignite_lm import console
from ignite_lm.config.option import Trait, Values, values_of
from ignite_lm.config.schema import Config
from ignite_lm.data import sampling
from ignite_lm.data.source import Source
from ignite_lm.data.tokenization.tokenizer import load_tokenizer
from ignite_lm.engine.acceleration import set_to_work
from ignite_lm.engine.head import Head
from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.running.model.assembly import assemble
from ignite_lm.running.model.tokenizer import find_codec
from ignite_lm.running.startup.datasets import build_datasets
from ignite_lm.workloads.base import Workload

# Each of these is said of one model, so with any of them the preset's stays.
_OF_ONE_MODEL = {"model", "tokenizer", "teacher", "lora_target", "random_init", "adapter"}
_TRIED = 600  # examples
_ENOUGH = 0.6  # of the loss. A model that explains this much is not worth a larger one's download and time
_MARGIN = 0.02  # by which a larger one must explain more
_LETTERS = 3.2  # that an English tokenizer gets into a token of English at least. German and Spanish have 2.5


def _at_hand(groups: Sequence[Sequence[str]], file: str = "model.safetensors") -> Iterator[str]:
    """Of each group, the first whose `file` is in the cache or can be fetched."""
    for group in groups:
        for name in group:
            try:
                cached_file(name, file)
            except Exception:  # the hub's client lets its transport's errors through
                continue
            yield name
            break


def _is_english(texts: Sequence[str], model: str) -> bool:
    words = re.findall(r"[^\W\d_]{1,30}", " ".join(text[:500] for text in texts).lower())
    tokens = load_tokenizer(model, "--model").tokenize(" " + " ".join(words))
    return sum(map(len, words)) >= _LETTERS * len(tokens)


def _explained(workload_class: type[Workload], config: Config, source: Source, ranks: Ranks) -> float:
    def measure(folder: Path) -> None:
        trial: Values = {"train_limit": min(_TRIED, config.train_limit or _TRIED), "eval_limit": _TRIED}
        trial["fit_head"] = True
        own = replace(config, **trial)
        console.status(f"Trying {config.model} on a sample of the rows.")
        with console.collected_remarks():
            workload = assemble(workload_class, own, source, find_codec(workload_class, own, source, None))
            train = build_datasets(workload, source).datasets["train"]
        head = Head(*set_to_work(workload.objective, own, ranks), config.eval_batch_size)
        (folder / "explained.json").write_text(
            json.dumps(head.fit(train) if workload.objective.fits_head else 1)
        )

    settings = values_of(
        config, Trait.READING | Trait.SPLITTING | Trait.FORMAT | Trait.INFERRED | Trait.TUNING
    )
    key = (
        workload_class.name,
        config.model,
        source.splits.fingerprint(source.cache),
        settings,
        config.train_limit,
    )
    return json.loads((source.cache.entry("models", key, measure) / "explained.json").read_text())


def choose(workload_class: type[Workload], config: Config, source: Source, ranks: Ranks) -> Values:
    """`ranks` is this process alone. With no candidate at hand, the preset's model gives the error."""
    candidates = workload_class.candidates
    if not (candidates and config.model and config.trains and config.chosen.isdisjoint(_OF_ONE_MODEL)):
        return {}
    rows = [row for part in source.each for row in workload_class.sample_texts(part)]
    texts = [text for row in sampling.limited(rows, _TRIED) for text in row.inputs]
    english = next(_at_hand(candidates["english"], "tokenizer.json"), None)
    is_other = not (english and _is_english(texts, english)) and next(_at_hand(candidates["other"]), None)
    groups = candidates["other" if is_other else "english"]
    if len(groups) == 1:
        return {"model": next(_at_hand(groups), config.model)}
    best, explained = "", dict[str, float]()
    for name in _at_hand(groups):
        explained[name] = _explained(workload_class, replace(config, model=name), source, ranks)
        if not best or explained[name] > explained[best] + _MARGIN:
            best = name
        if explained[best] >= _ENOUGH:
            break
    scores = ", ".join(f"{name} {max(0, share):.0%}" for name, share in explained.items())
    console.remark(f"The model is chosen by how far it cuts the loss of guessing, before training: {scores}.")
    return {"model": best or config.model}
