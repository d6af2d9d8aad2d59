"""A workload's data sets. A mixture's sources are each read as if alone, and their examples then joined."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ignite_lm.config.amounts import data_weights
from ignite_lm.config.schema import Config
from ignite_lm.data.batches import Example
from ignite_lm.data.files.columns import Account, summed
from ignite_lm.data.loaders import Dataset
from ignite_lm.data.mixture import Mixture
from ignite_lm.data.source import Source
from ignite_lm.engine.metrics.ranking import Retriever
from ignite_lm.errors import InputError
from ignite_lm.running.using.trained import load
from ignite_lm.workloads.base import Prepared, Workload


class Data(NamedTuple):
    datasets: dict[str, Dataset]
    accounts: dict[str, Account]


def dataset(workload: Workload, examples: Sequence[Example]) -> Dataset:
    return Dataset(examples, workload.codec.pad_id, workload.corrupt)


def _prepared(workload: Workload, source: Source) -> Prepared:
    found = workload.prepare_source(source)
    trains = source.config.trains and "train" in source.splits.files
    for split in ("train", "valid") if trains else found.examples:
        if not len(found.examples.get(split, ())):
            raise InputError(f"The {split} split has no examples. Name some with --{split}.")
    if any(len(own) and "input_ids" not in own[0] for own in found.examples.values()):
        raise InputError("An example from build_datasets() is a dict with `input_ids`. Add them.")
    return found


def _joined(each: Mapping[str, Prepared], config: Config) -> Prepared:
    examples, accounts = {}, {}
    for split in dict.fromkeys(split for own in each.values() for split in own.examples):
        parts = {name: own.examples[split] for name, own in each.items() if split in own.examples}
        counted = [own.accounts[split] for own in each.values() if own.accounts.get(split)]
        if getattr(config, split, None):  # --valid or --test, which every source has been given
            examples[split], accounts[split] = next(iter(parts.values())), summed(counted[:1])
        elif len(set(map(id, parts.values()))) < len(parts):
            raise InputError(
                "build_datasets() gives the same examples for each source. Make them there, from `rows`."
            )
        else:
            weights = (
                data_weights(config.data_weights, config.data)
                if split == "train" and len(parts) == len(each)
                else None
            )
            examples[split], accounts[split] = Mixture(parts, weights), summed(counted)
    return Prepared(examples, accounts)


def build_datasets(workload: Workload, source: Source) -> Data:
    def open_retriever(name: str) -> Retriever:
        own = workload.config
        return load(name, None, own.device, own.precision, cache_dir=own.cache_dir).retriever

    workload.open_retriever = open_retriever
    each = {name: _prepared(workload, part) for name, part in source.parts.items()}
    examples, accounts = _joined(each, source.config) if each else _prepared(workload, source)
    order = sorted(examples, key=lambda split: split == "test")
    return Data({split: dataset(workload, examples[split]) for split in order}, accounts)
