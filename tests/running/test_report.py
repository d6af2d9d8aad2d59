import base64
import json
import random
import re
import statistics
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import tiny
from ignite_lm.engine.metrics import labels as metrics
from ignite_lm.engine.metrics.generated import text_scores
from ignite_lm.running.reporting import comparison
from ignite_lm.running.reporting.labels import Labels

ATTACK = '<script>alert(1)</script><img src="x">'


@pytest.fixture
def no_charts():
    """Here they are drawn."""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data.strip() + "|" * bool(data.strip())


def test_a_runs_page_stands_alone_and_users_text_stays_text():
    file = tiny.write_rows("test.jsonl", [{"source": ATTACK, "target": "<b>x</b>"}])
    run = tiny.build("summarize", test=file, separator="<i>", run_dir="<u>run")
    for step in (1, 2):
        tiny.at_step(run, step, lambda: run.log({f"{ATTACK}$\\bad$": 1}))
    run.fit()
    page = Page(run.dir / "report.html")
    assert not page.tags & {"script", "b", "i", "u"} and page.text.count(ATTACK) == 2
    assert all(source.startswith("data:image/svg+xml;base64,") for source in page.sources)
    assert "#0072b2" in base64.b64decode(page.sources[0].split(",")[1]).decode()


def test_several_runs_are_compared(cli):
    runs = [tiny.fit("dialogue", seed=seed, lr=lr).dir for seed, lr in ((0, 0.01), (1, 0.01), (0, 0.02))]
    assert cli("report", *runs, "--output", "all.html")[0] == 0
    text = Page("all.html").text
    assert re.search(r"Settings that differ.*\|lr\|0.01\|0.01\|0.02\|seed\|0\|1\|0\|Curves", text)
    nlls = [tiny.metrics(run)["valid"]["nll"] for run in runs[:2]]
    assert f"valid nll|{statistics.fmean(nlls):.4g} ± {statistics.stdev(nlls):.4g}|" in text


def test_scores_over_different_rows_are_not_compared_in_silence(cli):
    same, other = tiny.fit("dialogue").dir, tiny.fit("seq2seq", eval_limit=2).dir
    assert "different data" not in cli("report", same, tiny.fit("seq2seq").dir)[2]
    assert "different data" in cli("report", same, other)[2]
    assert "valid and test scores are over different data" in Page("report.html").text


def test_the_page_leads_with_the_result_and_has_the_settings_as_they_came_to_be():
    run = tiny.fit("seq2seq", eval_first=True, epochs=1, min_steps=12, best_metric="nll")
    result, text = tiny.metrics(run.dir), Page(run.dir / "report.html").text
    assert (
        f"|nll|{result['valid']['nll']:.4g}|{result['test']['nll']:.4g}|"
        f"{result['baseline']['nll']:.4g} the start|" in text
    )
    order = [
        "the start",
        "Loss|",
        "Best test predictions",
        "Worst test",
        "were chosen",
        "|epochs|3|",
        "The other",
        "|adam_eps|",
    ]
    assert [text.index(part) for part in order] == sorted(text.index(part) for part in order)


def difference(*folders, cli):
    assert cli("report", *folders)[0] == 0
    return list(
        map(
            float,
            re.search(r"\|(-[.\d]+)\|(-[.\d]+) to (-[.\d]+)\|beyond", Page("report.html").text).groups(),
        )
    )


def test_a_difference_between_runs_has_a_bootstrap_interval(cli):
    folders = [tiny.fit("summarize", max_steps=1).dir for _ in range(2)]
    for folder, right in zip(folders, (100, 160), strict=True):
        rows = [
            {"source": str(n), "prediction": "yes" if n < right else "no", "references": ["yes"]}
            for n in range(400)
        ]
        tiny.write_rows(folder / "predictions/valid.jsonl", rows)
    half_width = 1.96 * 100 * (0.15 * 0.85 / 400) ** 0.5
    assert difference(*folders, cli=cli) == pytest.approx([-15, -15 - half_width, -15 + half_width], abs=0.4)


def test_taggers_are_compared_by_their_f1_though_no_sentence_is_all_right(cli):
    seqeval = pytest.importorskip("seqeval.metrics")
    folders, actual, scores = [tiny.fit("tag", max_steps=1).dir for _ in range(2)], ["B-x"] * 9, []
    for folder, most in zip(folders, (4, 3), strict=True):
        predicted = [["B-x"] * (n % most) + ["O"] * (9 - n % most) for n in range(120)]
        rows = [
            {"source": "a " * 9, "prediction": " ".join(own), "references": [" ".join(actual)]}
            for own in predicted
        ]
        tiny.write_rows(folder / "predictions/valid.jsonl", rows)
        scores.append(seqeval.f1_score([actual] * 120, predicted))
    mean, low, high = difference(*folders, cli=cli)
    assert low < mean == pytest.approx(scores[1] - scores[0], abs=1e-3) and mean < high


@pytest.mark.parametrize(
    ("problem", "name"),
    [
        ("single", "accuracy"),
        ("single", "macro_f1"),
        ("single", "mcc"),
        ("multi", "micro_f1"),
        ("multi", "accuracy"),
        ("regression", "spearman"),
        ("tags", "recall"),
        ("tags", "macro_f1"),
        (None, "bleu_rouge"),
    ],
)
def test_a_resampled_score_is_the_runs_own_score_of_those_rows(problem, name):
    rng = random.Random(0)
    choices = {"tags": ["O", "B-x", "I-x"], "regression": ["0.5", "1", "4"]}.get(problem, ["a", "b", "c"])

    def labels():
        return (
            sorted(rng.sample(choices, 2))
            if problem == "multi"
            else rng.choices(choices, k=1 if problem in ("single", "regression") else 6)
        )

    rows, drawn = (
        [{"predicted": labels(), "actual": labels()} for _ in range(40)],
        np.array([rng.randrange(3) for _ in range(40)]),
    )
    for row in rows:
        row |= {
            "source": "a",
            "prediction": " ".join(row["predicted"]),
            "references": [" ".join(row["actual"])],
            "at_limit": 0,
        }
    repeated = [row for row, count in zip(rows, drawn, strict=True) for _ in range(count)]
    if problem:
        found = comparison.of_labels(Labels(rows, {"problem": problem, "label_separator": " "}), name)
        expected = {"tags": metrics.tag_scores, "regression": metrics.number_scores}.get(
            problem, metrics.label_scores
        )(repeated)
    else:
        found, expected = comparison.of_texts(rows, name), text_scores(repeated)
    assert (found[0], found[1](drawn)) == (name, pytest.approx(expected[name]))


def test_a_classifiers_page_leads_with_what_is_worst(cli):
    folder = tiny.fit("classify", max_steps=1).dir
    cases = [("a", "a", 0.9)] * 9 + [("b", ATTACK, 0.99)] * 5 + [("b", "b", 0.9)] * 5 + [(ATTACK, "a", 0.6)]
    rows = [
        {"source": f"row {n}", "prediction": p, "references": [a], "score": s}
        for n, (a, p, s) in enumerate(cases)
    ]
    tiny.write_rows(folder / "predictions/test.jsonl", rows)
    cli("report", folder)
    page = Page("report.html")
    assert (
        "script" not in page.tags
        and f"Examples|{ATTACK}|0.000|0.000|0.000|1|b|1.000|0.500|0.667|10|a|" in page.text
    )
    assert f"Share of the actual|b|{ATTACK}|5|50%|" in page.text
    assert re.findall(r"\|row (\d+)\|", page.text) == ["9", "19"]


def test_the_logged_speed_is_the_current_one(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("ignite_lm.engine.handlers.speed.time.perf_counter", lambda: now[0])
    run = tiny.build(train_limit=8, max_steps=7)
    run.add_batch_transform(
        lambda _: now.__setitem__(0, now[0] + (10 if run.trainer.state.iteration == 7 else 1))
    )
    run.fit()
    speeds = [row["train/tokens_per_second"] for row in tiny.lines(run.dir / "history.jsonl")]
    assert speeds[-1] == pytest.approx(speeds[-2] / 10)


def test_progress_has_the_pace_since_a_resume_and_the_metrics_that_of_the_whole_run(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr("ignite_lm.engine.handlers.speed.time.perf_counter", lambda: now[0])
    monkeypatch.setattr("ignite_lm.engine.handlers.progress.LINE_SECONDS", 0)
    for steps, seconds in ((6, 10), (16, 1)):
        run = tiny.build(train_limit=8, max_steps=steps, run_dir="run")
        run.add_batch_transform(lambda _, seconds=seconds: now.__setitem__(0, now[0] + seconds))
        run.fit()
    tokens = run.config.batch_size * run.config.max_length
    assert re.search(rf"step 11/16 .* {tokens} tokens/s  00:05 left", "".join(capsys.readouterr()))
    # The first three updates of each start are not timed.
    assert tiny.metrics(run.dir)["speed"]["tokens_per_second"] == pytest.approx(tokens * 10 / (3 * 10 + 7))


def test_runs_are_ranked_over_their_seeds(cli):
    ttest_ind = pytest.importorskip("scipy.stats").ttest_ind

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ignite_lm.running.reporting.report._chart", lambda runs, name: "")
        runs = {
            lr: [
                str(tiny.fit(lr=lr, seed=seed, run_dir=f"{lr}-{seed}", eval_limit=4).dir) for seed in range(3)
            ]
            for lr in (0.001, 0.02, 0.00101)
        }
        for first, second in ((0.02, 0.001), (0.00101, 0.001)):
            found = json.loads(cli("report", *runs[second], *runs[first], "--json")[1])
            own, other = (
                [tiny.metrics(run)["valid"][found["metric"]] for run in runs[lr]] for lr in (first, second)
            )
            assert [entry["settings"] for entry in found["ranking"]] == [{"lr": first}, {"lr": second}]
            assert (found["ranking"][0]["mean"], found["ranking"][0]["spread"]) == pytest.approx(
                (np.mean(own), np.std(own, ddof=1))
            )
            assert (
                found["lead"]["beyond_noise"]
                == (ttest_ind(own, other, equal_var=False).pvalue < 0.05)
                == (first == 0.02)
            )
        assert "several seeds" in cli("report", runs[0.02][0], runs[0.001][0])[1]
    page = Path("report.html").read_text()
    assert (
        page.index("Ranking by") < page.index("Each run")
        and 'by lr" src="data:image/svg+xml;base64,PD94' in page
    )
