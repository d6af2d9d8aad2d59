"""A penalised linear model on fixed vectors, with its penalty and temperature chosen by cross-validation."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Loss = Callable[[Tensor, Tensor], Tensor]  # summed, from logits and targets
FOLDS = 4
_ENOUGH_HELD_OUT = 1500  # items. Further folds are left out once so many have been scored
_STRENGTHS = (0.25, 1, 4, 16, 64, 256)  # 1 over the penalty, for vectors of length 1
_OF_THE_BIAS = 0.01  # its penalty, which keeps it finite for a class that a fold lacks
_ITERATIONS = 30


class Fit(NamedTuple):
    weight: Tensor  # [outputs, width]
    bias: Tensor
    explained: float  # on held-out items, the share that it saves of the loss of a constant answer
    held_out: Tensor  # their outputs


class _Tried(NamedTuple):
    loss: float
    strength: float
    divisor: float
    weight: Tensor
    outputs: Tensor


def temperature(logits: Tensor, targets: Tensor, loss: Loss, likely: float = 1, doubt: float = 1) -> float:
    """What the logits must be divided by to give the best probabilities.

    Few items leave it near `likely`. `doubt` is the standard deviation of that guess's logarithm.
    """
    low, high, logits = -3.0, 3.0, logits.double() / likely

    def cost(log: float) -> float:
        return float(loss(logits / math.exp(log), targets)) + log**2 / (2 * doubt**2)

    while high - low > 1e-6:
        middle = (low + high) / 2
        low, high = (low, middle) if cost(middle + 1e-5) > cost(middle - 1e-5) else (middle, high)
    return likely * math.exp(low)


def _solve(x: Tensor, targets: Tensor, loss: Loss, penalties: Tensor, start: Tensor) -> Tensor:
    """[width, outputs]. The columns of `x` are orthogonal, so scaling each makes L-BFGS converge soon."""
    steps = (0.05 * x.square().sum(0) + penalties).rsqrt()[:, None]
    free = (start / steps).requires_grad_()
    optimizer = torch.optim.LBFGS([free], max_iter=_ITERATIONS, history_size=8, line_search_fn="strong_wolfe")

    def cost() -> Tensor:
        weight, free.grad = free * steps, None
        total = loss(x @ weight, targets) + penalties @ weight.square().sum(1) / 2
        total.backward()
        return total

    with torch.enable_grad():
        optimizer.step(cost)
    return free.detach() * steps


def fit(
    vectors: Tensor, targets: Tensor, folds: Tensor, loss: Loss, outputs: int, has_bias: bool, softens: bool
) -> Fit:
    """`folds` numbers each item's fold. With `softens`, the outputs are logits, and are calibrated."""
    spread, centre = torch.std_mean(vectors, 0, correction=0)
    spread, centre = (spread + 1e-3 * spread.mean() + 1e-9) * len(spread) ** 0.5, centre * has_bias
    x = (vectors - centre) / spread
    basis = torch.linalg.eigh((x.T @ x).double())[1].float()
    x = functional.pad(x @ basis, (0, 1), value=float(has_bias))

    def solved(rows: Tensor, strength: float, start: Tensor) -> Tensor:
        penalties = functional.pad(torch.full((len(basis),), 1 / strength), (0, 1), value=_OF_THE_BIAS)
        return _solve(x[rows], targets[rows], loss, penalties, start)

    held = [folds == fold for fold in range(FOLDS) if (folds < fold).sum() < _ENOUGH_HELD_OUT]
    wanted, zeros = torch.cat([targets[rows] for rows in held]), torch.zeros(x.shape[1], outputs)
    weights, tried = [zeros] * len(held), list[_Tried]()
    for strength in _STRENGTHS:
        weights = [solved(~rows, strength, start) for rows, start in zip(held, weights, strict=True)]
        found = torch.cat([x[rows] @ weight for rows, weight in zip(held, weights, strict=True)])
        divisor = temperature(found, wanted, loss) if softens else 1
        tried.append(_Tried(float(loss(found / divisor, wanted)), strength, divisor, weights[0], found))
        if len(tried) > 2 and tried[-1].loss > tried[-2].loss:
            break
    best = min(tried, key=lambda own: own.loss)
    weight = solved(folds >= 0, best.strength, best.weight) / best.divisor
    plain = (basis @ weight[:-1]).T / spread
    constant = _solve(torch.ones(len(wanted), 1), wanted, loss, torch.tensor([_OF_THE_BIAS]), zeros[:1])
    explained = 1 - best.loss / (float(loss(constant.expand(len(wanted), -1), wanted)) + 1e-9)
    return Fit(plain, weight[-1] - plain @ centre, explained, best.outputs / best.divisor)
