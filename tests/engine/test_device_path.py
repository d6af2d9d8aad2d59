"""The code that a GPU runs, tried without one: rounded shapes, no reads, and tensors in their place."""

import contextlib
import copy
import random
import threading

import pytest
import torch
from ignite.engine import Events
from torch._subclasses import FakeTensorMode

import folders
import tiny
from families import MODELS, by_example, examples, stock
from ignite_lm.data import sampling
from ignite_lm.data.batches import collate, to_device
from ignite_lm.engine import acceleration, precision
from ignite_lm.engine.muon import Muon
from ignite_lm.engine.objectives import cross_entropy
from ignite_lm.engine.objectives.base import StepSettings
from ignite_lm.engine.objectives.labelling import Labelling
from ignite_lm.engine.objectives.shapes import Shapes
from ignite_lm.engine.objectives.token_prediction import TokenPrediction
from ignite_lm.models.patches import attention, gpu_attention, varlen
from ignite_lm.models.patches.host_reads import host_reads
from ignite_lm.models.patches.model import apply_patches

CPU = torch.device("cpu")
CASES = [(name, {}) for name in tiny.WORKLOADS]
CASES += [("wikitext", {"arch": "nanochat", "optimizer": "muon"}), ("mlm", {"arch": "modernbert"})]
CASES += [("embed", {"micro_batch_size": 200}), ("embed", {"arch": "modernbert", "local_window": 8})]
CASES += [("rerank", {}), ("prefer", {}), ("prefer", {"loss": "kto", "arch": "t5"})]
CASES += [("wikitext", {"arch": "llama", "sampled_softmax": 100})]
CASES += [("seq2seq", {"arch": "bart"}), ("dialogue", {"arch": "llama"})]
CASES += [("wikitext", {"arch": "lfm2", "num_layers": 2, "residual_dropout": 0.1, "induction_init": True})]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(acceleration, "rounds_shapes", lambda config, device: True)


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize(
    ("name", "changes"),
    CASES + [("wikitext", {"precision": "fp16"}), ("wikitext", {"precision": "bf16", "dropout": 0.1})],
)
def test_a_steady_step_reads_nothing_back(name, changes, recomputes, as_on_a_gpu, monkeypatch):
    # One batch of all examples, so that the short last block brings its padding.
    options = {"log_every": 100, "num_workers": 1, "batch_size": 1000, "max_steps": 3, "eval_every": 9}
    run, tolist = (
        tiny.build(name, activation_checkpointing=recomputes, **options, **changes),
        torch.Tensor.tolist,
    )
    watch, seen = host_reads(CPU), []

    def start():
        seen.append(watch.__enter__())
        monkeypatch.setattr(torch.Tensor, "tolist", lambda t: seen[0].append("tolist") or tolist(t))

    def stop():
        assert not run.trainer.state.batch["attention_mask"].numpy().all()
        torch.ones(()).item()  # so the counter is seen to count
        watch.__exit__(None, None, None)
        monkeypatch.setattr(torch.Tensor, "tolist", tolist)

    tiny.at_step(run, 1, start)
    tiny.at_step(run, 2, stop)
    run.fit()
    assert seen == [["_local_scalar_dense"]]


@pytest.mark.parametrize(("name", "changes"), CASES)
def test_a_pass_runs_on_a_device_that_holds_no_values(name, changes, as_on_a_gpu):
    """The meta device takes the branches that are not a CPU's, and raises at any read or stray CPU tensor."""
    run, meta = tiny.build(name, dropout=0.1, **changes), torch.device("meta")
    dataset, objective = run._setup.datasets["train"], run.objective.to(meta).train()
    batch = dataset.batch([0, 1, len(dataset.examples) - 1], sampling.EXAMPLE)
    output = objective(to_device(objective.prepare(batch), meta))
    if "encoded" in output:
        output |= objective.compare(output["encoded"], getattr(objective, "describe", list)(batch))
    sum(output[term] for term in objective.terms).backward()
    assert {tensor.device for tensor in output.values()} == {meta}
    assert {param.grad.device for param in objective.parameters() if param.grad is not None} == {meta}


def test_muon_keeps_to_its_device_and_reads_nothing():
    with FakeTensorMode():
        params = [torch.zeros(shape, device="meta", requires_grad=True) for shape in ((8, 4), (8, 4), (4, 6))]
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer = Muon([{"params": params, "muon": True}], torch.bfloat16, lr=0.1, weight_decay=0.1)
        optimizer.step()
    assert {state["momentum"].device.type for state in optimizer.state.values()} == {"meta"}


@pytest.mark.parametrize("name", [*tiny.WORKLOADS, "prefer", "reinforce", "embed", "rerank"])
def test_rounded_shapes_and_prefetching_change_no_result(name, monkeypatch):
    plain = tiny.fit(name)
    monkeypatch.setattr(acceleration, "rounds_shapes", lambda config, device: True)
    assert tiny.numbers(tiny.fit(name, num_workers=2).dir) == pytest.approx(tiny.numbers(plain.dir), rel=1e-4)


def test_the_output_layers_products_are_aligned(monkeypatch):
    sizes, linear = [], torch.nn.functional.linear
    monkeypatch.setattr(
        torch.nn.functional, "linear", lambda x, w, b: sizes.append((len(x), len(w))) or linear(x, w, b)
    )
    hidden, weight = torch.randn(700, 4, requires_grad=True), torch.randn(5003, 4, requires_grad=True)
    targets = torch.randint(5003, (700,))
    found = cross_entropy.chunked_nll(hidden, weight, None, targets, aligned=True)
    assert sizes == [(384, 5056), (384, 5056)]
    torch.testing.assert_close(
        found, torch.nn.functional.cross_entropy(hidden @ weight.T, targets, reduction="sum")
    )


@pytest.mark.parametrize("name", ["dialogue", "seq2seq"])
def test_uneven_rows_reach_the_model_in_few_shapes_with_little_padding(name, as_on_a_gpu):
    rng = random.Random(0)
    tiny.pairs("uneven.jsonl", *((tiny.sentence(rng, 3, 40), tiny.sentence(rng, 3, 30)) for _ in range(3300)))
    run = tiny.build(name, data="uneven.jsonl", max_length=256, batch_size=16)
    dataset, shapes, real, computed = run._setup.datasets["train"], set(), 0, 0
    for start in range(0, 3100, 16):
        batch = dataset.batch(range(start, start + 16), sampling.EXAMPLE)
        sides = [ids for key, ids in run.objective.prepare(batch).items() if key.endswith("input_ids")]
        shapes.add(tuple(ids.shape for ids in sides))
        real += sum(int(mask.sum()) for key, mask in batch.items() if key.endswith("attention_mask"))
        computed += sum(ids.numel() for ids in sides)
    assert len(shapes) <= 16 and computed < 1.15 * real


def test_a_cpu_pads_nothing_for_the_sake_of_shapes():
    run = tiny.build("dialogue")
    inputs = run.objective.prepare(run._setup.datasets["train"].batch(range(8), sampling.EXAMPLE))
    assert (inputs["segments"][:, -1] >= 0).any()


@pytest.mark.parametrize("kernel", ["right", "wrong", "missing"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_packed_rows_use_the_variable_length_kernel_only_if_it_agrees(family, kernel, monkeypatch):
    calls = []

    def stand_in(*arguments, window_size):
        calls.append(1)
        return by_example(*arguments, window_size=(-1, -1) if kernel == "wrong" else window_size)

    monkeypatch.setattr(varlen, "_kernel", None if kernel == "missing" else stand_in)
    model, rows, losses = stock(family)[1], examples("causal"), []
    for shapes in (None, Shapes.of(rows, 16)):
        objective = TokenPrediction(copy.deepcopy(model), "causal", ragged_up_to=16)
        apply_patches(objective.model)
        objective.configure_step(StepSettings(shapes, torch.device("cpu"), torch.bfloat16, False))
        calls.clear()
        losses.append(objective(objective.prepare(collate(rows, 0)))["nll"])
    assert len(calls) == (MODELS[family][1].get("n_layer", 2) if kernel == "right" else 0)
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "modernbert"])
def test_an_encoder_uses_the_variable_length_kernel_with_its_windows(family, monkeypatch):
    windows = set()

    def stand_in(*arguments, window_size):
        windows.add(min(*window_size, 16))
        return by_example(*arguments, window_size=window_size)

    monkeypatch.setattr(varlen, "_kernel", stand_in)
    model = folders.write(
        family, "ForTokenClassification", **{"local_attention": 4} if family == "modernbert" else {}
    )
    rows = [{"input_ids": torch.randint(3, 50, (n,)), "labels": torch.ones(n, dtype=int)} for n in (14, 3, 9)]
    expected = torch.cat([model(row["input_ids"][None]).logits[0] for row in rows])
    objective = Labelling(model, "tags", 16).eval()
    apply_patches(model)
    objective.configure_step(StepSettings(Shapes.of(rows, 16), torch.device("cpu"), torch.bfloat16, False))
    windows.clear()
    torch.testing.assert_close(
        objective(objective.prepare(collate(rows, 2)))["logits"], expected, atol=1e-4, rtol=0
    )
    assert windows == ({16, 2} if family == "modernbert" else {16})


def test_no_attention_plans_are_built_and_the_setting_is_put_back():
    run, seen = tiny.build("seq2seq"), set()
    run.model.register_forward_pre_hook(lambda *_: seen.add(torch.backends.cuda.cudnn_sdp_enabled()))
    run.fit()
    run.generate(["red fox"])
    assert seen == {False} and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("edits", [False, True])
def test_batches_are_prepared_ahead_unless_a_handler_changes_them(edits):
    def weights(workers):
        run, threads = tiny.build("electra", num_workers=workers), set()
        prepare = run.objective.prepare

        def watched(batch):
            threads.add(threading.current_thread() if "filler" in batch else None)
            return prepare(batch)

        run.objective.prepare = watched
        if edits:
            run.trainer.add_event_handler(
                Events.ITERATION_STARTED, lambda e: e.state.batch["input_ids"][:, 1].fill_(9)
            )
        run.fit()
        assert (threading.main_thread() in threads) == (edits or not workers)
        return tiny.last_weights(run.dir)

    torch.testing.assert_close(weights(1), weights(0), rtol=0, atol=0)


def test_a_mac_never_gets_bf16_unasked(monkeypatch):
    monkeypatch.setattr(precision, "cpu_has_bf16", lambda: True)
    assert precision.choose_precision("auto", CPU, "gpt2") == "bf16"
    monkeypatch.setattr(precision.sys, "platform", "darwin")
    assert {precision.choose_precision("auto", torch.device(d), "gpt2") for d in ("cpu", "mps")} == {"fp32"}


@pytest.mark.parametrize(("name", "fixed"), [("wikitext", True), ("dialogue", False)])
def test_cudnn_attends_in_a_training_step_of_fixed_shapes_alone(name, fixed, as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(gpu_attention, "cudnn_suits", lambda *_: True)
    run, seen = tiny.build(name), set()
    run.model.register_forward_pre_hook(
        lambda model, _: seen.add((model.training, torch.backends.cuda.cudnn_sdp_enabled()))
    )
    run.fit()
    assert seen == {(True, fixed), (False, False)}


def test_t5s_position_bias_reaches_the_kernel_in_a_layout_that_gpus_take(monkeypatch):
    model, strides, original = stock("t5")[1], [], attention._stock_attention
    apply_patches(model)

    def watched(*arguments, position_bias, **options):
        strides.append(position_bias.stride(-1))
        return original(*arguments, position_bias=position_bias, **options)

    monkeypatch.setattr(attention, "_stock_attention", watched)
    model(input_ids=torch.tensor([[3, 4, 5]]), decoder_input_ids=torch.tensor([[3, 4]]))
    assert strides == [1, 1, 1]


def test_an_attention_with_no_fused_kernel_is_reported_once(monkeypatch, capsys):
    def attend():
        raise RuntimeError("No available kernel. Aborting execution.")

    monkeypatch.setattr(gpu_attention, "_tried", set())
    monkeypatch.setattr(gpu_attention, "_reported", set())
    monkeypatch.setattr(torch.random, "fork_rng", lambda devices: contextlib.nullcontext())
    for case in ("encoder", "encoder", "decoder"):
        gpu_attention.report_math_kernel(case, torch.zeros(1, 1, 2, 41), attend)
    assert capsys.readouterr().err.count("no fused kernel") == 1
