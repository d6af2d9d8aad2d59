"""--compile: the same results from a few graphs, all made in the first updates."""

import shutil
from types import SimpleNamespace

import pytest
from ignite.engine import Events
from torch._dynamo.utils import counters

import tiny
from ignite_lm.models.patches import compiling

READS = {"item", "tolist", "nonzero"}


@pytest.mark.parametrize(
    ("name", "changes"),
    [(name, {}) for name in tiny.WORKLOADS if name != "summarize"]
    + [("mlm", {"arch": "modernbert", "optimizer": "muon", "micro_batch_size": 3})]
    + [("electra", {"correction_weight": 2})]
    + [("dialogue", {"arch": "llama", "activation_checkpointing": True})],
)
def test_graphs_are_few_and_none_is_new_in_steady_state(name, changes):
    graphs, counts = [], []
    counters.clear()
    options = {"num_layers": 3, "epochs": 2, "train_limit": 28, "adam_eps": 1e-4, "eval_limit": 2}
    options |= ({"correction_weight": 0} if name == "electra" else {}) | changes  # its loss is one more graph
    with compiling.using(lambda graph, inputs: graphs.append(graph) or graph):
        run = tiny.build(name, compile=True, **options)
        run.trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: counts.append(len(graphs)))
        run.fit()
    assert 2 <= counts[2] == len(graphs) <= (12 if changes or name == "seq2seq" else 3)
    called = {
        str(getattr(node.target, "__name__", node.target)) for graph in graphs for node in graph.graph.nodes
    }
    assert "log_softmax" in called and ("baddbmm" in called) == ("optimizer" in changes)
    assert not called & READS and not counters["graph_break"]
    eager = tiny.fit(name, **options)
    assert tiny.curve(run.dir, "train/loss") == pytest.approx(tiny.curve(eager.dir, "train/loss"), rel=1e-4)


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_inductor_trains_as_eager_mode_does(capsys):
    options = {"arch": "llama", "optimizer": "muon", "hidden_dim": 16, "adam_eps": 1e-4}
    with compiling.using("inductor"):
        compiled = tiny.fit("dialogue", compile=True, **options)
    assert "--compile" not in capsys.readouterr().err and compiled.trainer.update.compilation.enabled
    eager = tiny.fit("dialogue", **options)
    assert tiny.curve(compiled.dir, "train/loss") == pytest.approx(
        tiny.curve(eager.dir, "train/loss"), rel=1e-4
    )


@pytest.mark.parametrize("part", ["layer_norm", "log_softmax", "baddbmm"])
def test_a_part_that_fails_to_compile_runs_eagerly_with_a_notice(part, capsys):
    def backend(graph, inputs):
        if part in graph.code:
            raise RuntimeError("no compiler")
        return graph

    options = {"optimizer": "muon", "adam_eps": 1e-4}
    with compiling.using(backend):
        run = tiny.fit(compile=True, **options)
    assert capsys.readouterr().err.count("Note: --compile") == 1
    assert tiny.numbers(run.dir) == pytest.approx(tiny.numbers(tiny.fit(**options).dir), rel=1e-4)


def test_a_cpu_keeps_its_faster_eager_step_and_says_so(capsys):
    asked = tiny.fit("dialogue", compile=True, dropout=0.1)
    assert "--compile has no effect on a CPU" in capsys.readouterr().err
    tiny.assert_same_run(asked.dir, tiny.fit("dialogue", dropout=0.1).dir)


def test_muon_is_not_compiled_where_each_rank_would_tune_its_own(monkeypatch):
    graphs = []
    with compiling.using(lambda graph, inputs: graphs.append(graph.code) or graph):
        run = tiny.build(compile=True, optimizer="muon")
        update = run.trainer.update
        two = SimpleNamespace(size=2, rank=0, device=run.device, sum=list, gather=lambda own: [own])
        monkeypatch.setattr(update, "_ranks", two)
        run.fit()
    assert graphs and not any("baddbmm" in code or "lerp" in code for code in graphs)
