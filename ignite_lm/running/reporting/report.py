"""One self-contained HTML page about one run or several."""

import base64
import io
import json
import statistics
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from ignite_lm.engine.metrics.directions import BM25, DIRECTIONS, RETRIEVED, SIMPLE
from ignite_lm.running.reporting import comparison, ranking
from ignite_lm.running.reporting.stored import Stored, differently_scored
from ignite_lm.store.folder import TOTALS

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_DASHES = ("solid", "dashed", "dotted")
# Counts, constants and rescalings of what is drawn already.
_NOT_DRAWN = {*TOTALS, "majority_accuracy", "reference_nll", "longer_accuracy"}
_NOT_DRAWN |= {
    "unigram_nll",
    "first_sentence_rouge1",
    "copying_chrf",
    "temperature",
    "bits_per_byte",
    "pseudo_word_ppl",
    "rougeLsum",
}
_NOT_DRAWN |= {"ppl", "word_ppl", "rouge2", "distinct_1"}
_LOSS = "training and validation loss"


def _style(number: int) -> tuple[str, str]:
    return _COLOURS[number % len(_COLOURS)], _DASHES[number // len(_COLOURS) % len(_DASHES)]


def _chart(runs: Sequence[Stored], name: str) -> str:
    """An SVG of numbers alone: all words are the page's, where they are escaped."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.4, 3.2) if name == _LOSS else (4.2, 2.5))
    axes = figure.add_axes((0.07, 0.1, 0.91, 0.86) if name == _LOSS else (0.18, 0.12, 0.78, 0.8))
    for number, run in enumerate(runs):
        (colour, dashes), (training, drawn) = _style(number), run.losses() if name == _LOSS else ("", name)
        if points := run.curve(training):
            axes.plot(*zip(*points, strict=True), color=colour, ls=dashes, lw=1, alpha=0.45)
        if points := run.curve(drawn):
            axes.plot(
                *zip(*points, strict=True), color=colour, ls=dashes, lw=1.6, marker="." * (len(points) < 30)
            )
        for step, value in points if drawn.startswith("valid/") else ():
            if step == run.metrics.get("best_step"):
                axes.plot(step, value, "o", color=colour, markerfacecolor="none", markersize=11)
    axes.locator_params(nbins=5)
    axes.locator_params("x", integer=True)
    return _finished(figure)


def _finished(figure: Any) -> str:
    [axes] = figure.axes
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return base64.b64encode(svg.getvalue()).decode()


def _number(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.1f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
    return "" if value is None else f"{value:,}" if type(value) is int else str(value)


def _over_seeds(runs: Sequence[Stored]) -> list[dict[str, Any]]:
    """Mean and standard deviation, for each set of ended runs that differ by their seed alone."""
    groups: dict[str, dict[int, Stored]] = {}
    for run in runs:
        if run.metrics.get("status") in ("finished", "early_stopped"):
            groups.setdefault(json.dumps(run.settings | {"seed": None}), {})[run.settings["seed"]] = run
    found = []
    for group in (list(seeds.values()) for seeds in groups.values() if len(seeds) > 1):
        scores = [run.scores() for run in group]
        shared = {name: [s[name] for s in scores] for name in scores[0] if all(name in s for s in scores)}
        spread = {
            name: (statistics.fmean(v), statistics.stdev(v)) for name, v in shared.items() if len(set(v)) > 1
        }
        found.append({"names": [run.name for run in group], "scores": spread})
    return found


def _comparisons(runs: Sequence[Stored]) -> Iterator[dict[str, Any]]:
    """Among the runs with predictions for the same validation rows: how far each is behind the best."""
    groups: dict[str, list[Stored]] = {}
    for run in runs:
        if run.predicted_rows:
            groups.setdefault(run.predicted_rows, []).append(run)
    for group in (group for group in groups.values() if len(group) > 1):
        names, scores = zip(
            *(run.resampled(group[0].settings["best_metric"], group) for run in group), strict=True
        )
        size, sign = len(group[0].predicted["valid"]), 1 if DIRECTIONS.get(names[0]) == "lower" else -1
        values = [score(np.ones(size, int)) for score in scores]
        best, *others = sorted(range(len(group)), key=lambda at: sign * values[at])
        rows = [
            (group[at], values[at], comparison.paired_bootstrap(scores[best], scores[at], size))
            for at in others
        ]
        yield {"name": names[0], "size": size, "best": group[best], "score": values[best], "others": rows}


def _against(entries: list[dict[str, Any]], name: str) -> tuple[str, list[Any]]:
    """The score by one setting. Values that are no numbers are numbered, and come with the chart."""
    from matplotlib.figure import Figure

    values = [entry["settings"][name] for entry in entries]
    listed = [] if all(type(value) in (int, float) for value in values) else sorted(set(map(str, values)))
    places = [listed.index(str(value)) + 1 for value in values] if listed else values
    axes = (figure := Figure(figsize=(4.2, 2.5))).add_axes((0.18, 0.14, 0.78, 0.8))
    for place, entry in zip(places, entries, strict=True):
        colour = _COLOURS[entry is entries[0]]
        filling = "none" if entry["stopped_early"] else colour
        axes.errorbar(place, entry["mean"], entry["spread"], fmt="o", color=colour, markerfacecolor=filling)
    if not listed and 0 < 10 * min(places) <= max(places):
        axes.set_xscale("log")
    elif len(set(places)) < 7:
        axes.set_xticks(sorted(set(places)))
    axes.margins(x=0.12)
    return _finished(figure), listed


def page(runs: Sequence[Stored], ranked: ranking.Ranked | None = None) -> str:
    entries = ranked["ranking"] if ranked and len(runs) > 1 else []
    logged = dict.fromkeys(name for run in runs for row in run.rows for name in row)
    scored = {name: name.split("/")[1] for name in logged if name.startswith("valid/")}
    drawn = [n for n in logged if n not in ("step", "epoch") and scored.get(n, n) not in _NOT_DRAWN]
    drawn = [name for name in drawn if not scored.get(name, "").startswith((BM25, RETRIEVED, SIMPLE))]
    best = {run.settings.get("best_metric") for run in runs}  # the one that is drawn for each source too
    drawn = [
        n
        for n in drawn
        if n not in scored or f"valid/{scored[n]}" not in set(logged) - {n} or scored[n] in best
    ]
    drawn = [name for name in drawn if not all(name in run.losses() for run in runs)]
    chosen = {"workload", *(name for run in runs for name in run.chosen)}
    scores = [run.scores() for run in runs]
    names = dict.fromkeys(name for run in runs for name in run.settings)
    settings = {name: [run.settings.get(name) for run in runs] for name in names}
    templates = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.filters["number"] = _number
    return templates.from_string(
        resources.files(__package__).joinpath("report.html").read_text("utf-8")
    ).render(
        runs=runs,
        styles=[_style(number) for number in range(len(runs))],
        charts={name: _chart(runs, name) for name in drawn if any(len(run.curve(name)) > 1 for run in runs)},
        scores={name: [own.get(name) for own in scores] for own in scores for name in own},
        differing={name: row for name, row in settings.items() if row.count(row[0]) < len(row)},
        same={
            name: row[0]
            for name, row in settings.items()
            if row.count(row[0]) == len(row) and row[0] not in (None, [])
        },
        loss_chart=_chart(runs, _LOSS) if any(run.curve("train/loss") for run in runs) else None,
        chosen=chosen,
        ranked=ranked if entries else None,
        verdict=ranked and ranking.verdict(ranked),
        by_setting={name: _against(entries, name) for name in entries[0]["settings"]} if entries[1:] else {},
        comparisons=list(_comparisons(runs)),
        differently_scored=differently_scored(runs),
        seeds=_over_seeds(runs),
    )


def is_a_report(path: Path) -> bool:
    """Whether `page` wrote this file, by the lines that every release has opened it with."""
    opening = Path(__file__).with_name("report.html").read_bytes().partition(b"<title>")[0]
    with path.open("rb") as file:
        return file.read(len(opening)) == opening
