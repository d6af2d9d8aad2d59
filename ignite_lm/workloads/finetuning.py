"""What the three fine-tuning workloads share: one path for paired data, and one for generation."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from ignite.metrics import Metric

from ignite_lm import console
from ignite_lm.config.resolve import SCRATCH, Values
from ignite_lm.config.schema import FinetuningConfig
from ignite_lm.data import sampling
from ignite_lm.data.batches import Batch
from ignite_lm.data.paired.encoded import EncodedPairs
from ignite_lm.data.paired.formats import Format
from ignite_lm.data.paired.pairs import Context, PairedData, Turn, by_source, joined, load_pairs, one_by_one
from ignite_lm.errors import InputError
from ignite_lm.metrics.generated import generation_scores
from ignite_lm.metrics.sums import token_scores
from ignite_lm.models import adapting, generation, loading
from ignite_lm.objectives.token_prediction import TokenPrediction
from ignite_lm.workloads.base import Workload

QUICK = {"batch_size": 16, "schedule": "linear", "warmup_steps": 30, "max_warmup_share": 0.1, "patience": 2}
# Newly initialised weights, a whole model's or an adapter's, need a higher learning rate.
_FROM_SCRATCH_LR = {"lr": 1e-3}


class Finetuning(Workload):
    config: FinetuningConfig
    lm_type = "causal"
    _sample = "summaries"

    @classmethod
    def defaults(cls, given: Values) -> Values:
        values = super().defaults(given) | (_FROM_SCRATCH_LR if "lora_rank" in given else {})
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
        model = loading.load_model(config, self.lm_type, self.tokenizer)
        positions, new_tokens = loading.usable_positions(model), config.max_new_tokens
        if positions and new_tokens >= positions and "max_new_tokens" not in config.chosen:
            new_tokens = positions // 2
        generation.set_decoding(model, self.codec, config.beam_size, new_tokens)
        objective = TokenPrediction(model, self.lm_type, ragged_up_to=config.max_length)
        if config.lora_rank:
            objective.adapters.append(adapting.add_adapters(model, config.lora_rank))
            if config.add_token:  # no adapter reaches their rows
                model.get_input_embeddings().requires_grad_(True)
                model.get_output_embeddings().requires_grad_(True)
        adapting.freeze(model, config)
        return objective

    def fitted_lengths(self) -> Values:
        return super().fitted_lengths() | {
            "max_new_tokens": self.objective.model.generation_config.max_new_tokens
        }

    def _format_for(self, new_tokens: int | None = None) -> Format:
        return self._format(generation.prompt_room(self.objective.model, self.max_length, new_tokens))

    @cached_property
    def _data(self) -> PairedData:
        return load_pairs(self.splits, self.config)

    def _training_texts(self) -> Iterable[str]:
        return (
            text for pair in self._data.pairs["train"] for text in (joined(pair.context), *pair.references)
        )

    def _evaluated(self, split: str, format_: Format) -> EncodedPairs:
        pairs = sampling.limited(by_source(self._data.pairs[split]), self.config.eval_limit)
        return EncodedPairs(list(pairs), format_, self.cache, [pair.references for pair in pairs])

    @cached_property
    def _encoded(self) -> dict[str, EncodedPairs]:
        format_, found = self._format_for(), {}
        for split, pairs in self._data.pairs.items():
            if split == "train":
                kept = list(sampling.limited(one_by_one(pairs), self.config.train_limit))
                found[split] = examples = EncodedPairs(kept, format_, self.cache)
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

    def build_datasets(self) -> dict[str, EncodedPairs]:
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
                    "prediction": self.codec.decode(ids).strip(),
                    "references": list(batch["references"][row]),
                    "at_limit": at_limit,
                }
                for row, (ids, at_limit) in zip(rows, generated, strict=True)
            ]
        }

    def scoring(self) -> dict[str, Any]:
        decoding = {"beam_size": self.config.beam_size, "max_new_tokens": self.config.max_new_tokens}
        return super().scoring() | (decoding if self._generates else {})

    def facts(self) -> dict[str, dict[str, Any]]:
        data, shared = self._data, self._data.shared_with_train()
        return {
            split: {
                "columns": data.columns.get(split) or data.columns["train"],
                "cut": examples.cut,
                "too_long": examples.too_long,
                "skipped": data.skipped.get(split, 0),
                **({"shared_with_train": shared[split]} if split in shared else {}),
            }
            for split, examples in self._encoded.items()
        }

    def respond(self, texts: Sequence[str], decoding: generation.Decoding) -> list[str]:
        return self.generate([(Turn("user", text.strip()),) for text in texts], decoding)

    def generate(self, contexts: Sequence[Context], decoding: generation.Decoding) -> list[str]:
        prompts = list(map(self._format_for(decoding.max_new_tokens).prompt, contexts))
        generated = generation.generate(self.objective.model, prompts, **decoding.overrides())
        return [self.codec.decode(ids).strip() for ids, _ in generated]
