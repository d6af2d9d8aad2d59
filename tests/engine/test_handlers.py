"""Users' handlers, the ready-made ones, trackers and the report."""

import json
import types
from pathlib import Path

import pytest
import torch
from ignite import handlers as stock
from ignite.engine import Events

import tiny
from ignite_lm import InputError, RunEvents
from tiny import interrupted


def plugin(spec):
    return str(tiny.ROOT / "handlers" / spec)


def test_events_come_in_order_and_after_users_handlers():
    run, seen = tiny.build(max_steps=1), []
    for event in (Events.ITERATION_COMPLETED, *RunEvents, Events.COMPLETED):
        run.trainer.add_event_handler(event, lambda engine, name: seen.append(name), event.name)
    run.fit()
    assert seen == [
        "ITERATION_COMPLETED",
        "EVALUATION_STARTED",
        "NEW_BEST",
        "EVALUATED",
        "EVALUATION_ENDED",
        "LOGGED",
        "CHECKPOINT_SAVED",
        "COMPLETED",
    ]


def test_stock_ignite_handlers_attach_unchanged():
    run = tiny.build(max_steps=20, eval_every=2)
    stock.ProgressBar().attach(run.trainer, output_transform=lambda output: {"loss": output["loss"]})
    timer = stock.Timer().attach(run.trainer, step=Events.ITERATION_COMPLETED)
    run.trainer.add_event_handler(
        Events.ITERATION_COMPLETED, stock.TerminateOnNan(lambda output: output["loss"])
    )
    run.evaluator.add_event_handler(Events.COMPLETED, stock.EarlyStopping(2, lambda engine: 0.0, run.trainer))
    result = run.fit()
    assert (result["status"], result["step"], timer.step_count) == ("early_stopped", 6, 6)


def test_a_transform_comes_before_the_count_and_an_extra_term_is_trained():
    run = tiny.build(max_steps=1, lr=0.01, max_grad_norm=0)
    bias = run.model.transformer.ln_f.bias
    run.add_batch_transform(lambda batch: batch["labels"][:, 3:].fill_(-100) is None or batch)
    run.add_loss("push", lambda inputs, output: (bias + 1).sum(), weight=1000.0)
    run.fit()
    assert run.trainer.state.output["tokens"] == 8 * 3
    assert tiny.curve(run.dir, "train/push") == [16] and (bias < 0).all()


def test_an_error_names_its_handler_and_keeps_the_traceback(cli):
    Path("handlers.py").write_text(
        "def mine(run, size):\n    run.add_batch_transform(lambda batch: size / 0)\n"
    )
    status, _, errors = cli(*tiny.flags("wikitext", handler="handlers.py:mine,size=2"))
    assert status == 1 and 'handlers.py", line 2' in errors and "ZeroDivisionError" in errors
    assert "in --handler handlers.py:mine,size=2" in errors


def test_state_that_needs_pickle_is_refused():
    run = tiny.build()
    run.track("odd", types.SimpleNamespace(state_dict=lambda: {"path": Path()}))
    with pytest.raises(InputError, match="could not load safely"):
        run.fit()


def test_the_weight_average_is_exported_and_survives_a_resume():
    options = {"handler": plugin("weight_average.py,decay=0.5"), "eval_every": 2}
    run, seen = tiny.build(**options), []
    run.trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: seen.append(tiny.snapshot(run)))
    assert run.fit()["best_step"] == 6
    weights = [0.5 ** (6 - step) / (1 - 0.5**6) for step in range(6)]
    expected = {
        name: sum(w * params[name] for w, params in zip(weights, seen, strict=True)) for name in seen[0]
    }
    torch.testing.assert_close(tiny.snapshot(run), expected)
    torch.testing.assert_close(tiny.last_weights(run.dir), tiny.last_weights(tiny.fit().dir), rtol=0, atol=0)
    interrupted(3, run_dir="cut", **options)
    tiny.assert_same_run(run.dir, tiny.fit(run_dir="cut", **options).dir)


def test_samples_norms_and_traces_watch_without_changing_the_run(capsys):
    specs = ["samples.py,prompt=red, fox,every=3", "layer_norms.py,every=6", "profiler.py,start=2,updates=2"]
    run = tiny.fit(dropout=0.1, handler=list(map(plugin, specs)))
    assert "step 3: 'red, fox" in capsys.readouterr().out
    layer = torch.cat([param.flatten() for param in run.model.transformer.h[0].parameters()]).detach()
    last = tiny.history(run.dir)[-1]
    assert last["weight_norm/transformer.h.0"] == pytest.approx(float(layer.norm()))
    whole = sum(value**2 for name, value in last.items() if name.startswith("gradient_norm")) ** 0.5
    assert whole == pytest.approx(min(1, last["train/grad_norm"]), rel=1e-4)
    assert "aten::mm" in {
        event.get("name") for event in json.loads((run.dir / "trace.json").read_text())["traceEvents"]
    }
    torch.testing.assert_close(
        tiny.last_weights(run.dir), tiny.last_weights(tiny.fit(dropout=0.1).dir), rtol=0, atol=0
    )


def test_token_dropout_and_the_activation_penalty():
    run, seen = (
        tiny.build(handler=[plugin("token_dropout.py,share=0.25"), plugin("activation_penalty.py")]),
        [],
    )
    run.add_batch_transform(lambda batch: seen.append(batch["input_ids"][batch["attention_mask"].bool()]))
    run.fit()
    assert float((torch.cat(seen) == run.tokenizer.pad_token_id).float().mean()) == pytest.approx(
        0.25, abs=0.04
    )
    first = tiny.history(run.dir)[0]  # the last layer's norm makes the mean square 1
    assert first["train/activation_penalty"] == pytest.approx(1, abs=0.05)
    assert first["train/loss"] == pytest.approx(first["train/nll"] + 0.1 * first["train/activation_penalty"])


def test_swapped_weights_are_not_saved_after_an_error():
    run = tiny.build(handler=plugin("weight_average.py"), eval_every=2)
    run.trainer.add_event_handler(RunEvents.EVALUATION_STARTED, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run.fit()
    assert not (run.dir / "checkpoints").exists()


def test_a_stop_before_the_first_update_is_an_early_stop():
    run = tiny.build()
    run.trainer.add_event_handler(Events.STARTED, lambda: run.trainer.terminate())
    assert run.fit()["status"] == "early_stopped"


def test_a_metric_that_cannot_work_is_refused_before_training():
    from ignite.metrics import Accuracy

    from ignite_lm import Sum

    for metric in (
        Sum("hits") / Sum("examples"),
        Accuracy(lambda output: (output["hits"], output["targets"])),
    ):
        (run := tiny.build()).add_metric("mine", metric)
        with pytest.raises(InputError, match="reads 'hits'.*keys are examples, input_tokens, tokens.*nll"):
            run.fit()
        assert run.trainer.state.iteration == 0
    with pytest.raises(InputError, match="is a function, and no ignite Metric"):
        run.add_metric("plain", lambda output: 1)
    run = tiny.build(data=tiny.DATA["text"] / "train.txt")
    run.evaluator.add_event_handler(tiny.Events.ITERATION_COMPLETED, lambda e: e.state.output.update(hits=2))
    run.add_metric("mine", Sum("hits"))
    assert run.fit()["valid"]["mine"] == 2
