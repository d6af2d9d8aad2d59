"""Fit and check the rule of --budget: its model beside those of half and twice the size, and a plain GPT-2.

python benchmarks/scaling.py --train TRAIN --valid VALID --budgets 1e12 3e12 1e13 --gpt2 --chart scaling.svg

A finished run in --runs is read and not made again, so the script can be stopped and started.
"""

import argparse
import bisect
import contextlib
import functools
import io
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import ignite_lm
from ignite_lm import workloads
from ignite_lm.running.budget import rule as scaling
from ignite_lm.running.budget.settings import rule_for
from ignite_lm.running.build import set_up_only

# As its authors trained it, but for the dropout, which only slows a run this short.
GPT2 = {"arch": "gpt2", "optimizer": "adamw", "init_std": 0.02, "dropout": 0.0, "recut": False}
GPT2 |= {"schedule": "cosine", "weight_decay": 0.1, "adam_beta2": 0.95, "warmup_steps": 50}
GPT2_WIDTHS = (8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
SHAPE = ("embed_dim", "num_layers", "hidden_dim", "vocab_size", "max_length")


class Outcome(NamedTuple):
    parameters: int
    tokens: int
    nll: float
    word_ppl: float
    shape: dict[str, int]


def train(arguments: argparse.Namespace, name: str, options: dict[str, Any]) -> Outcome:
    with contextlib.redirect_stdout(io.StringIO()):
        run = ignite_lm.build("wikitext", run_dir=arguments.runs / name, **options)
        metrics = run.fit()
    config, valid = run.config, metrics["valid"]
    tokens = metrics["step"] * config.batch_size * config.max_length
    shape = {name: getattr(config, name) for name in SHAPE}
    found = Outcome(run.model.num_parameters(), tokens, valid["nll"], valid.get("word_ppl", math.nan), shape)
    print(
        f"{name:28}{found.parameters / 1e6:6.2f}M parameters, {tokens / found.parameters:5.1f} tokens each: "
        f"nll {found.nll:.3f}, word perplexity {found.word_ppl:.1f}",
        flush=True,
    )
    return found


def check(arguments: argparse.Namespace, common: dict[str, Any], rule: scaling.Rule, own: Outcome) -> None:
    budget, outcomes = rule.flops, [own]
    for name, factor in (("half", 0.5), ("double", 2)):
        size = factor * rule.parameters(own.shape)
        shapes = [rule.shape_at(width) for width in (*range(16, 96, 8), *range(96, 4097, 16))]
        shape = min(shapes, key=lambda shape: abs(math.log(rule.parameters(shape) / size)))
        outcomes.append(train(arguments, f"{budget:g}-{name}", common | shape))
    ratios = [math.log(each.tokens / each.parameters) for each in outcomes]
    a, b, _ = np.polyfit(ratios, [each.nll for each in outcomes], 2)
    fitted = f"{math.exp(-b / 2 / a):.1f} tokens a parameter" if a > 0 else "none"
    gap = own.nll - min(each.nll for each in outcomes[1:])
    print(f"{budget:g}: the rule is {gap:+.3f} nats from the better of the two. Fitted optimum: {fitted}.")


def tuned_gpt2(
    arguments: argparse.Namespace, common: dict[str, Any], rule: scaling.Rule, own: Outcome
) -> Outcome:
    """Search until no neighbouring width, and neither half nor twice the learning rate, does better."""

    @functools.cache
    def score(size: int, doublings: int) -> Outcome:
        width, lr = GPT2_WIDTHS[size], 2.5e-4 * 2**doublings
        options = common | GPT2 | rule.shape_at(width) | {"hidden_dim": 4 * width, "lr": lr}
        return train(arguments, f"{rule.flops:g}-gpt2-{width}-{lr:g}", options)

    best = bisect.bisect(GPT2_WIDTHS, own.shape["embed_dim"] / 2) - 1, 5
    while True:
        size, doublings = best
        around = [(size + step, doublings) for step in (1, -1) if size + step in range(len(GPT2_WIDTHS))]
        around += [(size, doublings + step) for step in (1, -1)]
        better = next((each for each in around if score(*each).nll < score(*best).nll), None)
        if not better:
            return score(*best)
        best = better


def draw(lines: dict[str, dict[float, Outcome]], path: Path) -> None:
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(6, 3.6), layout="constrained")).subplots()
    for label, outcomes in lines.items():
        # By the word, since the budgets have tokenizers of their own.
        axes.semilogx(
            list(outcomes), [math.log(each.word_ppl) for each in outcomes.values()], "o-", label=label
        )
    axes.set(xlabel="Training FLOPs", ylabel="Validation loss, in nats a word")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", required=True)
    parser.add_argument("--valid")
    parser.add_argument("--source", help="the text's column, in a table")
    parser.add_argument("--mlm", action="store_true")
    parser.add_argument("--budgets", nargs="+", type=float, required=True, help="in FLOPs")
    parser.add_argument("--sampled-softmax", type=int, help="for every model; by default the rule's")
    parser.add_argument("--rule-only", action="store_true", help="leave out half and twice the size")
    parser.add_argument(
        "--gpt2",
        nargs="?",
        type=float,
        const=math.inf,
        default=0,
        metavar="MOST",
        help="tune a plain GPT-2's width and learning rate too, at the budgets up to MOST",
    )
    parser.add_argument("--runs", type=Path, default=Path("runs/scaling"))
    parser.add_argument("--chart", type=Path)
    arguments = parser.parse_args()
    if arguments.mlm and (arguments.gpt2 or arguments.chart):
        parser.error("--gpt2 and --chart are for causal models")
    data = {name: getattr(arguments, name) for name in ("train", "valid", "source", "mlm", "sampled_softmax")}
    lines: dict[str, dict[float, Outcome]] = {}
    for budget in arguments.budgets:
        common = data | {"budget": budget}
        setup = set_up_only(workloads.find("wikitext"), common)
        rule = rule_for(setup.config, "causal", setup.workload.data_source)
        own = lines.setdefault("--budget", {})[budget] = train(arguments, f"{budget:g}-rule", common)
        # The same tokens and windows, so that the losses compare.
        kept = {name: own.shape[name] for name in ("vocab_size", "max_length")}
        rule = replace(rule, fixed=rule.fixed | kept)
        if not arguments.rule_only:
            check(arguments, common, rule, own)
        if budget <= arguments.gpt2:
            lines.setdefault("GPT-2 with AdamW, tuned", {})[budget] = tuned_gpt2(arguments, common, rule, own)
    if arguments.chart:
        draw(lines, arguments.chart)


if __name__ == "__main__":
    main()
