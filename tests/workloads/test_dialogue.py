"""A base model becomes a chat model that stops, in plain transformers too."""

import pytest
import torch
import transformers

import tiny
from chats import base_model, messages, on, template

CHATS = [messages("red fox", "runs", "blue bird", "sings old"), messages("tall tree", "falls cold rain")]
ROWS = [{"messages": turns} for turns in CHATS]
LEARNING = {"max_steps": 150, "eval_every": 150, "lr": 0.01, "log_every": 50, "max_new_tokens": 12}


@pytest.mark.parametrize("style", ["chatml", "plain"])
def test_every_reply_is_generated_and_ends_in_evaluation_and_in_best(style, cli):
    options = on(*ROWS, chat_template=template(style), system="sun", generate=True, generate_on="replies")
    run = tiny.fit("dialogue", model=base_model(arch="llama", embed_dim=32), **options, **LEARNING)
    found = tiny.lines(run.dir / "predictions/valid.jsonl")
    assert [row["prediction"] for row in found] == ["runs", "sings old", "falls cold rain"]
    assert [row["references"] for row in found] == [[row["prediction"]] for row in found]
    assert tiny.metrics(run.dir)["valid"]["at_limit"] == 0
    pipeline = transformers.pipeline("text-generation", str(run.dir / "best"))
    reply = pipeline(messages("tall tree", system="sun"))[0]["generated_text"][-1]["content"]
    assert reply.strip() == "falls cold rain" == cli("generate", run.dir, "tall tree")[1].strip()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("frozen", [{"lora_rank": 2}, {"freeze_embeddings": True}])
def test_the_rows_of_a_new_template_train_where_the_others_are_frozen(frozen, tied):
    model = base_model(arch="gpt2" if tied else "llama")
    options = on(*ROWS, model=model, chat_template="chatml", weight_decay=0.1, **frozen)
    run = tiny.build("dialogue", run_dir="whole", **options)
    tables = [run.model.get_input_embeddings().weight, run.model.get_output_embeddings().weight]
    before = [table.detach().clone() for table in tables]
    run.fit()
    markers = run.tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    changed = [
        (table != old).any(1).nonzero()[:, 0].tolist() for table, old in zip(tables, before, strict=True)
    ]
    assert changed[0] == markers and (changed[1] == markers or not (tied or "lora_rank" in frozen))
    tiny.interrupted(3, name="dialogue", run_dir="cut", **options)
    tiny.fit("dialogue", run_dir="cut", **options)
    tiny.assert_same_run("whole", "cut")


def test_a_base_models_own_untrained_end_of_turn_trains_under_lora():
    run = tiny.build("dialogue", **on(*ROWS, model=base_model(chat_template="chatml"), lora_rank=2))
    end = run.tokenizer.convert_tokens_to_ids("<|im_end|>")
    before = run.model.lm_head.weight[end].clone()
    run.fit()
    assert not torch.equal(run.model.lm_head.weight[end], before)


def test_a_chat_model_keeps_its_embeddings_under_lora():
    rows = [*ROWS, {"messages": messages("Hello!", "Hello! How can I help you today?")}]
    model = tiny.fit("dialogue", **on(*rows, chat_template="chatml"), **LEARNING).dir / "best"
    assert not tiny.build(
        "dialogue", **on(*ROWS, model=model, lora_rank=2)
    ).model.lm_head.weight.requires_grad


def test_an_added_token_trains_under_freezing():
    options = on(
        {"source": "red <user>", "target": "<user> fox"}, add_token=["<user>"], freeze_embeddings=True
    )
    run = tiny.build("summarize", model=base_model(), **options)
    before = run.model.lm_head.weight.detach().clone()
    run.fit()
    assert (run.model.lm_head.weight != before).any(1).nonzero()[:, 0].tolist() == [len(before) - 1]
