"""One optimizer update over one global batch."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from ignite.engine import Engine
from torch import Tensor, nn

from ignite_lm import console
from ignite_lm.config.schema import Config
from ignite_lm.data import sampling
from ignite_lm.data.batches import Batch, to_device, total_lengths
from ignite_lm.engines.acceleration import Acceleration
from ignite_lm.engines.precision import Precision
from ignite_lm.engines.prefetch import PreparedBatch, split
from ignite_lm.errors import RunError, is_out_of_memory
from ignite_lm.objectives.base import Objective
from ignite_lm.objectives.mistakes import check_terms, named_sums
from ignite_lm.parallel.strategies import Strategy
from ignite_lm.patches import gpu_attention
from ignite_lm.patches.fused_step import guarded_step


class ExtraLoss(NamedTuple):
    function: Callable[[Batch, dict[str, Tensor]], Tensor]
    weight: float
    per: str


def count(objective: Objective, batch: Batch) -> dict[str, int]:
    tokens = int(total_lengths(batch).sum())
    return {"examples": len(batch["input_ids"]), "input_tokens": tokens} | objective.count(batch)


def seed_torch(device: torch.device, use: int, *position: int) -> int:
    seed = int(sampling.generator(use, *position).integers(1 << 62))
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
    return seed


class Loss(nn.Module):
    """A micro-batch's part of each loss term. This is the module that the strategy wraps."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective
        self.extras: dict[str, ExtraLoss] = {}

    def names(self) -> list[str]:
        return [*self.objective.terms, *self.extras, *self.objective.logged]

    def forward(self, inputs: Batch, counts: dict[str, int], fraction: float) -> tuple[Tensor, Tensor]:
        """`counts` are over the global batch, and `fraction` is this micro-batch's part of its examples."""
        output = named_sums(self.objective(inputs))
        check_terms(self.objective, output, counts)
        terms = [
            (weight, output[name] / max(1, counts[per]))
            for name, (weight, per) in self.objective.terms.items()
        ]
        for function, weight, per in self.extras.values():
            terms.append(
                (
                    weight,
                    function(inputs, output) * (fraction if per == "update" else 1 / max(1, counts[per])),
                )
            )
        total = torch.stack([weight * term.float() for weight, term in terms]).sum()
        logged = [
            torch.as_tensor(output[name], device=total.device).float().sum() / max(1, counts[per])
            for name, per in self.objective.logged.items()
        ]
        return total, torch.stack([total, *(term.float() for _, term in terms), *logged]).detach()


class Update:
    """The trainer's process function. In steady state it reads nothing back from the device."""

    def __init__(
        self,
        strategy: Strategy,
        optimizer: Any,
        precision: Precision,
        acceleration: Acceleration,
        config: Config,
    ) -> None:
        self.strategy, self.loss, self._ranks = strategy, Loss(strategy.objective), strategy.ranks
        self.optimizer, self.precision = optimizer, precision
        self.compilation, self._cudnn_attention = acceleration
        self._config, self._micro_batch_size = config, config.micro_batch_size
        self._tried_compiling = not strategy.is_whole  # the trial is each rank's own affair
        self.transforms: list[Callable[[Batch], Batch | None]] = []
        self.completed = 0  # the update that the weights stand at
        self.whole = True  # false while the weights are being changed

    def __call__(self, engine: Engine, batch: Batch) -> dict[str, Any]:
        step, filler = engine.state.iteration, batch["filler"]
        for transform in self.transforms:
            batch = transform(batch) or batch
        own = count(self.loss.objective, batch)
        counts = dict(zip(own, self._ranks.sum([0 if filler else n for n in own.values()]), strict=True))

        while (losses := self._try_backward(batch, counts, step, filler)) is None:
            self._halve_micro_batch(len(batch["input_ids"]))
        losses = self.strategy.sum_losses(losses)
        self.whole = False
        norm, skipped = self._apply()
        self.whole, self.completed = True, step
        named = dict(zip(["loss", *self.loss.names()], losses.unbind(), strict=True))
        # A term may be called `loss` too, and the total takes that name.
        return counts | named | {"loss": losses[0], "grad_norm": norm, "skipped": skipped}

    def prepare_ahead(self, batch: Batch) -> Batch:
        """For the loader's threads. With transforms the batch is not yet what the step will see."""
        objective = self.loss.objective
        if self.transforms or not objective.prepares_ahead:
            return batch
        return PreparedBatch(batch, objective, self._micro_batch_size, self._ranks.device)

    def _backward(self, batch: Batch, counts: dict[str, int], step: int, filler: bool) -> Tensor:
        ranks, objective = self._ranks, self.loss.objective
        if not objective.training or not objective.model.training:
            self.loss.train()
        self.optimizer.zero_grad()
        parts, losses = split(batch, self._micro_batch_size), []
        passes = self.strategy.passes(len(parts))
        for number in range(passes):
            # A rank that has run out of micro-batches repeats its last, with zero weight.
            part, inputs = parts[min(number, len(parts) - 1)]
            filler = filler or number >= len(parts)
            compiled = self.compilation.covers(part, self._micro_batch_size)
            if compiled and not self._tried_compiling:
                self._try_compiling(part)
            seed_torch(ranks.device, sampling.DROPOUT, self._config.seed, step, ranks.rank, number)
            inputs = to_device(inputs or objective.prepare(part), ranks.device)
            module = self._module
            with self.strategy.gradient_sync(number == passes - 1), self.compilation.active(compiled):
                with self.precision.autocast():
                    total, terms = module(inputs, counts, len(part["input_ids"]) / counts["examples"])
                # A loss that is not finite makes every gradient NaN, so that all ranks skip the update
                # without a word between them.
                weight = (0 if filler else self.strategy.gradient_scale) + 0 * total.detach()
                self.precision.scaler.scale(total * weight).backward()
            losses.append(terms * (not filler))
        return torch.stack(losses).sum(0)

    def _try_compiling(self, part: Batch) -> None:
        """One pass that leaves no gradient and involves no other rank, so that a failure spoils nothing."""
        objective = self.loss.objective

        def trial() -> None:
            with self.compilation.active():
                with self.precision.autocast():
                    output = objective(to_device(objective.prepare(part), self._ranks.device))
                trained = [param for param in objective.parameters() if param.requires_grad]
                total = torch.stack([output[name].float() for name in objective.terms]).sum()
                torch.autograd.grad(total, trained, allow_unused=True)

        self.compilation.attempt(trial)
        self._tried_compiling = True

    def _apply(self) -> tuple[Tensor, Tensor]:
        optimizer, scaler = self.optimizer, self.precision.scaler
        scaler.unscale_(optimizer)
        gradients = [
            p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None
        ]
        norm, divisor = self.strategy.clipping(gradients, self._config.max_grad_norm)
        skipped = (~norm.isfinite()).float()
        # A fused step clips and skips in the pass over the gradients that it makes anyway.
        # Ranks would each tune a compiled Muon's sums for themselves, and their weights drift apart.
        with self.compilation.active(wanted=self._ranks.size == 1, layers=False):
            guarded_step(optimizer, gradients, divisor, skipped)
        scaler.update()
        return norm, skipped

    @cached_property
    def _module(self) -> Callable[..., Any]:
        """Wrapped at the first update, when handlers have had their say on what is trained."""
        return self.strategy.wrap(self.loss)

    def _try_backward(self, *arguments: Any) -> Tensor | None:
        try:
            with gpu_attention.cudnn(self._cudnn_attention):
                return self._backward(*arguments)
        except RuntimeError as error:
            if is_out_of_memory(error):
                return None  # leaving the block lets go of the traceback's tensors
            raise

    def _halve_micro_batch(self, examples: int) -> None:
        size = min(self._micro_batch_size or examples, examples)
        if size == 1:
            raise RunError(
                "Out of memory on one example. Try --activation-checkpointing or less --max-length."
            )
        if self._ranks.size > 1:
            raise RunError(
                f"Out of memory on rank {self._ranks.rank}. Resume with --micro-batch-size {size // 2}."
            )
        self._micro_batch_size = (size + 1) // 2
        console.notice(f"Out of memory. Going on with --micro-batch-size {self._micro_batch_size}.")
