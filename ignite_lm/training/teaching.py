"""--teacher: a frozen model, opened as the workload would open it for scoring, and given to the student."""

import dataclasses
from typing import Any

from ignite_lm import console
from ignite_lm.config.resolve import Values, declared
from ignite_lm.config.schema import Config, StudentConfig
from ignite_lm.data.tokenization.tokenizer import load_tokenizer
from ignite_lm.errors import InputError
from ignite_lm.models import loading
from ignite_lm.patches.model import apply_patches
from ignite_lm.workloads.base import Workload
from ignite_lm.workloads.labelling import LabellingWorkload

_STUDENTS_OWN = {"weights", "random_init", "dropout", "residual_dropout", "class_weights"}
_STUDENTS_OWN |= {"freeze_embeddings", "freeze_layers", "lora_rank", "adapter"}


def teacher_of(config: Config) -> str | None:
    return config.teacher if isinstance(config, StudentConfig) and config.trains else None


def tokenizer_settings(config: Config) -> Values:
    """A student from scratch takes its teacher's tokenizer."""
    has_own = config.model or config.weights or not config.chosen.isdisjoint(("tokenizer", "vocab_size"))
    teacher = teacher_of(config)
    return {"tokenizer": loading.locate(teacher), "vocab_size": None} if teacher and not has_own else {}


def _check_tokens(name: str, ours: dict[str, int]) -> None:
    theirs = load_tokenizer(loading.locate(name), "--model").get_vocab()
    if other := [token for token, id_ in ours.items() if theirs.get(token) != id_]:
        raise InputError(
            f"Its tokenizer lacks {len(other):,} of the student's {len(ours):,} tokens, or numbers them "
            f"otherwise, such as {min(other, key=ours.__getitem__)!r}. Give a student from scratch no "
            "--tokenizer, --vocab-size or --add-token, or choose a teacher that was trained with the same."
        )


def open_teacher(student: Workload) -> Workload | None:
    """Its --max-length is the student's, or less if it has fewer positions."""
    if not (name := teacher_of(student.config)):
        return None
    settings = declared(student.schema)
    plain = {key: settings[key].default for key in _STUDENTS_OWN if key in settings}
    plain |= {"label_names": ()} if isinstance(student, LabellingWorkload) else {}
    teacher = type(student)(dataclasses.replace(student.config, model=name, eval_only=True, **plain))
    teacher.splits, teacher.tokenizer, teacher.codec = student.splits, student.tokenizer, student.codec
    try:
        _check_tokens(name, student.tokenizer.get_vocab())
        teacher.objective = teacher.build_objective()
        teacher.config = dataclasses.replace(teacher.config, **teacher.fitted_lengths())
    except InputError as error:
        raise InputError(f"--teacher {name}: {error}") from None
    return teacher


def attach(teacher: Workload, student: Any) -> None:
    config, name = student.config, student.config.teacher
    if not hasattr(student.objective, "learn_from"):
        raise InputError(f"The {student.name} workload's loss has no place for a --teacher. Drop the option.")
    apply_patches(teacher.objective.model)
    classes: Any = len(student.tokenizer)
    if isinstance(student, LabellingWorkload):
        ours, theirs = config.label_names, teacher.config.label_names
        if len(ours) == len(theirs) == 1:  # a number, whatever its name
            ours = theirs
        if missing := [label for label in ours if label not in theirs]:
            raise InputError(
                f"--teacher {name} does not know the label {console.some(missing)}. Train it on this data."
            )
        classes = [theirs.index(label) for label in ours]
    student.objective.learn_from(
        teacher.objective, config.teacher_weight, config.teacher_temperature, classes
    )
