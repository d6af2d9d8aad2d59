"""Each family of models as one of llama.cpp's architectures: its settings and its tensors."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from ignite_lm.errors import InputError
from ignite_lm.models.loading import usable_positions

Tensors = Iterator[tuple[str, Tensor]]
# llama.cpp has only the last, and they differ by under 1e-3.
_GELUS = (
    "gelu",
    "gelu_new",
    "gelu_pytorch_tanh",
)


class Converted(NamedTuple):
    architecture: str
    settings: dict[str, Any]  # for GGUFWriter: the name after `add_`, and the value
    tensors: Callable[[], Tensors]
    is_encoder: bool = False


def _require(config: PreTrainedConfig, advice: str = "", **allowed: tuple[Any, ...]) -> None:
    for name, values in allowed.items():
        if (value := getattr(config, name, values[0])) not in values:
            raise InputError(
                f"This {config.model_type} model has {name}={value!r}, which llama.cpp lacks. "
                + (advice or "Serve it with transformers.")
            )


def _rope_base(config: PreTrainedConfig, rope: Mapping[str, Any] | None = None) -> float:
    rope = rope or config.rope_parameters
    if (kind := rope.get("rope_type", "default")) not in (
        "default",
        "llama3" * (config.model_type == "llama"),
    ):
        raise InputError(
            f"This model has rope_type={kind!r}, which the export lacks. Serve it with transformers."
        )
    return float(rope["rope_theta"])


def _sizes(model: Any, inner: int) -> dict[str, Any]:
    config = model.config
    return {
        "context_length": usable_positions(model),
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": inner,
        "head_count": config.num_attention_heads,
    }


def _head_width(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _rotary_decoder(model: Any, inner: int, eps: float) -> dict[str, Any]:
    config, width = model.config, _head_width(model.config)
    heads = dict.fromkeys(("key_length", "value_length", "rope_dimension_count"), width)
    own = {"head_count_kv": config.num_key_value_heads, "rope_freq_base": _rope_base(config)}
    return _sizes(model, inner) | heads | own | {"layer_norm_rms_eps": eps}


def _named(model: Any, architecture: str) -> Tensors:
    """The body's tensors under the gguf package's names, and the output layer if it is not the embedding."""
    import gguf

    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, model.config.num_hidden_layers)
    for name, tensor in model.base_model.named_parameters():
        module, _, kind = name.rpartition(".")
        if not module.startswith("pooler"):
            found = names.get_name(f"{model.base_model_prefix}.{module}") or names.get_name(module)
            if not found:
                raise InputError(
                    f"llama.cpp's {architecture} has no place for {name}. Serve this model with transformers."
                )
            yield f"{found}.{kind}", tensor.detach()


def _decoder_tensors(model: Any, architecture: str) -> Tensors:
    yield from _named(model, architecture)
    if (head := model.get_output_embeddings().weight) is not model.get_input_embeddings().weight:
        yield "output.weight", head.detach()


def _is_rotated(name: str) -> bool:
    return bool(re.search(r"\.attn_[qk]\.", name))


def _halves(tensor: Tensor, config: PreTrainedConfig) -> Tensor:
    """As [heads, 2, half a head, ...]."""
    return tensor.unflatten(0, (-1, 2, _head_width(config) // 2))


def _llama(model: Any) -> Converted:
    config = model.config
    _require(config, hidden_act=("silu",))
    settings = _rotary_decoder(model, config.intermediate_size, config.rms_norm_eps)

    def tensors() -> Tensors:
        for name, tensor in _decoder_tensors(model, "llama"):
            # There, neighbours rotate together, and here the two halves of a head.
            yield name, _halves(tensor, config).transpose(1, 2).flatten(0, 2) if _is_rotated(name) else tensor
        if config.rope_parameters.get("rope_type") == "llama3":
            plain = settings["rope_freq_base"] ** -(
                torch.arange(0, _head_width(config), 2) / _head_width(config)
            )
            yield "rope_freqs.weight", plain / model.base_model.rotary_emb.inv_freq

    return Converted("llama", settings, tensors)


def _qwen(model: Any) -> Converted:
    config = model.config
    _require(config, hidden_act=("silu",), use_sliding_window=(False,), attention_bias=(False,))
    settings = _rotary_decoder(model, config.intermediate_size, config.rms_norm_eps)
    return Converted(config.model_type, settings, lambda: _decoder_tensors(model, config.model_type))


def _lfm2(model: Any) -> Converted:
    config = model.config
    _require(
        config, "--budget gave them to the runs of earlier releases. A new run has none.", conv_bias=(False,)
    )
    settings = _rotary_decoder(
        model, model.base_model.layers[0].feed_forward.w1.out_features, config.norm_eps
    )
    # A layer with no heads is a convolution.
    heads = [config.num_key_value_heads * (kind == "full_attention") for kind in config.layer_types]

    def tensors() -> Tensors:
        for name, tensor in _decoder_tensors(model, "lfm2"):
            yield name, tensor.squeeze(1) if tensor.ndim == 3 else tensor

    return Converted(
        "lfm2", settings | {"head_count_kv": heads, "shortconv_l_cache": config.conv_L_cache}, tensors
    )


def _gpt2(model: Any) -> Converted:
    config = model.config
    _require(
        config,
        activation_function=_GELUS,
        scale_attn_weights=(True,),
        scale_attn_by_inverse_layer_idx=(False,),
    )
    settings = _sizes(model, config.n_inner or 4 * config.n_embd) | {
        "layer_norm_eps": config.layer_norm_epsilon
    }

    def tensors() -> Tensors:
        for name, tensor in _decoder_tensors(model, "gpt2"):
            yield name, tensor.T if name.startswith("blk.") and tensor.ndim == 2 else tensor

    return Converted("gpt2", settings, tensors)


def _nanochat(model: Any) -> Converted:
    """llama.cpp lacks it, but it is a special case of Apertus, with plain norms and a squared ReLU."""
    config, body = model.config, model.base_model
    _require(config, hidden_act=("relu2",), final_logit_softcapping=(None,), attention_bias=(False,))
    # xIELU takes the softplus of both alphas, so these give 1 and 0.
    xielu = {
        "xielu_alpha_p": math.log(math.e - 1),
        "xielu_alpha_n": -100.0,
        "xielu_beta": 0.0,
        "xielu_eps": -1e-6,
    }
    settings = _rotary_decoder(model, config.intermediate_size, config.rms_norm_eps)
    settings |= {name: [value] * config.num_hidden_layers for name, value in xielu.items()}
    ones, head_ones = torch.ones(config.hidden_size), torch.ones(_head_width(config))

    def tensors() -> Tensors:
        yield "token_embd.weight", body.norm(body.embed_tokens.weight.detach())
        for at, layer in enumerate(body.layers):
            attention = layer.self_attn
            # It rotates the other way round, which is the same as with the halves of each head swapped.
            query, key = (
                _halves(each.weight, config).flip(1).flatten(0, 2)
                for each in (attention.q_proj, attention.k_proj)
            )
            own = {
                "attn_q": query,
                "attn_k": key,
                "attn_v": attention.v_proj.weight,
                "attn_output": attention.o_proj.weight,
            }
            own |= {"ffn_up": layer.mlp.fc1.weight, "ffn_down": layer.mlp.fc2.weight}
            own |= {"attn_norm": ones, "ffn_norm": ones, "attn_q_norm": head_ones, "attn_k_norm": head_ones}
            yield from ((f"blk.{at}.{name}.weight", tensor.detach()) for name, tensor in own.items())
        yield "output_norm.weight", ones
        yield "output.weight", model.get_output_embeddings().weight.detach()

    return Converted("apertus", settings, tensors)


_USE_ONNX = "Export it with --format onnx."


def _bert(model: Any) -> Converted:
    config, embeddings = model.config, model.base_model.embeddings
    _require(
        config,
        _USE_ONNX,
        hidden_act=_GELUS,
        activation=_GELUS,
        embedding_size=(config.hidden_size,),
        is_decoder=(False,),
    )
    settings = _sizes(model, getattr(config, "intermediate_size", None) or config.hidden_dim)
    settings |= {
        "layer_norm_eps": embeddings.LayerNorm.eps,
        "token_type_count": getattr(config, "type_vocab_size", 1),
    }

    def tensors() -> Tensors:
        for name, tensor in _named(model, "bert"):
            # RoBERTa numbers its positions from after the padding index.
            yield name, tensor[-settings["context_length"] :] if name == "position_embd.weight" else tensor
        if not hasattr(embeddings, "token_type_embeddings"):  # as DistilBERT. Ollama wants the table
            yield "token_types.weight", torch.zeros(1, config.hidden_size)

    return Converted("bert", settings, tensors, is_encoder=True)


def _modernbert(model: Any) -> Converted:
    config, kinds = model.config, list(model.config.layer_types)
    _require(
        config,
        _USE_ONNX,
        hidden_activation=_GELUS,
        attention_bias=(False,),
        mlp_bias=(False,),
        norm_bias=(False,),
    )
    every = [*kinds, "full_attention"].index("full_attention", 1)
    _require(
        config,
        _USE_ONNX,
        layer_types=(["sliding_attention" if at % every else "full_attention" for at in range(len(kinds))],),
    )
    bases = {kind: _rope_base(config, rope) for kind, rope in config.rope_parameters.items()}
    settings = _sizes(model, config.intermediate_size) | {"layer_norm_eps": config.norm_eps}
    settings |= {"sliding_window": config.local_attention, "sliding_window_pattern": every}
    settings |= {"rope_freq_base": bases["full_attention"], "rope_freq_base_swa": bases["sliding_attention"]}
    return Converted("modern-bert", settings, lambda: _named(model, "modern-bert"), is_encoder=True)


FAMILIES: dict[str, Callable[[Any], Converted]] = {
    "nanochat": _nanochat,
    "lfm2": _lfm2,
    "gpt2": _gpt2,
    "llama": _llama,
    **dict.fromkeys(("qwen2", "qwen3"), _qwen),
    **dict.fromkeys(("bert", "distilbert", "roberta", "electra"), _bert),
    "modernbert": _modernbert,
}


def convert(model: Any) -> Converted:
    if (family := model.config.model_type) not in FAMILIES:
        raise InputError(
            f"The GGUF export has no {family}, but {', '.join(FAMILIES)}. Serve this model with transformers."
        )
    if "Classification" in type(model).__name__:
        raise InputError(f"A GGUF file would lose the head of this {type(model).__name__}. {_USE_ONNX}")
    return FAMILIES[family](model)
