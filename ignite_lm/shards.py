"""Tensors whose rows are spread over ranks or over files. Each function takes a plain tensor too."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import functional


class Parts:
    """A stored tensor, as consecutive blocks of its rows. `read` gives a block by its number."""

    def __init__(self, shapes: Sequence[Sequence[int]], read: Callable[[int], Tensor]) -> None:
        self._lengths, self._read = [shape[0] for shape in shapes], read
        self.shape = torch.Size([sum(self._lengths), *shapes[0][1:]])

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(self.shape[0])
        found = []
        for number, length in enumerate(self._lengths):
            if start < length and stop > 0:
                found.append(self._read(number)[max(0, start) : stop])
            start, stop = start - length, stop - length
        return torch.cat(found or [self._read(0)[:0]])


def is_sharded(tensor: Any) -> bool:
    return isinstance(tensor, DTensor) and any(place.is_shard() for place in tensor.placements)


def local(tensor: Tensor) -> Tensor:
    """This rank's rows, in the tensor's own memory."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Any) -> Tensor:
    """For a sharded tensor, every rank must call it."""
    if isinstance(tensor, Parts):
        return tensor[:]
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_rows(source: Any, like: Tensor) -> Tensor:
    """The rows of `source` that this rank has of `like`. FSDP deals them out as `torch.chunk` does."""
    if isinstance(source, DTensor):
        return source.to_local()
    return _rows(source, like.device_mesh) if isinstance(like, DTensor) else whole(source)


def _rows(source: Any, mesh: Any) -> Tensor:
    size, rank = -(-source.shape[0] // mesh.size(-1)), mesh.get_coordinate()[-1]
    return source[rank * size : (rank + 1) * size]


def spread(source: Any, like: Any) -> Tensor:
    """`source`, which every rank has whole, sharded in the manner of `like`."""
    if isinstance(source, DTensor):
        return source
    rows = _rows(source, like.device_mesh).detach().to(like.device, copy=True).contiguous()
    stride = torch.empty(source.shape, device="meta").stride()
    return DTensor.from_local(rows, like.device_mesh, like.placements, shape=source.shape, stride=stride)


def on_whole_matrices(function: Callable[[Tensor], Tensor], own: Tensor, like: Any) -> Tensor:
    """`function` of a stack of matrices that are sharded as `like` is.

    `own` and the result are this rank's rows. Each rank takes some whole, in one exchange each way.
    """
    mesh, (count, rows, columns) = like.device_mesh, own.shape
    ranks, group = mesh.size(-1), mesh.get_group(mesh.ndim - 1)
    each, most = -(-count // ranks), -(-len(like) // ranks)

    def exchanged(sent: Tensor) -> Tensor:
        sent = sent.reshape(ranks, each, most, columns).contiguous()
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
        return received

    pieces = exchanged(functional.pad(own, (0, 0, 0, most - rows, 0, each * ranks - count)))
    results = function(pieces.transpose(0, 1).flatten(1, 2)[:, : len(like)])
    results = functional.pad(results, (0, 0, 0, most * ranks - len(like))).unflatten(1, (ranks, most))
    return exchanged(results.transpose(0, 1)).flatten(0, 1)[:count, :rows]


def map_leaves(change: Callable[[Any, Any], Any], tree: Any, beside: Any = None) -> Any:
    """A copy of nested dicts, lists and tuples, with `change(leaf, what is at its place in beside)`."""
    if isinstance(tree, dict):
        copied, others = copy.copy(tree), beside if isinstance(beside, dict) else {}
        for key, value in tree.items():
            copied[key] = map_leaves(change, value, others.get(key))
        return copied
    if type(tree) in (list, tuple):
        alike = isinstance(beside, list | tuple) and len(beside) == len(tree)
        return type(tree)(map_leaves(change, v, beside[at] if alike else None) for at, v in enumerate(tree))
    return change(tree, beside)
