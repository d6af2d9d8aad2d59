"""What a run prints before it starts and when it ends."""

from collections.abc import Collection, Mapping
from typing import Any

from ignite_lm import console
from ignite_lm.config.groups import TeacherOptions
from ignite_lm.data.files.splits import Splits
from ignite_lm.engine.handlers.evaluation import examples_of
from ignite_lm.engine.handlers.progress import show_scores
from ignite_lm.engine.metrics.directions import DIRECTIONS, OTHER_SEARCHES, SIMPLE_METHODS
from ignite_lm.store.folder import RunFolder
from ignite_lm.workloads.base import Workload

ROUGH = 30  # validation examples. Fewer say next to nothing


def _model(workload: Workload) -> str:
    config, params = workload.config, workload.objective.own_parameters()
    name = config.model or config.weights or f"{workload.objective.model.config.model_type} from scratch"
    size, trained = sum(p.numel() for p in params), sum(p.numel() for p in params if p.requires_grad)
    part = f" ({trained:,} trained)" if trained < size else ""
    text = f"vocabulary {len(workload.tokenizer):,}, length {workload.max_length}"
    return f"{name}, {size / 1e6:,.2f}M parameters{part}, {text}"


def describe_rows(accounts: Collection[Mapping[str, Any]]) -> str:
    fates = {
        "rows": "kept",
        "cut": "of them cut",
        "too_long": "too long to score",
        "skipped": "skipped as empty",
        "unusable": "skipped with nothing to compare",
        "scored_too": "left out of training since they are scored",
        "seen": "not scored since the model was trained on them",
    }
    totals = {fate: sum(account.get(key, 0) for account in accounts) for key, fate in fates.items()}
    return ", ".join(f"{count:,} {fate}" for fate, count in totals.items() if count)


def describe_data(
    splits: Splits, examples: Mapping[str, int], accounts: Mapping[str, Any], mixture: str
) -> dict[str, str]:
    """What became of the input."""
    counts = (f"{n:,} {split}{' (held out)' * (split not in splits.files)}" for split, n in examples.items())
    files = (
        f"{split}: {console.some((path.name for path in paths), 4)}" for split, paths in splits.files.items()
    )
    rows = {"Data": f"{splits.name}: {', '.join(counts)} examples", "Mixture": mixture}
    rows |= {"Files": "; ".join(files), "Left out": console.some(splits.left_out)}
    if first := next((account for account in accounts.values() if "columns" in account), None):
        unused = dict.fromkeys(
            name for account in accounts.values() for name in account.get("unused_columns", ())
        )
        rows["Columns"] = ", ".join(
            f"{role}: {console.excerpt(name, 60)}" for role, name in first["columns"].items()
        )
        rows["Columns"] += f"; unused: {console.some(unused, 10)}" if unused else ""
    rows["Rows"] = describe_rows(accounts.values())
    return {label: text for label, text in rows.items() if text}


def describe_training(workload: Workload, updates: int, per_epoch: int) -> dict[str, str]:
    config, rows = workload.config, {"Model": _model(workload)}
    if updates:
        if TeacherOptions.of(config).teacher:
            rows["Teacher"] = f"{config.teacher}, with {config.teacher_weight:.0%} of the loss"
        epochs = updates / per_epoch
        others = ", ".join(name for name in workload.presets if name != config.preset)
        rows["Training"] = (
            f"{updates:,} updates of {config.batch_size} examples "
            f"({epochs:.3g} epoch{'' if epochs == 1 else 's'}), "
            f"{config.optimizer} at learning rate {config.lr:g}, {config.schedule}; "
            f"best by {config.best_metric}"
        )
        rows["Preset"] = f"{config.preset} (also: {others})" if others else config.preset
    return rows


def show_thresholds(metrics: Mapping[str, Any]) -> None:
    best = metrics.get("best_threshold")
    rows = [
        row
        for row in metrics.get("thresholds", ())
        if best is None or row["threshold"] == best or round(row["threshold"] * 20) % 4 == 2
    ]
    if rows and metrics["valid"]["examples"] >= ROUGH:
        console.say(
            f"\nOn the {metrics['valid']['examples']:,} validation rows, `predict --threshold` gives:"
        )
        cells = {
            name: "".join(f"{row[name]:<7.{2 if name == 'threshold' else 3}f}" for row in rows).rstrip()
            for name in rows[0]
        }
        console.table(
            {f"  {name}": text for name, text in cells.items()} | ({"  best": f"{best:g}"} if best else {})
        )


def other_searches(scores: Mapping[str, Any], ending: str = "") -> dict[str, str]:
    """`ending` follows each line's label."""
    found: dict[str, str] = {}
    for prefix, label in OTHER_SEARCHES.items() if {"queries", "passages"} <= scores.keys() else ():
        if own := {name.removeprefix(prefix): v for name, v in scores.items() if name.startswith(prefix)}:
            sizes = "" if found else "  ({queries:,} queries, {passages:,} passages)".format_map(scores)
            found[label + ending] = show_scores(own) + sizes
    return found


def against_simple(scores: Mapping[str, Any], split: str) -> dict[str, str]:
    """The strongest simple method that was scored on the same rows."""
    for name, methods in SIMPLE_METHODS.items():
        for method, key in methods.items():
            if scores.get(name) is not None and scores.get(key) is not None:
                wins = (
                    scores[key] < scores[name] if DIRECTIONS[name] == "lower" else scores[key] > scores[name]
                )
                said = f"{show_scores({name: scores[key]})} on the {split} rows by {method}"
                verdict = ", which is better than the model. More rows or --epochs may help" if wins else ""
                return {"Simple": said + verdict}
    return {}


def summarize(
    metrics: Mapping[str, Any], folder: RunFolder, predictions: list[dict[str, Any]], caveat: str
) -> None:
    if predictions:
        console.say(f"\n{examples_of(predictions)}")
    show_thresholds(metrics)
    best = "" if metrics["best_step"] is None else f"; the best model is from step {metrics['best_step']}"
    if metrics["best_step"] == 0 and metrics["status"] != "interrupted":
        best = "; no update did better than the start, which is the best model"
    rows = {"Status": f"{metrics['status'].replace('_', ' ')} at step {metrics['step']}{best}"}
    if caveat:
        rows["Data"] = caveat
    labels = {"baseline": "Start", "train": "Train", "valid": "Valid", "test": "Test"}
    rows |= {
        label: show_scores(metrics[key]) or "no row has a label"
        for key, label in labels.items()
        if metrics.get(key)
    }
    for split in ("valid", "test"):
        rows |= other_searches(metrics.get(split, {}), f", {split}")
    split = "test" if metrics.get("test", {}).get("examples") else "valid"
    rows |= against_simple(metrics.get(split, {}), "test" if split == "test" else "validation")
    if (speed := metrics["speed"])["train_seconds"]:
        rows["Speed"] = (
            f"{speed['examples_per_second']:,.1f} examples/s, {speed['tokens_per_second']:,.0f} tokens/s, "
            f"{speed['train_seconds']:,.0f} s of training"
        ) + (f", {console.flops(amount)} FLOPs" if (amount := speed.get("train_flops")) else "")
    if metrics["status"] == "interrupted":
        rows["Resume"] = f"the same command with --run-dir {folder.path}"
    else:
        rows |= {"Model": str(folder.best)} if best else {}
        rows["Report"] = str(folder.report)
    console.say("")
    console.table(rows)
