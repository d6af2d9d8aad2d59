"""ignite's own handlers, attached as its documentation shows."""

import math
from pathlib import Path

import pytest
import torch
from ignite import handlers
from ignite.engine import Events
from ignite.handlers import tensorboard_logger

import tiny
from ignite_lm import InputError


def rates(run):
    """The learning rate that each update will have used."""
    seen = []
    run.optimizer.register_step_pre_hook(lambda optimizer, *_: seen.append(optimizer.param_groups[0]["lr"]))
    return seen


def test_a_torch_scheduler_owns_the_rate_and_resumes(capsys):
    def build(folder):
        run = tiny.build(schedule="none", lr=0.008, run_dir=folder)
        scheduler = handlers.LRScheduler(torch.optim.lr_scheduler.StepLR(run.optimizer, 2, 0.5))
        run.trainer.add_event_handler(Events.ITERATION_STARTED, scheduler)
        run.track("scheduler", scheduler)
        return run, rates(run)

    run, seen = build("whole")
    run.fit()
    assert seen == [0.008, 0.008, 0.004, 0.004, 0.002, 0.002] and "handler" not in capsys.readouterr().err
    run, _ = build("cut")
    tiny.interrupt(run, run.trainer, Events.ITERATION_COMPLETED(once=3))
    build("cut")[0].fit()
    tiny.assert_same_run("whole", "cut")


def test_a_scheduler_beside_the_built_in_schedule_has_its_way_and_is_told(capsys):
    run = tiny.build()
    scheduler = handlers.PiecewiseLinear(run.optimizer, "lr", [(0, 0.01), (5, 0.005)])
    run.trainer.add_event_handler(Events.ITERATION_STARTED, scheduler)
    seen = rates(run)
    run.fit()
    assert seen == pytest.approx([0.01, 0.009, 0.008, 0.007, 0.006, 0.005])
    assert capsys.readouterr().err.count("needs --schedule none") == 1


@pytest.mark.parametrize("schedule", ["none", "constant"])
def test_reduce_on_plateau_is_not_undone_even_by_a_resume(schedule, capsys):
    def build():
        run = tiny.build(
            schedule=schedule, warmup_steps=0, lr=0.008, eval_every=2, max_steps=8, run_dir="run"
        )
        tiny.scripted_scores(run, dict.fromkeys(range(9), 1.0))
        scheduler = handlers.ReduceLROnPlateauScheduler(run.optimizer, "score", patience=0, factor=0.5)
        run.evaluator.add_event_handler(Events.COMPLETED, scheduler)
        run.track("plateau", scheduler)
        return run

    run = build()
    tiny.interrupt(run, run.trainer, Events.ITERATION_COMPLETED(once=5))
    build().fit()
    assert tiny.curve("run", "train/lr") == [0.008] * 4 + [0.004] * 2 + [0.002] * 2
    assert ("leaves it alone" in capsys.readouterr().err) == (schedule != "none")


def test_checkpoint_and_early_stopping_see_validation_alone():
    run, splits = tiny.build(eval_every=2, max_steps=20), []
    scores = {"valid": {2: 1.0, 4: 3.0, 6: 2.0, 8: 2.5}, "test": {8: 9.0}}

    def score(engine):
        splits.append(engine.state.split)
        return scores[engine.state.split][run.trainer.state.iteration]

    step = handlers.global_step_from_engine(run.trainer, Events.ITERATION_COMPLETED)
    to_save = {"model": run.model, "optimizer": run.optimizer, "trainer": run.trainer}
    run.evaluator.add_event_handler(
        Events.COMPLETED,
        handlers.Checkpoint(to_save, "kept", score_function=score, global_step_transform=step),
    )
    run.evaluator.add_event_handler(Events.COMPLETED, handlers.EarlyStopping(2, score, run.trainer))
    result = run.fit()
    assert (result["status"], result["step"], set(splits)) == ("early_stopped", 8, {"valid"})
    alone = tiny.build(model=run.dir / "best", eval_only=True, max_length=32).fit()
    assert result["test"] | {"unigram_nll": 0} == alone["test"] | {"unigram_nll": 0}
    assert result["test"]["tokens"] > 0 and run.evaluator.state.split == "valid"
    assert [path.name for path in Path("kept").iterdir()] == ["checkpoint_4_3.0000.pt"]


def test_the_progress_bar_of_a_short_run_ends_full(capsys):
    run = tiny.build(max_steps=3, batch_size=1)
    handlers.ProgressBar(persist=True).attach(
        run.trainer, output_transform=lambda output: {"loss": output["loss"]}
    )
    run.fit()
    last = capsys.readouterr().err.split("\r")[-1]
    assert "[3/3] 100%" in last and "loss=" in last


def test_terminate_on_nan_and_time_limit_end_the_run():
    run = tiny.build()
    tiny.poison(run, [3])
    run.trainer.add_event_handler(Events.ITERATION_COMPLETED, handlers.TerminateOnNan())
    result = run.fit()
    assert (result["status"], result["step"]) == ("early_stopped", 3) and math.isfinite(
        result["valid"]["nll"]
    )
    run, limit = tiny.build(), handlers.TimeLimit(3600)
    tiny.at_step(run, 2, lambda: setattr(limit, "start_time", limit.start_time - 3601))
    run.trainer.add_event_handler(Events.ITERATION_COMPLETED, limit)
    assert run.fit()["step"] == 2


def test_the_moving_average_is_that_of_the_updates():
    run, weights = tiny.build(), []
    average = handlers.EMAHandler(run.model, momentum=0.25)
    average.attach(run.trainer, name="ema_momentum", event=Events.ITERATION_COMPLETED(every=1))
    expected = run.model.lm_head.weight.detach().clone()
    run.trainer.add_event_handler(
        Events.ITERATION_COMPLETED, lambda: weights.append(run.model.lm_head.weight.detach().clone())
    )
    run.fit()
    for weight in weights:
        expected.lerp_(weight, 0.25)
    torch.testing.assert_close(average.ema_model.lm_head.weight, expected)


@pytest.mark.parametrize("steps", [3, 12])
def test_the_profilers_time_each_update(steps):
    run, basic, each = (
        tiny.build(max_steps=steps),
        handlers.BasicTimeProfiler(),
        handlers.HandlersTimeProfiler(),
    )
    basic.attach(run.trainer)
    each.attach(run.trainer)
    run.fit()
    assert int((basic.processing_times > 0).sum()) == steps == len(each.processing_times)
    assert basic.get_results()["processing_stats"]["total"] > 0 and len(each.get_results()) > 10


def test_the_tensorboard_logger_gets_losses_rates_and_scores(monkeypatch):
    run, seen = tiny.build(), {}
    with tensorboard_logger.TensorboardLogger(log_dir="board") as logger:
        monkeypatch.setattr(
            logger.writer,
            "add_scalar",
            lambda tag, value, step: seen.setdefault(tag, []).append((step, float(value))),
        )
        logger.attach_output_handler(
            run.trainer,
            Events.ITERATION_COMPLETED,
            tag="train",
            output_transform=lambda output: {"loss": output["loss"]},
        )
        logger.attach_opt_params_handler(run.trainer, Events.ITERATION_STARTED, optimizer=run.optimizer)
        step = handlers.global_step_from_engine(run.trainer, Events.ITERATION_COMPLETED)
        logger.attach_output_handler(
            run.evaluator,
            Events.EPOCH_COMPLETED,
            tag="valid",
            metric_names=["nll"],
            global_step_transform=step,
        )
        result = run.fit()
    assert [value for _, value in seen["train/loss"]] == tiny.curve(run.dir, "train/loss")
    assert [value for _, value in seen["lr/group_0"]] == tiny.curve(run.dir, "train/lr")
    assert seen["valid/nll"][-1] == (6, result["valid"]["nll"])


def test_what_cannot_work_says_why():
    run = tiny.build()
    with pytest.raises(InputError, match="cannot be replaced.*--optimizer"):
        run.optimizer = torch.optim.SGD(run.model.parameters(), 0.1)
    to_save = {"model": run.model, "optimizer": run.optimizer}
    with (
        pytest.raises(InputError, match="FastaiLRFinder.*--schedule none"),
        handlers.FastaiLRFinder().attach(run.trainer, to_save=to_save) as trainer,
    ):
        trainer.run([{}])


def test_the_evaluators_output_has_the_generated_text():
    run, rows = tiny.build("seq2seq"), []
    run.evaluator.add_event_handler(
        Events.ITERATION_COMPLETED, lambda engine: rows.extend(engine.state.output["generated"])
    )
    run.fit()
    assert rows[0].keys() == {
        "index",
        "source",
        "prediction",
        "references",
        "at_limit",
        "fields",
        "ids",
        "messages",
    }
