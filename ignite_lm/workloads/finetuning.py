"""What the three fine-tuning workloads share: one path for paired data, and one for generation."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from ignite.metrics import Metric

from ignite_lm import console
from ignite_lm.config.resolve import SCRATCH, Values
from ignite_lm.config.schema import DECODING, FinetuningConfig
from ignite_lm.data import sampling
from ignite_lm.data.batches import Batch
from ignite_lm.data.files.columns import Account
from ignite_lm.data.paired.conversation import Conversation, by_source, trimmed
from ignite_lm.data.paired.encoded import Encoded, EncodedConversations, training_examples
from ignite_lm.data.paired.formats import Format
from ignite_lm.data.paired.reading import PairedData, read_splits
from ignite_lm.data.paired.rows import Rows
from ignite_lm.data.tokenization.lost_text import report_lost
from ignite_lm.data.tokenization.tokenizer import typed_token
from ignite_lm.errors import InputError
from ignite_lm.metrics.generated import generation_scores
from ignite_lm.metrics.sums import token_scores
from ignite_lm.models import adapting, generation, loading
from ignite_lm.objectives.token_prediction import TokenPrediction
from ignite_lm.workloads.base import Workload

QUICK = {"batch_size": 16, "schedule": "linear", "warmup_steps": 30, "max_warmup_share": 0.1, "patience": 2}
# Newly initialised weights, a whole model's or an adapter's, need a higher learning rate.
_FROM_SCRATCH_LR = {"lr": 1e-3}
_LONGEST_TEXT = 1 << 16  # characters of a cell that a tokenizer is trained on
_TRIED = 5000  # rows that a tokenizer is tried on


class Finetuning(Workload):
    config: FinetuningConfig
    lm_type = "causal"
    limits_itself = True
    _sample = "summaries"

    @classmethod
    def defaults(cls, given: Values) -> Values:
        values = super().defaults(given) | (
            _FROM_SCRATCH_LR if "lora_rank" in given or given.get("random_init") else {}
        )
        sized = not given.keys().isdisjoint(SCRATCH)
        if "model" not in given and (sized or {"weights", "tokenizer"} <= given.keys()):
            del values["model"]
            return values | ({} if "weights" in given else _FROM_SCRATCH_LR)
        return values

    @abstractmethod
    def _format(self, prompt_length: int) -> Format: ...

    @property
    def _generates(self) -> bool:
        return True

    def build_objective(self) -> TokenPrediction:
        config = self.config
        model = loading.load_model(
            config, self.lm_type, self.tokenizer, adapting.base_dtype(config, self.in_bf16)
        )
        positions, new_tokens = loading.usable_positions(model), config.max_new_tokens
        if positions and new_tokens >= positions and "max_new_tokens" not in config.chosen:
            new_tokens = positions // 2
        decoding = {name: getattr(config, name) for name in DECODING} | {"max_new_tokens": new_tokens}
        generation.set_decoding(
            model, self.codec, generation.Decoding(**decoding), **self._generation_tokens(model)
        )
        objective = TokenPrediction(model, self.lm_type, config.max_length, balancing=config.rules > 1)
        if config.token_rows is None:
            frozen = config.rules > 1 and config.trains and (config.lora_rank or config.freeze_embeddings)
            self.config = config = dataclasses.replace(
                config, token_rows=self._new_rows(model) if frozen else ()
            )
        adapting.choose_what_trains(objective, config)
        return objective

    def _generation_tokens(self, model: Any) -> dict[str, Any]:
        """More arguments for `set_decoding`."""
        return {}

    def _new_rows(self, model: Any) -> tuple[int, ...]:
        """The tokens whose embeddings have to learn, even where the rest are frozen."""
        return tuple(self.tokenizer.convert_tokens_to_ids(list(map(typed_token, self.config.add_token))))

    def fitted_lengths(self) -> Values:
        return super().fitted_lengths() | {
            "max_new_tokens": self.objective.model.generation_config.max_new_tokens
        }

    def _format_for(self, new_tokens: int | None = None) -> Format:
        return self._format(generation.prompt_room(self.objective.model, self.max_length, new_tokens))

    @cached_property
    def _data(self) -> PairedData:
        return read_splits(self.splits, self.config)

    def _training_texts(self) -> Iterable[str]:
        rows = self._data.conversations["train"]
        return (text[:_LONGEST_TEXT] for each in rows for text in (each.source, *each.references))

    def _evaluated(self, split: str, format_: Format) -> EncodedConversations:
        rows = list(sampling.limited(by_source(self._data.conversations[split]), self.config.eval_limit))
        return EncodedConversations(rows, format_, self.cache, [each.references for each in rows])

    def _try_tokenizer(self) -> None:
        rows = sampling.limited(next(iter(self._data.conversations.values())), _TRIED)
        contexts = (turn.content for each in rows for turn in each.context)
        report_lost(contexts, self.codec.encode, self.codec, "sources")
        report_lost(
            (text for each in rows for text in each.references),
            self.codec.encode_target,
            self.codec,
            "targets",
        )

    @cached_property
    def _encoded(self) -> dict[str, Encoded]:
        format_, found = self._format_for(), {}
        self._try_tokenizer()
        for split, rows in self._data.conversations.items():
            if split == "train":
                assert isinstance(rows, Rows)
                found[split] = examples = training_examples(
                    rows, self.config.train_limit, format_, self.cache
                )
            else:
                found[split] = examples = self._evaluated(split, format_)
            if examples.too_long == examples.rows:
                raise InputError(
                    f"No target of the {split} split fits --max-length {self.max_length}. Raise it."
                )
            if examples.cut or examples.too_long:
                left_out = f" and {examples.too_long:,} targets are left out of the loss"
                console.notice(
                    f"{split}: to fit --max-length {self.max_length}, {examples.cut:,} of {examples.rows:,} "
                    f"sources are cut{left_out if examples.too_long else ''}."
                )
        return found

    def build_datasets(self) -> dict[str, Encoded]:
        return self._encoded

    def build_metrics(self) -> dict[str, Metric]:
        return (generation_scores() if self._generates else {}) | token_scores()

    def infer(self, batch: Batch) -> dict[str, Any]:
        rows = [row for row, references in enumerate(batch.get("references", [])) if references]
        generated = generation.generate(self.objective.model, [batch["prompt"][row] for row in rows])
        return {
            "generated": [
                {
                    "index": int(batch["index"][row]),
                    "source": batch["source"][row],
                    "prediction": trimmed(self.codec.decode(ids)),
                    "references": list(batch["references"][row]),
                    "at_limit": at_limit,
                }
                for row, (ids, at_limit) in zip(rows, generated, strict=True)
            ]
        }

    def scoring(self) -> dict[str, Any]:
        decoding = {name: value for name in DECODING if (value := getattr(self.config, name))}
        return super().scoring() | (decoding if self._generates else {})

    def data_accounts(self) -> dict[str, Account]:
        read = self._data.accounts
        held_out = {"columns": next(iter(read.values()))["columns"], "skipped": 0}
        return {
            split: read.get(split, held_out)
            | {
                "rows": len(self._data.conversations[split]),
                "cut": examples.cut,
                "too_long": examples.too_long,
            }
            for split, examples in self._encoded.items()
        }

    def data_as_read(self) -> Any:
        rows, format_ = self._data.conversations, self._format_for()
        examples = [format_.examples(each) for each in sampling.limited(next(iter(rows.values())), 100)]
        sample = {split: (len(own), list(sampling.limited(own, _TRIED))) for split, own in rows.items()}
        return sample, [[example | {"cut": None} for example in each] for each in examples if each]

    def facts(self) -> dict[str, dict[str, Any]]:
        return {
            split: {"shared_with_train": count} for split, count in self._data.shared_with_train().items()
        }

    def respond(self, texts: Sequence[str], decoding: generation.Decoding) -> list[str]:
        return self.generate(list(map(Conversation.asking, texts)), decoding)

    def generate(self, conversations: Sequence[Conversation], decoding: generation.Decoding) -> list[str]:
        prompts = list(map(self._format_for(decoding.max_new_tokens).prompt, conversations))
        generated = generation.generate(self.objective.model, prompts, **decoding.overrides())
        return [trimmed(self.codec.decode(ids)) for ids, _ in generated]
