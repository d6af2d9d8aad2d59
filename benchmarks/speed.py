"""ignite_lm against transformers' Trainer, each in a process of its own, in turn.

python benchmarks/speed.py --text WIKITEXT_2 --dialogues SGD_DIALOGUE --pairs E2E/devset.csv
python benchmarks/speed.py --work classify tag --labelled BANKING77 --tagged WNUT_17
python benchmarks/speed.py --work causal-budget masked-quick --text WIKITEXT_2 --against OTHER_CHECKOUT
python benchmarks/speed.py --suite gpu
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from ignite_lm.models.patches.allocator import TUNABLES
from outcomes import spread

SMALL = {"tokenizer": "google-bert/bert-base-cased", "embed_dim": 256, "hidden_dim": 1024, "num_layers": 4}
SMALL |= {"num_heads": 4, "max_length": 128, "dropout": 0.1, "optimizer": "adamw", "train_limit": 4096}
WHOLE_SOFTMAX = {"arch": "gpt2", "sampled_softmax": 0}  # as the Trainer has it
PAPER = {"d_loss_weight": 50, "correction_weight": 0, "mlm_probability": 0.15}  # as the Trainer's side has it
PAPER |= {"local_init": False, "embedding_scale": 1, "init_std": 0.02}
BASE = {"embed_dim": 768, "hidden_dim": 3072, "num_layers": 12, "num_heads": 12, "optimizer": "adamw"}
GPT2 = BASE | {"arch": "gpt2", "tokenizer": "{made}/gpt2", "dropout": 0.0}
BERT = BASE | {"arch": "bert", "mlm": True, "tokenizer": "{made}/bert", "dropout": 0.1}
EVERY_WEIGHT = {"freeze_layers": 0, "freeze_embeddings": False, "eval_first": False}
DISTILBERT = EVERY_WEIGHT | {"model": "distilbert/distilbert-base-uncased", "fit_head": False}
T5 = {"model": "google-t5/t5-small", "eval_first": False}
# The workload, its data, and its settings. Names in braces are this script's options.
SUITES: dict[str, dict[str, tuple[str, str, dict[str, Any]]]] = {
    "cpu": {
        "causal": ("wikitext", "{text}", SMALL | WHOLE_SOFTMAX),
        "masked": ("wikitext", "{text}", SMALL | {"arch": "bert", "mlm": True}),
        "causal-budget": ("wikitext", "{text}", {"budget": "1.3e14"}),
        "masked-quick": ("wikitext", "{text}", {"mlm": True}),
        "electra": ("electra", "{text}", SMALL | PAPER | {"generator_size": 0.25}),
        "dialogue": ("dialogue", "{dialogues}", EVERY_WEIGHT | {"model": "distilbert/distilgpt2"}),
        "seq2seq": ("seq2seq", "{pairs}", T5),
        "classify": ("classify", "{labelled}", DISTILBERT | {"batch_size": 32}),
        "tag": ("tag", "{tagged}", DISTILBERT),
        "generate": ("seq2seq", "{pairs}", T5 | {"valid_size": 96, "beam_size": 4}),
    },
    "gpu": {
        "causal-124M": ("wikitext", "{made}/text.txt", GPT2 | WHOLE_SOFTMAX | {"max_length": 1024}),
        "masked-110M": ("wikitext", "{made}/text.txt", BERT | {"max_length": 512, "batch_size": 32}),
        "electra-small": (
            "electra",
            "{made}/text.txt",
            {"preset": "small", "tokenizer": "{made}/bert", "batch_size": 128},
        ),
        "uneven-rows": ("dialogue", "{made}/pairs.jsonl", GPT2 | {"max_length": 512, "batch_size": 32}),
    },
}
WITH_MUON = ("causal-budget", "masked-quick")  # our own recipes, which the Trainer cannot run
OTHER = "other-checkout"
# A tuned Trainer has our allocator settings and, for rows of uneven length, length grouping.
SIDES = ("ignite_lm", "ignite_lm+compile", "Trainer", "tuned-Trainer", "tuned-Trainer+compile")
DEFAULTS = {
    "cpu": {"sides": ["ignite_lm", "tuned-Trainer", "Trainer"], "steps": 23, "warm_up": 3, "repeats": 5},
    "gpu": {"sides": [side for side in SIDES if side != "Trainer"], "steps": 60, "warm_up": 10, "repeats": 1},
}


def ours(name: str, options: dict[str, Any], warm_up: int, steps: int, generates: bool) -> dict[str, float]:
    from ignite.engine import Events

    import ignite_lm
    from ignite_lm.engine.handlers.speed import peak_memory_mb
    from ignite_lm.tools.diagnostics import throughput, trials

    run, clock = ignite_lm.build(name, **options), throughput.clock  # where every release has it
    if generates:
        started = time.perf_counter()
        examples = run._handlers.evaluation.score("valid").scores["examples"]
        return {"speed": examples / (time.perf_counter() - started)}
    update, found, times, tokens = run.trainer.update, {}, [], []

    def finish() -> None:
        speed = sum(tokens[warm_up:]) / (clock(run.device) - times[0])
        found.update(speed=speed, memory=peak_memory_mb(run.device))
        if options["compile"] and not update.compilation.enabled:
            sys.exit("--compile fell back to eager mode, as it always does on a CPU.")
        flops = throughput.flops_per_token(run) * speed
        found.update(flops=flops, of_peak=flops / throughput.matmul_peak(run.device, update.precision.dtype))
        raise trials.Enough  # evaluation and saving are not what is measured

    run.trainer.add_event_handler(
        Events.ITERATION_COMPLETED, lambda e: tokens.append(e.state.output["input_tokens"])
    )
    trials.at_update(run, warm_up, lambda: times.append(clock(run.device)))
    trials.at_update(run, steps, finish)
    try:
        return run.fit()
    except trials.Enough:
        return found


def measure(work: str, side: str, arguments: argparse.Namespace) -> dict[str, float]:
    from ignite_lm import workloads
    from ignite_lm.engine.handlers.speed import peak_memory_mb
    from ignite_lm.engine.parallel.ranks import choose_device
    from ignite_lm.engine.precision import choose_precision
    from ignite_lm.running.build import set_up_only

    (name, data, own), device = SUITES[arguments.suite][work], choose_device(arguments.device)
    precision = choose_precision(arguments.precision, device, "t5" if name == "seq2seq" else "")
    shared = {} if work in WITH_MUON else {"batch_size": 16, "lr": 1e-4, "max_steps": arguments.steps}
    options = {"data": data, "eval_every": 10_000} | shared | own
    options = {key: v.format(**vars(arguments)) if isinstance(v, str) else v for key, v in options.items()}
    options |= {"device": device.type, "precision": precision}
    options |= {"compile": "compile" in side} | (
        {"batch_size": arguments.batch_size} if arguments.batch_size else {}
    )
    with tempfile.TemporaryDirectory() as folder:
        if side.startswith("ignite_lm") or side == OTHER:
            options |= {"run_dir": folder}
            found = ours(name, options, arguments.warm_up, arguments.steps, work == "generate")
        else:
            import peer

            setup = set_up_only(workloads.find(name), options)
            if side == "prepare":
                found = {}
            elif work == "generate":
                found = {"speed": peer.generate(setup, folder, precision)}
            else:
                grouped = "tuned" in side and name not in ("wikitext", "electra")
                found = {"speed": peer.train(setup, folder, precision, grouped, arguments.warm_up)}
    return {"memory": peak_memory_mb(device) or 0.0} | found


def start(work: str, side: str, made: str, against: str | None, *more: str) -> subprocess.Popen:
    command = [sys.executable, *sys.argv, "--made", made, "--one", work, side, *more]
    environment = os.environ | {"GLIBC_TUNABLES": "" if side == "Trainer" else TUNABLES}
    environment |= {"PYTHONPATH": against} if against and side == OTHER else {}
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def compare(work: str, sides: list[str], repeats: int, made: str, against: str | None) -> None:
    sides = [side for side in sides if not (work in WITH_MUON and "Trainer" in side)]
    runs: dict[str, list[dict[str, float]]] = {side: [] for side in sides}
    for side in sides * repeats:
        process = start(work, side, made, against)
        output, errors = process.communicate()
        if process.returncode:
            print(f"{work}, {side} failed:\n{errors[-2000:]}", flush=True)
        else:
            runs[side].append(json.loads(output.splitlines()[-1]))
    speeds = {side: [run["speed"] for run in own] for side, own in runs.items() if len(own) == repeats}
    best = max((s for s in speeds if "ignite" in s), key=lambda s: statistics.median(speeds[s]), default=None)
    unit, form = ("examples/s", ".1f") if work == "generate" else ("tokens/s", ",.0f")
    for side, own in speeds.items():
        middle = {key: statistics.median(run[key] for run in runs[side]) for key in runs[side][0]}
        line = f"{work:14}{side:23}{spread(own, form)} {unit}, {middle['memory']:,.0f} MB"
        if "of_peak" in middle:
            line += f", {middle['flops'] / 1e12:.3g} TFLOP/s, {middle['of_peak']:.0%} of the matmul peak"
        if best and "ignite" not in side:
            ratios = [ours / theirs for ours, theirs in zip(speeds[best], own, strict=True)]
            line += f"; {best} is {spread(ratios, '.2f')} times as fast"
        print(line, flush=True)
    if len(speeds) < len(sides):
        raise ChildProcessError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=list(SUITES), default="cpu", help="gpu needs no network")
    for name in ("text", "dialogues", "pairs", "labelled", "tagged"):
        parser.add_argument(
            f"--{name}", default="sample", help="the cpu suite's data; default: the built-in sample"
        )
    parser.add_argument("--work", nargs="+", choices=[work for suite in SUITES.values() for work in suite])
    parser.add_argument("--sides", nargs="+", choices=SIDES)
    parser.add_argument("--steps", type=int, help="updates, with those of the warm-up")
    parser.add_argument("--warm-up", type=int, help="updates that are not timed")
    parser.add_argument("--repeats", type=int, help="the median and the range are shown")
    parser.add_argument("--batch-size", type=int, help="in place of each row's own, for a smaller device")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--compile", action="store_true", help="add ignite_lm+compile to the sides")
    parser.add_argument("--against", metavar="CHECKOUT", help="add another commit of ignite_lm to the sides")
    parser.add_argument("--made", help=argparse.SUPPRESS)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    parser.set_defaults(**DEFAULTS[parser.parse_args().suite])
    arguments = parser.parse_args()
    if arguments.one:
        print(json.dumps(measure(*arguments.one, arguments)))
        return
    works, failed = arguments.work or list(SUITES[arguments.suite]), False
    sides = list(dict.fromkeys(arguments.sides + ["ignite_lm+compile"] * arguments.compile))
    sides += [OTHER] * bool(arguments.against)
    if not set(works) <= set(SUITES[arguments.suite]):
        parser.error(f"the {arguments.suite} suite has {', '.join(SUITES[arguments.suite])}")
    with tempfile.TemporaryDirectory() as made:
        if arguments.suite == "gpu":
            import synthetic

            synthetic.write(Path(made))
        # Untimed and all at once, these fill the caches of tokens and of compiled kernels.
        early = ["prepare", *(side for side in sides if "compile" in side and (os.cpu_count() or 1) >= 8)]
        for process in [
            start(w, side, made, None, "--steps", "3", "--warm-up", "1") for w in works for side in early
        ]:
            process.communicate()
        for work in works:
            try:
                compare(work, sides, arguments.repeats, made, arguments.against)
            except ChildProcessError:
                failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main()
