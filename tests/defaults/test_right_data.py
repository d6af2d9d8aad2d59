"""With no options, a model learns what its files say and is scored on rows that it has not seen."""

import csv
import json
import random
from pathlib import Path

import pytest

import folders
import ignite_lm
import labelled
import tiny
from ignite_lm import InputError


def sentences(count, seed=0):
    rng = random.Random(seed)
    return [tiny.sentence(rng, 6, 9) for _ in range(count)]


def write_csv(name, rows):
    with open(name, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return Path(name)


ROW_OF = {
    "classify": lambda text: {"text": text, "label": "ab"[len(text) % 2]},
    "tag": lambda text: {"tokens": text.split(), "tags": ["B-x", *["O"] * text.count(" ")]},
    "seq2seq": lambda text: {"source": text, "target": text[:3]},
    "dialogue": lambda text: {"source": text, "target": text[:3]},
    "prefer": lambda text: {"prompt": text, "chosen": "red", "rejected": "blue"},
    "embed": lambda text: {"query": text, "positive": text[::-1]},
}


def written(name, path, texts):
    return tiny.write_rows(path, map(ROW_OF[name], texts))


def scored_texts(run, split="valid"):
    return {row["source"] for row in tiny.lines(Path(run, f"predictions/{split}.jsonl"))}


@pytest.mark.parametrize("name", ROW_OF)
def test_rows_that_are_scored_leave_the_training_rows(name, cli):
    texts = sentences(40)
    written(name, "data/train.jsonl", texts)
    written(name, "data/valid.jsonl", texts[:4] + sentences(2, 1))
    written(name, "data/test.jsonl", texts[-6:])
    flags = tiny.flags(name, data="data", eval_limit=None)
    assert "30 train" in (output := cli(*flags, "--dry-run")[1]) and "10 left out of training" in output
    status, _, errors = cli(*flags, "--valid", written(name, "copy.jsonl", texts))
    assert status == 2 and "Every training row" in errors


def test_validating_on_the_training_file_is_said_beside_the_scores(cli):
    data = written("seq2seq", "rows.jsonl", sentences(9))
    status, output, _ = cli(*tiny.flags("seq2seq", data=data, valid=data, max_steps=1))
    assert status == 0 and "names the training rows" in output.rpartition("Status")[2]
    assert cli(*tiny.flags("seq2seq", data=data, test=data))[0] == 2


def test_documents_that_are_scored_leave_the_training_text():
    texts = sentences(30)
    tiny.write_rows("data/train.jsonl", ({"text": text} for text in texts))
    tiny.write_rows("data/valid.jsonl", ({"text": text} for text in texts[:5]))
    trained = "".join(tiny.shown("wikitext", data="data", max_length=1024))
    assert [text for text in texts if text in trained] == texts[5:]


def test_a_pair_is_not_scored_if_training_has_it_the_other_way_round():
    pairs = list(zip(sentences(60), sentences(60, 1), strict=True))
    rows = [
        {"sentence1": one, "sentence2": other, "score": at % 5}
        for at, pair in enumerate(pairs)
        for one, other in (pair, pair[::-1])
    ]
    options = {"data": tiny.write_rows("rows.jsonl", rows), "valid_size": 12, "max_length": 96}
    trained, scored = (
        {text.strip() for text in tiny.shown("embed", split, eval_limit=None, **options)}
        for split in ("train", "valid")
    )
    firsts = [[one for one, _ in pairs if any(one in text for text in own)] for own in (trained, scored)]
    assert firsts[1] and set(firsts[0]).isdisjoint(firsts[1])


@pytest.mark.parametrize("name", ["classify", "seq2seq"])
def test_a_row_stays_on_its_side_when_the_file_grows(name):
    texts, held = sentences(300), []
    for count in (150, 300):
        data = written(name, f"{count}.jsonl", texts[:count][::-1])
        held.append(scored_texts(tiny.fit(name, data=data, max_steps=1, valid_size=0.1).dir))
    assert held[0] and held[1].intersection(texts[:150]) == held[0]


@pytest.mark.parametrize("name", ["classify", "seq2seq"])
def test_rows_that_the_parent_run_trained_on_are_never_scored(name, cli):
    old, new = sentences(60), sentences(60, 1)
    tiny.fit(name, data=written(name, "old.jsonl", old), run_dir="first", valid_size=5, max_steps=1)
    unseen = scored_texts("first") | set(new)
    options = {"model": "first/best", "data": written(name, "all.jsonl", old + new), "valid_size": 30}
    options |= {"test": written(name, "test.jsonl", old[:20] + new[:9]), "run_dir": "second"}
    tiny.interrupted(2, name=name, **options)
    Path("first").rename("gone")
    tiny.fit(name, **options)
    assert scored_texts("second") | scored_texts("second", "test") <= unseen

    _, output, _ = cli("evaluate", "gone", "--test", "all.jsonl", "--json")
    assert json.loads(output)["test"]["examples"] == len(unseen)


def test_each_row_of_a_table_is_a_document():
    data = tiny.write_rows("rows.jsonl", ({"text": text} for text in sentences(30)))
    valid = tiny.write_rows("valid.jsonl", [{"text": "red fox"}])
    assert "".join(tiny.shown("wikitext", data=data, valid=valid, max_length=1024)).count("</s>") >= 29


@pytest.mark.parametrize("name", ["classify", "summarize", "seq2seq", "dialogue"])
def test_the_length_follows_the_data(name, cli):
    row_of = ROW_OF["classify" if name == "classify" else "seq2seq"]
    data = tiny.write_rows("rows.jsonl", (row_of(folders.text_of(600 + at, at)) for at in range(12)))
    status, output, _ = cli(
        *tiny.flags(name, data=data, max_length=None, valid_size=2), "--dry-run", "--json"
    )
    assert status == 0 and [own["cut"] for own in json.loads(output)["splits"].values()] == [0, 0]


@pytest.mark.parametrize("name", ["classify", "tag", "embed"])
def test_a_model_that_cannot_read_the_script_is_refused(name):
    folders.write("bert", "ForMaskedLM")
    folders.word_pieces()
    texts = [f"今天 天气 很好 {at}" for at in range(30)]
    with pytest.raises(InputError, match="cannot read .*xlm-roberta"):
        tiny.build(name, model="model", data=written(name, "rows.jsonl", texts), valid_size=4)


def test_a_reply_that_starts_as_its_prompt_does_is_kept_as_written():
    rows = [{"prompt": "Go", "chosen": "Good idea.", "rejected": "Gone."}]
    data = tiny.write_rows("rows.jsonl", rows + list(map(ROW_OF["prefer"], sentences(3))))
    shown = tiny.shown("prefer", data=data, valid=written("prefer", "valid.jsonl", ["old man"]))[0]
    assert "[[Good idea." in shown and "[[Gone." in shown


@pytest.mark.parametrize("name", ["prefer", "dialogue"])
def test_text_that_has_been_through_a_chat_template_is_refused(name):
    prompts = (f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n" for text in sentences(9))
    rows = ({"prompt": own, "chosen": "Red.<|im_end|>\n", "rejected": "No.<|im_end|>\n"} for own in prompts)
    options = {"source": "prompt", "target": "chosen", "chat_template": "chatml", "max_length": 256}
    with pytest.raises(InputError, match="chat template"):
        tiny.build(name, data=tiny.write_rows("rows.jsonl", rows), **options)


@pytest.mark.parametrize("good", [3, 600])
def test_dialogue_does_not_learn_replies_that_are_rated_bad(good):
    rows = [
        {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "red"}]}
        | {"label": at < good}
        for at, text in enumerate(sentences(good + 3))
    ]
    with pytest.raises(InputError, match="`prefer`"):
        tiny.build("dialogue", data=tiny.write_rows("rows.jsonl", rows))


def passages(data, **options):
    """The first training example of `embed`, as --dry-run shows it."""
    valid = written("embed", "valid.jsonl", ["tall tree", "cold rain"])
    return tiny.shown("embed", data=data, valid=valid, **options)


def test_a_listed_passage_that_is_marked_wrong_is_a_negative():
    rows = [{"query": text, "answer": ["red fox", "old man"], "labels": [1, 0]} for text in sentences(4)]
    shown = passages(tiny.write_rows("rows.jsonl", rows))
    assert len(shown) == 4 and "negative" in shown[0].split("red fox")[1].split("old man")[0]


@pytest.mark.parametrize(
    "more",
    [
        lambda at: {"answer": ["red fox", "old man"], "scores": [0.9, 0.1]},
        lambda at: {"answer": "red fox", "rating": at % 2},
        lambda at: {"passage": "red fox", "clicked": at % 2},
    ],
)
def test_a_column_that_may_say_which_passages_are_wrong_is_asked_about(more):
    rows = [{"query": text} | more(at) for at, text in enumerate(sentences(6))]
    with pytest.raises(InputError, match="--score-column"):
        passages(tiny.write_rows("rows.jsonl", rows))


def test_a_list_as_numpy_prints_it_keeps_its_items():
    cells = {"tokens": "['Yes, twice' 'No' \"it's\"]", "tags": "['B-x' 'O'\n 'O']"}
    data = write_csv("data.csv", [cells, {"tokens": "['a' 'b']", "tags": "['O' 'O']"}])
    valid = written("tag", "valid.jsonl", ["old man"])
    assert labelled.read("tag", data, valid=valid)[0] == ("Yes, twice No it's", "B-x O O")


def test_a_string_in_json_is_always_a_string():
    data = tiny.write_rows("rows.jsonl", [{"query": text, "answer": "[4, 5]"} for text in sentences(3)])
    assert len(shown := passages(data)) == 3 and "[4, 5]" in shown[0]
    reply = '[{"from": "Oslo"}]'
    rows = [{"prompt": text, "chosen": reply, "rejected": "no"} for text in sentences(3)]
    assert reply in tiny.shown("prefer", data=tiny.write_rows("pairs.jsonl", rows), valid_size=1)[0]


def scored_choices(cli, rows):
    folders.write("gpt2", "ForCausalLM", hidden_size=16)
    status, output, errors = cli("evaluate", "model", "--choices", write_csv("questions.csv", rows), "--json")
    return errors if status else tiny.lines(Path(json.loads(output)["folder"], "predictions/test.jsonl"))


@pytest.mark.parametrize("names", [[f"option{n}" for n in range(1, 13)], ["a", "B", "c", "D"]])
def test_a_key_points_at_the_choice_in_its_place(names, cli):
    row = {"question": "Which?"} | dict(zip(names, tiny.WORDS, strict=False)) | {"answer": "B"}
    assert scored_choices(cli, [row])[0]["references"] == [tiny.WORDS[1]]


@pytest.mark.parametrize("column", ["passage", "article"])
def test_the_passage_of_a_question_is_not_dropped(column, cli):
    row = {column: "The fox is red.", "question": "Which?", "a": "red", "b": "blue", "answer": "A"}
    assert "--choices-prompt" in scored_choices(cli, [row])


def test_a_run_is_steered_by_the_validation_questions_of_a_folder():
    for split, answer in (("valid", 0), ("test", 1)):
        row = {"question": "Which?", "choices": ["red", "red " * 9], "answer": "AB"[answer]}
        tiny.write_rows(f"questions/{split}.jsonl", [row])
    found, expected = (
        tiny.build(choices=name, best_metric="choices_accuracy").fit()["valid"]["choices_accuracy"]
        for name in ("questions", "questions/valid.jsonl")
    )
    assert found == expected


@pytest.mark.parametrize("write", [tiny.write_rows, write_csv])
def test_numbers_are_numbers_in_a_template(write):
    rows = [{"a": 1, "b": at, "flag": at % 2, "zip": "007", "price": 1.5} for at in range(2, 6)]
    template = "{{ a + b }} {% if flag %}on{% else %}off{% endif %} {{ zip }} {{ price * 2 }}"
    data = write("rows.csv" if write is write_csv else "rows.jsonl", rows)
    valid = tiny.write_rows("valid.jsonl", [rows[0] | {"b": 50}])
    shown = tiny.shown("seq2seq", data=data, valid=valid, source=template, target="{{ b }}")
    assert shown[0].startswith("3 off 007 3.0") and shown[1].startswith("4 on 007")


def with_labels(*labels):
    return [{"text": text, "label": labels[at % len(labels)]} for at, text in enumerate(sentences(60))]


def test_labels_that_differ_in_case_alone_are_one_class():
    run = labelled.build("classify", with_labels("spam", "spam", "Spam", "ham"))
    assert run.config.label_names == ("ham", "spam")


def test_a_label_that_may_mean_no_label_is_asked_about():
    with pytest.raises(InputError, match="line 3: the label is 'N/A'"):
        labelled.build("classify", with_labels("spam", "ham", "N/A"))
    assert "N/A" in labelled.build("classify", with_labels("a", "N/A"), problem="single").config.label_names


def test_naming_columns_without_data_is_refused(cli):
    status, _, errors = cli(*tiny.flags("classify", data=None, source="text", target="label"))
    assert status == 2 and "--data" in errors and not Path("runs").exists()


def test_a_run_on_the_sample_says_so_in_its_folder_and_its_last_lines(cli):
    status, output, _ = cli(*tiny.flags("wikitext", data="sample", max_steps=1, eval_limit=2))
    (folder,) = Path("runs").iterdir()
    assert status == 0 and "sample" in folder.name and "built-in sample" in output.rpartition("Status")[2]


def test_rows_that_nobody_may_have_annotated_are_asked_about():
    spans = [[[0, 3, "x"]]] * 10 + [[]] * 30
    rows = [{"text": f"fox {text}", "label": own} for text, own in zip(sentences(40), spans, strict=True)]
    with pytest.raises(InputError, match="annotated"):
        labelled.build("tag", rows, valid_size=4)
    labelled.build("tag", rows, valid_size=4, target="label")


def test_a_file_that_is_named_like_a_test_split_is_not_trained_on_unasked():
    Path("data").mkdir()
    for seed, name in enumerate(("news.txt", "books.txt", "final_test.txt")):
        Path("data", name).write_text("\n".join(sentences(50, seed)))
    with pytest.raises(InputError, match="final_test.txt"):
        tiny.build(data="data")


@pytest.mark.parametrize("name", ["classify", "seq2seq", "tag"])
def test_another_column_is_not_read_in_place_of_the_runs(name, cli):
    run = tiny.fit(name, data=written(name, "rows.jsonl", sentences(30)), max_steps=1)
    write_csv("new.csv", [{"id": at, "input": "red fox runs far"} for at in (1, 2)])
    status, output, errors = cli("predict", run.dir, "--input", "new.csv")
    assert status == 2 and "--source" in errors and not output


def test_a_model_of_pairs_is_not_scored_on_single_texts(cli):
    pairs = [{"premise": text, "hypothesis": "red", "label": at % 2} for at, text in enumerate(sentences(60))]
    labelled.build("classify", pairs, run_dir="run", max_steps=1).fit()
    status, _, errors = cli("evaluate", "run", "--test", tiny.write_rows("new.jsonl", with_labels(0, 1)))
    assert status == 2 and "premise" in errors


class ByRows(ignite_lm.Workload):
    def build_objective(self):
        self.labels = sorted({row["label"] for row in self.rows["train"]})
        return Constant(folders.write("bert", "", name="scratch", hidden_size=8))

    def build_datasets(self):
        return {split: [{"input_ids": [5]} for _ in rows] for split, rows in self.rows.items()}


class Constant(ignite_lm.Objective):
    def forward(self, inputs):
        return {"loss": self.model(inputs["input_ids"])[0].square().sum()}


def test_a_model_is_not_built_from_rows_that_have_changed():
    data = tiny.write_rows("rows.jsonl", with_labels("a", "b"))
    ignite_lm.build(ByRows, data=data, tokenizer="train", vocab_size=300, run_dir="run").fit()
    tiny.write_rows(data, with_labels("b", "c"))
    with pytest.raises(InputError, match="has changed"):
        ignite_lm.load("run", ByRows)
