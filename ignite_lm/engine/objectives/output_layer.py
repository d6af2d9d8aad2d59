"""Scoring a stock model at chosen positions, without its full table of logits."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ignite_lm.engine.objectives.base import StepSettings
from ignite_lm.engine.objectives.cross_entropy import ChunkCallback, chunked_nll
from ignite_lm.engine.objectives.distillation import Logits
from ignite_lm.engine.objectives.log_probs import chunked_log_probs
from ignite_lm.engine.objectives.shapes import row_multiple
from ignite_lm.models.patches import probe
from ignite_lm.models.patches.autocast import autocast_dtype
from ignite_lm.models.patches.model import replaced_forward
from ignite_lm.models.patches.scored_only import ScoredOnly

_FEW = 0.8  # of the positions; with more, picking them out early saves nothing


class Features(NamedTuple):
    """At the scored positions."""

    hidden: Tensor  # [positions, width], the output layer's input
    logits: Tensor | None  # only where the loss is not chunked
    aux_loss: Tensor | None  # the balancing loss of a mixture of experts


class OutputLayer:
    """The chunked cross-entropy takes the output layer's input and applies that layer itself.

    A model that does more to its logits than a bias and a soft cap gets the full-logits cross-entropy.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self._aligned = False
        self._scored_only: ScoredOnly | None = None
        self._cap = getattr(model.config, "final_logit_softcapping", None)
        self.chunked = type(model.get_output_embeddings()) is nn.Linear and self._probe()

    @property
    def can_sample(self) -> bool:
        return self.chunked and not self._cap

    def configure_step(self, settings: StepSettings) -> None:
        self._aligned = settings.shapes is not None
        # It gives the last layer a new shape at each step, and changes what a router's own loss sees.
        steady = (
            self._aligned
            or settings.whole_layers
            or getattr(self.model.config, "output_router_logits", False)
        )
        if self.chunked and not steady and (candidate := ScoredOnly(self.model)).found:
            self._scored_only = candidate if self._same_with(candidate, settings.length) else None

    def _same_with(self, scored_only: ScoredOnly, length: int) -> bool:
        long = probe.texts(self.model, length)[1]
        ids = torch.tensor([long, long[::-1]], device=self.model.device)
        inputs = {"input_ids": ids}
        if self.model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = ids
        positions = ids.new_tensor([1, len(long) - 1, 2 * len(long) - 2])
        return probe.agrees(
            self.model,
            lambda: self._without_logits(inputs, positions, None).hidden,
            lambda: self._without_logits(inputs, positions, scored_only).hidden,
        )

    def _probe(self) -> bool:
        """Hand the model large made-up logits, and see whether it returns what the chunked loss assumes."""
        vocabulary = self.model.get_output_embeddings().out_features
        ids = torch.tensor([[5, 6]], device=self.model.device) % vocabulary
        made_up = torch.linspace(-60, 60, 2 * vocabulary, device=ids.device).view(1, 2, vocabulary)
        decoder = {"decoder_input_ids": ids} if self.model.config.is_encoder_decoder else {}
        with (
            probe.probing(self.model),
            replaced_forward(self.model.get_output_embeddings(), lambda hidden: made_up.clone()),
        ):
            logits = self.model(input_ids=ids, **decoder).logits
        expected = made_up + getattr(self.model, "final_logits_bias", 0)
        expected = torch.tanh(expected / self._cap) * self._cap if self._cap else expected
        return logits.shape == expected.shape and torch.allclose(logits, expected, atol=1e-4)

    def features(self, inputs: dict[str, Any], positions: Tensor) -> Features:
        """`positions` are flat."""
        if not self.chunked:
            return self._with_logits(inputs, positions)
        ids = inputs.get("decoder_input_ids", inputs.get("input_ids"))
        few = ids is not None and 0 < len(positions) < _FEW * ids.numel()
        pays = few and self._scored_only and not self._scored_only.is_watched()
        return self._without_logits(inputs, positions, self._scored_only if pays else None)

    def _with_logits(self, inputs: dict[str, Any], positions: Tensor) -> Features:
        layer, seen = self.model.get_output_embeddings(), []
        hook = (
            layer.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0])) if layer else None
        )
        with hook or contextlib.nullcontext():
            output = self.model(**inputs)
        logits = output.logits.flatten(0, 1).index_select(0, positions)
        usable = seen and seen[0].shape[:2] == output.logits.shape[:2]
        hidden = seen[0].flatten(0, 1).index_select(0, positions) if usable else logits[:, :0]
        return Features(hidden, logits, output.get("aux_loss"))

    def _without_logits(
        self, inputs: dict[str, Any], positions: Tensor, scored_only: ScoredOnly | None
    ) -> Features:
        layer, seen = self.model.get_output_embeddings(), []

        def keep(hidden: Tensor) -> Tensor:
            seen.append(hidden.flatten(0, 1))
            return hidden.new_empty(len(hidden), 0, layer.out_features)

        multiple = row_multiple(positions.device, autocast_dtype(positions.device))
        narrowing = scored_only.at(positions, multiple) if scored_only else contextlib.nullcontext(False)
        with replaced_forward(layer, keep), narrowing as narrowed:
            output = self.model(**inputs)
        hidden = seen[0][: len(positions)] if narrowed else seen[0].index_select(0, positions)
        return Features(hidden, None, output.get("aux_loss"))

    def nll(self, features: Features, targets: Tensor, on_chunk: ChunkCallback | None = None) -> Tensor:
        if features.logits is not None:
            log_probs = features.logits.float().log_softmax(-1)
            if on_chunk:
                on_chunk(slice(None), log_probs.detach().exp())
            return functional.nll_loss(log_probs, targets, reduction="sum")
        return chunked_nll(features.hidden, *self._parameters(), targets, self._cap, on_chunk, self._aligned)

    def sampled_nll(self, features: Features, targets: Tensor, drawn: dict[str, Tensor]) -> Tensor:
        """An estimate of `nll`, from what `Candidates` has drawn."""
        (weight, bias), ids, offsets = self._parameters(), drawn["candidates"], drawn["offsets"]
        offsets = offsets if bias is None else offsets + bias.index_select(0, ids)
        places = drawn["candidate_places"].index_select(0, targets)
        return chunked_nll(
            features.hidden, weight.index_select(0, ids), offsets, places, aligned=self._aligned
        )

    def log_probs(self, features: Features, targets: Tensor, temperature: float = 1.0) -> Tensor:
        if features.logits is not None:
            return -functional.cross_entropy(features.logits.float() / temperature, targets, reduction="none")
        (weight, bias), cap = self._parameters(), self._cap and self._cap / temperature
        bias = None if bias is None else bias / temperature
        return chunked_log_probs(features.hidden / temperature, weight, bias, targets, cap)

    def logits(self, features: Features) -> Logits:
        if features.logits is not None:
            return Logits(features.logits, lambda logits: logits)
        parameters, cap = self._parameters(), self._cap

        def head(hidden: Tensor) -> Tensor:
            logits = functional.linear(hidden, *parameters)
            return torch.tanh(logits.float() / cap) * cap if cap else logits

        return Logits(features.hidden, head)

    def _parameters(self) -> tuple[Tensor, Tensor | None]:
        layer = self.model.get_output_embeddings()
        bias = layer.bias
        if (extra := getattr(self.model, "final_logits_bias", None)) is not None:
            bias = extra[0] if bias is None else bias + extra[0]
        return layer.weight, bias
