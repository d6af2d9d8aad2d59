"""A model gives each text a vector, so that texts which belong together have a high cosine."""

from collections.abc import Iterator, Mapping, Sequence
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
from ignite_lm.data.batches import Example, to_device
from ignite_lm.data.files.columns import Account, Input
from ignite_lm.data.files.tables import normal
from ignite_lm.data.rows import read_splits
from ignite_lm.data.search.examples import EvaluatedExamples, TrainingExamples
from ignite_lm.data.search.layouts import PASSAGES, Passages
from ignite_lm.data.source import Source
from ignite_lm.engine.metrics.embeddings import EmbeddingScores
from ignite_lm.engine.metrics.whole_split import whole_split_scores
from ignite_lm.engine.objectives.contrastive import Contrastive
from ignite_lm.errors import InputError
from ignite_lm.models import adapting, embedder, sentence_modules
from ignite_lm.models.decoding.settings import Decoding
from ignite_lm.workloads.queries import Query, Searcher, Wanted
from ignite_lm.workloads.retrieving import Retrieving

_QUERY, _NO_PROMPT = "query", "none"  # names of prompts


class Embed(EmbedRecipe, Retrieving[EmbedConfig]):
    objective: Contrastive

    @classmethod
    def settings_from_data(cls, config: EmbedConfig, source: Source) -> Values:
        """And from the model's sentence-transformers files, at a run's first start."""
        if config.modules:
            return {}
        found = embedder.settings(config)
        if config.trains:
            found |= cls._first_settings(config, source)
            accounts = (part.read(read_splits, PASSAGES).accounts for part in source.each)
            if (
                config.batch_size == 1
                and not config.mine_negatives
                and not any({"negatives", "matches"} & own["train"]["columns"].keys() for own in accounts)
            ):
                raise InputError(
                    "A pair is compared with the others of its batch, so raise --batch-size above 1."
                )
        return found

    @cached_property
    def _prompts(self) -> dict[str, str]:
        return self.objective.sentence_modules.prompts

    def build_objective(self) -> Contrastive:
        config, dtype = self.config, adapting.base_dtype(self.config, self.in_bf16)
        model, modules = embedder.load(config, self.tokenizer, dtype)
        length = modules.max_length or config.max_length
        prompted = {name: self._ids("", text, modules)[0] for name, text in modules.prompts.items() if text}
        if any(len(ids) >= length for ids in prompted.values()):
            raise InputError(f"A prompt leaves no room for a text in --max-length {length}. Raise that.")
        if not modules.pools_prompts:
            ending = bool(self.codec.suffix)
            modules = modules._replace(unpooled={name: len(ids) - ending for name, ids in prompted.items()})
        objective = Contrastive(model, modules, length, config.smaller_sizes, config.similarity_scale)
        if modules.dense and config.model and not config.random_init:
            sentence_modules.load_dense(objective.dense, config.model)
        if max(objective.sizes) > objective.width:
            raise InputError(f"--matryoshka-dims: this model's vectors have only {objective.width} values.")
        return objective

    def _ids(
        self, text: str, prompt: str, modules: sentence_modules.Modules | None = None
    ) -> tuple[list[int], bool]:
        modules = modules or self.objective.sentence_modules
        codec, length = self.codec, modules.max_length or self.max_length
        text = text[: codec.most_characters(length)]
        if modules.lowers:
            prompt, text = prompt.lower(), text.lower()
        ids = codec.encode_markup(prompt + codec.escape(text)).ids
        kept = codec.with_special_tokens(ids, length)
        return kept or [codec.pad_id], len(kept) < len(codec.prefix + ids + codec.suffix)

    def encode(self, text: str) -> list[int]:
        return self._ids(text, "")[0]

    def _examples(self, split: str, rows: Sequence[Passages], key: Any) -> tuple[Sequence[Example], int]:
        prompts, modules = (self._prompts["passage"], self._prompts["query"]), self.objective.sentence_modules
        found = (TrainingExamples if split == "train" else EvaluatedExamples)(
            rows,
            lambda text, is_query: self._ids(text, prompts[is_query]),
            (key, self.name, self.codec.identity, self.max_length, prompts, modules.lowers),
            self.data_source.cache,
            self.codec.threadsafe,
        )
        return found, found.counts["cut"]

    def opening_lines(self, accounts: Mapping[str, Account]) -> dict[str, str]:
        modules, (width, *smaller) = self.objective.sentence_modules, self.objective.sizes
        sizes = f"{width} values" + f" (Matryoshka: {console.some(smaller, 12)})" * bool(smaller)
        prompts = (
            f"; {name} prompt {text!r}" for name in ("query", "passage") if (text := self._prompts[name])
        )
        unit = ", normalised" * modules.normalizes
        return {
            "Vectors": f"{sizes}, {modules.pooling} pooling{unit}{''.join(prompts)}"
        } | self._search_line()

    def build_metrics(self) -> dict[str, Metric]:
        scorer = EmbeddingScores(self.objective)
        return whole_split_scores(scorer, scorer.names())

    # Using the trained model.

    @classmethod
    def generates_nothing(cls) -> str:
        return "An embed run gives vectors, and generates no text. Use `predict`."

    def file_queries(self, given: Input) -> Iterator[Query]:
        """The column that the run read as its queries gets their prompt."""
        own = [normal(" + ".join(names)) for names in self.source_columns]
        are_queries = own and given.has_columns(self.source_columns) and normal(given.source or own[0]) in own
        for query in super().file_queries(given):
            yield query._replace(content=_QUERY) if are_queries else query

    def _prompt_name(self, query: Query, name: str | None) -> str:
        name = name or (_QUERY if query.content == _QUERY else self.objective.sentence_modules.default_prompt)
        if name is None and self._prompts["query"] != self._prompts["passage"]:
            raise InputError(
                "The model has one prompt for queries and another for passages. Say which these texts are "
                f"with --prompt-name query or passage, or use no prompt with --prompt-name {_NO_PROMPT}."
            )
        return name or _QUERY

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
        texts = [(query.text, self._prompt_name(query, wanted.prompt_name)) for query in queries]
        vectors = self._vectors(texts)[:, : wanted.dims]
        normalizes = self.objective.sentence_modules.normalizes
        return [
            {"prediction": own} for own in (functional.normalize(vectors) if normalizes else vectors).tolist()
        ]

    def _vectors(self, prompted: Sequence[tuple[str, str]]) -> Tensor:
        """Of texts with their prompts' names."""
        ids = [self._ids(text, self._prompts.get(name, ""))[0] for text, name in prompted]
        unpooled = self.objective.sentence_modules.unpooled
        inputs = self.objective.rows(ids, [unpooled.get(name, 0) for _, name in prompted])
        return self.objective.vectors(to_device(inputs, self.objective.model.device))

    def searcher(self) -> Searcher:
        def fits(text: str) -> bool:
            prompt = self._prompts["passage"]
            is_short = len((prompt + text).encode()) < self.max_length // 2  # and so needs no tokenizing
            return is_short or (
                len(text) <= self.codec.most_characters(self.max_length) and not self._ids(text, prompt)[1]
            )

        def vectors(texts: Sequence[str], name: str) -> Tensor:
            return functional.normalize(self._vectors([(text, name) for text in texts]))

        return Searcher(fits, vectors, (self.codec.identity, self.objective.sentence_modules))
