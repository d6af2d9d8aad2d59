"""A model gives each text a vector, so that texts which belong together have a high cosine."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from ignite.metrics import Metric
from torch import Tensor
from torch.nn import functional

from ignite_lm import console
from ignite_lm.config.option import Values
from ignite_lm.config.recipes.finetuning import EmbedRecipe
from ignite_lm.config.schema import EmbedConfig
from ignite_lm.data import sampling
from ignite_lm.data.batches import Example, to_device
from ignite_lm.data.files.columns import Account, Input
from ignite_lm.data.files.tables import normal
from ignite_lm.data.rows import read_splits
from ignite_lm.data.search.examples import EvaluatedExamples, TrainingExamples
from ignite_lm.data.search.layouts import PASSAGES
from ignite_lm.data.source import Source
from ignite_lm.engine.metrics import retrieval
from ignite_lm.engine.metrics.embeddings import OF_PAIRS, EmbeddingScores
from ignite_lm.engine.metrics.whole_split import whole_split_scores
from ignite_lm.engine.objectives.contrastive import Contrastive
from ignite_lm.errors import InputError
from ignite_lm.models import adapting, embedder
from ignite_lm.models.decoding.settings import Decoding
from ignite_lm.workloads.base import Prepared, Workload
from ignite_lm.workloads.queries import Query, Searcher, Texts, Wanted

_QUERY, _NO_PROMPT = "query", "none"  # names of prompts


def _has_scores(source: Source) -> bool:
    """Whether the data is pairs with a similarity score."""
    kinds = {
        "score" in account["columns"]
        for part in source.each
        for account in part.read(read_splits, PASSAGES).accounts.values()
    }
    if len(kinds) > 1:
        raise InputError(
            "Some of the data is pairs with a score, and some is not. Train on one kind, and score the other "
            "with `evaluate RUN --test`."
        )
    return True in kinds


class Embed(EmbedRecipe, Workload[EmbedConfig]):
    objective: Contrastive
    best_metric = "ndcg_at_10"
    scores_by_training_data = continues_text = False
    _sample, _reader = "search", PASSAGES

    @classmethod
    def tokenizer_texts(cls, source: Source) -> Iterable[str]:
        rows = source.read(read_splits, PASSAGES).rows["train"]
        return (text for row in rows for text in (row.query, *row.texts))

    @classmethod
    def sample_texts(cls, source: Source) -> Iterable[Texts]:
        for rows in source.read(read_splits, PASSAGES).rows.values():
            for row in sampling.limited(rows, sampling.TRIED):
                yield from (Texts([text]) for text in (row.query, *row.texts))

    @classmethod
    def divide(cls, source: Source) -> None:
        source.read(read_splits, PASSAGES)

    @classmethod
    def configure_tokenizer(cls, tokenizer: Any, config: EmbedConfig) -> None:
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.pad_token or tokenizer.eos_token, "right"

    @classmethod
    def settings_from_data(cls, config: EmbedConfig, source: Source) -> Values:
        """And from the model's sentence-transformers files, at a run's first start."""
        if config.modules:
            return {}
        found = embedder.settings(config)
        if config.trains:
            has_scores, asked = _has_scores(source), config.best_metric or ""
            if asked.startswith(retrieval.SCORES if has_scores else OF_PAIRS):
                raise InputError(f"--best-metric {asked} is no score of this kind of data. Drop it.")
            accounts = (part.read(read_splits, PASSAGES).accounts for part in source.each)
            if config.batch_size == 1 and not any(
                {"negatives", "matches"} & own["train"]["columns"].keys() for own in accounts
            ):
                raise InputError(
                    "A pair is compared with the others of its batch, so raise --batch-size above 1."
                )
            found["best_metric"] = asked or ("spearman" if has_scores else cls.best_metric)
        return found

    @cached_property
    def _prompts(self) -> dict[str, str]:
        return self.objective.sentence_modules.prompts

    def build_objective(self) -> Contrastive:
        config, dtype = self.config, adapting.base_dtype(self.config, self.in_bf16)
        model, modules = embedder.load(config, self.tokenizer, dtype)
        length = modules.max_length or config.max_length
        objective = Contrastive(model, modules, length, config.smaller_sizes, config.similarity_scale)
        if max(objective.sizes) > objective.width:
            raise InputError(f"--matryoshka-dims: this model's vectors have only {objective.width} values.")
        if any(len(self._ids("", text, length)[0]) >= length for text in modules.prompts.values() if text):
            raise InputError(f"A prompt leaves no room for a text in --max-length {length}. Raise that.")
        return objective

    def _ids(self, text: str, prompt: str, length: int | None = None) -> tuple[list[int], bool]:
        codec, length = self.codec, length or self.max_length
        ids = codec.encode_markup(prompt + codec.escape(text[: codec.most_characters(length)])).ids
        kept = codec.with_special_tokens(ids, length)
        return kept or [codec.pad_id], len(kept) < len(codec.prefix + ids + codec.suffix)

    def prepare_source(self, source: Source) -> Prepared:
        data, prompts = source.read(read_splits, PASSAGES), (self._prompts["passage"], self._prompts["query"])
        key, found, accounts = (self.name, self.codec.identity, self.max_length, prompts), {}, {}
        for split, rows in data.rows.items():
            found[split] = own = (TrainingExamples if split == "train" else EvaluatedExamples)(
                rows,
                self._limit_of(split),
                lambda text, is_query: self._ids(text, prompts[is_query]),
                key,
                source.cache,
                self.codec.threadsafe,
            )
            own.check(split)
            accounts[split] = data.accounts[split] | {"cut": own.counts["cut"]}
        return Prepared(found, accounts)

    def opening_lines(self, accounts: Mapping[str, Account]) -> dict[str, str]:
        modules, (width, *smaller) = self.objective.sentence_modules, self.objective.sizes
        sizes = f"{width} values" + f" (Matryoshka: {console.some(smaller, 12)})" * bool(smaller)
        prompts = (
            f"; {name} prompt {text!r}" for name in ("query", "passage") if (text := self._prompts[name])
        )
        unit = ", normalised" * modules.normalizes
        return {"Vectors": f"{sizes}, {modules.pooling} pooling{unit}{''.join(prompts)}"}

    def shown_parts(self, example: Example) -> list[tuple[str, Example]]:
        texts = np.split(example["input_ids"], np.cumsum(example["sizes"]))[:-1]
        names = ["query", "positive", *["negative"] * len(texts)]
        if (score := example["about"].score) is not None:
            names = ["text", f"with {score:g}"]
        return [(name, {"input_ids": ids}) for name, ids in zip(names, texts, strict=False)]

    def build_metrics(self) -> dict[str, Metric]:
        scorer = EmbeddingScores(self.objective)
        return whole_split_scores(scorer, scorer.names())

    # Using the trained model.

    def takes_decoding(self) -> bool:
        return False

    @classmethod
    def generates_nothing(cls) -> str:
        return "An embed run gives vectors, and generates no text. Use `predict`."

    def file_queries(self, given: Input) -> Iterator[Query]:
        """The column that the run read as its queries gets their prompt."""
        own = [normal(" + ".join(names)) for names in self.source_columns]
        are_queries = own and given.has_columns(self.source_columns) and normal(given.source or own[0]) in own
        for query in super().file_queries(given):
            yield query._replace(content=_QUERY) if are_queries else query

    def validation_texts(self, examples: Sequence[Example]) -> Iterable[str]:
        return (text for example in examples for text in example["about"].shown["texts"])

    def _prompt(self, query: Query, name: str | None) -> str:
        name = name or (_QUERY if query.content == _QUERY else self.objective.sentence_modules.default_prompt)
        if name is None and self._prompts["query"] != self._prompts["passage"]:
            raise InputError(
                "The model has one prompt for queries and another for passages. Say which these texts are "
                f"with --prompt-name query or passage, or use no prompt with --prompt-name {_NO_PROMPT}."
            )
        return self._prompts.get(name or _QUERY, "")

    def cuts(self, query: Query, decoding: Decoding) -> bool:
        return self._ids(query.text, "")[1]

    def prediction_form(self, decoding: Decoding, wanted: Wanted) -> dict[str, Any]:
        wanted.refuse_but(self.name, "prompt_name", "dims")
        name, size = wanted.prompt_name, self.objective.width if wanted.dims is None else wanted.dims
        if decoding.top_k:
            raise InputError("--top-k is for labels or for sampling, and this model gives vectors. Drop it.")
        if not (type(size) is int and 0 < size <= self.objective.width):
            raise InputError(f"--dims is from 1 to {self.objective.width} for this model, not {size!r}.")
        if name not in (None, _NO_PROMPT, *self._prompts):
            raise InputError(
                f"The model has no --prompt-name {name}. Choose from {', '.join(self._prompts)}."
            )
        return {"prediction": [np.float32(0)] * size}

    def predict_queries(
        self, queries: Sequence[Query], decoding: Decoding, wanted: Wanted
    ) -> list[dict[str, Any]]:
        texts = [(query.text, self._prompt(query, wanted.prompt_name)) for query in queries]
        vectors = self._vectors(texts)[:, : wanted.dims]
        normalizes = self.objective.sentence_modules.normalizes
        return [
            {"prediction": own} for own in (functional.normalize(vectors) if normalizes else vectors).tolist()
        ]

    def _vectors(self, prompted: Sequence[tuple[str, str]]) -> Tensor:
        inputs = self.objective.rows([self._ids(*each)[0] for each in prompted])
        return self.objective.vectors(to_device(inputs, self.objective.model.device))

    def searcher(self) -> Searcher:
        def fits(text: str) -> bool:
            prompt = self._prompts["passage"]
            is_short = len((prompt + text).encode()) < self.max_length // 2  # and so needs no tokenizing
            return is_short or (
                len(text) <= self.codec.most_characters(self.max_length) and not self._ids(text, prompt)[1]
            )

        def vectors(texts: Sequence[str], name: str) -> Tensor:
            return functional.normalize(self._vectors([(text, self._prompts[name]) for text in texts]))

        return Searcher(fits, vectors, (self.codec.identity, self.objective.sentence_modules))
