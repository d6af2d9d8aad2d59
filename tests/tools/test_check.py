import json
import math
from pathlib import Path

import pytest
import torch

from ignite_lm.config.recipes import BUILT_IN
from ignite_lm.engine import rollouts
from ignite_lm.engine.handlers.checkpoints import OptimizerState
from ignite_lm.engine.objectives.token_prediction import TokenPrediction
from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.models.patches import compiling
from ignite_lm.tools.diagnostics import checks, throughput, trials


@pytest.fixture
def failed(cli, monkeypatch):
    """Runs `check` on one workload, with no kernels built, and gives the checks that failed."""
    using = compiling.using
    monkeypatch.setattr(checks, "CASES", {"dialogue": trials.CASES["dialogue"]})
    monkeypatch.setattr(checks, "precisions", lambda device: ["bf16", "fp32"][-run.precisions :])
    monkeypatch.setattr(compiling, "using", lambda name: using(run.backend))
    monkeypatch.setattr(throughput, "_ON_CPU", (16, 32, 1, 16, 2, 5))
    monkeypatch.setattr(throughput, "matmul_peak", lambda device, dtype: 1e11)

    def run():
        status, output, _ = cli("check", "--device", "cpu", "--json")
        found = json.loads(output)
        bad = {
            check["name"].split(": ")[-1]: check["detail"] for check in found["checks"] if not check["passed"]
        }
        assert status == bool(bad) and len(found["checks"]) == 4 * run.precisions + 1
        assert found["speed"]["tokens_per_second"] > 0 and "torch" in found["versions"]
        return bad

    run.precisions, run.backend = 1, "eager"
    return run


def test_a_sound_machine_passes(failed):
    failed.precisions = 2
    assert failed() == {}


def test_every_workload_is_tried_and_one_that_samples_must_learn(monkeypatch):
    assert {command.split()[0] for command in trials.CASES} == set(BUILT_IN)
    monkeypatch.setattr(checks, "CASES", {"reinforce": trials.CASES["reinforce"]})
    monkeypatch.setattr(checks, "precisions", lambda device: ["fp32"])

    def passed(folder):
        return [
            own.passed for own in checks.run_checks(Path(folder), Path("own"), Ranks(torch.device("cpu")))
        ]

    assert passed("sound") == [True]
    advantages = rollouts.advantages
    monkeypatch.setattr(rollouts, "advantages", lambda *given: advantages(*given) * math.nan)
    assert passed("faulty") == [False]


def test_each_fault_fails_its_own_check_and_names_a_remedy(failed, monkeypatch):
    forward = TokenPrediction.forward

    def faulty(self, inputs):
        inputs["targets"].sum().item()
        output = forward(self, inputs)
        return output | {"nll": output["nll"] * (1.2 if torch.is_autocast_enabled("cpu") else 1)}

    monkeypatch.setattr(TokenPrediction, "forward", faulty)
    monkeypatch.setattr(OptimizerState, "load_state_dict", lambda self, state: None)
    failed.precisions, failed.backend = 2, lambda graph, inputs: 1 / 0
    bad = failed()
    assert "--precision fp32" in bad.pop("agrees with one CPU process in fp32")
    assert "C++ compiler" in bad.pop("compiled agrees with eager")
    assert bad.keys() == {"a steady step reads nothing back", "a resume agrees"}
