"""A classifier, tagger, embedding model or encoder as model.onnx, with all that using it needs."""

import contextlib
import copy
import logging
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, normalizers
from torch import Tensor, nn
from torch.nn import functional

from ignite_lm.data.batches import Batch, collate
from ignite_lm.data.tokenization.codec import keep_pairs_apart
from ignite_lm.engine.objectives.base import Objective
from ignite_lm.engine.objectives.pooling import pooled
from ignite_lm.errors import InputError, RunError, first_line
from ignite_lm.models.loading import lm_type_of
from ignite_lm.tools.export.subject import Subject

FILE = "model.onnx"
_LARGEST_FILE = 1.9e9  # bytes; protobuf's limit is 2 GB


class Outputs(nn.Module):
    """One tensor out: a classifier's logits, a text's vector, or an encoder's last hidden state."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        model = objective.model
        self.modules_after = objective.sentence_modules
        has_head = "Classification" in type(model).__name__
        self.model, self.name = (model, "logits") if has_head else (model.base_model, "last_hidden_state")
        self.output = "sentence_embedding" if self.modules_after else self.name
        self.inputs = ["input_ids", "attention_mask"] + ["token_type_ids"] * (
            getattr(model.config, "type_vocab_size", 0) > 1
        )
        self.dense = objective.get_submodule("dense") if self.modules_after else nn.Identity()
        self.inputs += ["prompt_length"] * bool(self.modules_after and not self.modules_after.pools_prompts)
        self._more = {"use_cache": False} if lm_type_of(model.config) != "masked" else {}

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        token_type_ids: Tensor | None = None,
        prompt_length: Tensor | None = None,
    ) -> Tensor:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        found = self.model(input_ids=input_ids, attention_mask=attention_mask, **types, **self._more)[
            self.name
        ]
        if not self.modules_after:
            return found
        if prompt_length is not None:
            attention_mask = attention_mask * (attention_mask.cumsum(1) > prompt_length[:, None])
        vectors = self.dense(pooled(found, attention_mask, self.modules_after.pooling))
        return functional.normalize(vectors) if self.modules_after.normalizes else vectors

    def feed(self, batch: Batch) -> dict[str, Tensor]:
        zeros = torch.zeros_like(batch["input_ids"])
        given = {"token_type_ids": zeros, "prompt_length": zeros.sum(1)} | batch
        return {name: given[name] for name in self.inputs}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter and the quantizer advise on what is ours to choose."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


class Plan:
    """All that can be refused is, before anything is written."""

    def __init__(self, subject: Subject, quantize: str | None) -> None:
        self._subject = subject
        self._quantize = quantize
        self._workload = subject.workload
        model = subject.model
        self.outputs = Outputs(subject.workload.objective).eval()
        if self.outputs.output == "last_hidden_state" and lm_type_of(model.config) != "masked":
            raise InputError(
                "The ONNX export is for classifiers, taggers, embeddings and encoders, and this "
                f"{model.config.model_type} "
                "model generates text. Use --format gguf for a decoder, or serve it with transformers."
            )
        if getattr(model.config, "attention_type", None) == "block_sparse":
            raise InputError(
                f"A {model.config.model_type} model changes its attention with the length of its input, "
                "which one ONNX graph cannot do. Serve it with transformers."
            )
        if not hasattr(self._workload.tokenizer, "backend_tokenizer"):
            raise InputError(
                f"{type(self._workload.tokenizer).__name__} is written in Python, so the tokenizers library "
                "cannot run it. Serve the model with transformers."
            )

    def _export(self, file: Path) -> None:
        rows = [{"input_ids": [5] * length} for length in (min(7, self._workload.max_length), 2, 3)]
        feed = self.outputs.feed(collate(rows, self._workload.codec.pad_id))
        shapes = {name: dict(enumerate(("batch", "length")[: feed[name].ndim])) for name in feed}
        try:
            program: Any = torch.onnx.export(
                self.outputs,
                (),
                kwargs=feed,
                output_names=[self.outputs.output],
                dynamic_shapes=shapes,
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise RunError(
                f"torch cannot export this {self._subject.model.config.model_type} model to ONNX: "
                f"{first_line(error.__cause__ or error)}. Serve it with transformers."
            ) from None
        # Its notes on each node hold paths of this machine.
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()
        program.save(file, external_data=self._is_large)

    @property
    def _is_large(self) -> bool:
        return sum(param.nbytes for param in self.outputs.parameters()) > _LARGEST_FILE

    def _tokenizer(self) -> Tokenizer:
        """It cuts and pads as the run did."""
        workload, codec = self._workload, self._workload.codec
        tokenizer = Tokenizer.from_str(workload.tokenizer.backend_tokenizer.to_str())
        name = workload.tokenizer.convert_ids_to_tokens
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if self.outputs.modules_after and self.outputs.modules_after.lowers:
            steps = filter(None, (normalizers.Lowercase(), tokenizer.normalizer))
            tokenizer.normalizer = normalizers.Sequence(list(steps))
        keep_pairs_apart(workload.tokenizer, tokenizer)
        tokenizer.enable_truncation(workload.max_length)
        tokenizer.enable_padding(pad_id=codec.pad_id, pad_token=name(codec.pad_id))
        return tokenizer

    def write(self, folder: Path) -> None:
        with _quiet(), tempfile.TemporaryDirectory(dir=folder) as scratch:
            self._export(whole := (Path(scratch) if self._quantize else folder) / FILE)
            if self._quantize:
                import onnx
                from onnxruntime.quantization import quantize_dynamic

                model = onnx.load(whole)
                # The quantizer transposes weights, and would trip on their old shapes.
                del model.graph.value_info[:]
                # With seven bits, the sums cannot overflow on processors that lack VNNI.
                quantize_dynamic(
                    model,
                    folder / FILE,
                    per_channel=True,
                    reduce_range=True,
                    use_external_data_format=self._is_large,
                )
        # With no tokenizer_config.json, AutoTokenizer takes its family's defaults, such as lower case.
        stock = copy.deepcopy(self._workload.tokenizer)
        stock.model_max_length = self._workload.max_length
        stock.save_pretrained(folder)
        self._tokenizer().save(str(folder / "tokenizer.json"))
        config = copy.deepcopy(self._subject.model.config)
        config.name_or_path = ""
        if modules := self.outputs.modules_after:
            config.update(
                {"prompts": modules.prompts}
                | ({"prompt_lengths": modules.unpooled} if modules.unpooled else {})
            )
        config.save_pretrained(folder)
