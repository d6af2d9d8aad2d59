"""Each family of translation model gets its tokenizer's own ids and labels, and its model's own loss."""

import json
import random
from pathlib import Path

import pytest
import sentencepiece
import torch
import transformers

import tiny
from chats import on
from families import STACKS
from ignite_lm import InputError
from ignite_lm.data import sampling

PAIRS = [("red fox runs", "old man"), ("tall tree", "cold rain comes")]
ROWS = [{"translation": {"en": source, "de": target}} for source, target in PAIRS]
BART = STACKS | {"d_model": 32, "max_position_embeddings": 256}
T5 = {"d_model": 32, "d_ff": 32, "d_kv": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}


def pieces(name, seed=0, size=40):
    rng = random.Random(seed)
    with open(name, "wb") as file:
        sentences = iter([tiny.sentence(rng) for _ in range(200)])
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=sentences,
            model_writer=file,
            vocab_size=size,
            hard_vocab_limit=False,
            model_type="bpe",
            minloglevel=2,
        )
    found = sentencepiece.SentencePieceProcessor(model_file=name)
    return [found.id_to_piece(id_) for id_ in range(3, len(found))]


def numbered(*tokens):
    return {token: id_ for id_, token in enumerate(dict.fromkeys(tokens))}


def tokenizer_of(family):
    words, special = pieces("a.spm"), ["<s>", "<pad>", "</s>", "<unk>"]
    scored = [(token, -1.0) for token in (*special, *words)]
    if family == "marian":
        vocabulary = numbered("</s>", "<unk>", ">>de<<", ">>fr<<", *words, *pieces("b.spm", 1, 70), "<pad>")
        Path("vocab.json").write_text(json.dumps(vocabulary))
        return transformers.MarianTokenizer("a.spm", "b.spm", "vocab.json")
    if family == "m2m100":
        Path("vocab.json").write_text(json.dumps(numbered(*special, *words)))
        return transformers.M2M100Tokenizer("vocab.json", "a.spm")
    if family == "nllb":
        return transformers.NllbTokenizer(vocab=numbered(*special, *words), merges=[])
    if family == "mt5":
        return transformers.T5Tokenizer(
            vocab=[(t, -1.0) for t in ("<pad>", "</s>", "<unk>", *words)], extra_ids=0
        )
    if family == "byt5":
        return transformers.ByT5Tokenizer()
    return {"mbart": transformers.MBartTokenizer, "mbart50": transformers.MBart50Tokenizer}[family](
        vocab=scored
    )


# The model's type and size, and the languages as the tokenizer calls them.
FAMILIES = {
    "marian": ("marian", BART, None),
    "mbart": ("mbart", BART, ("en_XX", "de_DE")),
    "mbart50": ("mbart", BART, ("en_XX", "de_DE")),
    "nllb": ("m2m_100", BART, ("eng_Latn", "deu_Latn")),
    "m2m100": ("m2m_100", BART, ("en", "de")),
    "mt5": ("mt5", T5, None),
    "byt5": ("t5", T5, None),
}


def saved(family):
    (model_type, sizes, _), tokenizer = FAMILIES[family], tokenizer_of(family)
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    ids |= {"decoder_start_token_id": tokenizer.pad_token_id} if family == "marian" else {}
    size = (
        max(len(tokenizer), *tokenizer.get_vocab().values()) + 120
    )  # M2M100 leaves its languages out of both
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, vocab_size=size, **ids, **sizes)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained("base")
    tokenizer.save_pretrained("base")
    return "base"


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_labels_loss_and_generation_are_the_stock_models(family):
    languages = FAMILIES[family][2]
    asked = dict(
        zip(("source_lang", "target_lang"), languages if family == "nllb" else ("en", "de"), strict=True)
    )
    options = {
        "max_steps": 100,
        "eval_every": 100,
        "lr": 0.01,
        "log_every": 50,
        "max_new_tokens": 20,
        "dropout": 0,
    }
    options = on(*ROWS, model=saved(family), beam_size=1, **asked, **options)
    run = tiny.build("seq2seq", run_dir="whole", **options)
    codes = dict(zip(("src_lang", "tgt_lang"), languages, strict=True)) if languages else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained("base", **codes)
    stock, tag = transformers.AutoModelForSeq2SeqLM.from_pretrained("base"), ">>de<< " * (family == "marian")
    dataset, expected = run._setup.datasets["train"], 0
    for example, (source, target) in zip(dataset.examples, PAIRS, strict=True):
        encoded = tokenizer(tag + source, text_target=target, return_tensors="pt")
        assert example["input_ids"].tolist() == encoded["input_ids"][0].tolist()
        assert example["labels"].tolist() == encoded["labels"][0].tolist()
        expected += stock(**encoded).loss.item() * len(example["labels"])
    found = run.objective(run.objective.prepare(dataset.batch([0, 1], sampling.EXAMPLE)))["nll"]
    assert found.item() == pytest.approx(expected, rel=1e-5)

    assert run.fit()["valid"]["chrf"] == 100
    best = transformers.AutoModelForSeq2SeqLM.from_pretrained("whole/best")
    exported = transformers.AutoTokenizer.from_pretrained("whole/best")
    ids = best.generate(**exported(tag + PAIRS[0][0], return_tensors="pt"))[0].tolist()
    assert exported.decode(ids[1 + (family == "m2m100") :], skip_special_tokens=True) == PAIRS[0][1]
    assert not languages or tokenizer.convert_ids_to_tokens(ids[family != "mbart"]).strip("_") == languages[1]
    if family in ("marian", "m2m100"):  # these have tokenizers in Python, and tables of fixed positions
        tiny.interrupted(98, name="seq2seq", run_dir="cut", **options)
        tiny.fit("seq2seq", run_dir="cut", **options)
        tiny.assert_same_run("whole", "cut")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "--source-lang and --target-lang"),
        ({"source_lang": "en", "target_lang": "de"}, "de is none.*deu_Latn"),
    ],
)
def test_a_model_of_many_languages_must_be_told_its_two(options, said):
    with pytest.raises(InputError, match=said):
        tiny.build("seq2seq", model=saved("nllb"), **options)
