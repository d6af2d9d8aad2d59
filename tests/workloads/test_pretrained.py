"""Real checkpoints and tokenizers, from the hub."""

from pathlib import Path

import pytest
import torch
import transformers

import tiny
from ignite_lm.data.batches import IGNORE
from ignite_lm.data.paired.chat_template import ChatTemplate
from ignite_lm.data.paired.dialogue import TemplatedDialogue
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.data.tokenization.tokenizer import load_tokenizer
from tiny import LOOKALIKES, turns

pytestmark = pytest.mark.hub
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        "google-t5/t5-small",
        "google-bert/bert-base-cased",
        "FacebookAI/roberta-base",
        CHAT,
    ],
)
def test_tokenizers_give_their_own_ids_and_lookalikes_stay_text(name, capsys):
    codec = Codec(load_tokenizer(name))
    assert "would change" not in capsys.readouterr().err
    assert codec.with_special_tokens(codec.encode("A red fox, running."), 99) == codec.tokenizer.encode(
        "A red fox, running."
    )
    assert set(codec.encode(LOOKALIKES + " <|im_end|>")) & set(codec.special_ids) <= {codec.unknown_id}


def test_a_real_chat_template():
    codec = Codec(tokenizer := load_tokenizer(CHAT))
    format_ = TemplatedDialogue(codec, 99, 99, "replies", None, ChatTemplate(codec))
    (example,) = format_.examples(tiny.chat("Hi", "Hello", "Bye", "Later"))
    assert (
        tokenizer.decode([id_ for id_ in example["labels"] if id_ != IGNORE])
        == "Hello<|im_end|>Later<|im_end|>"
    )
    messages = [turn._asdict() for turn in turns("Hi", "Hello", "Bye", "Later")]
    assert tokenizer.apply_chat_template(messages)["input_ids"][:-2] == example["input_ids"]


def test_wordpiece_has_its_separator_for_line_ends_and_its_unknown_for_unk():
    Path("text.txt").write_text("a <unk> b\nc\n")
    workload = tiny.workload(tokenizer="google-bert/bert-base-cased", valid="text.txt")
    tokens = workload.tokenizer.convert_ids_to_tokens(workload.datasets["valid"].examples[0]["labels"])
    assert tokens == ["a", "[UNK]", "b", "[SEP]", "c", "[SEP]"]


def test_t5_scores_as_in_plain_transformers():
    name, rows = "google-t5/t5-small", tiny.lines(tiny.DATA["pairs"] / "valid.jsonl")
    options = {"data": None, "valid": tiny.DATA["pairs"] / "valid.jsonl", "prefix": "summarize: "}
    found = tiny.build("seq2seq", model=name, eval_only=True, **options).fit()["valid"]
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.AutoModelForSeq2SeqLM.from_pretrained(name),
    )
    sources, targets = ["summarize: " + row["source"] for row in rows], [row["target"] for row in rows]
    batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = IGNORE
    with torch.no_grad():
        assert found["nll"] == pytest.approx(float(model(**batch).loss), abs=1e-4)
