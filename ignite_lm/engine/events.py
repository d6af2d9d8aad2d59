"""The trainer's events beside ignite's own."""

from ignite.engine import EventEnum


class RunEvents(EventEnum):
    """They fire on `run.trainer`, on every rank. `every=` filters count updates."""

    EVALUATION_STARTED = "evaluation_started"  # before validation; weights may be swapped here
    NEW_BEST = "new_best"  # best/ holds the model just evaluated
    EVALUATED = "evaluated"  # the scores are in run.evaluator.state.metrics
    EVALUATION_ENDED = "evaluation_ended"  # after validation, even one that was cut short
    LOGGED = "logged"  # the history's new row is in trainer.state.row
    CHECKPOINT_SAVED = "checkpoint_saved"  # its folder is in trainer.state.checkpoint


class EndOfStep(EventEnum):
    """Between two updates, after every handler of ignite's events. Evaluation and saving happen here."""

    REACHED = "end_of_step"
