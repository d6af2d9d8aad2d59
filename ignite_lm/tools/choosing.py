"""Scoring any language model on multiple choice."""

from dataclasses import replace
from pathlib import Path

import transformers

from ignite_lm.config.groups import ChoicesOptions
from ignite_lm.config.option import Values, declared, flag
from ignite_lm.config.schema import Config
from ignite_lm.data.tokenization.codec import Codec, codec_of
from ignite_lm.data.tokenization.tokenizer import load_tokenizer
from ignite_lm.engine.acceleration import set_to_work
from ignite_lm.engine.handlers.evaluation import Result
from ignite_lm.engine.metrics.choices import by_group, choice_predictions, choice_scores
from ignite_lm.engine.objectives.base import Objective
from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.errors import InputError
from ignite_lm.models import loading
from ignite_lm.running.resume import exported
from ignite_lm.running.startup import choices as choosing
from ignite_lm.running.using import opening
from ignite_lm.tools.scoring import Scored

_TAKEN = (
    "encoding",
    "no_header",
    "sheet",
    "eval_limit",
    "eval_batch_size",
    "device",
    "precision",
    "cache_dir",
)


def _discriminator(name: str) -> tuple[Objective, Codec] | None:
    """An ELECTRA that is no run of ours, and so has no generator to be opened with."""
    if opening.run_of(Path(name).expanduser()) or exported.read(name):
        return None
    architecture = loading.read_architecture(name)
    if architecture.architectures != ["ElectraForPreTraining"]:
        return None
    model = loading.load_pretrained(transformers.AutoModelForPreTraining, name, architecture)
    objective = Objective(model)
    objective.judges_by = "detection"
    return objective, codec_of(load_tokenizer(loading.locate(name), "--model"))


def score_choices(path: Path, spec: opening.Spec, changes: Values, ranks: Ranks) -> Scored:
    options = ChoicesOptions(**{name: changes.get(name) for name in declared(ChoicesOptions)})
    if others := [name for name in changes if name not in (*_TAKEN, *declared(ChoicesOptions), "model")]:
        raise InputError(f"{flag(others[0])} has no meaning for --choices. Drop it.")
    config: Config = replace(Config(), **{name: changes[name] for name in _TAKEN if name in changes})
    with ranks.main_first():
        if not (alone := _discriminator(str(path))):
            workload = opening.open_any(
                path, spec, {name: changes[name] for name in ("model",) if name in changes}
            )[0]
        objective, codec = alone or (workload.objective, workload.codec)
        questions, _ = choices = choosing.prepare(options, config, objective, codec, config.eval_limit)
    own = (
        config
        if alone
        else replace(workload.config, precision=changes.get("precision", workload.config.precision))
    )
    strategy, precision = set_to_work(objective, own, ranks)
    with precision.backend_settings():
        found = choices.likelihoods(strategy, precision, config.eval_batch_size)
    result = Result(choice_scores(questions, found), choice_predictions(questions, found))
    scoring = {"precision": precision.name, "choices_prompt": options.choices_prompt}
    return Scored("electra" if alone else workload.name, "test", result, scoring, by_group(questions, found))
