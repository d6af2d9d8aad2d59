"""The losses of preference tuning: DPO, IPO, SimPO and KTO."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ignite_lm.config.schema import PreferConfig
from ignite_lm.data.batches import Batch, collate
from ignite_lm.engine.objectives.base import GlobalObjective
from ignite_lm.engine.objectives.replies import Replies

_BORROWED = "borrowed/"


class Compared(NamedTuple):
    """Each is [examples, 2]. A pair's chosen reply comes first, and a single reply has zeros beside it."""

    log_probs: Tensor
    reference: Tensor  # the reference model's
    tokens: Tensor
    signs: Tensor  # 1 for a good reply, and -1 for a bad one
    borrowed: Tensor  # for KTO: how much likelier than under the reference another example's replies are here
    is_borrowed: Tensor

    @classmethod
    def of(cls, encoded: Tensor) -> "Compared":
        return cls(*encoded.split(2, 1))


class Reference(NamedTuple):
    """What the reference model gives each example, by the hash of its tokens."""

    keys: np.ndarray = np.empty(0, np.int64)  # sorted
    log_probs: np.ndarray = np.empty((0, 4), np.float32)  # of its replies, and of those that it borrows

    def with_more(self, keys: np.ndarray, log_probs: np.ndarray) -> "Reference":
        every, first = np.unique(np.concatenate([keys, self.keys]), return_index=True)
        return Reference(every, np.concatenate([log_probs, self.log_probs])[first])

    def of(self, keys: np.ndarray) -> Tensor:
        """NaN for an example that it lacks."""
        found, places = np.full((len(keys), 4), np.nan, np.float32), self.keys.searchsorted(keys)
        known = np.flatnonzero(places < len(self.keys))
        known = known[self.keys[places[known]] == keys[known]]
        found[known] = self.log_probs[places[known]]
        return torch.from_numpy(found)


class Preference(Replies):
    """DPO, IPO and SimPO, in which each pair has a loss of its own."""

    logged = {"accuracy": "examples", "margin": "examples", "chosen_nll": "chosen_tokens"}
    _per = "examples"

    def __init__(self, model: Any, lm_type: str, config: PreferConfig) -> None:
        super().__init__(model, lm_type, config.max_length)
        self._config, self.reference = config, Reference()
        self.trains_on_reference = config.loss != "simpo"
        self.terms = {config.loss: (1.0, self._per)}
        self.terms |= {"sft": (config.sft_weight, "chosen_tokens")} if config.sft_weight else {}

    def count(self, batch: Batch) -> dict[str, int]:
        return self.counts(np.array(batch["signs"]), np.array(batch["tokens"]))

    @staticmethod
    def counts(signs: np.ndarray, tokens: np.ndarray) -> dict[str, int]:
        each = {"replies": signs != 0, "chosen": signs > 0, "rejected": signs < 0}
        each |= {"chosen_tokens": tokens * (signs > 0), "tokens": tokens}
        return {name: int(own.sum()) for name, own in each.items()}

    def prepare(self, batch: Batch) -> Batch:
        borrowed = self.rows(collate(batch["borrowed"], 0)) if "borrowed" in batch else {}
        known = {"signs": torch.tensor(batch["signs"], dtype=torch.float32)}
        known["reference"] = self.reference.of(batch["key"].numpy())
        return self.rows(batch) | known | {_BORROWED + key: value for key, value in borrowed.items()}

    def _encode(self, inputs: Batch) -> dict[str, Tensor]:
        """`log_probs` are as `Reference` keeps them."""
        (own, hidden), reference, tokens = self.log_probs(inputs), inputs["reference"], inputs["tokens"]
        borrowed = {key.removeprefix(_BORROWED): v for key, v in inputs.items() if key.startswith(_BORROWED)}
        with torch.no_grad():  # second, since autocast would keep its casts without their gradients
            others = self.log_probs(borrowed)[0] if borrowed and "replayed" not in inputs else 0 * own
        is_borrowed = (borrowed.get("tokens", 0 * tokens) > 0).float()
        found = Compared(
            own, reference[:, :2], tokens, inputs["signs"], others - reference[:, 2:], is_borrowed
        )
        return {"encoded": torch.cat(found, 1), "log_probs": torch.cat([own, others], 1), "hidden": hidden}

    def forward(self, inputs: Batch) -> dict[str, Tensor]:
        output = self._encode(inputs)
        return output | self.compare(output["encoded"], [])

    def rewards(self, replies: Compared) -> Tensor:
        if self._config.loss == "simpo":
            return self._config.beta * replies.log_probs / replies.tokens
        return self._config.beta * (replies.log_probs - replies.reference)

    def _losses(self, replies: Compared) -> dict[str, Tensor]:
        name, beta, rewards = self._config.loss, self._config.beta, self.rewards(replies)
        margins = rewards[:, 0] - rewards[:, 1]
        if name == "ipo":
            means = (replies.log_probs - replies.reference) / replies.tokens
            losses = (means[:, 0] - means[:, 1] - 1 / (2 * beta)).square()
        else:
            losses = -functional.logsigmoid(margins - self._config.simpo_gamma * (name == "simpo"))
        return {name: losses, "accuracy": (margins.sign() + 1) / 2, "margin": margins}

    def compare(self, encoded: Tensor, described: list[Any]) -> dict[str, Tensor]:
        replies = Compared.of(encoded)
        chosen_nll = -replies.log_probs * (replies.signs > 0)
        each = self._losses(replies) | {"sft": chosen_nll, "chosen_nll": chosen_nll}
        return {name: values.sum() for name, values in each.items()}


class KTO(Preference, GlobalObjective):
    """Each reply's reward is set against a baseline, which is a mean over the global batch."""

    logged = {"chosen_reward": "chosen", "rejected_reward": "rejected", "baseline": "replies"}
    logged |= {"chosen_nll": "chosen_tokens"}
    _per = "replies"

    def forward(self, inputs: Batch) -> dict[str, Tensor]:
        return self._encode(inputs)

    def _losses(self, replies: Compared) -> dict[str, Tensor]:
        rewards, good, bad = self.rewards(replies), replies.signs > 0, replies.signs < 0
        baseline = self._config.beta * (replies.borrowed.sum() / replies.is_borrowed.sum()).detach().clamp(
            min=0
        )
        weights = good + self._config.rejected_weight * bad
        return {
            "kto": weights * (replies.signs * (baseline - rewards)).sigmoid(),
            "chosen_reward": rewards * good,
            "rejected_reward": rewards * bad,
            "baseline": baseline * (good | bad),
        }
