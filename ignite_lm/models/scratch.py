"""Stock architectures at a chosen size, newly initialised."""

import json
import math
from typing import Any

import torch
import transformers
from torch import nn

from ignite_lm.config.schema import Config
from ignite_lm.data.tokenization.codec import boundary_ids
from ignite_lm.errors import InputError
from ignite_lm.models import induction_init
from ignite_lm.models.patches.hardware import memory_bytes

ARCHS_OF = {
    "causal": ("nanochat", "lfm2", "gpt2", "llama"),
    "masked": ("modernbert", "bert", "electra"),
    "seq2seq": ("t5", "bart"),
}
_ROTARY = ("nanochat", "lfm2", "llama", "modernbert")
GATED = ("lfm2", "llama", "modernbert")
_OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "down_proj", "fc2", "w2", "Wo")
_HEAD_NORMS = {
    "modernbert": "head.norm",
    "bert": "cls.predictions.transform.LayerNorm",
    "electra": "generator_predictions.LayerNorm",
}


def _sizes(config: Config, arch: str) -> tuple[int, int, int, int]:
    width = config.embed_dim or 128
    heads = config.num_heads or next(h for h in range(max(1, width // 64), 0, -1) if width % h == 0)
    if width % heads:
        raise InputError(f"--embed-dim {width} is not a multiple of --num-heads {heads}. Change one of them.")
    if arch in _ROTARY and width // heads % 2:
        raise InputError(
            f"--arch {arch} needs heads of even width, and {width} / {heads} is odd. "
            "Change --embed-dim or --num-heads."
        )
    return width, config.hidden_dim or width * (2 if arch in GATED else 4), config.num_layers or 4, heads


def check_sizes(config: Config) -> None:
    width, inner, layers, _ = _sizes(config, config.arch or "")
    positions = 0 if config.arch in (*_ROTARY, "t5") else config.max_length
    least = layers * width * (4 * width + 2 * inner) + positions * width
    # A parameter takes 4 bytes here, and 12 more for its gradient and AdamW where it trains.
    on_gpu = config.device != "cpu" and torch.cuda.is_available()
    if layers > 4096 or least * (4 if on_gpu else 16) > memory_bytes():
        raise InputError(
            f"A model of {layers:,} layers and {least / 1e9:,.1f} billion parameters does not fit this "
            "machine's memory. Lower --embed-dim, --hidden-dim, --num-layers or --max-length."
        )


def architecture(config: Config, lm_type: str, tokenizer: Any) -> Any:
    """The transformers config that the settings describe."""
    arch = config.arch or ARCHS_OF[lm_type][0]
    if arch not in ARCHS_OF[lm_type]:
        raise InputError(
            f"--arch {arch} is not a {lm_type} model. Choose from {', '.join(ARCHS_OF[lm_type])}."
            + " An encoder is trained by `wikitext --mlm`." * (arch in ARCHS_OF["masked"])
        )
    start, end = boundary_ids(tokenizer)
    tokens = {"bos_token_id": start, "eos_token_id": end, "pad_token_id": tokenizer.pad_token_id}
    tokens |= {
        "t5": {"decoder_start_token_id": tokenizer.pad_token_id or 0},
        "bart": {"decoder_start_token_id": end, "forced_eos_token_id": None},
        "modernbert": {"cls_token_id": start, "sep_token_id": end},
    }.get(arch, {})
    return transformers.AutoConfig.for_model(arch, vocab_size=len(tokenizer), **tokens, **shape(config, arch))


def shape(config: Config, arch: str) -> dict[str, Any]:
    """All of that config but its tokens. A stored run has its own, so a new recipe does not change it."""
    width, inner, layers, heads = _sizes(config, arch)
    std, length = 0.02 if config.init_std is None else config.init_std, config.max_length
    sizes: dict[str, Any]
    if arch == "gpt2":
        sizes = {"n_embd": width, "n_inner": inner, "n_layer": layers, "n_head": heads}
        sizes |= {"n_positions": length, "initializer_range": std}
    elif arch == "t5":
        sizes = {"d_model": width, "d_ff": inner, "d_kv": width // heads, "num_layers": layers}
        sizes |= {"num_heads": heads}
    elif arch == "bart":
        stack = {"ffn_dim": inner, "layers": layers, "attention_heads": heads}
        sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in stack.items()}
        sizes |= {"d_model": width, "max_position_embeddings": length, "init_std": std}
    else:
        sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
        sizes |= {"num_attention_heads": heads, "max_position_embeddings": length, "initializer_range": std}
    if arch == "nanochat":
        sizes |= {"final_logit_softcapping": None, "tie_word_embeddings": True}
    if arch == "lfm2":
        # A convolution shows each token its neighbours, which lets the attention after it learn to copy.
        sizes["layer_types"] = ["full_attention" if n % 2 or layers == 1 else "conv" for n in range(layers)]
        sizes |= {"num_key_value_heads": heads, "block_auto_adjust_ff_dim": False}
        sizes["rope_parameters"] = {"rope_type": "default", "rope_theta": 10_000.0}
        if config.induction_init:
            sizes["rope_parameters"] = dict(induction_init.ROTATIONS)
            sizes["conv_bias"] = width < 16  # no room for a constant
    if arch == "electra":
        sizes["embedding_size"] = getattr(config, "embedding_size", None) or width
    if arch == "modernbert":
        layer_types = ["full_attention" if layer % 3 == 2 else "sliding_attention" for layer in range(layers)]
        sizes |= {"local_attention": config.local_window or 128, "layer_types": layer_types}
        # With biases a head can attend by position alone, which is the first thing to learn.
        sizes["attention_bias"] = True
        sizes["classifier_pooling"] = "mean"  # through a narrow window the first token sees little
        sizes["norm_eps"] = 1e-5 * min(1, config.embedding_scale) ** 2
    return sizes | json.loads(config.architecture or "{}")


def position_tables(model: nn.Module) -> list[nn.Embedding]:
    names = ("wpe", "position_embeddings", "embed_positions")
    return [m for name, m in model.named_modules() if name.endswith(names) and isinstance(m, nn.Embedding)]


def output_projections(model: nn.Module) -> list[Any]:
    """The layers whose outputs are added to the residual stream."""
    return [module for name, module in model.named_modules() if name.endswith(_OUTPUT_PROJECTIONS)]


@torch.no_grad()
def initialize(model: Any) -> None:
    """Start the rotary architectures as their recipes do: every block is the identity at first."""
    if model.config.model_type not in ("nanochat", "lfm2", "modernbert"):
        return
    for projection in output_projections(model):
        projection.weight.zero_()
    for module in model.modules():
        if isinstance(module, nn.Conv1d):
            module.weight.normal_(std=module.kernel_size[0] ** -0.5)


@torch.no_grad()
def fix_sinusoidal_positions(model: Any) -> None:
    tables = position_tables(model)
    if not tables:
        raise InputError("--sinusoidal-embeddings needs a table of positions. Add --arch gpt2 or bert.")
    for table in tables:
        length, width = table.weight.shape
        frequencies = torch.exp(-math.log(10_000) * (torch.arange(width) // 2 * 2) / width)
        waves = torch.sin(torch.arange(length)[:, None] * frequencies + torch.arange(width) % 2 * math.pi / 2)
        # At the token embeddings' scale, which waves of amplitude 1 would drown.
        table.weight.copy_(waves * math.sqrt(2) * model.get_input_embeddings().weight.std())
        table.weight.requires_grad_(False)


def head_norm(model: Any) -> Any:
    """The norm before the output layer of a masked language model."""
    return model.get_submodule(_HEAD_NORMS[model.config.model_type])


@torch.no_grad()
def scale_embeddings(model: Any, config: Config) -> None:
    """The scale changes nothing that the model computes, since norms stand on both sides of the tables.

    It matters in fine-tuning: Adam's steps have one size, so large embeddings hardly move in a short run.
    The gain keeps a token's own embedding from drowning in what the layers add to it.
    """
    if config.embedding_scale == config.embedding_gain == 1:
        return
    if model.config.model_type not in _HEAD_NORMS:
        raise InputError(
            "--embedding-scale and --embedding-gain are for --arch modernbert, bert and electra. Drop them."
        )
    for module in model.base_model.embeddings.modules():
        if isinstance(module, nn.Embedding | nn.LayerNorm):
            is_table = isinstance(module, nn.Embedding)
            module.weight.mul_(config.embedding_scale if is_table else config.embedding_gain)
    if model.get_output_embeddings() is not None:
        head_norm(model).weight.div_(config.embedding_scale)
