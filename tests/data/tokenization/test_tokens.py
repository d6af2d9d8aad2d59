"""Tokenizers, and the cache of their output."""

import multiprocessing
import os
import random
from pathlib import Path

import pytest
import sentencepiece
import torch
import transformers

import tiny
from ignite_lm import InputError
from ignite_lm.data.cache import Cache
from ignite_lm.data.text import corpus
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.data.tokenization.tokenizer import load_tokenizer, train_tokenizer
from tiny import LOOKALIKES

ODD = "오늘 날씨가 좋다  ＡＢＣ１２３\tﬁ ☃ \n\n x"


def test_a_trained_tokenizer_loses_nothing_and_shrinks_to_its_text():
    tokenizer = train_tokenizer(["red fox runs\n"] * 20, 8000, "masked")
    assert len(tokenizer) < 300
    codec = Codec(tokenizer)
    assert codec.decode(codec.encode(ODD + LOOKALIKES)) == ODD + LOOKALIKES


def korean(rng):
    return " ".join("".join(chr(0xAC00 + 28 * rng.randrange(30)) for _ in range(2)) for _ in range(3))


def sentencepiece_file(**options):
    rng = random.Random(0)
    with open("pieces.bin", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([korean(rng) for _ in range(500)]),
            model_writer=file,
            vocab_size=500,
            byte_fallback=True,
            model_type="bpe",
            minloglevel=2,
            **options,
        )
    return sentencepiece.SentencePieceProcessor(model_file="pieces.bin")


KOGPT2 = {"bos_id": 0, "eos_id": 1, "pad_id": 3, "unk_id": 5, "normalization_rule_name": "identity"}


@pytest.mark.parametrize("options", [{}, KOGPT2], ids=["no pad piece", "kogpt2"])
def test_a_bare_state_dict_with_a_sentencepiece_file(options):
    pieces, rng = sentencepiece_file(**options), random.Random(1)
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=512, n_embd=64, n_layer=1, n_head=1, n_positions=40)
    )
    with torch.no_grad():  # it starts out writing an id that the tokenizer does not have
        model.transformer.ln_f.bias.fill_(0.5)
        model.lm_head.weight[510] = 0.2
    torch.save(model.state_dict(), "weights.any")
    data = tiny.write_rows("chat.jsonl", [{"Q": korean(rng), "A": "가개 갸걔"} for _ in range(40)])
    options = {"max_steps": 40, "eval_every": 40, "lr": 0.01, "eval_first": True}
    run = tiny.fit("summarize", data=data, weights="weights.any", tokenizer="pieces.bin", **options)
    result = tiny.metrics(run.dir)
    assert (result["baseline"]["rouge1"], result["valid"]["rouge1"]) == (0, 100)
    exported = transformers.AutoTokenizer.from_pretrained(run.dir / "best")
    assert exported.eos_token_id == pieces.eos_id()
    for text in (korean(rng), "오늘 ＡＢＣ１２３ 좋다"):
        assert exported.encode(text) == pieces.encode(text) == run._workload.codec.encode(text)


def test_text_that_looks_like_a_special_token_stays_text():
    sentencepiece_file()
    codec = Codec(load_tokenizer("pieces.bin"))
    assert not set(codec.encode(LOOKALIKES)) & set(codec.special_ids)
    assert codec.decode(codec.encode(LOOKALIKES)) == LOOKALIKES


def test_weights_that_do_not_fit_are_reported_and_pickles_refused(opening):
    start = tiny.fit("dialogue")
    state = start.model.state_dict() | {"extra.weight": torch.ones(1)}
    del state["transformer.ln_f.bias"]
    torch.save(state, "weights.pt")
    tiny.build("dialogue", model=start.dir / "best", weights="weights.pt")
    errors = opening()
    assert "extra.weight" in errors and "lacks transformer.ln_f.bias" in errors
    torch.save(start.model, "pickled.pt")
    with pytest.raises(InputError, match="other pickles are not loaded"):
        tiny.build("dialogue", model=start.dir / "best", weights="pickled.pt")


def test_the_cache_follows_the_content_of_data_and_tokenizer(monkeypatch, cli):
    monkeypatch.setattr(corpus, "_GROUP_BYTES", 0)  # as if each file were large
    written, write = [], corpus._write
    monkeypatch.setattr(
        corpus, "_write", lambda folder, *more: written.append(more[-1]) or write(folder, *more)
    )

    def prepared():
        written.clear()
        flags = tiny.flags("wikitext", data="data", tokenizer="tokenizer", cache_dir="cache", device="cuda")
        assert cli(*flags, "--prepare-only")[0] == 0
        return sorted(label.split()[-1] for label in written)

    Path("data").mkdir()
    for name in ("train-1.txt", "train-2.txt", "valid.txt"):
        Path("data", name).write_text(f"red fox {name}\n")
    train_tokenizer(["red red"], 300, "causal").save_pretrained("tokenizer")
    assert len(prepared()) == 3 and not Path("runs").exists()
    assert prepared() == []
    before = os.stat("data/train-2.txt")
    Path("data/train-2.txt").write_text("rod fox train-2.txt\n")
    os.utime("data/train-2.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert prepared() == ["train-2.txt"]
    train_tokenizer(["fox fox"], 300, "causal").save_pretrained("tokenizer")
    assert len(prepared()) == 3
    for tokens in Path("cache").rglob("tokens.bin"):
        os.truncate(tokens, 2)
    assert len(prepared()) == 3


def build_entry(barrier):
    def fill(folder):
        with open("builders", "a") as file:
            file.write("x")
        (folder / "content").write_bytes(bytes(20_000_000))

    barrier.wait()
    assert (Cache("cache").entry("kind", "key", fill) / "content").stat().st_size == 20_000_000


@pytest.mark.filterwarnings("ignore:.*fork")
def test_two_processes_build_one_entry():
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(2)
    builders = [context.Process(target=build_entry, args=(barrier,)) for _ in range(2)]
    for builder in builders:
        builder.start()
    for builder in builders:
        builder.join(60)
    assert [builder.exitcode for builder in builders] == [0, 0] and Path("builders").read_text() == "x"
