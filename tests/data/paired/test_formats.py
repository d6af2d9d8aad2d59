from pathlib import Path

import pytest

import tiny
from ignite_lm import InputError
from ignite_lm.data.batches import IGNORE, collate
from ignite_lm.data.paired.conversation import Conversation, Turn
from ignite_lm.data.paired.dialogue import PlainDialogue
from tiny import chat, pairs, scored, turns


def test_padding_that_is_the_end_token_is_not_scored():
    run = tiny.build("dialogue")
    codec, end = run._workload.codec, run.tokenizer.eos_token_id
    format_ = PlainDialogue(codec, 32, 32, "last", None)
    short, long = (
        format_.examples(Conversation(turns("a", "b"), (Turn("assistant", text),)))[0]
        for text in ("c", "cccc")
    )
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
    Path("chat.jinja").write_text(template or "")
    workload = tiny.workload(
        "dialogue", max_length=99, loss_on=loss_on, chat_template=template and "chat.jinja"
    )
    (example,) = workload._format_for().examples(chat("a", "b", "c", "d"))
    assert scored(workload, example) == expected
    prompt = workload._format_for().prompt(chat("a", "b", "c"))
    assert example["input_ids"] == prompt + workload.codec.encode("d")


def test_the_oldest_turns_make_room_for_the_reply():
    workload = tiny.workload("dialogue", max_new_tokens=8)
    prompt = workload._format_for().prompt(
        chat(*(f" {word}" * 7 for word in ("red", "fox", "old", "man", "sun")))
    )
    assert workload.codec.decode(prompt) == " old" * 7 + " man" * 7 + " sun" * 7 and len(prompt) == 24
    with pytest.raises(InputError, match="--max-new-tokens 32: the model has only 32 positions"):
        tiny.build("dialogue", max_new_tokens=32)


def test_a_held_out_split_shares_no_source():
    file = pairs("all.jsonl", *((f"source {n % 20}", f"target {n}") for n in range(100)))
    workload = tiny.workload("seq2seq", data=file, valid_size=4, test_size=2)
    assert {split: len(rows) for split, rows in workload._data.rows.items()} == {
        "train": 70,
        "valid": 20,
        "test": 10,
    }
    assert workload.data_facts() == {split: {"shared_with_train": 0} for split in ("valid", "test")}
