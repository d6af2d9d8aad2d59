import pytest

from ignite_lm.data.loaders import Dataset, EvaluationLoader, TrainingLoader


def numbered(size):
    return Dataset([{"input_ids": [n] * (1 + n % 3)} for n in range(size)], 0, lambda example, rng: example)


def test_each_epoch_has_its_own_order_on_any_number_of_ranks():
    def order(epoch, ranks):
        loaders = [TrainingLoader(numbered(20), 6, 0, rank, ranks) for rank in range(ranks)]
        for loader in loaders:
            loader.seek(epoch, 0)
        shares = zip(*loaders, strict=True)
        return [sorted(i for b in share if not b["filler"] for i in b["index"].tolist()) for share in shares]

    assert sorted(sum(order(1, 2), [])) == sorted(sum(order(2, 2), [])) == list(range(20))
    assert order(1, 2) != order(2, 2)
    assert order(2, 1) == order(2, 2) == order(2, 3)


@pytest.mark.parametrize(("size", "ranks"), [(5, 2), (1, 2), (7, 3)])
def test_evaluation_gives_each_example_to_one_rank(size, ranks):
    batches = [batch for rank in range(ranks) for batch in EvaluationLoader(numbered(size), 2, rank, ranks)]
    assert sorted(index for batch in batches for index in batch["index"].tolist()) == list(range(size))
