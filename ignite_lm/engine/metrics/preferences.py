"""What preference tuning has done to a split's replies."""

from torch import Tensor

SCORES = ("loss", "accuracy", "margin", "chosen_nll", "reference_nll", "drift", "longer_accuracy")


def _accuracy(values: Tensor, signs: Tensor) -> float | None:
    """How often the good reply of a pair has the higher value. A tie counts as half.

    Where there are no pairs, every good reply is paired with every bad one.
    """
    if len(pairs := values[signs[:, 1] != 0]):
        return float(((pairs[:, 0] - pairs[:, 1]).sign() + 1).mean() / 2)
    good, bad = values[signs > 0], values[signs < 0].sort().values.numpy()
    beaten = sum(int(bad.searchsorted(good.numpy(), side).sum()) for side in ("left", "right"))  # type: ignore
    return beaten / (2 * len(good) * len(bad)) if len(good) and len(bad) else None


def preference_scores(
    rewards: Tensor, log_probs: Tensor, reference: Tensor, tokens: Tensor, signs: Tensor
) -> dict[str, float | None]:
    """Each is [examples, 2]. `signs` is 1 for a good reply, -1 for a bad one, and 0 where there is none."""
    good, bad = signs > 0, signs < 0

    def nll(own: Tensor) -> float | None:
        return float(-own[good].sum() / tokens[good].sum()) if good.any() else None

    return {
        "accuracy": _accuracy(rewards, signs),
        "margin": float(rewards[good].mean() - rewards[bad].mean()) if good.any() and bad.any() else None,
        "chosen_nll": nll(log_probs),
        "reference_nll": nll(reference),
        "drift": float((log_probs - reference).abs().sum() / tokens.sum()),
        "longer_accuracy": _accuracy(tokens, signs),
    }
