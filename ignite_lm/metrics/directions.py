"""Whether a score is better when lower or when higher."""

from collections.abc import Iterable, Mapping

from ignite_lm.errors import InputError

SEPARATOR = "/"  # between a score's name and a source's
DIRECTIONS = dict.fromkeys(
    ("loss", "nll", "nll_sum", "ppl", "word_ppl", "pseudo_word_ppl", "bits_per_byte", "at_limit")
    + ("generator_nll", "discriminator_loss", "correction_nll", "mse"),
    "lower",
) | dict.fromkeys(
    ("accuracy", "generator_accuracy", "auc", "precision", "recall", "f1", "bleu", "bleu_rouge")
    + ("rouge1", "rouge2", "rougeL", "rougeLsum", "chrf", "distinct_1", "distinct_2")
    + ("macro_f1", "micro_f1", "mcc", "pearson", "spearman", "effective_rank"),
    "higher",
)


def check_metric(name: str, metrics: Iterable[str], better: Mapping[str, str]) -> str:
    """The direction of `name`, "lower" or "higher". `better` adds to the known ones."""
    if odd := [key for key, way in better.items() if way not in ("lower", "higher")]:
        raise InputError(f'`better` has {better[odd[0]]!r} for {odd[0]}. Write "lower" or "higher".')
    better, metrics = DIRECTIONS | dict(better), list(metrics)
    of_sources = {metric: metric.partition(SEPARATOR)[0] for metric in metrics}
    better = {metric: better[own] for metric, own in of_sources.items() if own in better} | better
    if name not in (usable := [metric for metric in metrics if metric in better]):
        raise InputError(
            f"--best-metric {name} is no score whose direction is known. Choose from {', '.join(usable)}."
            + " Or give its direction in `better`." * (name in metrics)
        )
    return better[name]
