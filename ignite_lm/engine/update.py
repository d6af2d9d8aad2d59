"""One optimizer update over one global batch."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from ignite.engine import Engine, State
from torch import Tensor

from ignite_lm import console
from ignite_lm.config.schema import Config
from ignite_lm.data import sampling
from ignite_lm.data.batches import Batch, to_device, total_lengths
from ignite_lm.engine import backward as schedules
from ignite_lm.engine.acceleration import Acceleration
from ignite_lm.engine.loss import Loss, Part
from ignite_lm.engine.objectives.base import Objective, RolledOut, RollOut
from ignite_lm.engine.parallel.strategies import Strategy
from ignite_lm.engine.precision import Precision
from ignite_lm.engine.prefetch import PreparedBatch, split
from ignite_lm.errors import RunError, is_out_of_memory
from ignite_lm.models.patches import gpu_attention
from ignite_lm.models.patches.fused_step import guarded_step
from ignite_lm.models.patches.probe import probing


def count(objective: Objective, batch: Batch) -> dict[str, int]:
    tokens = int(total_lengths(batch).sum())
    return {"examples": len(batch["input_ids"]), "input_tokens": tokens} | objective.count(batch)


def seed_torch(device: torch.device, use: int, *position: int) -> int:
    seed = int(sampling.generator(use, *position).integers(1 << 62))
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
    return seed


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
        self.observed: dict[str, float] = {}  # means over the last update's rollouts
        self.completed = 0  # the update that the weights stand at
        self.whole = True  # false while the weights are being changed

    def __call__(self, engine: Engine, batch: Batch) -> dict[str, Any]:
        step, filler = engine.state.iteration, batch["filler"]
        for transform in self.transforms:
            batch = transform(batch) or batch
        own = count(self.loss.objective, batch)
        if roll_out := self.loss.objective.roll_out:
            batch, own, self.observed = self._roll_out(roll_out, batch | {"filler": filler}, engine.state)
        counts = dict(zip(own, self._ranks.sum([0 if filler else n for n in own.values()]), strict=True))

        filler = filler or own.get("trained_examples") == 0

        rng = sampling.generator(sampling.UPDATE, self._config.seed, step)
        shared = self.loss.objective.inputs_of_update(batch, self._ranks.gather, rng)
        shared = to_device(shared, self._ranks.device)

        while (losses := self._try_backward(batch, shared, counts, step, filler)) is None:
            self._halve_micro_batch(len(batch["input_ids"]))
        losses = self.strategy.summed(losses)
        self.whole = False
        norm, skipped = self._apply()
        self.whole, self.completed = True, step
        named = dict(zip(["loss", *self.loss.names()], losses.unbind(), strict=True))
        # A term may be called `loss` too, and the total takes that name.
        return counts | named | self.observed | {"loss": losses[0], "grad_norm": norm, "skipped": skipped}

    def _roll_out(self, roll_out: RollOut, batch: Batch, state: State) -> RolledOut:
        self.optimizer.zero_grad()
        with probing(self.loss.objective), self.strategy.repeated_use(), self.precision.autocast():
            return roll_out(batch, state, self._ranks.gather)

    def prepare_ahead(self, batch: Batch) -> Batch:
        """For the loader's threads. With transforms the batch is not yet what the step will see."""
        objective = self.loss.objective
        if self.transforms or not objective.prepares_ahead:
            return batch
        return PreparedBatch(batch, objective, self._micro_batch_size, self._ranks.device)

    def _backward(
        self, batch: Batch, shared: Batch, counts: dict[str, int], step: int, filler: bool
    ) -> Tensor:
        ranks, objective = self._ranks, self.loss.objective
        if not objective.training or not objective.model.training:
            self.loss.train()
        self.optimizer.zero_grad()
        parts = split(batch, objective, self._micro_batch_size)
        total, real = self.strategy.passes(len(parts)), 0 if filler else len(parts)
        examples = max(1, counts.get("trained_examples", counts["examples"]))
        # A compiled pass without gradients need not draw the dropout of the one that repeats it.
        may_compile = total == 1 or not objective.compares

        @contextlib.contextmanager
        def forward(number: int, syncs: bool, again: bool) -> Iterator[Part]:
            # A rank that has run out of micro-batches repeats its last, with zero weight.
            part, inputs = parts[min(number, len(parts) - 1)]
            compiled = may_compile and self.compilation.covers(part, self._micro_batch_size)
            if compiled and not self._tried_compiling:
                self._try_compiling(part, shared)
            seed_torch(ranks.device, sampling.DROPOUT, self._config.seed, step, ranks.rank, number)
            inputs = to_device(inputs or objective.prepare(part), ranks.device)
            inputs |= shared | ({"replayed": True} if again else {})
            module = self._module
            with self.strategy.gradient_sync(syncs), self.compilation.active(compiled):
                with self.precision.autocast():
                    found = module(inputs, counts, len(part["input_ids"]) / examples)
                yield found

        def backward(number: int, loss: Tensor) -> None:
            # A loss that is not finite makes every gradient NaN, so that all ranks skip the update
            # without a word between them.
            weight = self.strategy.gradient_scale * (number < real) + 0 * loss.detach()
            self.precision.scaler.scale(loss * weight).backward()

        passes = schedules.Passes(total, real, forward, backward)
        if not objective.compares:
            return schedules.summed(passes)
        described = [item for part in parts[:real] for item in objective.describe(part.batch)]
        compare = partial(self.loss.of_global_batch, counts=counts)
        return schedules.replayed(passes, described, compare, self.strategy)

    def _try_compiling(self, part: Batch, shared: Batch) -> None:
        """One pass that leaves no gradient and involves no other rank, so that a failure spoils nothing."""
        objective = self.loss.objective

        def trial() -> None:
            with self.compilation.active():
                with self.precision.autocast():
                    output = objective(to_device(objective.prepare(part), self._ranks.device) | shared)
                trained = [param for param in objective.parameters() if param.requires_grad]
                names = ["encoded"] if objective.compares else objective.terms
                total = torch.stack([output[name].float().sum() for name in names]).sum()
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
