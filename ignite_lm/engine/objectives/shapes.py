"""Rounding a batch up to one of a few shapes.

A GPU's libraries choose a kernel, and its allocator a block, for each new shape. The rounding depends on
the data set and the batch alone, so a resumed run pads as an unbroken one does.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ignite_lm.data.batches import Example

ALIGNMENT = 64  # cuBLAS has slower kernels for sides that are no multiple of this
_NARROWEST, _LONGEST_EXAMPLES = 512, 2.5  # a packed row holds this much at least, or rows fill unevenly
# Between packed widths, in standard deviations of a row's tokens, for one side and for two. Either gives
# about a dozen shapes.
_STEPS = {1: 0.7, 2: 1.8}


def row_multiple(device: torch.device, dtype: torch.dtype | None) -> int:
    """For the rows of a product. In bf16 a CPU compiles a kernel for each new shape, in up to 0.1 s."""
    return 32 if device.type == "cpu" and dtype == torch.bfloat16 else 1


def round_up(size: int, least_step: int = 8) -> int:
    """To one of four sizes between two powers of two."""
    step = max(least_step, 1 << max(0, size.bit_length() - 3))
    return max(1, math.ceil(size / step)) * step


@dataclass(frozen=True)
class Shapes:
    mean: float  # tokens in an example, with the decoder's
    step: float  # between widths, for a row of one example
    longest: int
    uniform: bool  # the examples are blocks of one length, but for the last
    limit: int  # the widest row that the model can take

    @classmethod
    def of(cls, sample: Sequence[Example], limit: int) -> "Shapes":
        keys = [key for key in ("input_ids", "decoder_input_ids") if key in sample[0]]
        sides = np.array([[len(example[key]) for key in keys] for example in sample])
        sizes, deviation = sides.sum(1), (sides.std(0) + 1).prod() ** (1 / len(keys))
        uniform = (sizes < sizes.max()).sum() <= 1 and len(keys) == 1
        return cls(float(sizes.mean()), _STEPS[len(keys)] * deviation, int(sizes.max()), bool(uniform), limit)

    def packed_rows(self, examples: int) -> int:
        return max(1, int(examples * self.mean / max(_NARROWEST, _LONGEST_EXAMPLES * self.longest)))

    def packed_width(self, needed: int, examples: int) -> int:
        step = 8 * max(1, round(self.step * math.sqrt(examples) / self.packed_rows(examples) / 8))
        return math.ceil(needed / step) * step

    def padded_width(self, needed: int) -> int:
        """For rows of one example each."""
        return max(needed, min(round_up(needed), self.limit))
