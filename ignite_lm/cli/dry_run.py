"""--dry-run: the data as the model would see it."""

import datetime
import itertools
import json
from typing import Any

import numpy as np

from ignite_lm import console
from ignite_lm.config.option import values_of
from ignite_lm.data import sampling
from ignite_lm.data.batches import IGNORE, Example
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.engine.parallel.ranks import Ranks, choose_device
from ignite_lm.running.budget import settings as budget
from ignite_lm.running.budget import timing
from ignite_lm.running.startup.sequence import Setup
from ignite_lm.workloads.base import Workload

_MEASURED, _SHOWN = 20_000, 3  # examples of each split


def _marked(ids: list[int], scored: list[bool], codec: Codec) -> str:
    text, done = "", 0
    for is_scored, run in itertools.groupby(scored):
        # As the growth of the whole, since some tokenizers decode a first word without its space.
        before, done = codec.decode(ids[:done], True), done + len(list(run))
        piece = codec.decode(ids[:done], True)[len(before.rstrip("\ufffd")) :]
        text += f"[[{piece}]]" if is_scored else piece
    return text


def _shown(example: Example, workload: Workload) -> tuple[str, str]:
    """The example's text, plain and with [[brackets]] around what is scored."""
    rows = [(f"{name}: " * bool(name), _row(row, workload)) for name, row in workload.shown_parts(example)]
    plain, marked = ("\n".join(name + texts[at] for name, texts in rows) for at in (0, 1))
    return plain, marked


def _row(example: Example, workload: Workload) -> tuple[str, str]:
    codec, ids = workload.codec, list(example["input_ids"])
    labels = np.asarray(example.get("labels", ()))
    if "decoder_input_ids" in example:
        source, target = codec.decode(ids, True), codec.decode(labels.tolist(), True)
        return f"{source} => {target}", f"{source} => [[{target}]]"
    if (named := workload.shown_target(example)) is not None:
        return codec.decode(ids, True), f"{codec.decode(ids, True)} => [[{named}]]"
    if labels.shape != (len(ids),):
        rest = {key: value for key, value in example.items() if key not in ("input_ids", "index")}
        text = codec.decode(ids, True)
        return text, f"{text} => [[{rest}]]" if rest else f"[[{text}]]"
    scored = (labels != IGNORE).tolist()
    if workload.lm_type == "causal":  # each label is the next token
        marked = [(ids[0], False)]
        for label, following in itertools.zip_longest(labels.tolist(), ids[1:]):
            marked += [(label, True)] * (label != IGNORE)
            # A stop, where the text goes on.
            marked += [(following, False)] * (following not in (label, None))
        ids, scored = [id_ for id_, _ in marked], [counts for _, counts in marked]
    return codec.decode(ids, True), _marked(ids, scored, codec)


def _measured(setup: Setup, split: str) -> dict[str, Any]:
    workload = setup.workload
    examples = list(sampling.limited(setup.datasets[split].examples, _MEASURED))
    sides = [[e[key] for key in ("input_ids", "decoder_input_ids") if key in e] for e in examples]
    lengths = [sum(map(len, own)) for own in sides]
    unknown = sum(int((np.asarray(ids) == workload.codec.unknown_id).sum()) for own in sides for ids in own)
    percentiles = np.percentile(lengths or [0], [0, 50, 90, 99, 100], method="nearest").tolist()
    return {
        "files": setup.record["data"]["files"].get(split, []),
        "length": dict(zip(("min", "p50", "p90", "p99", "max"), percentiles, strict=True)),
        "unknown_share": unknown / max(1, sum(lengths)),
    }


def inspect(setup: Setup) -> dict[str, Any]:
    workload, config, datasets, data = setup.workload, setup.config, setup.datasets, setup.record["data"]
    accounts, facts = data["splits"], {} if workload.data_source.parts else workload.data_facts()
    first = datasets.get("train") or next(iter(datasets.values()))
    numbers = range(min(_SHOWN, len(first.examples)))
    shown = [_shown(first.trained(n, config.seed, 1), workload) for n in numbers]
    return {
        "workload": workload.name,
        "examples": {split: len(dataset.examples) for split, dataset in datasets.items()},
        "preview": [plain for plain, _ in shown],
        "preview_scored": [marked for _, marked in shown],
        "splits": {
            split: _measured(setup, split) | accounts.get(split, {}) | facts.get(split, {})
            for split in datasets
        },
        **({"labels": labels} if (labels := workload.label_account()) else {}),
        "left_out": data["left_out"],
        "plan": setup.describe(),
        "settings": values_of(config),
        "decided": setup.decided(),
    }


def _with_estimate(found: dict[str, Any], setup: Setup) -> dict[str, Any]:
    workload, train, updates = setup.workload, setup.datasets["train"], setup.plan.updates
    ranks, flops = Ranks(choose_device(workload.config.device)), budget.spent(workload, setup.plan, train)
    where = f"one {ranks.device.type} process"
    seconds, text = None, f"not measured, since one update is too much for {where}"
    if timing.is_quick(flops / updates, ranks.device):
        with console.quiet_libraries():
            seconds = updates * timing.seconds_per_update(
                workload.objective, setup.config, train, ranks, timing.SECONDS
            )
        text = f"about {datetime.timedelta(seconds=round(seconds))} of training, in {where}"
    return found | {"plan": found["plan"] | {"Time": text}, "flops": flops, "estimated_seconds": seconds}


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return console.some((f"{key} {item}" for key, item in value.items()), 100)
    if isinstance(value, list):
        return console.some(value) or "held out of the training files"
    return (
        f"{value:.2%}" if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else str(value)
    )


def show(setup: Setup, as_json: bool) -> None:
    found = inspect(setup)
    if budget.budget_of(setup.config):
        found = _with_estimate(found, setup)
    if as_json:
        console.say(json.dumps(found, indent=2))
        return
    console.table(found["plan"])
    for split, facts in found["splits"].items():
        console.say(f"\n{split}: {found['examples'][split]:,} examples")
        shown = {name: value for name, value in facts.items() if value != [] or name == "files"}
        console.table({f"  {name.replace('_', ' ')}": _text(value) for name, value in shown.items()})
    console.say("\nThe first examples, with [[what is scored]]:")
    for text in found["preview_scored"]:
        console.say(f"\n{text}")
