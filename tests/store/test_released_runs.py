"""Runs that earlier releases left unfinished. Each `expected.json` has what that release made of its run."""

import json
import shutil
from pathlib import Path

import pytest

import ignite_lm
import tiny

STORED = tiny.ROOT / "tests/stored"
LAST_RELEASE = sorted(f"rules-4/{path.name}" for path in (STORED / "rules-4").iterdir())
EARLIER = ["format-1", "format-2", "format-3", "planned", "biased", "labels-as-written/plain"]
EARLIER += ["first-rules/lora", "first-rules/chatml"]


def restored(case):
    shutil.copytree(STORED / case, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def stored():
    return json.loads(Path("run/config.json").read_text())


def resumed(**options):
    return ignite_lm.build(
        stored()["workload"], run_dir="run", precision="fp32", device="cpu", **options
    ).fit()


def assert_scores(found, expected):
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("case", LAST_RELEASE)
def test_a_run_of_the_last_release_predicts_scores_exports_and_resumes_as_it_did(case, cli):
    expected = restored(case)
    wanted = expected["prediction"]
    assert cli("export", "run", "exported")[0] == cli("report", "run")[0] == 0
    for model in ("run", "run/best"):
        found = ignite_lm.load(model).predict([expected["text"]])[0]["prediction"]
        assert found == (pytest.approx(wanted, abs=1e-5) if case.endswith("embed") else wanted)
    status, output, errors = cli("evaluate", "run", "--json")
    assert status == 0, errors
    assert_scores(json.loads(output)["valid"], expected["best"])
    result = resumed()
    assert (result["status"], result["step"]) == ("finished", 4)
    assert_scores(tiny.history("run")[-1], expected["resumed"])


@pytest.mark.parametrize("case", EARLIER)
def test_an_earlier_run_resumes_as_it_did_and_is_then_used(case, cli, capsys):
    expected = restored(case)
    assert cli("export", max(Path("run/checkpoints").iterdir()), "exported")[0] == 0
    assert_scores(resumed()["valid"], expected)
    assert "earlier release" not in capsys.readouterr().err
    assert cli("predict", "run", "red fox")[0] == cli("report", "run")[0] == 0
    assert_scores(json.loads(cli("evaluate", "run", "--json")[1])["valid"], expected)


@pytest.mark.parametrize("case", ["first-rules/alpaca", "labels-as-written/word-rows"])
def test_a_run_that_read_other_rows_goes_on_only_with_rows_that_it_has_not_seen(case, cli, capsys):
    restored(case)
    with pytest.raises(ignite_lm.InputError, match="unknown which of today's it held out.*--valid"):
        resumed()
    rows = [{"instruction": "warm", "input": "sun", "output": "shines"}]
    if "word-rows" in case:
        rows = [{"words": ["warm", "sun"], "labels": ["O", "O"]}]
    result = resumed(data=stored()["settings"]["data"], valid=tiny.write_rows("new.jsonl", rows))
    assert (result["step"], result["valid"]["examples"]) == (4, 1)
    assert "An earlier release read or scored this data otherwise" in capsys.readouterr().err
    assert cli("evaluate", "run")[0] == 0


@pytest.mark.parametrize("case", ["first-rules/plain-template", "labels-as-written/vectors"])
def test_the_weights_of_a_run_that_misread_its_data_open(case, cli):
    restored(case)
    checkpoint = max(Path("run/checkpoints").iterdir())
    assert cli("predict", checkpoint, "red fox")[0] == cli("export", checkpoint, "exported")[0] == 0


def test_a_run_that_took_other_files_from_its_folder_goes_on_once_they_are_named():
    expected = restored("first-rules/novels")
    with pytest.raises(ignite_lm.InputError, match="name its files with --train"):
        resumed()
    assert_scores(resumed(train="data/The Girl on the Train.txt")["valid"], expected)


def test_a_run_from_an_earlier_runs_model_scores_none_of_its_training_rows(cli):
    restored("rules-4/summarize")
    rows = tiny.lines("data/rows.jsonl")
    unseen = {row["source"] for row in tiny.lines("run/predictions/valid.jsonl")}
    grown = tiny.write_rows("grown.jsonl", [*rows, {"source": "warm sun shines on", "target": "warm"}])
    child = tiny.fit("summarize", model="run/best", data=grown, valid_size=0.25, max_steps=1)
    scored = {row["source"] for row in tiny.lines(child.dir / "predictions/valid.jsonl")}
    assert len(scored) > 3 and scored <= unseen | {"warm sun shines on"}
    assert json.loads(cli("evaluate", "run", "--test", grown, "--json")[1])["test"]["examples"] == 7


def test_an_earlier_runs_file_that_has_grown_in_place_gives_no_held_out_rows(cli):
    restored("rules-4/summarize")
    tiny.write_rows("data/rows.jsonl", [*tiny.lines("data/rows.jsonl"), {"source": "warm", "target": "sun"}])
    with pytest.raises(ignite_lm.InputError, match="was trained on this data.*--valid"):
        tiny.build("summarize", model="run/best", data="data/rows.jsonl")
    assert "was trained on" in cli("evaluate", "run", "--test", "data/rows.jsonl")[2]
    other = tiny.pairs("new.jsonl", ("cold moon", "moon"))
    assert tiny.fit("summarize", model="run/best", data="data/rows.jsonl", valid=other, max_steps=1).dir


@pytest.mark.parametrize("case", ["rules-4/wikitext", "rules-4/electra"])
def test_a_resume_does_not_make_an_earlier_pretraining_run_forget_its_text(case):
    restored(case)
    resumed()
    [text] = stored()["data"]["files"]["train"]
    with pytest.raises(ignite_lm.InputError, match="was trained on this data"):
        tiny.build(stored()["workload"], model="run/best", data=text, valid_size=0.4)


def test_an_earlier_run_is_not_scored_on_the_rows_of_the_run_before_it(cli):
    restored("rules-4/summarize")
    shutil.copytree("run", "second")
    record = stored()
    record["settings"] |= {"model": "run/best", "data": "gone.jsonl"}
    record["data"] |= {"files": {"train": ["gone.jsonl"]}, "contents": {}, "fingerprint": "gone"}
    Path("second/config.json").write_text(json.dumps(record))
    rows = tiny.write_rows("copy.jsonl", tiny.lines("data/rows.jsonl")[::-1])
    held_out = len(tiny.lines("run/predictions/valid.jsonl"))
    assert json.loads(cli("evaluate", "second", "--test", rows, "--json")[1])["test"]["examples"] == held_out


def test_the_best_model_is_kept_where_its_score_cannot_be_compared():
    restored("rules-4/summarize")
    before = Path("run/best/model.safetensors").read_bytes()
    assert (
        resumed(data="data/rows.jsonl", valid=tiny.pairs("new.jsonl", ("warm sun", "sun")))["best_step"] == 4
    )
    assert Path("run/earlier-best-2/model.safetensors").read_bytes() == before


def test_a_model_from_scratch_keeps_its_architecture_when_the_recipe_changes(monkeypatch):
    tiny.interrupted(2, run_dir="run", hidden_dim=None, arch="llama")
    monkeypatch.setattr("ignite_lm.models.scratch._sizes", lambda config, arch: (24, 8, 2, 2))
    assert resumed()["status"] == "finished"
