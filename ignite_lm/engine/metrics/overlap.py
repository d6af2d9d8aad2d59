"""ROUGE by rouge-score, and BLEU and chrF by sacrebleu, made to work in any script.

ignite's own are not used: its ROUGE F is recall by default, and neither agrees with published figures.
"""

import statistics
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import regex

ROUGES = ("rouge1", "rouge2", "rougeL", "rougeLsum")
_LONGEST_SOURCE = 1 << 20  # characters
References = Sequence[Sequence[str]]

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+", regex.V1)
_SENTENCE_END = regex.compile(r"(?<=[.!?]['\")\]]?)\s+|(?<=[。！？।])\s*")


@cache
def _stemmer() -> Callable[[str], list[str]]:
    from rouge_score.tokenizers import DefaultTokenizer  # it brings nltk, which takes a second

    return lru_cache(maxsize=1 << 16)(DefaultTokenizer(use_stemmer=True).tokenize)


def _fraction(letters: str, text: str) -> float:
    return len(regex.findall(letters, text, regex.V1)) / max(1, len(regex.findall(r"\p{L}", text)))


def sentences(text: str) -> list[str]:
    return [sentence for sentence in _SENTENCE_END.split(text) if sentence]


class _Words:
    """rouge-score's own tokens, or with `unicode` the letters of every script too."""

    def __init__(self, unicode: bool) -> None:
        self.unicode = unicode

    def tokenize(self, text: str) -> list[str]:
        words = _WORD.findall(text.lower()) if self.unicode else text.split()
        keeps = (lambda word: not word.isascii()) if self.unicode else (lambda word: False)
        return [token for word in words for token in ([word] if keeps(word) else _stemmer()(word))]


def words(text: str) -> list[str]:
    """In lower case, of any script, and stemmed where they are English."""
    return _Words(unicode=True).tokenize(text)


def rouge_by_example(
    predictions: Sequence[str], references: References, names: Sequence[str]
) -> tuple[list[dict[str, Any]], bool]:
    """Each one's scores against its best reference, and whether the text was taken for English."""
    from rouge_score import rouge_scorer

    foreign = r"[\p{L}--\p{ASCII}]"
    texts = [" ".join(texts) for texts in references]
    # English with a stray accent or Greek letter is scored as published figures are.
    english = _fraction(foreign, " ".join(texts)) < 0.005
    scorers = [rouge_scorer.RougeScorer(names, tokenizer=_Words(unicode)) for unicode in (False, True)]
    rows = []
    for prediction, targets, text in zip(predictions, references, texts, strict=True):
        scorer = scorers[not english or _fraction(foreign, text) > 0.2]
        generated, *wanted = ("\n".join(sentences(text)) for text in (prediction, *targets))
        rows.append(scorer.score_multi(wanted, generated))
    return rows, english


def rouge(
    predictions: Sequence[str], references: References, names: Sequence[str] = ROUGES
) -> dict[str, Any]:
    """The mean over examples of the best F score against their references."""
    rows, english = rouge_by_example(predictions, references, names)
    scores: dict[str, Any] = {
        name: 100 * statistics.fmean(row[name].fmeasure for row in rows) for name in names
    }
    words = "ascii" if english else "unicode"
    return scores | {"rouge_signature": f"stem:porter|words:{words}|sentences:punctuation|refs:best"}


def _tokenizer_for(references: References) -> str:
    text = " ".join(text for texts in references for text in texts)
    unspaced = _fraction(f"[{_UNSPACED}]", text)
    return "13a" if unspaced < 0.3 else "zh" if _fraction(r"\p{Han}", text) > 0.9 * unspaced else "char"


def resampled_bleu(predictions: Sequence[str], references: References) -> Callable[[np.ndarray], float]:
    """BLEU as a function of how often each example counts."""
    from sacrebleu.metrics import BLEU

    metric = BLEU(tokenize=_tokenizer_for(references), effective_order=True)
    each = map(metric.sentence_score, predictions, references)
    counts = np.array([[*own.counts, *own.totals, own.sys_len, own.ref_len] for own in each], int)

    def score(drawn: np.ndarray) -> float:
        total = (drawn @ counts).tolist()
        return BLEU.compute_bleu(total[:4], total[4:8], total[8], total[9], smooth_method="exp").score

    return score


def bleu(predictions: Sequence[str], references: References) -> dict[str, Any]:
    from sacrebleu.metrics import BLEU, CHRF

    # sacrebleu wants a list for each place. A gap is None: an empty text would be the shortest reference.
    places = range(max(map(len, references)))
    streams: Any = [[texts[at] if at < len(texts) else None for texts in references] for at in places]
    metric = BLEU(tokenize=_tokenizer_for(references), force=True)
    return {
        "bleu": metric.corpus_score(predictions, streams).score,
        "chrf": CHRF().corpus_score(predictions, streams).score,
        "bleu_signature": str(metric.get_signature()),
    }


def chrf(prediction: str, references: Sequence[str]) -> float:
    from sacrebleu import sentence_chrf

    return sentence_chrf(prediction, references).score


def diversity(predictions: Sequence[str], sources: Sequence[str]) -> dict[str, float]:
    """Scores that show a model that only repeats itself, or only copies its source."""

    def ngrams(text: str, n: int) -> list[tuple[str, ...]]:
        words = _WORD.findall(text.lower())
        return [tuple(words[at : at + n]) for at in range(len(words) - n + 1)]

    scores = {}
    for n in (1, 2):
        every = [ngram for text in predictions for ngram in ngrams(text, n)]
        scores[f"distinct_{n}"] = len(set(every)) / max(1, len(every))
    copied = total = 0
    for text, source in zip(predictions, sources, strict=True):
        n = min(2, len(ngrams(text, 1))) or 1
        own, there = ngrams(text, n), set(ngrams(source[:_LONGEST_SOURCE], n))
        copied, total = copied + sum(ngram in there for ngram in own), total + len(own)
    length = statistics.fmean(len(ngrams(text, 1)) for text in predictions)
    return scores | {"source_overlap": copied / max(1, total), "mean_length": length}
