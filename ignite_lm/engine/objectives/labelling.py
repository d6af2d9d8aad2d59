"""A stock classifier's loss, for texts or for tokens, with the model's body run on packed rows."""

import contextlib
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ignite_lm.data.batches import IGNORE, Batch, collate, to_device
from ignite_lm.engine.objectives import packing
from ignite_lm.engine.objectives.base import Objective, StepSettings
from ignite_lm.engine.objectives.distillation import divergence
from ignite_lm.engine.objectives.shapes import Shapes
from ignite_lm.engine.objectives.token_prediction import scored_positions
from ignite_lm.models.patches import probe
from ignite_lm.models.patches.attention import known_padding
from ignite_lm.models.patches.model import replaced_forward
from ignite_lm.models.patches.scored_only import ScoredOnly

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_TEACHER = "teacher/"
UNKNOWN = -1  # among `labels`: a word that is tagged, and has no right tag among the model's


class Labelling(Objective):
    """`problem` is single, multi, regression or tags. `weights` count in training alone."""

    training_only = ("kl",)
    prepares_ahead = True

    def __init__(self, model: Any, problem: str, length: int, weights: Tensor | None = None) -> None:
        super().__init__(model)
        self.problem = problem
        self._shapes: Shapes | None = None
        self._token_multiple = 1
        self._first_only: ScoredOnly | None = None
        self.teacher: Labelling | None = None
        self.terms = {"loss": (1.0, "words" if problem == "tags" else "examples")}
        self.register_buffer("weights", weights, persistent=False)
        self._takes_types = getattr(model.config, "type_vocab_size", 0) > 1
        self._first_position, self._causal, self.packs = packing.first_position(model), False, False
        self._probe_texts = probe.texts(model, length)
        if packing.may_pack(model, length):
            self.packs = self._packs_exactly(causal=False) or self._packs_exactly(causal=True)

    def learn_from(self, teacher: Self, weight: float, temperature: float, order: list[int]) -> None:
        """`order` has the teacher's output for each of ours. One past its last stands for none."""
        self.teacher, self._temperature = self.hold_frozen(teacher), temperature
        self.register_buffer("teacher_order", torch.tensor(order), persistent=False)
        per = self.terms["loss"][1]
        self.terms = {"loss": (1 - weight, per), "kl": (weight, per)}

    def configure_step(self, settings: StepSettings) -> None:
        self._shapes, self._token_multiple = settings.shapes, settings.token_multiple
        if self.teacher:
            self.teacher.configure_step(settings)
        if self.packs and self.problem != "tags" and not (settings.shapes or settings.whole_layers):
            self._try_first_only()

    def _try_first_only(self) -> None:
        """Most heads read a text's first token alone, and then the last layer can end there."""
        inputs = self._probe_batch()
        inputs = to_device(inputs | self._packed(inputs, None), self.model.device)
        candidate = ScoredOnly(self.model)

        def narrowed() -> Tensor:
            self._first_only = candidate
            return self.logits(inputs)

        if not (candidate.found and probe.agrees(self, lambda: self.logits(inputs), narrowed)):
            self._first_only = None

    def count(self, batch: Batch) -> dict[str, int]:
        """What has no label, or one that the model lacks, is no part of the loss."""
        if self.problem == "tags":
            return {"words": int((batch["labels"].numpy() >= 0).sum())}
        targets = np.asarray(batch["target"]).reshape(len(batch["input_ids"]), -1)[:, 0]
        return {"examples": int((targets >= 0 if self.problem == "single" else ~np.isnan(targets)).sum())}

    def prepare(self, batch: Batch) -> Batch:
        theirs = self.teacher.prepare(batch) if self.teacher else {}  # it may number its positions otherwise
        return self._inputs(batch) | {_TEACHER + key: value for key, value in theirs.items()}

    def _inputs(self, batch: Batch) -> Batch:
        if not self._takes_types:  # as DistilBERT, whose tokenizer has them
            batch = {key: value for key, value in batch.items() if key != "token_type_ids"}
        inputs = {key: batch[key] for key in _INPUTS if key in batch}
        if self.problem == "tags":
            inputs |= scored_positions(batch["labels"])
            inputs["targets"] = inputs["targets"].masked_fill(inputs["targets"] == UNKNOWN, IGNORE)
        else:
            targets = torch.as_tensor(np.asarray(batch["target"]))
            inputs["targets"] = targets.float() if targets.is_floating_point() else targets
        return inputs | (self._packed(batch, self._shapes) if self.packs else {})

    def _packed(self, batch: Batch, shapes: Shapes | None) -> Batch:
        with_types = batch | {"labels": batch.get("token_type_ids", batch["input_ids"])}
        packed = packing.pack_tightly(with_types, shapes, self._token_multiple)
        segments, positions = packed["segments"].numpy(), packed["position_ids"].numpy()
        places = np.zeros(batch["input_ids"].shape, np.int64)  # of each token in the flattened rows
        places[segments[segments >= 0], positions[segments >= 0]] = np.flatnonzero(segments >= 0)
        types = {"packed_types": packed["labels"].clamp(min=0)} if "token_type_ids" in batch else {}
        named = {
            "packed_ids": packed["input_ids"],
            "segments": packed["segments"],
            "places": torch.from_numpy(places),
        }
        return named | types | {"position_ids": packed["position_ids"] + self._first_position}

    def _on_packed_rows(self, forward: Callable[..., Any], inputs: Batch) -> Callable[..., Any]:
        """A stand-in for the body's forward, which gives the head what it would get from padded rows."""

        def run(*_: Any, **__: Any) -> Any:
            more = {"token_type_ids": inputs["packed_types"]} if "packed_types" in inputs else {}
            places, first_only = inputs["places"], self._first_only
            pays = first_only and not first_only.is_watched()
            with (
                first_only.at(places[:, 0])
                if first_only and pays
                else contextlib.nullcontext(False) as narrowed
            ):
                output = forward(
                    input_ids=inputs["packed_ids"],
                    attention_mask=packing.attention_mask(
                        inputs["segments"], inputs["segments"], self._causal
                    ),
                    position_ids=inputs["position_ids"],
                    **more | ({"use_cache": False} if self._causal else {}),
                )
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

    def forward(self, inputs: Batch) -> dict[str, Tensor]:
        logits, targets = self.logits(inputs), inputs["targets"]
        weights: Any = self.weights if self.training else None
        if self.problem in ("single", "tags"):
            loss = functional.cross_entropy(logits, targets, weights, reduction="sum")
        else:
            if self.problem == "regression":
                losses = functional.mse_loss(logits[:, 0], targets.float(), reduction="none")
            else:
                losses = functional.binary_cross_entropy_with_logits(
                    logits, targets.float(), reduction="none", pos_weight=weights
                ).mean(1)
            # In evaluation, a row that has no label has NaN for a target.
            loss = (
                losses
                if self.training
                else losses.masked_fill(targets.view(len(losses), -1)[:, 0].isnan(), 0)
            ).sum()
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

    def _probe_batch(self) -> Batch:
        pad = self.model.config.get_text_config().pad_token_id
        return collate([{"input_ids": ids} for ids in self._probe_texts], pad or 0)

    def _packs_exactly(self, causal: bool) -> bool:
        self._causal, batch = causal, self._probe_batch()
        if self.problem == "tags":
            batch["positions"] = batch["attention_mask"].flatten().nonzero()[:, 0]
        packed = batch | self._packed(batch, packing.one_row(self._probe_texts))
        return probe.agrees(
            self,
            lambda: self.logits(batch),
            lambda: self.logits(packed),
            lambda: self.logits(packing.mixed(packed)),
        )
