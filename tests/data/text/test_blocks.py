from pathlib import Path

import numpy as np
import pytest

import tiny
from ignite_lm.data.batches import IGNORE
from ignite_lm.data.text.blocks import CausalWindows


class Counting:
    words = bytes = 0

    def __init__(self, size):
        self.ids = np.arange(1, size + 1)

    def __len__(self):
        return len(self.ids)

    def read(self, start, stop):
        return self.ids[start:stop]


@pytest.mark.parametrize("size", [1, 3, 8, 10])
@pytest.mark.parametrize("stride", [1, 3, 4])
def test_windows_score_every_token_once(size, stride):
    windows = list(CausalWindows(Counting(size), 0, 4, stride))
    assert [label for w in windows for label in w["labels"] if label != IGNORE] == list(range(1, size + 1))
    assert all(len(w["input_ids"]) <= 4 and (w["labels"] - w["input_ids"])[-1] == 1 for w in windows)
    assert windows[0]["input_ids"][0] == 0


@pytest.mark.parametrize("size", [3, 37, 40])
def test_each_recut_pass_scores_every_token_once_in_blocks_of_its_own(size):
    windows, firsts = CausalWindows(Counting(size), 0, 4, recut=True), set()
    for number in range(1, 20):
        labels = np.concatenate([windows.in_pass(at, 0, number)["labels"] for at in range(len(windows))])
        assert labels.tolist() == np.roll(np.arange(1, size + 1), 1 - labels[0]).tolist()
        firsts.add(labels[0] % 4)
    assert len(firsts) >= 3 and windows[0]["labels"][0] == 1  # evaluation's blocks stay as they are


def test_masking_shares():
    workload = tiny.workload("mlm", max_length=200)
    example, rng = workload.datasets["train"].examples[0], np.random.default_rng(0)
    drawn = [workload.corrupt(example, rng) for _ in range(1000)]
    ids, labels = (np.stack([draw[key] for draw in drawn]) for key in ("input_ids", "labels"))
    picked = labels != IGNORE
    assert picked[:, 1:-1].mean() == pytest.approx(0.15, abs=0.003) and not picked[:, [0, -1]].any()
    masked, kept = (ids[picked] == workload.tokenizer.mask_token_id).mean(), (ids == labels)[picked].mean()
    assert (masked, kept) == pytest.approx((0.8, 0.1), abs=0.01)
    assert (ids == example["input_ids"])[~picked].all()


@pytest.mark.parametrize(("documents", "ends"), [("file", 0), ("blank-line", 1), ("line", 2)])
def test_documents_are_parted_by_the_end_token(documents, ends):
    Path("text.txt").write_text("red fox\nblue bird\n\nold man\n")
    workload = tiny.workload(valid="text.txt", documents=documents)
    labels = workload.datasets["valid"].examples[0]["labels"]
    assert (labels == workload.tokenizer.eos_token_id).sum() == ends
