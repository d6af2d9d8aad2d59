"""Whether a score is better when lower or when higher."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ignite_lm.errors import InputError

BM25 = "bm25_"  # before the name of a score that BM25 gets
FUSED = "fused_"  # likewise, for the model's ranking fused with BM25's
RETRIEVED = "retrieved_"  # likewise, for a search without its reranker
# With their labels in a run's last lines.
OTHER_SEARCHES = {BM25: "BM25", FUSED: "Fused", RETRIEVED: "Not reranked"}
SIMPLE = "simple_"  # likewise, for the simplest method that learns labels
SEPARATOR = "/"  # between a score's name and a source's
OF_WORDS: tuple[str, ...] = ("rouge1", "rouge2", "rougeL", "rougeLsum", "bleu", "chrf", "bleu_rouge")
OF_WORDS += ("distinct_1", "distinct_2", "source_overlap", "mean_length")
DIRECTIONS = dict.fromkeys(
    ("loss", "nll", "nll_sum", "ppl", "word_ppl", "pseudo_word_ppl", "bits_per_byte", "at_limit")
    + ("generator_nll", "discriminator_loss", "correction_nll", "mse", "calibration_error", "chosen_nll"),
    "lower",
) | dict.fromkeys(
    ("accuracy", "generator_accuracy", "auc", "precision", "recall", "f1", "bleu", "bleu_rouge")
    + ("rouge1", "rouge2", "rougeL", "rougeLsum", "chrf", "distinct_1", "distinct_2")
    + ("macro_f1", "micro_f1", "mcc", "pearson", "spearman", "effective_rank", "margin")
    + ("ndcg_at_10", "recall_at_1", "recall_at_10", "mrr", "choices_accuracy")
    + ("exact_match", "valid_json", "field_f1", "reward"),
    "higher",
)


_OF_TOKENS = {"tokenizer", "vocab_size", "mlm_probability", "mlm", "loss_on"}
_OF_THE_LOSS = {"loss", "beta", "sft_weight", "simpo_gamma", "rejected_weight", "similarity_scale"}
_OF_THE_LOSS |= {"matryoshka_dims", "d_loss_weight", "correction_weight"}
_DEFINED_BY = {
    "loss": _OF_THE_LOSS | _OF_TOKENS,
    "margin": {"loss", "beta"},
    "reward": {"reward", "reward_weights"},
    "nll": _OF_TOKENS,
    "ppl": _OF_TOKENS,
}


# For a score: simple methods, the strongest first, with the names under which a split has theirs.
SIMPLE_METHODS = {
    **{name: {"counting words": SIMPLE + name} for name in ("micro_f1", "pearson")},
    "f1": {"taking each word's commonest tag": SIMPLE + "f1"},
    "accuracy": {
        "counting words": SIMPLE + "accuracy",
        "taking the commonest label": "majority_accuracy",
        "taking the longer reply": "longer_accuracy",
    },
    **{
        name: {"BM25": BM25 + name, "the search alone": RETRIEVED + name}
        for name in ("ndcg_at_10", "recall_at_1", "recall_at_10", "mrr")
    },
    "rouge1": {"taking the first sentence": "first_sentence_rouge1"},
    "chrf": {"copying the source": "copying_chrf"},
    "nll": {"token frequencies alone": "unigram_nll"},
}


def redefining(metric: str, settings: Iterable[str]) -> list[str]:
    """Those of these settings that change what the score measures, so that runs do not compare by it."""
    return [name for name in settings if name in _DEFINED_BY.get(metric, ())]


def measured_on(metric: str, record: Mapping[str, Any]) -> dict[str, Any]:
    """Hashes, from a run's config.json, that two runs must share to compare by this score."""
    if metric == "choices_accuracy":
        return {"questions": record.get("choices")}
    tokens = {"tokenizer": record.get("tokenizer")} if metric in ("nll", "ppl", "generator_nll") else {}
    return {"validation rows": record["data"].get("scored", {}).get("valid")} | tokens


def check_metric(name: str, metrics: Iterable[str], better: Mapping[str, str]) -> str:
    """The direction of `name`, "lower" or "higher". `better` adds to the known ones."""
    if odd := [key for key, way in better.items() if way not in ("lower", "higher")]:
        raise InputError(f'`better` has {better[odd[0]]!r} for {odd[0]}. Write "lower" or "higher".')
    better, metrics = DIRECTIONS | dict(better), list(metrics)
    of_sources = {metric: re.sub(r"_dim_\d+$", "", metric.partition(SEPARATOR)[0]) for metric in metrics}
    better = {metric: better[own] for metric, own in of_sources.items() if own in better} | better
    if name not in (usable := [metric for metric in metrics if metric in better]):
        raise InputError(
            f"--best-metric {name} is no score whose direction is known. Choose from {', '.join(usable)}."
            + " That score needs --choices." * (name == "choices_accuracy")
            + " Or give its direction in `better`." * (name in metrics)
        )
    return better[name]
