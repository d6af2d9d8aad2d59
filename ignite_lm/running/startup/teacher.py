"""--teacher: a frozen model, opened as the workload would open it for scoring, and given to the student."""

import dataclasses
from typing import Any

from ignite_lm.config.groups import TeacherOptions
from ignite_lm.config.option import Trait, Values, defaults_of, undecided
from ignite_lm.config.schema import Config
from ignite_lm.data.source import Source
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.data.tokenization.tokenizer import load_tokenizer
from ignite_lm.errors import InputError
from ignite_lm.models import loading
from ignite_lm.models.patches.model import apply_patches
from ignite_lm.running.model.assembly import as_trained, assemble
from ignite_lm.workloads.base import Workload


def teacher_of(config: Config) -> str | None:
    return TeacherOptions.of(config).teacher if config.trains else None


def tokenizer_settings(config: Config) -> Values:
    """A student from scratch takes its teacher's tokenizer."""
    has_own = config.model or config.weights or not config.chosen.isdisjoint(("tokenizer", "vocab_size"))
    teacher = teacher_of(config)
    return {"tokenizer": loading.locate(teacher), "vocab_size": None} if teacher and not has_own else {}


def _check_tokens(name: str, ours: dict[str, int], remedy: str) -> None:
    theirs = load_tokenizer(loading.locate(name), "--model").get_vocab()
    if other := [token for token, id_ in ours.items() if theirs.get(token) != id_]:
        raise InputError(
            f"Its tokenizer lacks {len(other):,} of the run's {len(ours):,} tokens, or numbers them "
            f"otherwise, such as {min(other, key=ours.__getitem__)!r}. {remedy}"
        )


def open_other(
    workload_class: type[Workload], config: Config, source: Source, codec: Codec, name: str, remedy: str
) -> Workload:
    """The workload with another model, for scoring. `remedy` is for one with another tokenizer."""
    own = dataclasses.replace(
        config,
        **undecided(config) | defaults_of(config, Trait.INFERRED) | as_trained(config, name),
        eval_only=True,
        dropout=None,
    )
    _check_tokens(name, codec.tokenizer.get_vocab(), remedy)
    return assemble(workload_class, own, source, codec)


def open_teacher(
    workload_class: type[Workload], config: Config, source: Source, codec: Codec, name: str
) -> Workload:
    """Its --max-length is the student's, or less if it has fewer positions."""
    remedy = (
        "Give a student from scratch no --tokenizer, --vocab-size or --add-token, or choose a teacher that "
        "was trained with the same."
    )
    try:
        return open_other(workload_class, config, source, codec, name, remedy)
    except InputError as error:
        raise InputError(f"--teacher {name}: {error}") from None


def attach(teacher: Workload, student: Any) -> None:
    config, classes = student.config, student.teacher_classes(teacher)
    apply_patches(teacher.objective.model, teacher.max_length)
    student.objective.learn_from(
        teacher.objective, config.teacher_weight, config.teacher_temperature, classes
    )
