"""What must hold on a machine, for each workload and precision, and what to do where it does not."""

import functools
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ignite_lm import console
from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.engine.precision import has_native_bf16
from ignite_lm.errors import first_line
from ignite_lm.models.patches import compiling
from ignite_lm.tools.diagnostics.trials import CASES, SAVED_AT, Trial, trial

# The most that a loss and a gradient's norm may differ by, as fractions.
_TOLERANCES = {"fp32": (1e-3, 1e-2), "bf16": (0.01, 0.1), "fp16": (0.01, 0.1)}
_OTHER_TORCH = "Try another driver or another build of torch"


class Check(NamedTuple):
    name: str
    passed: bool
    detail: str


def precisions(device: torch.device) -> list[str]:
    """Those that the device has, with the default first."""
    return ["bf16"] * has_native_bf16(device) + ["fp16"] * (device.type == "cuda") + ["fp32"]


def _agreement(found: Trial, expected: Trial, precision: str, start: int = 0) -> tuple[bool, str]:
    pairs = ((found.losses, expected.losses), (found.gradient_norms, expected.gradient_norms))
    if len(found.losses) != len(expected.losses[start:]):
        return False, f"it made {len(found.losses)} updates and not {len(expected.losses[start:])}"
    errors = [float(np.abs(np.divide(ours, theirs[start:]) - 1).max()) for ours, theirs in pairs]
    passed = all(error <= most for error, most in zip(errors, _TOLERANCES[precision], strict=True))
    return passed, "losses differ by {:.1e} and gradient norms by {:.1e}".format(*errors)


class _Case:
    """One workload in one precision. Each check gives whether it passed, and what it saw."""

    def __init__(
        self, command: str, precision: str, folder: Path, ranks: Ranks, reference: Callable[[], Trial]
    ) -> None:
        self._precision, self._folder, self._ranks, self._reference = precision, folder, ranks, reference
        self._trial = functools.partial(trial, command, ranks=ranks, precision=precision)

    @functools.cached_property
    def _plain(self) -> Trial:
        return self._trial(self._folder / "plain")

    def agrees(self) -> tuple[bool, str]:
        return _agreement(self._plain, self._reference(), self._precision)

    def trains(self) -> tuple[bool, str]:
        norms = self._plain.gradient_norms
        passed = np.isfinite(norms).all() and max(norms) > 0 and self._same_on_all_ranks(self._plain)
        return bool(passed), f"the largest gradient norm is {np.max(norms):.2g}"

    def never_waits(self) -> tuple[bool, str]:
        reads = self._plain.host_reads
        return not reads, f"it waits in {console.some(reads)}" if reads else "no read from the device"

    def resumes(self) -> tuple[bool, str]:
        plain = self._plain
        resumed = self._trial(self._folder / "plain", to_the_end=True)
        if np.array_equal(resumed.weights, plain.weights) and resumed.losses == plain.losses[SAVED_AT:]:
            return True, "bit for bit"
        passed, detail = _agreement(resumed, plain, self._precision, SAVED_AT)
        return passed and self._ranks.device.type != "cpu", detail  # a GPU's sums have no fixed order

    def _same_on_all_ranks(self, found: Trial) -> bool:
        checksum = zlib.crc32(found.weights.tobytes())
        highest, lowest = self._ranks.max([checksum, -checksum])
        return highest == -lowest

    def ranks_agree(self) -> tuple[bool, str]:
        same = self._same_on_all_ranks(self._plain)
        return same, f"{self._ranks.size} ranks hold {'the same' if same else 'different'} weights"

    def shards(self) -> tuple[bool, str]:
        """The sharded run goes on from its checkpoint, and evaluates, generates and exports."""
        first, resumed = (
            self._trial(self._folder / "sharded", to_the_end=end, shard=True) for end in (False, True)
        )
        passed, detail = _agreement(first, self._reference(), self._precision)
        resumes, difference = _agreement(resumed, first, self._precision, SAVED_AT)
        return passed and resumes, detail if resumes else f"after a resume {difference}"

    def compiles(self, backend: str) -> tuple[bool, str]:
        with compiling.using(backend):
            compiled = self._trial(self._folder / "compiled", compile=True)
        if not self._same_on_all_ranks(compiled):
            return False, "the ranks hold different weights"
        if not compiled.compiled or "--compile" in compiled.said:
            said = (line for line in compiled.said.splitlines() if "--compile" in line)
            return False, next(said, "it fell back to eager mode").removeprefix("Note: ").rstrip(".")
        passed, detail = _agreement(compiled, self._plain, self._precision)
        return passed, f"{'by Inductor' if backend == 'inductor' else 'traced only'}, {detail}"


def attempt(name: str, check: Callable[[], tuple[bool, str]], remedy: str, ranks: Ranks) -> Check:
    try:
        passed, detail = check()
    except Exception as error:
        if ranks.size > 1:  # the others would wait for this rank
            error.add_note(f"That ended the check '{name}'. {remedy}.")
            raise
        passed, detail = False, f"{type(error).__name__}: {first_line(error)}"
    if ranks.sum([not passed])[0] and passed:
        passed, detail = False, "it failed on another rank"
    return Check(name, passed, detail if passed else f"{detail}. {remedy}.")


def run_checks(shared: Path, own: Path, ranks: Ranks) -> Iterator[Check]:
    """All ranks see the folder `shared`, and `own` is this one's."""
    alone, kinds = Ranks(torch.device("cpu")), precisions(ranks.device)
    for number, command in enumerate(CASES):
        # One example at a time, so with no packing and no padding.
        reference = functools.cache(
            functools.partial(trial, command, own / str(number), alone, precision="fp32", micro_batch_size=1)
        )
        for precision in kinds:
            case = _Case(command, precision, shared / f"{number}-{precision}", ranks, reference)
            # Building kernels takes half a minute a model. Tracing finds what is wrong in our part of it.
            builds = precision == kinds[0] and (ranks.device.type == "cuda" or number == 0)
            with_others = {
                "the ranks agree": (case.ranks_agree, "Give every node the same versions"),
                "sharded agrees, and resumes": (case.shards, f"Train without --shard. {_OTHER_TORCH}"),
            }
            checks: dict[str, tuple[Callable[[], tuple[bool, str]], str]] = {
                "agrees with one CPU process in fp32": (
                    case.agrees,
                    _OTHER_TORCH if precision == "fp32" else "Train with --precision fp32",
                ),
                "a steady step reads nothing back": (
                    case.never_waits,
                    "Results are still right, but a GPU idles. Try the newest transformers that pip allows",
                ),
                "a resume agrees": (case.resumes, f"Check that the disk has room. {_OTHER_TORCH}"),
                **(with_others if ranks.size > 1 else {}),
                "compiled agrees with eager": (
                    functools.partial(case.compiles, "inductor" if builds else "eager"),
                    "Install a C++ compiler and Python's headers, or train without --compile",
                ),
            }
            if (
                "reward" in CASES[command]
            ):  # rounding changes its samples, so there is nothing to compare with
                checks = {"it samples and learns": (case.trains, _OTHER_TORCH)}
            for what, (check, remedy) in checks.items():
                yield attempt(f"{command}, {precision}: {what}", check, remedy, ranks)
