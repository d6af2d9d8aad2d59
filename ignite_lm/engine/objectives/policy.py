"""The loss of `reinforce`: each sampled reply's advantage times its log-probability."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ignite_lm.config.schema import ReinforceConfig
from ignite_lm.data.batches import Batch
from ignite_lm.engine.objectives.base import RollOut, StepSettings
from ignite_lm.engine.objectives.replies import Replies
from ignite_lm.engine.objectives.token_prediction import TokenPrediction
from ignite_lm.models.patches.model import apply_patches


@contextlib.contextmanager
def _adapters_off(model: Any) -> Iterator[None]:
    """peft's own switch also changes which parameters train, which the ranks have agreed on."""
    scales = [layer.scaling for layer in model.modules() if hasattr(layer, "lora_A")]
    before = [dict(own) for own in scales]
    for own in scales:
        own.update(dict.fromkeys(own, 0.0))
    try:
        yield
    finally:
        for own, values in zip(scales, before, strict=True):
            own.update(values)


class Policy(Replies):
    """An example is a prompt with its different replies. `advantages` and `copies` are of its parts."""

    terms = {"policy": (1.0, "tokens")}
    logged = {"drift": "compared_tokens"}
    prepares_ahead = False

    def __init__(self, model: Any, lm_type: str, config: ReinforceConfig, roll_out: RollOut) -> None:
        self._longest = config.max_length + config.max_new_tokens  # a prompt may have all of the first
        super().__init__(model, lm_type, self._longest)
        self._config, self.roll_out = config, roll_out
        self.terms = self.terms | ({"kl": (config.kl_weight, "tokens")} if config.kl_weight else {})
        self._start = None  # under LoRA it is the model itself, with its adapters off
        if config.trains and (config.add_token or not config.lora_rank):
            self._start = self.hold_frozen(TokenPrediction(copy.deepcopy(model), lm_type, balancing=False))

    def configure_step(self, settings: StepSettings) -> None:
        super().configure_step(settings := settings._replace(length=self._longest))
        if self._start:
            apply_patches(self._start.model, settings.length)
            self._start.configure_step(settings)
            # Its products would round them so anyway. A sharded model's weights keep one type.
            for layer in () if settings.whole_layers else self._start.model.base_model.modules():
                if type(layer) is torch.nn.Linear:
                    layer.to(settings.dtype)

    def tokens_in_training(self, prompt: float) -> float:
        return prompt + self._config.samples * self._config.max_new_tokens / 2

    def count(self, batch: Batch) -> dict[str, int]:
        return {}

    def prepare(self, batch: Batch) -> Batch:
        if "advantages" not in batch:  # in evaluation, which has no loss
            return {}
        inputs, parts = self.rows(batch), max(map(len, batch["sizes"]))
        for name in ("advantages", "copies"):
            table = torch.tensor([[*own, *[0.0] * (parts - len(own))] for own in batch[name]])
            inputs[name] = table.flatten()[inputs["owners"]].float()
        return inputs | {"compares": batch["compares"][0]}

    def _log_probs(self, of: TokenPrediction, inputs: Batch) -> Tensor:
        return of.output_layer.log_probs(of.features(inputs), inputs["targets"], self._config.temperature)

    def forward(self, inputs: Batch) -> dict[str, Tensor]:
        if not inputs:
            return {}
        log_probs = self._log_probs(self, inputs)
        divergence = torch.zeros_like(log_probs)
        if inputs["compares"]:
            with torch.no_grad(), _adapters_off(self.model):
                start = self._log_probs(self._start or self, inputs)
            # An estimate that is never negative (Schulman, 2020).
            divergence = (start - log_probs).expm1() - (start - log_probs)
        kl = (inputs["copies"] * divergence).sum()
        return {"policy": -(inputs["advantages"] * log_probs).sum(), "kl": kl, "drift": kl.detach()}
