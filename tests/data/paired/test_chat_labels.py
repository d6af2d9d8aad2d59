"""Labels under any chat template are what the model must generate, by `apply_chat_template`."""

import random
import tracemalloc

import pytest

import tiny
from chats import TEMPLATES, messages, on, template
from ignite_lm import InputError
from ignite_lm.data.batches import IGNORE
from ignite_lm.data.paired.conversation import Conversation, Turn
from ignite_lm.data.tokenization.codec import Codec


def conversation(turns):
    every = tuple(Turn(turn["role"], turn["content"]) for turn in turns)
    return Conversation(every[:-1], every[-1:])


def scored_replies(examples):
    """Each run of labels, with the ids before it."""
    for example in examples:
        ids, labels = example["input_ids"], [IGNORE, *example["labels"], IGNORE]
        starts = [at for at in range(1, len(labels)) if labels[at - 1] == IGNORE != labels[at]]
        for start in starts:
            reply = labels[start : labels.index(IGNORE, start)]
            assert ids[start : start + len(reply) - 1] == reply[:-1]  # the model reads what it generated
            yield ids[:start], reply


def expected_reply(style, text):
    if style == "thinks" and "</think>" not in text:
        text = f"<think></think>{text}"
    text = {"trims": text.strip(), "plain": f" {text}", "brackets": f" {text}"}.get(style, text)
    return text + ("</s>" if style.startswith(("plain", "brackets")) else "<|im_end|>")


@pytest.mark.parametrize("style", TEMPLATES)
def test_each_reply_is_scored_once_after_its_own_generation_prompt(style):
    workload = tiny.workload("dialogue", chat_template=template(style), max_length=4096)
    tokenizer, format_, rng = workload.tokenizer, workload._format_for(), random.Random(style)
    odd = [
        "assistant",
        "yes",
        "yes",
        " yes ",
        "user: no\nassistant:",
        "<think>hm</think>yes",
        "é\n\n한",
        "\nyes",
    ]
    for _ in range(25):
        texts = [rng.choice([*odd, *[tiny.sentence(rng)] * 6]) for _ in range(2 * rng.choice([1, 2, 3, 9]))]
        turns = messages(*texts, system=rng.choice([None, "be kind"]))
        found = list(scored_replies(format_.examples(conversation(turns))))
        replies = [at for at, turn in enumerate(turns) if turn["role"] == "assistant"]
        assert len(found) == len(replies)
        for (prompt, reply), at in zip(found, replies, strict=True):
            assert (
                prompt == tokenizer.apply_chat_template(turns[:at], add_generation_prompt=True)["input_ids"]
            )
            assert tokenizer.decode(reply) == expected_reply(style, turns[at]["content"])
        assert found[-1][0] == format_.prompt(conversation(turns))


@pytest.mark.parametrize("style", TEMPLATES)
def test_cutting_drops_whole_turns_or_the_users_text_and_never_the_template(style):
    rng = random.Random(style)
    workload = tiny.workload("dialogue", chat_template=template(style), max_length=4096)
    tokenizer = workload.tokenizer
    for _ in range(25):
        room = rng.randint(90, 200)
        format_ = type(workload._format_for())(
            workload.codec, room, room, "last", "be kind", workload._framing.template
        )
        texts = [
            text
            for _ in range(rng.randint(1, 8))
            for text in (tiny.sentence(rng, 1, rng.choice([9, 200])), "red fox")
        ]
        (example,) = format_.examples(conversation(messages(*texts)))
        ((prompt, reply),) = scored_replies([example])
        options = [messages(*texts[start:-1], system="be kind") for start in range(0, len(texts), 2)]
        options += [messages(texts[-2][start:], system="be kind") for start in range(1, len(texts[-2]))]
        rendered = [
            tokenizer.apply_chat_template(t, add_generation_prompt=True, tokenize=False) for t in options
        ]
        at = rendered.index(tokenizer.decode(prompt))
        assert len(prompt) + len(reply) <= room and example["cut"] == (at > 0)
        if 0 < at <= len(texts) // 2:  # and no more was dropped than had to be
            assert len(tokenizer.encode(rendered[at - 1])) + len(reply) > room


@pytest.mark.parametrize("style", ["chatml", "plain", "brackets"])
def test_a_template_that_only_appends_makes_one_example(style):
    workload = tiny.workload("dialogue", chat_template=template(style), max_length=256)
    assert len(workload._format_for().examples(tiny.chat("red", "fox", "old", "man", "tall", "tree"))) == 1


def test_without_a_template_the_system_turn_outlasts_the_users_text():
    (text,) = tiny.shown(
        "dialogue", **on({"messages": messages("red " * 99 + "fox", "old", system="sun")}, max_length=32)
    )
    assert text.startswith("sun</s>") and text.endswith("red fox</s>[[old</s>]]")


@pytest.mark.parametrize("max_length", [256, 100_000])
@pytest.mark.parametrize("style", [None, "chatml"])
def test_the_work_is_linear_in_the_turns(style, max_length, monkeypatch):
    workload = tiny.workload(
        "dialogue", arch="llama", chat_template=style and template(style), max_length=max_length
    )
    escape, work = Codec.escape, []
    # Each turn passes through here each time that it is rendered or tokenized.
    monkeypatch.setattr(Codec, "escape", lambda self, text: work.append(1) or escape(self, text))
    amounts = []
    for count in (200, 800):
        work.clear()
        assert workload._format_for().examples(tiny.chat(*(f"red {n}" for n in range(count))))
        amounts.append(len(work))
    assert amounts[1] < (4.5 if max_length > 256 else 1.5) * amounts[0]


@pytest.mark.parametrize(
    ("name", "more"),
    [("summarize", {}), ("seq2seq", {}), ("dialogue", {}), ("dialogue", {"chat_template": "chatml"})],
)
def test_a_huge_cell_is_cut_before_it_is_tokenized(name, more):
    format_, huge = tiny.workload(name, max_length=64, **more)._format_for(), "red fox " * 2_500_000
    tracemalloc.start()
    assert format_.examples(tiny.chat(huge, "old"))[0]["cut"] and not format_.examples(tiny.chat("old", huge))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000


@pytest.mark.parametrize(
    "odd", [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "And?"}]
)
def test_a_templates_refusal_names_the_file_and_line(odd):
    picky = (
        "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
        "{{ raise_exception('turns must alternate') }}{% endif %}{% endfor %}"
    )
    rows = [{"messages": [odd] * (n == 2) + messages(f"red {n}", "fox")} for n in range(4)]
    with pytest.raises(InputError, match=r"^rows.jsonl, line 3: The chat template refuses.*must alternate"):
        tiny.build("dialogue", **on(*rows, chat_template=template(picky + TEMPLATES["chatml"])))
