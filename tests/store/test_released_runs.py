"""A run of each workload that version 0.2.0 left at step 3 of 4, with what that version made of it."""

import json
import shutil
from pathlib import Path

import pytest

import ignite_lm
import tiny

STORED = tiny.ROOT / "tests/stored/rules-4"


def assert_scores(found, expected):
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("name", sorted(path.name for path in STORED.iterdir()))
def test_it_predicts_scores_exports_and_resumes_as_it_did(name, cli):
    shutil.copytree(STORED / name, ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    wanted = expected["prediction"]

    assert cli("export", "run", "exported")[0] == cli("report", "run")[0] == 0
    for model in ("run", "run/best"):
        found = ignite_lm.load(model).predict([expected["text"]])[0]["prediction"]
        assert found == (pytest.approx(wanted, abs=1e-5) if name == "embed" else wanted)
    status, output, errors = cli("evaluate", "run", "--json")
    assert status == 0, errors
    assert_scores(json.loads(output)["valid"], expected["best"])

    result = ignite_lm.build(tiny.command(name), run_dir="run", precision="fp32", device="cpu").fit()
    assert (result["status"], result["step"]) == ("finished", 4)
    assert_scores(tiny.history("run")[-1], expected["resumed"])
