"""A run's tokenizer: its saved one, the named one, the model's own, or one trained on the data."""

from pathlib import Path
from typing import Any

from ignite_lm.config.option import Trait, values_of
from ignite_lm.config.schema import Config
from ignite_lm.data.files.records import Reading
from ignite_lm.data.source import Source
from ignite_lm.data.tokenization.codec import Codec, codec_of
from ignite_lm.data.tokenization.tokenizer import add_tokens, load_tokenizer, train_tokenizer
from ignite_lm.errors import InputError
from ignite_lm.models import loading
from ignite_lm.running.resume import origins
from ignite_lm.store.folder import RunFolder
from ignite_lm.workloads.base import Workload


def _trained(workload_class: type[Workload], config: Config, source: Source) -> Any:
    splits, size, lm_type = source.splits, config.vocab_size or 8192, workload_class.lm_type_for(config)
    if "train" not in splits.files:
        raise InputError("There is no training split to train a tokenizer on. Name one with --tokenizer.")

    def train(folder: Path) -> None:
        train_tokenizer(workload_class.tokenizer_texts(source), size, lm_type).save_pretrained(folder)

    reading = (values_of(config, Trait.READING | Trait.SPLITTING), Reading.of(config))
    key = (
        workload_class.name,
        splits.contents("train", source.cache),
        list(splits.files),
        reading,
        size,
        lm_type,
    )
    return load_tokenizer(str(source.cache.entry("tokenizers", key, train)))


def _new(workload_class: type[Workload], config: Config, source: Source) -> Any:
    name = config.tokenizer or (config.model and loading.locate(config.model))
    if not name and config.weights:
        raise InputError(
            "--weights comes with no tokenizer. Name the one it was trained with in --tokenizer."
        )
    if name and name != "train":
        tokenizer = load_tokenizer(name, "--tokenizer" if config.tokenizer else "--model")
    else:
        tokenizer = _trained(workload_class, config, source)
    workload_class.complete_tokenizer(tokenizer, config)
    add_tokens(tokenizer, config.add_token)
    return tokenizer


def find_codec(
    workload_class: type[Workload], config: Config, source: Source, folder: RunFolder | None
) -> Codec:
    tokenizer = folder and origins.saved_tokenizer(folder)
    tokenizer = _new(workload_class, config, source) if tokenizer is None else tokenizer
    workload_class.configure_tokenizer(tokenizer, config)
    return codec_of(tokenizer)
