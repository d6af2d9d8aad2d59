"""A tokenizer is loaded as its file defines it, and tried on the user's text."""

import json
from contextlib import nullcontext
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import tiny
from chats import on
from ignite_lm import InputError

KOREAN = ["오늘 날씨가 좋다", "내일 비가 온다"]


def test_a_tokenizer_that_transformers_would_rebuild_keeps_its_own_ids(capsys):
    defined = Tokenizer(models.BPE(unk_token="<unk>"))
    defined.pre_tokenizer, defined.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    defined.train_from_iterator(KOREAN, trainers.BpeTrainer(special_tokens=["<s>", "</s>", "<pad>", "<unk>"]))
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": defined.get_vocab_size()}
    transformers.GPT2LMHeadModel(
        transformers.GPT2Config(bos_token_id=0, eos_token_id=1, **sizes)
    ).save_pretrained("base")
    defined.save("base/tokenizer.json")
    run = tiny.fit("dialogue", **on({"Q": KOREAN[0], "A": KOREAN[1]}, model="base"))
    question, answer = (defined.encode(text).ids for text in KOREAN)
    assert run._setup.datasets["train"].examples[0]["input_ids"].tolist() == [*question, 1, *answer]
    exported = transformers.AutoTokenizer.from_pretrained(run.dir / "best")
    assert (exported.encode(KOREAN[0]), len(exported)) == (question, sizes["vocab_size"])


@pytest.mark.parametrize("added", [[], ["{", r"\n"]])
def test_lost_characters_are_named_with_their_fraction_until_they_are_added(added, opening):
    pieces = [(token, -1.0) for token in ("<pad>", "</s>", "<unk>", "▁", *"abcdefgh")]
    transformers.T5Tokenizer(vocab=pieces, extra_ids=0).save_pretrained("t5")
    rare = [{"source": "a b", "target": target} for target in ("a{b\ncdefg{", *"abcdeabcde")]
    run = tiny.build("seq2seq", **on(*rare, tokenizer="t5", add_token=added))
    with nullcontext() if added else pytest.raises(InputError, match="cannot write '{'.*--add-token"):
        tiny.build("seq2seq", **on(rare[0], tokenizer="t5", add_token=added))
    said = opening()
    assert (
        ("loses '{', '\\n': 15.00% of the characters of the targets" in said)
        == ("--add-token" in said)
        == (not added)
    )
    assert "of the texts" not in said and run.tokenizer.tokenize("a b").count("\n") == 0
    assert json.loads(Path(run.dir, "config.json").read_text())["data"]["splits"]["train"]["rows"] == 11
