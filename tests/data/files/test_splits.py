"""Which files belong to which split."""

from pathlib import Path

import pytest

import tiny
from ignite_lm import InputError
from ignite_lm.config.schema import Config, DialogueConfig
from ignite_lm.data.files.splits import find_splits
from sample_files import write


def found(*names, **options):
    for name in names:
        write("x", f"data/{name}")
    files = find_splits(DialogueConfig(**{"data": "data"} | options), dict).files
    return {split: [path.relative_to("data").as_posix() for path in paths] for split, paths in files.items()}


@pytest.mark.parametrize(
    "expected",
    [
        {"train": ["wiki.train.tokens"], "valid": ["wiki.valid.tokens"], "test": ["wiki.test.tokens"]},
        {"train": ["Train.csv"], "valid": ["Val.csv"], "test": ["TEST.csv"]},
        {
            "train": [f"train-0000{n}-of-00002.parquet" for n in (0, 1)],
            "valid": ["validation-00000-of-00001.parquet"],
        },
        {"train": ["train/a.txt", "train/b.txt"], "valid": ["dev/a.txt"]},
        {"train": ["contest.txt", "devices.txt"]},
    ],
)
def test_splits_are_found_by_their_names(expected):
    assert found("README.md", "LICENSE", *(name for names in expected.values() for name in names)) == expected


def test_other_files_are_named_and_two_candidates_refused():
    assert found("train.json", "types.json") == {"train": ["train.json"]}
    assert find_splits(Config(data="data"), dict).left_out == ["data/types.json"]
    with pytest.raises(InputError, match="dev.json, val.json.*--valid"):
        found("dev.json", "val.json")
    assert found(valid="data/d*.json")["valid"] == ["dev.json"]


def test_a_sorted_file_gives_fair_samples():
    rows = [{"source": f"{n // 500} {n}", "target": "x"} for n in range(1000)]
    workload = tiny.workload(
        "summarize", data=tiny.write_rows("sorted.jsonl", rows), valid_size=400, eval_limit=100
    )
    labels = [example["source"][0] for example in workload.datasets["valid"].examples]
    assert len(labels) == 100 and 35 < labels.count("0") < 65


@pytest.mark.parametrize("pattern", ["news_{}.txt", "wiki.{}.tokens"])
def test_other_files_do_not_hide_the_splits(pattern):
    expected = {split: [pattern.format(split)] for split in ("train", "valid", "test")}
    others = ["vocab.txt", "a.txt", "b.txt", "c.txt", "d.json", "Makefile"]
    assert found(*others, *(names[0] for names in expected.values())) == expected


def test_no_file_is_in_two_splits():
    assert found("a.txt", "b.txt", valid="data/b.txt") == {"train": ["a.txt"], "valid": ["b.txt"]}
    assert found("valid.txt", data="data/*.txt") == {"train": ["a.txt", "b.txt"], "valid": ["valid.txt"]}


def test_runs_and_hidden_folders_are_passed_over_and_links_followed():
    write("x", "elsewhere/b.txt")
    names = ["a.txt", ".git/HEAD", "runs/x/config.json", "runs/x/.lock", "runs/x/best/training.json"]
    found(*names)
    Path("data/linked").symlink_to("../elsewhere")
    Path("data/loop").symlink_to(".")
    assert found() == found(data=None, train="data") == {"train": ["a.txt", "linked/b.txt"]}


def test_versions_are_not_shards():
    with pytest.raises(InputError, match="several candidates"):
        found("train_v1.txt", "train_v12.txt")
