"""One dense gradient for a matrix that is both embedding and output layer.

Autograd gives each use of the matrix a gradient of its full size, and adds them up. Here each lookup hands
the matrix on to the next use, so that on the way back it can add its few rows to the gradient in hand.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ignite_lm.patches.model import replaced_forward


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, ids: Tensor, padding: int | None) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.ids, ctx.padding, ctx.shape = ids.flatten(), padding, matrix.shape
        return functional.embedding(ids, matrix), matrix.view_as(matrix)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, None, None]:
        d_rows, d_matrix = upstream
        if d_rows is not None:
            d_rows = d_rows.reshape(len(ctx.ids), -1)
            if ctx.padding is not None:
                d_rows = d_rows * (ctx.ids != ctx.padding)[:, None]
            d_matrix = d_rows.new_zeros(ctx.shape) if d_matrix is None else d_matrix
            d_matrix.index_add_(0, ctx.ids, d_rows)
        return d_matrix, None, None


class Relay:
    """`matrix` is the output layer's weight, as it is after the lookups so far."""

    def __init__(self, weight: Tensor) -> None:
        self.matrix = self._weight = weight

    @contextlib.contextmanager
    def lookups(self, model: nn.Module) -> Iterator[None]:
        # On a GPU there is little to gain, and index_add would make runs differ.
        pays = self._weight.is_cpu and self._weight.requires_grad and torch.is_grad_enabled()
        plain = (m for m in model.modules() if type(m) is nn.Embedding and m.max_norm is None) if pays else ()
        tables: list[Any] = [table for table in plain if table.weight is self._weight]
        with contextlib.ExitStack() as stack:
            for table in tables:
                stack.enter_context(
                    replaced_forward(table, partial(self._look_up, padding=table.padding_idx))
                )
            yield

    def _look_up(self, ids: Tensor, padding: int | None) -> Tensor:
        rows, self.matrix = _Lookup.apply(self.matrix, ids, padding)
        return rows
