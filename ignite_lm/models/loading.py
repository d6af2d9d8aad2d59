"""The model that the settings ask for, checked against the workload and the tokenizer."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from transformers.models.auto import modeling_auto

from ignite_lm import console
from ignite_lm.config.schema import Config
from ignite_lm.data.tokenization.codec import boundary_ids
from ignite_lm.errors import InputError, first_line
from ignite_lm.models import induction_init, local_init, scratch, weights
from ignite_lm.models.patches.model import freeze_unsaved
from ignite_lm.models.residual_dropout import add_residual_dropout

_AUTO = {
    "causal": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
}
_COMMANDS = {"causal": "wikitext, summarize or dialogue", "masked": "wikitext --mlm", "seq2seq": "seq2seq"}
_NOTES = "no_weights.json"


def locate(name: str) -> str:
    """`name` as transformers takes it."""
    path = Path(name).expanduser()
    if path.is_file():
        raise InputError(f"{name} is a file. Give --model its folder, or a state dict to --weights.")
    if path.is_dir() and (path / "best").is_dir():
        raise InputError(f"{name} is a run's folder. Its model is in {path / 'best'}: name that.")
    return str(path) if path.is_dir() else name


def public_name(name: str | None) -> str | None:
    """A model's name on the hub, or None for a local one. Exports get uploaded, and paths should not."""
    if not name or Path(name).expanduser().exists():
        return None
    try:
        return name if isinstance(try_to_load_from_cache(name, "config.json"), str) else None
    except ValueError:
        return None


def _unavailable(name: str, error: Exception) -> InputError:
    return InputError(
        f"Cannot load the model {name}: {first_line(error)}. "
        "Check the name, the network and `hf auth login`, or give a local folder."
    )


def read_architecture(name: str) -> Any:
    where = locate(name)
    try:
        return transformers.AutoConfig.from_pretrained(where, trust_remote_code=False)
    except Exception as error:  # the hub's client lets its transport's errors through
        raise _unavailable(name, error) from None


def lm_type_of(architecture: Any) -> str | None:
    family = architecture.model_type
    if getattr(architecture, "is_encoder_decoder", False):
        return "seq2seq" if family in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES else None
    if family in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(
        architecture, "is_decoder", 0
    ):
        return "masked"
    return "causal" if family in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else None


def _dropouts(architecture: Any, layers_too: bool) -> Iterator[tuple[Any, str]]:
    """Each probability of dropout with the config that has it, which may lie inside this one."""
    for name, value in vars(architecture).items():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from _dropouts(value, layers_too)
        elif type(value) in (int, float) and (
            "dropout" in name or name.endswith("pdrop") or (layers_too and "layerdrop" in name)
        ):
            yield architecture, name


def with_dropout(architecture: Any, dropout: float | None) -> Any:
    if dropout is not None:
        found = list(_dropouts(architecture, layers_too=not dropout))
        if dropout and not found and architecture.model_type != "lfm2":
            raise InputError(f"A {architecture.model_type} model has no dropout to set. Drop --dropout.")
        for own, name in found:
            setattr(own, name, dropout)
    return architecture


def for_tokenizer(architecture: Any, config: Config, tokenizer: Any) -> Any:
    """A new model's vocabulary and special tokens are those of the tokenizer that it is given."""
    if config.random_init and config.tokenizer:
        start, end = boundary_ids(tokenizer)
        ids = {"bos_token_id": start, "eos_token_id": end, "pad_token_id": tokenizer.pad_token_id}
        architecture.get_text_config().update(ids | {"vocab_size": len(tokenizer)})
        if architecture.is_encoder_decoder and getattr(architecture, "decoder_start_token_id", None) is None:
            architecture.decoder_start_token_id = tokenizer.pad_token_id
    return architecture


def save_architecture(model: Any, folder: Path) -> None:
    """All of a model but its weights."""
    model.config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    head = model.get_output_embeddings()
    untied = head is not None and head.weight is not model.get_input_embeddings().weight
    (folder / _NOTES).write_text(json.dumps({"untied": untied}))


def _from_architecture(auto: Any, folder: Path, architecture: Any) -> Any:
    model = auto.from_config(architecture, dtype=torch.float32)
    if (folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    if json.loads((folder / _NOTES).read_text())["untied"]:  # a T5 is always built tied
        head = model.get_output_embeddings()
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    return model.eval()


def has_no_weights(name: str) -> bool:
    """Whether this is a folder with a model's config and none of its weights."""
    folder = Path(name).expanduser()
    endings = (
        ".safetensors",
        ".bin",
        ".index.json",
        ".h5",
        ".msgpack",
        ".gguf",
        ".onnx",
        ".pt",
        ".pth",
        ".ckpt",
    )
    is_model = (folder / "config.json").is_file() and not (folder / "history.jsonl").exists()
    return is_model and not any(path.name.endswith(endings) for path in folder.iterdir())


def is_new(param: torch.Tensor) -> bool:
    """Whether start-up made some of its values, so that loading the model again may not give them."""
    return getattr(param, "made_at_start", False)


def load_pretrained(
    auto: Any,
    name: str,
    architecture: Any,
    random_init: bool = False,
    dtype: torch.dtype = torch.float32,
    new_head: bool = False,
) -> Any:
    if Path(name, _NOTES).is_file():
        return _from_architecture(auto, Path(name), architecture)
    if random_init:
        return auto.from_config(architecture, dtype=torch.float32).eval()
    try:
        model, report = auto.from_pretrained(
            locate(name),
            config=architecture,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=new_head,
            use_kernels=False,  # or a GPU's layers are swapped for code from the hub, which a resume lacks
        )
    except Exception as error:
        raise _unavailable(name, error) from None
    for param in model.parameters():
        # As it lies in its file, it would give a CPU other sums than after a resume from a checkpoint.
        if param.data_ptr() % 64 and dtype == torch.float32:
            param.data = param.data.clone()
    made = {
        *report["missing_keys"],
        *(key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]),
    }
    for key, param in model.named_parameters():
        param.made_at_start = key in made
    # A bare model's pooler was never trained where a masked model is loaded as one.
    missing = sorted(key for key in report["missing_keys"] if "pooler." not in key)
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    if in_body := [key for key in missing if key.startswith(prefix)]:
        raise InputError(
            f"{name} lacks the weights {console.some(in_body, 3)}. Fetch it again, or name another."
        )
    model.untrained_head = missing
    return model


def load_model(config: Config, lm_type: str, tokenizer: Any, dtype: torch.dtype = torch.float32) -> Any:
    """`lm_type` is causal, masked or seq2seq."""
    auto = getattr(transformers, _AUTO[lm_type])
    state = weights.read_weights(config.weights) if config.weights else None
    if config.model:
        architecture = read_architecture(config.model)
    elif state is not None and config.arch in (None, "gpt2"):
        architecture = weights.gpt2_architecture(state, config, tokenizer)
    else:
        architecture = scratch.architecture(config, lm_type, tokenizer)
        if state is not None and config.induction_init:
            architecture.conv_bias = any(name.endswith("conv.bias") for name in state)
    if (found := lm_type_of(architecture)) != lm_type:
        use = f"Use it with {_COMMANDS[found]}, or choose" if found else "Choose"
        raise InputError(
            f"{config.model or config.weights} is {f'a {found}' if found else 'no'} language model, and this "
            f"workload needs a {lm_type} one. {use} another model."
        )
    with_dropout(architecture, config.dropout)
    if config.model:
        model = load_pretrained(
            auto, config.model, for_tokenizer(architecture, config, tokenizer), config.random_init, dtype
        )
    else:
        model = auto.from_config(architecture, dtype=torch.float32)
        scratch.initialize(model)
        start_as_asked(model, config)
    if state is not None:
        weights.load_weights(model, state, str(config.weights), bool(config.model and not config.random_init))
    fit_vocabulary(model, tokenizer)
    if config.dropout and architecture.model_type == "lfm2":
        # It has none of its own.
        add_residual_dropout(model, config.dropout)
    freeze_unsaved(model)
    return model


def architecture_of(config: Config, tokenizer: Any) -> Any:
    """For a model with a task's head, which takes no --weights."""
    if config.weights:
        raise InputError("This workload takes no --weights. Name a model's folder with --model.")
    if config.model:
        return for_tokenizer(read_architecture(config.model), config, tokenizer)
    lm_type = next((kind for kind, archs in scratch.ARCHS_OF.items() if config.arch in archs), "masked")
    return scratch.architecture(config, lm_type, tokenizer)


def load_with_head(
    auto: Any, architecture: Any, config: Config, tokenizer: Any, dtype: torch.dtype, new_head: bool
) -> Any:
    with_dropout(architecture, config.dropout)
    if config.model:
        model = load_pretrained(auto, config.model, architecture, config.random_init, dtype, new_head)
    else:
        model = auto.from_config(architecture, dtype=torch.float32)
        start_as_asked(model, config)
    fit_vocabulary(model, tokenizer)
    return model


def load_as(auto: Any, config: Config, tokenizer: Any, dtype: torch.dtype, changes: dict[str, Any]) -> Any:
    """For a user's workload. `auto` is one of transformers' Auto classes, and `changes` are to its config."""
    if lm_type := next((kind for kind, name in _AUTO.items() if name == auto.__name__), None):
        if changes:
            raise TypeError(f"load_model takes no config values for {auto.__name__}.")
        return load_model(config, lm_type, tokenizer, dtype)
    architecture = architecture_of(config, tokenizer)
    architecture.update(changes)
    task = auto.__name__.partition("For")[2]  # none for AutoModel, which has no head to be new
    has_head = not task or any(name.endswith(f"For{task}") for name in architecture.architectures or ())
    return load_with_head(auto, architecture, config, tokenizer, dtype, bool(changes) or not has_head)


def start_as_asked(model: Any, config: Config) -> None:
    """The options for a new model's first weights."""
    if config.local_init:
        local_init.attend_locally(model)
    if config.induction_init:
        induction_init.start_copying(model)
    if config.sinusoidal_embeddings:
        scratch.fix_sinusoidal_positions(model)
    scratch.scale_embeddings(model, config)


def fit_vocabulary(model: Any, tokenizer: Any) -> None:
    rows = model.get_input_embeddings().num_embeddings
    if tokenizer.vocab_size > rows:
        raise InputError(
            f"The tokenizer has {len(tokenizer):,} tokens and the model only {rows:,}. "
            "Name the model's own --tokenizer."
        )
    if len(tokenizer) <= rows:
        return
    head = model.get_output_embeddings()
    untied = head is not None and head.weight is not model.get_input_embeddings().weight
    old = head.weight.detach().clone() if untied else None
    model.resize_token_embeddings(len(tokenizer))
    if old is not None:  # resizing ties T5's head to the embedding, whatever it was before
        grown = torch.cat([old, old.mean(0, keepdim=True).expand(len(tokenizer) - rows, -1)])
        model.get_output_embeddings().weight = torch.nn.Parameter(grown)
    for table in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        table.weight.made_at_start = True


@torch.no_grad()
def start_tokens(model: Any, ids: Sequence[int]) -> None:
    """Make the rows of new tokens as different as any others. Spare or resized rows are nearly all alike."""
    tables = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    for weight in {table.weight for table in tables} if ids else ():
        spread, mean = torch.std_mean(weight[: min(ids)].float(), dim=0)
        noise = torch.randn(len(ids), len(mean), generator=torch.Generator().manual_seed(0))
        weight[list(ids)] = (mean + spread * noise).to(weight.dtype)
        weight.made_at_start = True


def usable_positions(model: Any) -> int | None:
    """None where positions are only relative, as in T5."""
    declared = getattr(model.config, "max_position_embeddings", None)
    if declared is None or "t5" in model.config.model_type:
        return None
    # RoBERTa numbers its positions from after the padding index.
    tables = [table for table in scratch.position_tables(model) if table.num_embeddings == declared]
    return declared - max((t.padding_idx + 1 for t in tables if t.padding_idx is not None), default=0)
