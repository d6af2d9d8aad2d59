"""GGUF files in real llama.cpp, against transformers."""

import json
import os
import random
import shlex
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

import ignite_lm
import tiny
from ignite_lm.data.cache import Cache
from ignite_lm.data.tokenization.tokenizer import train_tokenizer
from ignite_lm.store.migrate import FIRST_WORDS
from ignite_lm.tools.export import texts
from ignite_lm.tools.export.llama_cpp import families, runtime

gguf = pytest.importorskip("gguf")
PIECES = [
    "it's",
    "I'M",
    "o'clock",
    "'",
    "1",
    "2024",
    "3.14",
    "  ",
    "   ",
    " ",
    " ",
    " ",
    "\n",
    "\n\n",
    "\t",
    "fox",
    "Red",
]
PIECES += ["今天", "は", "안녕", "😀", "👍🏽", "é", "नमस्ते", "!?", "(", "-", " <unk>", "$5"]
RNG = random.Random(0)
TEXTS = ["".join(RNG.choices(PIECES, k=RNG.randint(1, 12))) for _ in range(400)]
SIZE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZE |= {"max_position_embeddings": 64}
GROUPED = SIZE | {"num_key_value_heads": 2}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
SPLIT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
SPLIT += r"|\s*[\r\n]+|\s+(?!\S)|\s+"


def retrained(tokenizer):
    return tokenizer.train_new_from_iterator(TEXTS, 400, show_progress=False)


def splitting(*steps):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=["<|end|>"], initial_alphabet=BYTES.alphabet(), show_progress=False
    )
    backend.train_from_iterator(TEXTS, trainer)
    return transformers.TokenizersBackend(tokenizer_object=backend, eos_token="<|end|>")


TOKENIZERS = {
    "ours-plain": lambda: train_tokenizer([text for text in TEXTS if "न" not in text], 400, "causal"),
    "ours": lambda: train_tokenizer(TEXTS, 400, "causal"),
    "ours-masked": lambda: train_tokenizer(TEXTS, 400, "masked"),
    "gpt2": lambda: retrained(transformers.GPT2Tokenizer()),
    "qwen": lambda: retrained(transformers.Qwen2Tokenizer()),
    "roberta": lambda: retrained(transformers.RobertaTokenizer()),
    "wordpiece": lambda: retrained(transformers.BertTokenizer()),
    "smollm": lambda: splitting(
        pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)
    ),
    "llama3": lambda: splitting(pre_tokenizers.Split(Regex(SPLIT), "isolated"), BYTES),
}
DECODERS = [
    ("nanochat", "ours", GROUPED | {"final_logit_softcapping": None, "tie_word_embeddings": True}),
    ("nanochat", "ours-plain", SIZE | {"final_logit_softcapping": None}),
    (
        "lfm2",
        "llama3",
        GROUPED | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    ),
    ("gpt2", "gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}),
    ("llama", "smollm", GROUPED),
    (
        "llama",
        "llama3",
        GROUPED | {"head_dim": 16, "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}},
    ),
    ("qwen2", "qwen", GROUPED | {"tie_word_embeddings": True}),
    ("qwen3", "qwen", GROUPED | {"head_dim": 16}),
]
ENCODERS = [
    ("bert", "wordpiece", SIZE),
    ("distilbert", "wordpiece", {"dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 4}),
    ("electra", "ours-masked", SIZE | {"embedding_size": 32}),
    ("roberta", "roberta", SIZE | {"type_vocab_size": 1}),
    (
        "modernbert",
        "ours-masked",
        SIZE | {"num_hidden_layers": 4, "local_attention": 4, "cls_token_id": 0, "sep_token_id": 1},
    ),
]


def saved(family, words, sizes, auto=transformers.AutoModelForCausalLM):
    tokenizer = TOKENIZERS[words]() if isinstance(words, str) else words
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    torch.manual_seed(0)
    model = auto.from_config(
        transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer) + 3, **ids, **sizes)
    )
    for param in model.parameters():
        param.data += 0.1 * torch.randn_like(param)
    model.save_pretrained("model"), tokenizer.save_pretrained("model")
    return model.eval(), tokenizer


def exported(cli, source, *flags):
    status, output, errors = cli("export", source, "out", "--format", "gguf", *flags)
    assert status == 0, errors
    return json.loads(Path("out/check.json").read_text()), output + errors


def test_the_tests_cover_every_family():
    assert {family for family, *_ in DECODERS + ENCODERS} == set(families.FAMILIES)


@pytest.mark.llama_cpp
@pytest.mark.parametrize(("family", "words", "sizes"), DECODERS, ids=[f"{a}-{b}" for a, b, _ in DECODERS])
def test_a_decoder_has_transformers_tokens_and_log_probabilities(family, words, sizes, cli):
    model, tokenizer = saved(family, words, sizes)
    found, _ = exported(cli, "model")
    assert found["equal_tokenizations"] == 1 and found["largest_difference"] < 1e-2
    assert found["score"]["after"] == pytest.approx(found["score"]["before"], rel=1e-3)
    with runtime.serving(Path("out/model.gguf"), 64) as server:
        assert list(map(server.tokens, TEXTS)) == tokenizer(TEXTS).input_ids
        ids, forced = tokenizer("".join(TEXTS)).input_ids[:50], [[tokenizer.convert_tokens_to_ids("a"), 100]]
        answer = server.post(
            "/completion", prompt=ids, n_predict=1, n_probs=model.config.vocab_size, logit_bias=forced
        )
    theirs = sorted(
        (each["id"], each["logprob"]) for each in answer["completion_probabilities"][0]["top_logprobs"]
    )
    expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).tolist()
    assert [value for _, value in theirs] == pytest.approx(expected, abs=1e-2)


@pytest.mark.llama_cpp
@pytest.mark.parametrize(("family", "words", "sizes"), ENCODERS, ids=[family for family, *_ in ENCODERS])
def test_an_encoder_has_transformers_tokens_and_outputs(family, words, sizes, cli):
    model, tokenizer = saved(family, words, sizes, transformers.AutoModelForMaskedLM)
    assert exported(cli, "model")[0]["least_cosine"] > 0.9999
    with runtime.serving(Path("out/model.gguf"), 64, "--embedding", "--pooling", "none") as server:
        # llama.cpp's WordPiece drops Hangul's vowels and Devanagari's marks, which the manual says.
        kept = [text for text in TEXTS if words != "wordpiece" or not {"안", "न"} & {*text}]
        assert list(map(server.tokens, kept)) == tokenizer(kept).input_ids
        ids = tokenizer("".join(TEXTS)).input_ids[:50]
        found = torch.tensor(server.post("/embedding", content=ids)[0]["embedding"])
    torch.testing.assert_close(
        found, model.base_model(torch.tensor([ids])).last_hidden_state[0], atol=1e-2, rtol=0
    )


@pytest.mark.llama_cpp
def test_an_embedding_model_keeps_its_pooling(cli):
    saved("bert", "wordpiece", SIZE, transformers.AutoModelForMaskedLM)
    tiny.fit("embed", model="model", pooling="cls", max_steps=1, eval_limit=4, run_dir="run")
    assert exported(cli, "run")[0]["least_cosine"] > 0.9999
    with runtime.serving(Path("out/model.gguf"), 32, "--embedding") as server:
        found = server.post("/embedding", content="red fox runs")[0]["embedding"][0]
    assert found == pytest.approx(ignite_lm.load("run").predict("red fox runs")[0]["prediction"], abs=2e-3)


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dialogue", {"chat_template": "chatml", "system": 'Say "red" \\ {{ blue }}\n"""'}),
        ("dialogue", {}),
        ("summarize", {}),
    ],
    ids=["template", "plain", "summarize"],
)
def test_a_chat_gives_generates_text_and_stops_by_itself(name, options, cli):
    rows = tiny.pairs(
        "rows.jsonl", *((f"{word} fox", " ".join(["red"] * (1 + n % 2))) for n, word in enumerate(tiny.WORDS))
    )
    sizes = {
        "arch": "llama",
        "embed_dim": 32,
        "max_length": 96,
        "max_steps": 40,
        "eval_every": 40,
        "lr": 0.01,
    }
    run = tiny.fit(name, data=None, train=rows, valid=rows, beam_size=1, **sizes, **options)
    assert exported(cli, run.dir)[0]["same_prompt"]
    with runtime.serving(Path("out/model.gguf"), 96) as server:
        for text in ("fox fox", "blue fox"):
            (choice,) = server.post(
                "/v1/chat/completions", messages=[{"role": "user", "content": text}], max_tokens=20
            )["choices"]
            assert [choice["message"]["content"].strip()] == ignite_lm.load(run.dir).generate(
                text
            ) and choice["finish_reason"] == "stop"
    # Text that could end a Modelfile's quotes does not.
    modelfile = Path("out/Modelfile").read_text()
    assert (
        modelfile.count('"""') == 2
        and ("Say" in modelfile) == bool(options)
        and 'PARAMETER stop "</s>"' in modelfile
    )


@pytest.mark.llama_cpp
@pytest.mark.parametrize(("quantize", "most"), [("q8_0", 0.1), ("q4_0", 1.5)])
def test_a_quantized_model_has_its_score_before_and_after(quantize, most, cli):
    saved(*DECODERS[4])
    found, said = exported(cli, "model", "--quantize", quantize)
    assert 1e-3 < found["largest_difference"] < most and "perplexity" in said
    assert (
        found["score"]["before"]
        != found["score"]["after"]
        == pytest.approx(found["score"]["before"], rel=0.1)
    )
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader("out/model.gguf").tensors}
    assert kinds["blk.0.attn_q.weight"] == quantize.upper() and kinds["blk.0.attn_norm.weight"] == "F32"


@pytest.mark.llama_cpp
def test_a_wrong_export_is_not_kept(cli, monkeypatch):
    saved(*DECODERS[4])
    monkeypatch.setattr(families, "_is_rotated", lambda name: ".attn_v." in name)
    status, _, said = cli("export", "model", "out", "--format", "gguf")
    assert status == 1 and "it was not kept" in said and os.listdir() == ["model"]


@pytest.mark.llama_cpp
def test_a_check_on_training_text_says_so(cli):
    saved(*DECODERS[4])
    run = tiny.fit("wikitext", model="model", max_length=32, data=tiny.DATA["text"] / "train.txt")
    assert exported(cli, run.dir)[0]["checked_on"] == "training text"


@pytest.mark.llama_cpp
def test_a_lora_checkpoint_is_merged(cli):
    saved(*DECODERS[4])
    run = tiny.fit("wikitext", model="model", lora_rank=2, max_length=32, lr=0.05)
    found = exported(cli, run.dir / "checkpoints/step-00000006")[0]
    assert found["checked_on"] == "validation rows" and found["largest_difference"] < 1e-2
    written = next(
        t.data for t in gguf.GGUFReader("out/model.gguf").tensors if t.name == "blk.0.ffn_up.weight"
    )
    merged, base = (
        transformers.AutoModel.from_pretrained(path).layers[0].mlp.up_proj.weight.half()
        for path in (run.dir / "best", "model")
    )
    assert torch.equal(torch.tensor(written), merged) and not torch.equal(merged, base)


def test_an_earlier_tokenizer_is_kept_and_the_share_that_differs_is_said(cli, monkeypatch):
    monkeypatch.setattr("ignite_lm.data.tokenization.tokenizer.WORDS", FIRST_WORDS)
    monkeypatch.setattr("ignite_lm.data.tokenization.tokenizer.MARKED_WORDS", FIRST_WORDS)
    saved("gpt2", train_tokenizer([*TEXTS, *texts.built_in(Cache())], 1000, "causal"), DECODERS[3][2])
    found, said = exported(cli, "model")
    assert (
        0.5 < found["equal_tokenizations"] < 1
        and f"{1 - found['equal_tokenizations']:.1%} of the built-in text" in said
    )
    shutil.rmtree("out")
    monkeypatch.setenv("PATH", "")
    unchecked, said = exported(cli, "model")
    assert (
        not unchecked["checked"]
        and "not on PATH" in said
        and unchecked["equal_tokenizations"] == pytest.approx(found["equal_tokenizations"])
    )


@pytest.mark.parametrize(
    ("name", "options", "flags", "said"),
    [
        ("seq2seq", {}, [], "has no t5"),
        ("classify", {}, [], "--format onnx"),
        ("mlm", {"arch": "modernbert"}, [], "attention_bias=True"),
        ("wikitext", {}, ["--quantize", "q8_0"], "a multiple of 32"),
        ("wikitext", {}, ["--quantize", "int8"], "Choose q8_0 or q4_0"),
    ],
)
def test_what_the_format_cannot_express_is_refused_by_name(name, options, flags, said, cli):
    status, _, errors = cli(
        "export", tiny.fit(name, max_steps=1, **options).dir, "out", "--format", "gguf", *flags
    )
    assert status == 2 and said in errors and os.listdir() == ["runs"]


def test_convolutions_with_biases_are_refused(cli):
    saved("lfm2", "ours", DECODERS[2][2] | {"conv_bias": True})
    assert "conv_bias=True" in cli("export", "model", "out", "--format", "gguf")[2]


@pytest.mark.llama_cpp
def test_the_default_recipes_model_is_the_same_in_llama_cpp(cli):
    run = ignite_lm.build("wikitext", data=tiny.DATA["text"], max_steps=4, max_length=32, precision="fp32")
    run.fit()
    found, _ = exported(cli, run.dir)
    assert (
        run.config.induction_init and found["equal_tokenizations"] == 1 and found["largest_difference"] < 1e-2
    )


def test_a_tokenizer_that_splits_otherwise_is_refused(cli):
    saved("gpt2", splitting(pre_tokenizers.Punctuation(), BYTES), DECODERS[3][2])
    assert "a pattern of its own" in cli("export", "model", "out", "--format", "gguf")[2]


@pytest.mark.llama_cpp
def test_the_manuals_server_answers(cli):
    assert cli("export", tiny.fit("dialogue", max_length=128).dir, "chat-gguf", "--format", "gguf")[0] == 0
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    lines = (tiny.ROOT / "docs/shipping.md").read_text().replace("8080", str(port)).splitlines()
    serve, (_, url, _, body) = (
        shlex.split(line) for line in lines if line.startswith(("llama-server", "curl"))
    )
    server = runtime.Server(port, "")
    with subprocess.Popen(serve, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and not server.is_ready():
                time.sleep(0.05)
            answer = server.post(
                url.partition(str(port))[2], **json.loads(body) | {"max_tokens": 1, "logit_bias": [["a", 99]]}
            )
        finally:
            process.kill()
    assert answer["choices"][0]["message"] == {"role": "assistant", "content": "a"}


@pytest.mark.llama_cpp
def test_the_check_tokenizes_the_text_as_it_was_written(cli):
    saved(*ENCODERS[0], transformers.AutoModelForMaskedLM)
    Path("korean.txt").write_text("안녕 fox\n" * 900)
    run = tiny.fit("mlm", model="model", data="korean.txt", valid="korean.txt", max_length=16, max_steps=1)
    status, _, errors = cli("export", run.dir, "out", "--format", "gguf")
    assert (
        status == 1 and "only 0% of the texts get the model's tokens" in errors and not Path("out").exists()
    )


def test_added_tokens_that_llama_cpp_treats_otherwise_are_named(cli):
    assert (
        "ends a reply at <|end|>"
        in exported(cli, tiny.fit("dialogue", add_token=["<|end|>"], max_steps=1).dir)[1]
    )
    saved(*ENCODERS[0], transformers.AutoModelForMaskedLM)
    run = tiny.fit("mlm", model="model", add_token=["fox"], max_length=16, max_steps=1)
    assert "the added token 'fox'" in cli("export", run.dir, "other", "--format", "gguf")[2]
    with pytest.raises(ignite_lm.InputError, match="--add-token é"):
        tiny.build("dialogue", add_token=["é"])
