import base64
import re
import statistics
from html.parser import HTMLParser
from pathlib import Path

import pytest

import tiny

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
        f"{result['baseline']['nll']:.4g} untrained|" in text
    )
    order = [
        "untrained",
        "Loss|",
        "Best test predictions",
        "Worst test",
        "were chosen",
        "|epochs|3|",
        "The other",
        "|adam_eps|",
    ]
    assert [text.index(part) for part in order] == sorted(text.index(part) for part in order)


def test_a_difference_between_runs_has_a_bootstrap_interval(cli):
    folders = [tiny.fit("seq2seq", max_steps=1).dir for _ in range(2)]
    for folder, right in zip(folders, (100, 160), strict=True):
        rows = [
            {"source": str(n), "prediction": "yes" if n < right else "no", "references": ["yes"]}
            for n in range(400)
        ]
        tiny.write_rows(folder / "predictions/test.jsonl", rows)
    cli("report", *folders)
    mean, low, high = map(
        float, re.search(r"\|([+.\d]+)\|([+.\d]+) to ([+.\d]+)\|beyond", Page("report.html").text).groups()
    )
    half_width = 1.96 * 100 * (0.15 * 0.85 / 400) ** 0.5
    assert (mean, low, high) == pytest.approx((15, 15 - half_width, 15 + half_width), abs=0.4)


def test_the_logged_speed_is_the_current_one(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("ignite_lm.handlers.speed.time.perf_counter", lambda: now[0])
    run = tiny.build(train_limit=8, max_steps=7)
    run.add_batch_transform(
        lambda _: now.__setitem__(0, now[0] + (10 if run.trainer.state.iteration == 7 else 1))
    )
    run.fit()
    speeds = [row["train/tokens_per_second"] for row in tiny.lines(run.dir / "history.jsonl")]
    assert speeds[-1] == pytest.approx(speeds[-2] / 10)
