import copy
import signal
import statistics
from pathlib import Path

import pytest
import sacrebleu
import torch
import transformers
from rouge_score import rouge_scorer

import tiny
from ignite_lm import InputError
from ignite_lm.data.batches import IGNORE, collate
from ignite_lm.data.formats import DialogueFormat
from ignite_lm.data.pairs import Turn
from ignite_lm.models.generation import generate


def pairs(name, *rows):
    return tiny.write_rows(name, [{"source": source, "target": target} for source, target in rows])


def scored(workload, example):
    return workload.codec.decode([label for label in example["labels"] if label != IGNORE], special=True)


@pytest.mark.parametrize("name", ["summarize", "seq2seq", "dialogue"])
def test_the_source_is_cut_and_never_the_target(name, capsys):
    long = pairs("long.jsonl", (" fox" * 100, "fox fox fox fox fox"), ("fox", "fox " * 40), ("red", "fox"))
    workload = tiny.build(name, train=long, tokenizer=tiny.fit(name).dir / "best")._workload
    example = workload.sources["train"].examples[0]
    assert scored(workload, example).strip() == "fox fox fox fox fox</s>" and len(example["input_ids"]) <= 32
    assert "1 of 3 sources are cut and 1 targets are left out" in capsys.readouterr().err
    with pytest.raises(InputError, match="No target of the train split fits"):
        tiny.build(name, train=pairs("none.jsonl", ("fox", "fox " * 40)))


def turns(*texts):
    return tuple(Turn(("user", "assistant")[at % 2], text) for at, text in enumerate(texts))


def test_padding_that_is_the_end_token_is_not_scored():
    run = tiny.build("dialogue")
    codec, end = run._workload.codec, run.tokenizer.eos_token_id
    format_ = DialogueFormat(codec, 32, 32, "last", None)
    short, long = format_.example(turns("a", "b"), "c"), format_.example(turns("a", "b"), "cccc")
    batch = collate([short, long], pad_id=end)
    # The last end token is a label alone: nothing is predicted from it.
    assert batch["attention_mask"][0].tolist() == [1] * 5 + [0] * 3
    assert batch["labels"][0].tolist() == [IGNORE] * 3 + [*codec.encode("c"), end] + [IGNORE] * 3

    def nll(*examples):
        return run.objective(run.objective.prepare(collate(examples, end)))["nll"].item()

    assert nll(short, long) == pytest.approx(nll(short) + nll(long))


CHAT = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
CHAT += "{{ '<s>assistant\n' if add_generation_prompt }}"


@pytest.mark.parametrize(
    ("template", "loss_on", "expected"),
    [
        (None, "replies", "b</s>d</s>"),
        (None, "last", "d</s>"),
        (None, "all", "</s>b</s>c</s>d</s>"),
        (CHAT, "replies", "b</s>d</s>"),
        (CHAT, "last", "d</s>"),
    ],
)
def test_the_turns_that_are_scored(template, loss_on, expected):
    workload = tiny.build("dialogue")._workload
    workload.tokenizer.chat_template = template
    format_ = DialogueFormat(workload.codec, 99, 99, loss_on, template)
    example = format_.example(turns("a", "b", "c"), "d")
    assert scored(workload, example) == expected
    prompt = format_.prompt(turns("a", "b", "c"))
    assert example["input_ids"] == prompt + workload.codec.encode("d")


@pytest.mark.parametrize(
    ("name", "arch"), [("summarize", "gpt2"), ("seq2seq", "t5"), ("seq2seq", "bart"), ("dialogue", "llama")]
)
def test_an_overfitted_model_writes_its_targets_and_stops(name, arch):
    file = pairs("few.jsonl", ("red fox", "runs far"), ("a blue bird is here", "sings"))
    options = {"max_steps": 120, "eval_every": 120, "lr": 0.02, "max_new_tokens": 12, "log_every": 50}
    generating = {"generate": True, "eval_train": True} if name == "dialogue" else {}
    run = tiny.fit(name, arch=arch, data=None, train=file, valid=file, **options, **generating)
    assert tiny.lines(run.dir / "predictions/valid.jsonl") == [
        {"source": "red fox", "prediction": "runs far", "references": ["runs far"]},
        {"source": "a blue bird is here", "prediction": "sings", "references": ["sings"]},
    ]
    result = tiny.metrics(run.dir)
    assert (result["valid"]["at_limit"], result["valid"]["rouge1"]) == (0, 100)
    assert result.get("train") == (result["valid"] if generating else None)


@pytest.mark.parametrize("size", [1, 3, 16])
def test_outside_tools_give_the_reported_scores(size):
    long = "red fox runs ☃ " * 20
    rows = [
        ("red fox runs", "red fox"),
        ("old man walks", long),
        ("red fox runs", "fox runs"),
        ("tall", ["a", "red"]),
    ]
    options = {"max_steps": 60, "eval_every": 60, "lr": 0.02, "eval_batch_size": size}
    train = pairs("train.jsonl", *((word, "red fox runs far") for word in tiny.WORDS))
    run = tiny.fit("summarize", train=train, test=pairs("test.jsonl", *rows), **options)
    written, test = tiny.lines(run.dir / "predictions/test.jsonl"), tiny.metrics(run.dir)["test"]
    assert [row["references"] for row in written] == [["red fox", "fox runs"], [long.strip()], ["a", "red"]]
    streams = [[(row["references"] + [None])[at] for row in written] for at in (0, 1)]
    assert test["bleu"] == pytest.approx(
        sacrebleu.corpus_bleu([row["prediction"] for row in written], streams).score
    )
    scorer = rouge_scorer.RougeScorer(["rouge1"], use_stemmer=True)
    best = [scorer.score_multi(row["references"], row["prediction"])["rouge1"].fmeasure for row in written]
    assert test["rouge1"] == pytest.approx(100 * statistics.fmean(best)) != 0


def lively(name, **changes):
    """Weights large enough that what is written depends on every token and position."""
    run = tiny.build(name, **changes)
    with torch.no_grad():
        for param in run.model.parameters():
            param += torch.randn_like(param)
    return run


@pytest.mark.parametrize("beams", [1, 4])
@pytest.mark.parametrize("name", ["summarize", "seq2seq"])
def test_batched_generation_equals_one_at_a_time(name, beams):
    model = lively(name, beam_size=beams).model.eval()
    prompts = [[7, 8], [20, 21, 22, 23, 24], list(range(40, 49))]
    stock = type(model)(copy.deepcopy(model.config)).eval()
    stock.set_attn_implementation("eager")
    stock.load_state_dict(model.state_dict())
    stock.generation_config = model.generation_config
    outputs = [stock.generate(torch.tensor([prompt]))[0].tolist() for prompt in prompts]
    alone = [
        ids[len(prompt) if name == "summarize" else 1 :] for prompt, ids in zip(prompts, outputs, strict=True)
    ]
    assert [ids for ids, _ in generate(model, prompts)] == alone
    assert [ids for ids, _ in generate(model, prompts[::-1])] == alone[::-1]
    assert len(set(map(tuple, alone))) > 1


def test_a_checkpoints_decoding_settings_have_no_say():
    start = lively("summarize", max_length=128)
    start.model.generation_config = transformers.GenerationConfig(max_length=20, no_repeat_ngram_size=1)
    start.objective.export(Path("start"), start.tokenizer)
    other = tiny.write_rows(
        "other.jsonl", [row | {"target": "x"} for row in tiny.lines(tiny.DATA["pairs"] / "test.jsonl")]
    )
    runs = [
        tiny.fit("summarize", model="start", max_new_tokens=40, lr=0, test=test) for test in (None, other)
    ]
    result = tiny.metrics(runs[0].dir)
    assert result["valid"]["at_limit"] == result["test"]["at_limit"] == 1
    assert result["scoring"]["max_new_tokens"] == 40
    exported = transformers.AutoModelForCausalLM.from_pretrained(runs[0].dir / "best")
    assert exported.generate(torch.tensor([[5, 6]])).shape == (1, 42)
    assert exported.generation_config.no_repeat_ngram_size is None
    written = [[row["prediction"] for row in tiny.lines(run.dir / "predictions/test.jsonl")] for run in runs]
    assert written[0] == written[1]


def test_the_oldest_turns_make_room_for_the_reply():
    workload = tiny.build("dialogue", max_new_tokens=8)._workload
    prompt = workload._format_for().prompt(
        turns(*(f" {word}" * 7 for word in ("red", "fox", "old", "man", "sun")))
    )
    assert workload.codec.decode(prompt) == " old" * 7 + " man" * 7 + " sun" * 7 and len(prompt) == 24
    with pytest.raises(InputError, match="--max-new-tokens 32: the model has only 32 positions"):
        tiny.build("dialogue", max_new_tokens=32)


def test_frozen_parts_stay_as_they_were():
    run = tiny.build("dialogue", num_layers=2, freeze_embeddings=True, freeze_layers=1)
    before = tiny.snapshot(run)
    run.fit()
    for name, param in tiny.snapshot(run).items():
        assert torch.equal(param, before[name]) != (".h.1." in name or "ln_f" in name)


def test_added_tokens_grow_the_embedding():
    start = tiny.fit("dialogue").dir / "best"
    run = tiny.fit("dialogue", model=start, add_token=["<user>"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.dir / "best")
    assert (
        tokenizer.encode("<user>")
        == [run.model.config.vocab_size - 1]
        == run._workload.codec.encode("<user>")
    )


@pytest.mark.parametrize("name", ["dialogue", "seq2seq"])
def test_lora_trains_adapters_alone_resumes_and_merges(name, cli):
    pytest.importorskip("peft")
    options = {"model": tiny.fit(name).dir / "best", "lora_rank": 2, "best_metric": "nll", "lr": 0.02}
    run = tiny.build(name, run_dir="whole", **options)
    assert all(("lora_" in key) == param.requires_grad for key, param in run.model.named_parameters())
    valid = run.fit()["valid"]
    assert valid["nll"] < tiny.metrics(options["model"].parent)["valid"]["nll"] - 0.01
    merged = tiny.build(name, model="whole/best", eval_only=True).fit()
    assert merged["valid"]["nll"] == pytest.approx(valid["nll"], abs=1e-5)

    cut = tiny.build(name, run_dir="cut", **options)
    tiny.at_step(cut, 3, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        cut.fit()
    tiny.fit(name, run_dir="cut", **options)
    tiny.assert_same_run("whole", "cut")
    assert cli("export", "cut", "exported")[0] == cli("generate", "cut", "red fox")[0] == 0
    assert (
        Path("exported/model.safetensors").read_bytes() == Path("whole/best/model.safetensors").read_bytes()
    )


def test_lora_trains_the_rows_of_added_tokens():
    pytest.importorskip("peft")
    run = tiny.build("dialogue", model=tiny.fit("dialogue").dir / "best", add_token=["<user>"], lora_rank=2)
    before = run.model.lm_head.weight[-1].clone()
    run.fit()
    assert not torch.equal(run.model.lm_head.weight[-1], before)


def test_a_plateau_halves_the_rate_and_min_epochs_delays_the_stop():
    options = {"schedule": "constant", "warmup_steps": 0, "lr": 0.008, "batch_size": 37, "epochs": 9}
    run = tiny.build("dialogue", best_metric="score", patience=3, plateau_patience=2, min_epochs=6, **options)
    tiny.scripted_scores(run, dict.fromkeys(range(10), 1.0))
    assert run.fit()["step"] == 6
    assert tiny.curve(run.dir, "train/lr") == [0.008] * 3 + [0.004] * 2 + [0.002]


def test_a_held_out_split_shares_no_source():
    file = pairs("all.jsonl", *((f"source {n % 20}", f"target {n}") for n in range(100)))
    data = tiny.build("seq2seq", data=file, valid_size=4, test_size=0.1)._workload._data
    assert {split: len(rows) for split, rows in data.pairs.items()} == {"train": 70, "valid": 20, "test": 10}
    assert data.shared_with_train() == {"valid": 0, "test": 0}
