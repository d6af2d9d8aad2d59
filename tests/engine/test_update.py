"""One update: its loss, its schedule, and what it does with overflow and lack of memory."""

import copy
import math

import pytest
import torch
from ignite.engine import Events

import ignite_lm
import tiny
from ignite_lm import RunError
from ignite_lm.engine import precision
from ignite_lm.engine.metrics.sums import token_scores
from ignite_lm.models.patches.model import layer_stacks


class Given(ignite_lm.Objective):
    """Each token's loss is its id."""

    terms = {"nll": (1.0, "input_tokens")}

    def forward(self, inputs):
        nll = (inputs["input_ids"] * inputs["attention_mask"]).sum() + 0 * self.model.lm_head.weight.sum()
        return {"nll": nll, "tokens": inputs["attention_mask"].sum()}


def given_losses(examples):
    class GivenLosses(ignite_lm.Workload):
        best_metric = "nll"

        def build_objective(self):
            return Given(tiny.build().model)

        def build_datasets(self):
            return dict.fromkeys(("train", "valid"), [{"input_ids": ids} for ids in examples])

        def build_metrics(self):
            return token_scores()

    return GivenLosses


@pytest.mark.parametrize("size", [1, 2])
def test_losses_are_weighted_by_tokens_and_not_by_rows(size):
    options = {"data": tiny.DATA["pairs"], "micro_batch_size": size, "eval_batch_size": size, "device": "cpu"}
    run = ignite_lm.build(given_losses([[4], [1] * 9]), **options)
    valid = run.fit()["valid"]
    assert tiny.curve(run.dir, "train/loss") == [pytest.approx(1.3)]
    assert (valid["nll"], valid["ppl"]) == pytest.approx((1.3, 3.669), abs=1e-3)


@pytest.mark.parametrize(("examples", "sizes"), [(7, [4, 3, 4, 3]), (3, [3, 3])])
def test_an_epoch_ends_with_its_own_short_update(examples, sizes):
    options = {
        "data": tiny.DATA["pairs"],
        "batch_size": 4,
        "micro_batch_size": 1,
        "epochs": 2,
        "device": "cpu",
    }
    run, seen = ignite_lm.build(given_losses([[2, 2]] * examples), **options), []
    run.trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda e: seen.append(e.state.output))
    run.fit()
    assert [output["examples"] for output in seen] == sizes
    assert [float(output["loss"]) for output in seen] == pytest.approx([2.0] * len(sizes))


@pytest.mark.parametrize("clip", [0, 0.05])
@pytest.mark.parametrize("micro", [1, 4, 8])
def test_updates_equal_those_of_a_plain_loop(micro, clip):
    options = {
        "max_steps": 2,
        "schedule": "constant",
        "warmup_steps": 0,
        "adam_eps": 1e-3,
        "weight_decay": 0.1,
    }
    run, batches = tiny.build("dialogue", micro_batch_size=micro, max_grad_norm=clip, **options), []
    plain = type(run.model)(copy.deepcopy(run.model.config))
    plain.load_state_dict(run.model.state_dict())
    plain.set_attn_implementation("eager")
    run.add_batch_transform(batches.append)
    run.fit()

    groups = [
        {"params": [p for p in plain.parameters() if (p.ndim > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.003, eps=1e-3)
    for batch in batches:
        optimizer.zero_grad()
        logits = plain(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten()).backward()
        if clip:
            assert torch.nn.utils.clip_grad_norm_(plain.parameters(), clip) > clip
        optimizer.step()
    torch.testing.assert_close(run.model.state_dict(), plain.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", tiny.WORKLOADS)
def test_micro_batches_and_recomputing_change_nothing(name):
    whole = tiny.numbers(tiny.fit(name).dir)
    parts = tiny.fit(
        name, micro_batch_size=3, eval_batch_size=1, activation_checkpointing=True, num_workers=2
    )
    assert tiny.numbers(parts.dir) == pytest.approx(whole, rel=1e-4)


def test_recomputing_repeats_the_dropout_masks():
    runs = [tiny.fit(dropout=0.3, adam_eps=1e-3, activation_checkpointing=on) for on in (False, True)]
    torch.testing.assert_close(*(tiny.last_weights(run.dir) for run in runs), atol=1e-6, rtol=0)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_nan_loss_never_reaches_the_weights(optimizer, capsys):
    run, weights = tiny.build(optimizer=optimizer, weight_decay=0.1), []
    tiny.poison(run, [3])
    run.trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: weights.append(tiny.snapshot(run)))
    assert math.isfinite(run.fit()["valid"]["nll"])
    torch.testing.assert_close(weights[1], weights[2], rtol=0, atol=0)
    assert not any(torch.equal(weights[2][name], weights[3][name]) for name in weights[2] if "mlp" in name)
    assert [(row["step"], row["train/loss"]) for row in tiny.history(run.dir) if "train/skipped" in row] == [
        (3, None)
    ]
    assert "Skipped update 3" in capsys.readouterr().err


@pytest.mark.parametrize(("kind", "remedy"), [("fp32", "Lower --lr"), ("fp16", "bf16")])
def test_overflows_in_a_row_end_the_run(kind, remedy):
    run = tiny.build(max_skipped=3, precision=kind)
    tiny.poison(run, range(2, 7), math.inf)
    with pytest.raises(RunError, match=f"3 updates in a row, up to step [34].*{remedy}"):
        run.fit()
    assert tiny.metrics(run.dir)["status"] == "failed"


def test_fp16_skips_an_overflow_and_its_scale_survives_a_resume():
    run, seen = tiny.build(precision="fp16", run_dir="run", max_steps=4), []
    # A finite loss whose scaled gradient is beyond half precision.
    run.add_loss("steep", lambda inputs, output: output["nll"] * 1e3 * (run.trainer.state.iteration == 3))
    scaler = run._precision.scaler
    run.trainer.add_event_handler(
        Events.ITERATION_COMPLETED, lambda: seen.append((scaler.get_scale(), tiny.snapshot(run)))
    )
    run.fit()
    assert seen[2][0] == seen[1][0] / 2
    torch.testing.assert_close(seen[1][1], seen[2][1], rtol=0, atol=0)

    longer, scales = tiny.build(precision="fp16", run_dir="run", max_steps=5), []
    longer.trainer.add_event_handler(
        Events.STARTED, lambda: scales.append(longer._precision.scaler.get_scale())
    )
    longer.fit()
    assert scales == [seen[-1][0]] != [65536]


@pytest.mark.parametrize("kind", ["fp16", "bf16"])
def test_half_precision_learns_as_fp32_does(kind):
    half, full = (tiny.fit(precision=name, max_steps=12) for name in (kind, "fp32"))
    assert {param.dtype for param in half.model.parameters()} == {torch.float32}
    losses = tiny.curve(half.dir, "train/loss"), tiny.curve(full.dir, "train/loss")
    assert losses[0] != losses[1]
    assert losses[0] == pytest.approx(losses[1], abs=0.02)


def test_t5_never_gets_fp16_unasked(monkeypatch, capsys):
    monkeypatch.setattr(precision, "has_native_bf16", lambda device: False)
    gpu, cpu = torch.device("cuda"), torch.device("cpu")
    chosen = [
        precision.choose_precision("auto", *case) for case in ((gpu, "gpt2"), (gpu, "mt5"), (cpu, "gpt2"))
    ]
    assert chosen == ["fp16", "fp32", "fp32"]


def test_out_of_memory_halves_the_micro_batch_and_retries(capsys):
    run = tiny.build()

    def tight(inputs, output):
        if len(inputs["input_ids"]) > 2 and run.trainer.state.iteration >= 2:
            raise torch.OutOfMemoryError
        return output["nll"] * 0

    run.add_loss("tight", tight)
    assert run.fit()["valid"] == pytest.approx(tiny.metrics(tiny.fit().dir)["valid"], rel=1e-5)
    assert "--micro-batch-size 2" in capsys.readouterr().err


@pytest.mark.parametrize("name", tiny.WORKLOADS)
def test_activation_checkpointing_recomputes_each_layer_and_keeps_less(name):
    def measured(on):
        run, calls, kept = tiny.build(name, num_layers=3, activation_checkpointing=on, max_steps=1), [], []
        for layers in layer_stacks(run.objective):
            # On a layer's first linear map, since the recomputation does not go through the layer's hooks.
            inner = next(m for m in layers[1].modules() if getattr(m, "weight", torch.zeros(())).ndim == 2)
            inner.register_forward_hook(lambda module, *_: calls.append(module) if module.training else None)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.nbytes) or t, lambda t: t):
            run.fit()
        return len(calls) / len(set(calls)), sum(kept)

    (once, plain), (twice, checkpointed) = measured(False), measured(True)
    assert (once, twice) == (1, 2) and checkpointed < plain / 3
