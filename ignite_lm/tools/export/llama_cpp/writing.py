"""model.gguf and its Modelfile."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ignite_lm import console
from ignite_lm.config.option import flag
from ignite_lm.errors import InputError
from ignite_lm.models.decoding.settings import Decoding, listed
from ignite_lm.models.loading import lm_type_of
from ignite_lm.running.model_folder import write_schema
from ignite_lm.store.exports import SCHEMA
from ignite_lm.tools.export.llama_cpp import chat, families, vocabulary
from ignite_lm.tools.export.subject import Subject

FILE = "model.gguf"
_BLOCK = 32  # values that are quantized together
_ROWS_AT_ONCE = 1024
# llama.cpp knows these by name.
_ENDS = (
    "<|end|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|return|>",
    "<|call|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<EOT>",
    "</s>",
    "<eos>",
)
# As llama.cpp needs them.
_KEPT_IN_F32 = (
    "position_embd.weight",
    "token_types.weight",
    "shortconv.conv.weight",
)


class Plan:
    """All that can be refused is, before anything is written."""

    def __init__(self, subject: Subject, quantize: str | None) -> None:
        model, workload = subject.model, subject.workload
        modules = workload.objective.sentence_modules
        self._pooling = modules and workload.config.pooling
        if modules and (modules.dense or modules.lowers or modules.unpooled):
            raise InputError(
                "llama.cpp would lack this model's Dense layer, its lower case, or its pooling without the "
                "prompt. Use --format onnx."
            )
        if self._pooling and lm_type_of(model.config) != "masked":
            raise InputError("Of embedding models, only encoders can be written as GGUF. Use --format onnx.")
        self._subject, self._quantize, self.converted = subject, quantize, families.convert(model)
        self._shapes = {name: tuple(tensor.shape) for name, tensor in self.converted.tensors()}
        if quantize and (width := model.config.hidden_size) % _BLOCK:
            raise InputError(
                f"--quantize {quantize} needs a width that is a multiple of {_BLOCK}, and this model has "
                f"{width}. Drop it."
            )
        self.vocabulary = vocabulary.describe(
            workload.codec, self._shapes["token_embd.weight"][0], subject.texts
        )
        prompts = {name: getattr(workload.config, f"{name}_prompt", "") for name in ("query", "passage")}
        self._prompts = {name: text for name, text in prompts.items() if text}
        self.system = getattr(workload.config, "system", None)
        own = None if self.converted.is_encoder else workload.chat_format(chat.literal)
        self.template = own and chat.with_system(own, self.system)
        self._decoding = None if self.converted.is_encoder else model.generation_config

    def _stops(self) -> list[int]:
        return listed(self._decoding and self._decoding.eos_token_id)

    def _settings(self) -> dict[str, Any]:
        import gguf

        settings = (
            self.converted.settings
            | self.vocabulary.settings
            | {"quantization_version": gguf.GGML_QUANT_VERSION}
        )
        settings["file_type"] = gguf.LlamaFileType[f"MOSTLY_{(self._quantize or 'f16').upper()}"]
        if not self._decoding:
            return settings | {
                "causal_attention": False,
                "pooling_type": gguf.PoolingType[(self._pooling or "mean").upper()],
            }
        settings |= dict(zip(("eos_token_id", "eot_token_id", "eom_token_id"), self._stops(), strict=False))
        settings |= {
            "sampling_temp": 0.0,
            "sampling_penalty_repeat": float(self._decoding.repetition_penalty or 1),
        }
        # A model's own template writes its start token, if it wants one.
        if (
            self.template
            and self._subject.workload.tokenizer.chat_template
            == self._subject.workload.chat_format(chat.literal)
        ):
            settings["add_bos_token"] = False
        return (
            settings | {"add_eos_token": False} | ({"chat_template": self.template} if self.template else {})
        )

    def _type(self, name: str) -> Any:
        from gguf import GGMLQuantizationType

        shape, kind = self._shapes[name], self._quantize or "f16"
        if len(shape) == 1 or name.endswith(_KEPT_IN_F32):
            kind = "f32"
        elif shape[-1] % _BLOCK:
            kind = "f16"
        elif kind == "q4_0" and not name.startswith("blk."):  # in a small model, the embeddings bear it worst
            kind = "q8_0"
        return GGMLQuantizationType[kind.upper()]

    def _encoded(self, name: str, tensor: Tensor) -> np.ndarray:
        import gguf

        kind = self._type(name)
        if not tensor.isfinite().all() or (
            kind.name == "F16" and tensor.abs().max() > np.finfo(np.float16).max
        ):
            raise InputError(f"{name} has values that f16 cannot hold. Has the run diverged?")
        parts = tensor.split(_ROWS_AT_ONCE) if tensor.ndim > 1 else [tensor]
        return np.concatenate([gguf.quantize(part.float().contiguous().numpy(), kind) for part in parts])

    def write(self, folder: Path) -> None:
        import gguf

        writer = gguf.GGUFWriter(folder / FILE, self.converted.architecture)
        for key, value in self._settings().items():
            getattr(writer, f"add_{key}")(value)
        if self._pooling:
            writer.add_uint32("ignite_lm.max_length", self._subject.workload.max_length)
        for name, prompt in self._prompts.items():
            writer.add_string(f"ignite_lm.prompt.{name}", prompt)
        for key, shape in self._shapes.items():
            size = int(np.prod(gguf.quant_shape_to_byte_shape(shape, self._type(key))))
            writer.add_tensor_info(key, shape, np.dtype(np.float32), size, self._type(key))
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for key, tensor in self.converted.tensors():
                writer.write_tensor_data(self._encoded(key, tensor))
        finally:
            writer.close()
        workload = self._subject.workload
        write_schema(workload, folder)
        if text := chat.modelfile(self.template, workload.tokenizer, self.system, self._parameters()):
            (folder / "Modelfile").write_text(text, encoding="utf-8", newline="\n")
        else:
            console.remark(
                "There is no Modelfile, since the chat template cannot be turned into one for Ollama."
            )
        self._say_what_differs()

    def _parameters(self) -> list[tuple[str, Any]]:
        workload = self._subject.workload
        # Texts are cut there.
        length = max(workload.max_length, 4096) if self._decoding else workload.max_length
        found: list[tuple[str, Any]] = [("num_ctx", min(self.converted.settings["context_length"], length))]
        if self._decoding:
            found += [("temperature", 0), ("repeat_penalty", self._decoding.repetition_penalty or 1)]
            found += [("stop", token) for token in workload.tokenizer.convert_ids_to_tokens(self._stops())]
            found += [] if self.template else [("num_predict", self._decoding.max_new_tokens or 64)]
        return found

    def _say_what_differs(self) -> None:
        if self.vocabulary.differing:
            console.remark(
                f"This run's tokenizer splits text by a pattern that llama.cpp lacks. With the nearest one, "
                f"{self.vocabulary.differing:.1%} of the {self._subject.checked_on} get other tokens."
            )
        if self._pooling:
            console.remark(f"Cut texts at {self._subject.workload.max_length} tokens, as the run did.")
            for name, prompt in self._prompts.items():
                console.remark(f"llama.cpp and Ollama add no prompt, so put {prompt!r} before each {name}.")
            return
        if not self._decoding:
            console.remark(
                "The file has the encoder without its head. "
                "llama.cpp gives the mean of its outputs as an embedding."
            )
            return
        if self._subject.workload.output_schema(Decoding()):
            console.remark(
                f"To hold outputs to the run's schema, send {SCHEMA} as each request's json_schema."
            )
        added = self._subject.workload.tokenizer.added_tokens_decoder.items()
        if ends := [
            t.content for id_, t in added if t.content in _ENDS and not t.special and id_ not in self._stops()
        ]:
            console.remark(
                f"llama.cpp ends a reply at {console.some(ends)}, whatever the file says, and `generate` "
                "does not."
            )
        lacking = {"beam_size": (self._decoding.num_beams or 1) - 1} | {
            name: getattr(self._decoding, name) for name in ("no_repeat_ngram_size", "min_new_tokens")
        }
        if given := [flag(name) for name, value in lacking.items() if value]:
            console.remark(
                f"llama.cpp has no {console.some(given)}, so its text will differ from `generate`'s."
            )
