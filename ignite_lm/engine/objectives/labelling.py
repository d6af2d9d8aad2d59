"""A stock classifier's loss, for texts or for tokens, with the model's body run on packed rows."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ignite_lm import shards
from ignite_lm.data.batches import IGNORE, Batch, to_device
from ignite_lm.engine.objectives.base import StepSettings
from ignite_lm.engine.objectives.distillation import divergence
from ignite_lm.engine.objectives.encoder import Encoder
from ignite_lm.engine.objectives.token_prediction import scored_positions
from ignite_lm.models.adapting import is_head
from ignite_lm.models.patches import probe
from ignite_lm.models.patches.attention import known_padding
from ignite_lm.models.patches.autocast import in_fp32
from ignite_lm.models.patches.model import replaced_forward
from ignite_lm.models.patches.scored_only import ScoredOnly

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_TEACHER = "teacher/"
UNKNOWN = -1  # among `labels`: a word that is tagged, and has no right tag among the model's


class Labelling(Encoder):
    """`problem` is single, multi, regression or tags. `weights` count in training alone."""

    training_only = ("kl",)
    background: int | None = None  # the tag of the words outside entities

    def __init__(self, model: Any, problem: str, length: int, weights: Tensor | None = None) -> None:
        super().__init__(model)
        self.problem = problem
        self.classes = max(model.config.num_labels, 2 if problem == "single" else 1)
        self._first_only: ScoredOnly | None = None
        self.teacher: Labelling | None = None
        self.terms = {"loss": (1.0, "words" if problem == "tags" else "examples")}
        self.register_buffer("weights", weights, persistent=False)
        self._takes_types = getattr(model.config, "type_vocab_size", 0) > 1
        self._try_packing(length)

    def learn_from(self, teacher: Self, weight: float, temperature: float, order: list[int]) -> None:
        """`order` has the teacher's output for each of ours. One past its last stands for none."""
        self.teacher, self._temperature = self.hold_frozen(teacher), temperature
        self.register_buffer("teacher_order", torch.tensor(order), persistent=False)
        per = self.terms["loss"][1]
        self.terms = {"loss": (1 - weight, per), "kl": (weight, per)}

    def configure_step(self, settings: StepSettings) -> None:
        super().configure_step(settings)
        if self.problem == "regression":  # in bf16, 2000 and 2004 are one number
            last = self.head_layers()[-1]
            last.forward = functools.partial(in_fp32, last)
        if self.teacher:
            self.teacher.configure_step(settings)
        if self.packs and self.problem != "tags" and not (settings.shapes or settings.whole_layers):
            self._try_first_only()

    def _try_first_only(self) -> None:
        """Most heads read a text's first token alone, and then the last layer can end there."""
        inputs = to_device(self._probe_batch | self._packed(self._probe_batch, None), self.model.device)
        candidate = ScoredOnly(self.model)

        def narrowed() -> Tensor:
            self._first_only = candidate
            return self.logits(inputs)

        if not (candidate.found and probe.agrees(self, lambda: self.logits(inputs), narrowed)):
            self._first_only = None

    def count(self, batch: Batch) -> dict[str, int]:
        """What has no label, or one that the model lacks, is no part of the loss."""
        return {self.terms["loss"][1]: int(self.is_known(self.targets_of(batch)[0]).numpy().sum())}

    def targets_of(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """For each row of the batch's logits, with the index of its example."""
        index = batch.get("index", torch.arange(len(batch["input_ids"])))
        if self.problem == "tags":
            rows, places = np.nonzero(batch["labels"].numpy() != IGNORE)
            targets = batch["labels"].numpy()[rows, places]
            return torch.from_numpy(np.where(targets == UNKNOWN, IGNORE, targets)), torch.from_numpy(
                index.numpy()[rows]
            )
        targets = torch.as_tensor(np.asarray(batch["target"]))
        return targets.float() if targets.is_floating_point() else targets, index

    def is_known(self, targets: Tensor) -> Tensor:
        """A row that has no label has IGNORE or NaN for a target."""
        if self.problem in ("single", "tags"):
            return targets >= 0
        return ~(targets[:, 0] if self.problem == "multi" else targets).isnan()

    def head_layers(self) -> list[Any]:
        """The linear ones after the body. Under LoRA each has a frozen copy too."""
        named = ((name, each) for name, each in self.model.named_modules() if isinstance(each, nn.Linear))
        return [
            each for name, each in named if is_head(self.model, f"{name}.") and ".original_module" not in name
        ]

    def take_over(self, scores: Mapping[str, Any]) -> None:
        for param in self.head_layers()[-1].parameters():
            shards.local(param.detach()).div_(scores.get("temperature", 1))

    def prepare(self, batch: Batch) -> Batch:
        theirs = self.teacher.prepare(batch) if self.teacher else {}  # it may number its positions otherwise
        return self._inputs(batch) | {_TEACHER + key: value for key, value in theirs.items()}

    def _inputs(self, batch: Batch) -> Batch:
        if not self._takes_types:  # as DistilBERT, whose tokenizer has them
            batch = {key: value for key, value in batch.items() if key != "token_type_ids"}
        inputs = {key: batch[key] for key in _INPUTS if key in batch}
        if self.problem == "tags":
            inputs |= scored_positions(batch["labels"])
        inputs["targets"] = self.targets_of(batch)[0]
        return inputs | (self._packed(batch, self._shapes) if self.packs else {})

    def _on_packed_rows(self, forward: Callable[..., Any], inputs: Batch) -> Callable[..., Any]:
        """A stand-in for the body's forward, which gives the head what it would get from padded rows."""

        def run(*_: Any, **__: Any) -> Any:
            places, first_only = inputs["places"], self._first_only
            with contextlib.ExitStack() as stack:
                pays = first_only and not first_only.is_watched()
                narrowed = first_only and pays and stack.enter_context(first_only.at(places[:, 0]))
                output = forward(**self._body_inputs(inputs))
            hidden = output.last_hidden_state.flatten(0, 1)
            hidden = hidden if narrowed else hidden.index_select(0, places.flatten())
            output["last_hidden_state"] = hidden.view(len(places), -1, hidden.shape[1]).expand(
                *places.shape, -1
            )
            if output.get("pooler_output") is not None:
                output["pooler_output"] = self.model.base_model.pooler(output.last_hidden_state)
            return output

        return run

    def logits(self, inputs: Batch) -> Tensor:
        body = self.model.base_model
        packed = (
            replaced_forward(body, self._on_packed_rows(body.forward, inputs))
            if "segments" in inputs
            else None
        )
        with packed or contextlib.nullcontext(), known_padding(True):
            logits = self.model(**{key: inputs[key] for key in _INPUTS if key in inputs}).logits.float()
        return (
            logits.flatten(0, 1).index_select(0, inputs["positions"])
            if "positions" in inputs
            else self.of_each_class(logits)
        )

    def of_each_class(self, logits: Tensor) -> Tensor:
        """A head of one output gives the log-odds of the second of two classes."""
        return functional.pad(logits, (1, 0)) if self.problem == "single" and logits.shape[1] == 1 else logits

    def _loss(self, logits: Tensor, targets: Tensor, weights: Any) -> Tensor:
        if self.problem in ("single", "tags"):
            return functional.cross_entropy(logits, targets, weights, reduction="sum")
        wanted = targets.to(logits.dtype).nan_to_num()
        if self.problem == "regression":
            losses = functional.mse_loss(logits[:, 0], wanted, reduction="none")
        else:
            each = functional.binary_cross_entropy_with_logits(
                logits, wanted, None, reduction="none", pos_weight=weights
            )
            losses = each.mean(1)
        return (losses * self.is_known(targets)).sum()

    def loss_of_each_label(self, logits: Tensor, targets: Tensor, weighted: bool = False) -> Tensor:
        """On the CPU, and summed over a text's several labels too."""
        weights: Any = self.weights if weighted else None
        loss = self._loss(logits, targets, None if weights is None else weights.to(logits))
        return loss * logits.shape[1] if self.problem == "multi" else loss

    def forward(self, inputs: Batch) -> dict[str, Tensor]:
        logits, targets = self.logits(inputs), inputs["targets"]
        loss = self._loss(logits, targets, self.weights if self.training else None)
        taught = (
            {"kl": self._divergence(self.teacher, logits, inputs)} if self.teacher and self.training else {}
        )
        return {"loss": loss, "logits": logits, "targets": targets} | taught

    def _divergence(self, teacher: "Labelling", logits: Tensor, inputs: Batch) -> Tensor:
        with torch.no_grad():
            own = {key.removeprefix(_TEACHER): v for key, v in inputs.items() if key.startswith(_TEACHER)}
            theirs = functional.pad(teacher.logits(own), (0, 1), value=-1e4)
            theirs = theirs.index_select(1, self.get_buffer("teacher_order"))
        if self.problem == "regression":
            return functional.mse_loss(logits, theirs, reduction="sum")
        if self.problem == "multi":  # each label is a choice between itself and nothing
            pairs = (functional.pad(each[..., None], (0, 1)) for each in (logits, theirs))
            return divergence(next(pairs), next(pairs), self._temperature) / logits.shape[1]
        return divergence(logits, theirs, self._temperature)

    def _probed(self, inputs: Batch) -> Tensor:
        words = {"positions": inputs["attention_mask"].flatten().nonzero()[:, 0]}
        return self.logits(inputs | words if self.problem == "tags" else inputs)
