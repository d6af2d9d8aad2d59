import pytest
import sacrebleu
from rouge_score import rouge_scorer

from ignite_lm.engine.metrics import overlap
from ignite_lm.engine.metrics.overlap import ROUGES, bleu, rouge


@pytest.mark.parametrize(
    "text", ["오늘 날씨가 좋다", "今天天气很好", "วันนี้อากาศดี", "आज मौसम अच्छा है", "Сегодня хорошая погода"]
)
def test_identical_texts_score_fully_in_any_script(text):
    scores = rouge([text], [[text]])
    assert [scores[kind] for kind in ROUGES] == [100] * 4


def test_words_of_other_scripts_count():
    assert rouge(["매출 2024 증가"], [["폭우 2024 피해"]])["rouge1"] == pytest.approx(100 / 3)
    assert rouge(["किताब"], [["कुतुब"]])["rouge1"] == 0  # they differ in their vowel signs alone
    assert rouge(["天气很好"], [["天气很差"]])["rouge1"] == 75


def test_ascii_equals_rouge_score():
    text, references = (
        "The cats were running, don't_stop 3.5x!",
        ["A cat runs and doesn't stop at 3.5", "cats"],
    )
    expected = rouge_scorer.RougeScorer(ROUGES, use_stemmer=True).score_multi(references, text)
    found = rouge([text], [references])
    assert [found[kind] for kind in ROUGES] == pytest.approx(
        [100 * expected[kind].fmeasure for kind in ROUGES]
    )


def test_lsum_works_by_sentence():
    scores = rouge(["red fox runs. blue bird sings."], [["blue bird sings. red fox runs."]])
    assert (scores["rougeL"], scores["rougeLsum"]) == (50, 100)
    assert "stem:porter" in scores["rouge_signature"] and "sentences:" in scores["rouge_signature"]


def test_rouge_is_the_plain_mean():
    assert rouge(["a b", "c d", "a x"], [["a b"]] * 3)["rouge1"] == 50


def test_bleu_with_several_references():
    assert bleu(["a b c d e", "v w x y z"], [["a b c d e"], ["k l m n o"]])["bleu"] == pytest.approx(50)
    uneven = [["a b c d"] * 2, ["p q r s t u v w x y z k"]]
    assert bleu(["a b c d", "p q r s"], uneven)["bleu"] == pytest.approx(36.79, abs=0.01)
    assert bleu(["", ""], uneven)["bleu"] == 0


def test_bleu_splits_unspaced_scripts():
    found = bleu(["今天天气很好啊"], [["今天天气很好"]])
    assert (
        found["bleu"]
        == sacrebleu.corpus_bleu(["今天天气很好啊"], [["今天天气很好"]], tokenize="zh").score
        > 50
    )
    assert "tok:zh" in found["bleu_signature"]


def test_an_echo_and_a_repeat_show_in_the_scores():
    sources = ["The red fox runs far.", "A blue bird sings."]
    assert overlap.diversity(["the red fox", "bird sings loudly"], sources) == pytest.approx(
        {"distinct_1": 1, "distinct_2": 1, "source_overlap": 3 / 4, "mean_length": 3}
    )
    assert overlap.diversity(["no no no no", "no no"], sources) == pytest.approx(
        {"distinct_1": 1 / 6, "distinct_2": 1 / 4, "source_overlap": 0, "mean_length": 3}
    )
    expected = sacrebleu.corpus_chrf(["the red fox", "a bird"], [sources]).score
    assert overlap.bleu(["the red fox", "a bird"], [[text] for text in sources])["chrf"] == expected
