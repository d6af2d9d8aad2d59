"""What the Engines ask of a workload's model."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from ignite_lm import console
from ignite_lm.data.batches import Batch, lengths
from ignite_lm.engine.objectives.shapes import Shapes
from ignite_lm.errors import InputError
from ignite_lm.models import adapting, merging
from ignite_lm.models.patches.kernel_packages import allow_cpu_tensors
from ignite_lm.store import exports

EXTRAS = "objective.safetensors"  # in an export: the tensors that are in none of its models
M = TypeVar("M", bound=nn.Module)


class StepSettings(NamedTuple):
    shapes: Shapes | None  # what to round batches to, if anything
    device: torch.device
    dtype: torch.dtype
    whole_layers: bool  # each must run at every position, as when they are recomputed or compiled
    token_multiple: int = 1  # without `shapes`, what the tokens of packed rows are rounded up to
    length: int = 16  # the most tokens that an example has


class RolledOut(NamedTuple):
    """What a rank makes of its prompts."""

    batch: Batch  # to train on
    counts: dict[str, int]  # those that `terms` names
    observed: dict[str, float]  # for the log: means over all the ranks


# From a batch of prompts, the trainer's state, and a way to gather a value from each rank.
RollOut = Callable[[Batch, Any, Callable[[Any], list[Any]]], RolledOut]


class Objective(nn.Module):
    """A transformers model with a `forward(inputs)` that returns summed loss terms, by name.

    Other values that it returns reach metrics and handlers.
    """

    # For each term of the loss, its weight and the count that it is divided by.
    terms: dict[str, tuple[float, str]] = {"loss": (1.0, "examples")}
    # Sums that are logged as the terms are, and are no part of the loss, with the count that divides each.
    logged: dict[str, str] = {}
    training_only: tuple[str, ...] = ()  # terms that evaluation does not compute
    adapters: list[Any]
    saves_frozen = True  # false where a resume takes the parameters that do not train from --model again
    whole: Callable[[torch.Tensor], torch.Tensor] | None = None  # in a sharded run, it fetches a parameter
    prepares_ahead = False  # `prepare` depends on its batch alone, and so may run early, on another thread
    fits_head = calibrates = False  # a classifier's, before the first update and for each validation
    needs_extras = True  # false where the layers beside its models only serve the training
    compares = False  # its examples with each other, as a GlobalObjective does
    even_parts = False  # its micro-batches have no padding, so each can take a like share of the tokens
    judges_by: str | None = None  # how it rates a text: by causal, masked or seq2seq prediction, or detection
    sentence_modules: Any = None  # how it pools a text's tokens into one vector, if it does
    reference: Any = None  # a frozen model's log-probabilities, if its loss needs them
    roll_out: RollOut | None = None  # where the model writes its own examples

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        allow_cpu_tensors(model)
        self.adapters = []  # peft's wrapper of the model, if any; in a list, so that it is no submodule
        self._frozen: list[nn.Module] = []

    def hold_frozen(self, module: M) -> M:
        """Mark a submodule, such as a teacher: it never trains, stays in eval mode and is not saved."""
        self._frozen.append(module.requires_grad_(False).eval())
        return module

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._frozen:
            module.eval()
        return self

    def own_parameters(self) -> list[nn.Parameter]:
        """Without those of frozen models."""
        saved = self.saved_tensors()
        return [param for name, param in self.named_parameters() if name in saved]

    def saved_tensors(self) -> dict[str, torch.Tensor]:
        """The state dict without frozen models, and with each tied tensor once, under its first name."""
        seen = {id(t) for module in self._frozen for t in module.state_dict(keep_vars=True).values()}
        seen -= {id(t) for model in self.parts().values() for t in model.state_dict(keep_vars=True).values()}
        tensors = {}
        for name, tensor in self.state_dict(keep_vars=True).items():
            if id(tensor) not in seen:
                seen.add(id(tensor))
                tensors[name] = tensor.detach()
        return tensors

    def configure_step(self, settings: StepSettings) -> None:
        """Called once, before the first step. A model that is to be sharded is still on the CPU."""

    def tokens_in_training(self, prompt: float) -> float:
        """Of an example that has so many as it is read."""
        return prompt

    def text_lengths(self, batch: Batch) -> np.ndarray:
        """Of each text that the model reads by itself."""
        return lengths(batch)

    def count(self, batch: Batch) -> dict[str, int]:
        """Counts that `terms` names, beside `examples` and `input_tokens`. The batch is on the CPU."""
        return {}

    def inputs_of_update(
        self, batch: Batch, gather: Callable[[Any], list[Any]], rng: np.random.Generator
    ) -> Batch:
        """Inputs that all of an update's passes share. `rng` is the same on every rank."""
        return {}

    def prepare(self, batch: Batch) -> Batch:
        """The inputs of `forward`, from a micro-batch. Work done here, on the CPU, never stalls a GPU."""
        return batch

    def describe(self, batch: Batch) -> list[Any]:
        """What `compare` must know of a micro-batch beside `encoded`, as JSON has it."""
        return []

    def compare(self, encoded: torch.Tensor, described: list[Any]) -> dict[str, torch.Tensor]:
        """The sums that `terms` and `logged` name. It uses no parameter, and takes the rows in any order."""
        raise NotImplementedError

    def parts(self) -> dict[str, Any]:
        """The models to export, by their folder inside `best/`."""
        return {".": self.model}

    def extra_tensors(self) -> dict[str, torch.Tensor]:
        """The saved tensors that none of the `parts` has, such as those of a head beside the model."""
        inside = {id(t) for model in self.parts().values() for t in model.state_dict(keep_vars=True).values()}
        state = self.state_dict(keep_vars=True)
        return {name: state[name] for name in self.saved_tensors() if id(state[name]) not in inside}

    def save_extras(self, folder: Path) -> None:
        whole = self.whole or torch.Tensor.detach
        if extras := {name: whole(t).cpu().contiguous() for name, t in self.extra_tensors().items()}:
            save_file(extras, folder / EXTRAS)

    def load_extras(self, folder: Path, needed: bool = True) -> None:
        """Unless they are `needed`, those that the folder lacks are about to be trained."""
        own, path = self.extra_tensors(), folder / EXTRAS
        saved = load_file(path) if path.is_file() else {}
        fitting = {name: t for name, t in saved.items() if name in own and own[name].shape == t.shape}
        if fitting:
            self.load_state_dict(fitting, strict=False)
        if needed and (other := [name for name in own if name in saved and name not in fitting]):
            raise InputError(
                f"{path} has {other[0]} of shape {list(saved[other[0]].shape)}, and the objective one of "
                f"{list(own[other[0]].shape)}. Restore the workload and the data that it was trained with."
            )
        is_export = (folder / exports.FORMAT_RECORD).is_file()
        if needed and (saved or is_export) and (lacking := [name for name in own if name not in fitting]):
            raise InputError(
                f"{folder} has no {console.some(lacking)} for this objective. "
                "Name one of its run's checkpoints, or restore the workload that it was trained with."
            )

    def take_over(self, scores: Mapping[str, Any]) -> None:
        """Make a checkpoint's weights those that got these validation scores."""

    def export(self, folder: Path, tokenizer: Any) -> None:
        for name, model in self.parts().items():
            if self.adapters and not self.whole:
                merging.save_merged(self.adapters[0], folder)
            else:
                model.save_pretrained(folder / name)
            tokenizer.save_pretrained(folder / name)
        self.save_extras(folder)
        if self.adapters:
            self.export_adapter(folder / merging.ADAPTER)

    def export_adapter(self, folder: Path) -> None:
        merging.save_adapter(self.adapters[0], folder, self.whole)
        self.save_extras(folder)

    def load_export(self, folder: Path) -> None:
        self.load_extras(folder)
        # Merged weights would be rounded in a bf16 base, and a sharded model cannot shed its adapters.
        if self.adapters and (self.whole or any(p.dtype != torch.float32 for p in self.model.parameters())):
            adapting.load_adapter(self.adapters[0], str(folder / merging.ADAPTER))
            return
        if self.adapters:
            self.adapters.pop().unload()
        for name, model in self.parts().items():
            saved = type(model).from_pretrained(folder / name, dtype=torch.float32, use_kernels=False)
            model.load_state_dict(saved.state_dict())


class GlobalObjective(Objective):
    """Its loss is no sum over the examples, since it compares them with each other.

    Its `forward` returns `encoded`, a tensor of [rows, width], and `compare` gets all of those at once.
    """

    compares = True
