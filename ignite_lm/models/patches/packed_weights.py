"""Products of a few rows with a large matrix, as each generated token makes them, on a CPU in fp32.

A BLAS copies the matrix into its own layout for each product. Without this, distilgpt2 takes twice as long
to generate.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ignite_lm.models.patches.autocast import autocast_dtype
from ignite_lm.models.patches.model import replaced_forward

_FEW_ROWS, _USUAL_ROWS = 256, 64
SMALLEST, _MOST = 1 << 17, 1 << 27  # values of a matrix, and of all that are copied


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), _USUAL_ROWS)


def _product(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), packed, bias, "none", [], "")


@functools.cache
def _works() -> bool:
    x, weight = torch.arange(2.0 * 5 * 8).sin().view(2, 5, 8)
    try:
        return torch.allclose(_product(x, _pack(weight), x[:, 0].clone()), x @ weight.T + x[:, 0], atol=1e-5)
    except (AttributeError, TypeError, RuntimeError):
        return False


def _forward(layer: Any) -> Callable[[Tensor], Tensor]:
    # Only when it is used, since an encoder's layers get many rows.
    packed = functools.cache(lambda: _pack(layer.weight if isinstance(layer, nn.Linear) else layer.weight.T))

    def forward(x: Tensor) -> Tensor:
        few = 0 < x.shape[:-1].numel() <= _FEW_ROWS
        return _product(x, packed(), layer.bias) if few else type(layer).forward(layer, x)

    return forward


@contextlib.contextmanager
def packed_weights(model: Any) -> Iterator[None]:
    """Inside this the weights must not change, and no gradient is computed."""
    plain = all(type(p) is nn.Parameter and p.is_cpu and p.dtype == torch.float32 for p in model.parameters())
    pays = plain and not autocast_dtype(model.device) and _works()
    layers = (
        [m for m in model.modules() if type(m) is nn.Linear or type(m).__name__ == "Conv1D"] if pays else []
    )
    room = _MOST
    with contextlib.ExitStack() as stack:
        for layer in reversed(layers):  # the output layer gains most
            if SMALLEST <= (size := layer.weight.numel()) <= room and "forward" not in vars(layer):
                room -= size
                stack.enter_context(replaced_forward(layer, _forward(layer)))
        yield
