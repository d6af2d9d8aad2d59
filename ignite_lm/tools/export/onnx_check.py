"""model.onnx in onnxruntime, against the model that it came from."""

import itertools
import math
import statistics
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from ignite_lm.data import sampling
from ignite_lm.data.batches import IGNORE, Batch, collate
from ignite_lm.data.labelled.layout import Labelled
from ignite_lm.engine.metrics.embeddings import EmbeddingScores
from ignite_lm.engine.objectives.contrastive import texts_of
from ignite_lm.tools.export.for_onnxruntime import FILE, Outputs
from ignite_lm.tools.export.subject import MOST_ROWS, Subject
from ignite_lm.workloads.labelling import LabellingWorkload

_ENCODED = 32  # texts that an encoder's outputs are compared on


class Check:
    def __init__(self, subject: Subject, model: Outputs) -> None:
        self._subject, self._workload, self._model = subject, subject.workload, model

    def _rows(self) -> list[Labelled]:
        workload: Any = self._workload
        if self._subject.examples:
            valid = [
                sampling.limited(rows, MOST_ROWS)
                for split, rows in workload.labelled_rows()
                if split == "valid"
            ]
            return list(sampling.limited([row for rows in valid for row in rows], MOST_ROWS))
        return [workload.row_of_text(text) for text in self._subject.texts]

    def _check_labels(self, run: Any, tokenizer: Tokenizer) -> dict[str, Any]:
        workload: Any = self._workload
        rows = sorted(self._rows(), key=lambda row: sum(map(len, row.texts)))
        largest, waiting = 0.0, iter(rows)

        def in_onnxruntime(batch: Batch) -> Tensor:
            nonlocal largest
            found, expected = run(batch), self._model(**self._model.feed(batch))
            if found.ndim == 3:
                found, expected = (each[batch["labels"] != IGNORE] for each in (found, expected))
            largest = max(largest, float((found - expected).abs().nan_to_num(math.inf).max()))
            if workload.label_account()["problem"] == "tags":
                return found
            # Labels and scores are those that a server gets, with the export's own tokenizer.
            texts = (row.texts for row in itertools.islice(waiting, len(found)))
            encoded = tokenizer.encode_batch([own if len(own) > 1 else own[0] for own in texts])
            fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
            return run(
                {
                    name: torch.tensor([getattr(each, field) for each in encoded])
                    for name, field in fields.items()
                }
            )

        before, after = workload.guess(rows), workload.guess(rows, logits=in_onnxruntime)
        found: dict[str, Any] = {
            "equal_tokenizations": statistics.fmean(workload.has_tokens(row, tokenizer) for row in rows),
            "texts": len(rows),
            "largest_difference": largest,
        }
        if workload.label_account()["problem"] != "regression":
            found["equal_labels"] = statistics.fmean(
                one["predicted"] == other["predicted"] for one, other in zip(before, after, strict=True)
            )
        if self._subject.examples:
            (name, old), (_, new) = map(workload.main_score, (before, after))
            found["score"] = {"name": name, "before": old, "after": new}
        return found

    def _check_outputs(self, run: Any, tokenizer: Tokenizer) -> dict[str, Any]:
        texts = self._subject.texts
        rows = [{"input_ids": self._workload.encode(text)} for text in texts]
        batch = collate(list(sampling.limited(rows, _ENCODED)), self._workload.codec.pad_id)
        found, expected = run(batch), self._model(**self._model.feed(batch))
        if found.ndim == 3:
            found, expected = (each[batch["attention_mask"].bool()] for each in (found, expected))
        return {
            "equal_tokenizations": statistics.fmean(
                tokenizer.encode(text).ids == row["input_ids"] for text, row in zip(texts, rows, strict=True)
            ),
            "largest_difference": float((found - expected).abs().max()),
            "least_cosine": float(torch.cosine_similarity(found, expected).min()),
        }

    def _check_vectors(self, run: Any, tokenizer: Tokenizer) -> dict[str, Any]:
        found, examples = self._check_outputs(run, tokenizer), self._subject.examples
        if not examples:
            return found
        objective: Any = self._workload.objective
        size, described, before, after = self._workload.config.eval_batch_size, [], [], []
        numbered = [example | {"index": at} for at, example in enumerate(examples)]
        for batch in (collate(numbered[at : at + size], 0) for at in range(0, len(numbered), size)):
            described += objective.describe(batch)
            before.append(objective.vectors(objective.prepare(batch)))
            each = zip(texts_of(batch), objective.prompt_sizes_of(batch), strict=True)
            rows = [{"input_ids": ids, "prompt_length": prompt} for ids, prompt in each]
            after.append(run(collate(rows, self._workload.codec.pad_id)))
        scorer = EmbeddingScores(objective)
        old, new = (scorer(torch.cat(vectors), described) for vectors in (before, after))
        name = "spearman" if "spearman" in old else "ndcg_at_10"
        return found | (
            {"score": {"name": name, "before": old[name], "after": new[name]}} if name in old else {}
        )

    @torch.no_grad()
    def __call__(self, folder: Path) -> dict[str, Any]:
        import onnxruntime

        session = onnxruntime.InferenceSession(folder / FILE, providers=["CPUExecutionProvider"])

        def run(batch: Batch) -> Tensor:
            feed = self._model.feed(batch)
            return torch.from_numpy(
                session.run(None, {each.name: feed[each.name].numpy() for each in session.get_inputs()})[0]
            )

        check = self._check_labels if isinstance(self._workload, LabellingWorkload) else self._check_outputs
        check = self._check_vectors if self._model.modules_after else check
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        return {"runtime": f"onnxruntime {onnxruntime.__version__}"} | check(run, tokenizer)
