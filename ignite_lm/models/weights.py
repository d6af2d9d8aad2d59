"""Bare state dicts, which come with no config."""

import re
import zlib
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from ignite_lm import console
from ignite_lm.config.schema import Config
from ignite_lm.errors import InputError

State = dict[str, torch.Tensor]
_CAUSAL_MASKS = re.compile(r"attn\.(masked_)?bias$")  # constants that old GPT-2 files carry


def read_weights(name: str) -> State:
    path = Path(name).expanduser()
    if not path.is_file():
        raise InputError(f"--weights {name} is not a file. For a folder or a hub name, use --model.")
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        state: Any = (
            load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
        )
        state = next(
            (state[key] for key in ("state_dict", "model_state_dict", "model") if key in state), state
        )
        return {re.sub(r"^(module\.|_orig_mod\.)+", "", key): value.float() for key, value in state.items()}
    except Exception:  # each way of not being a state dict has its own error
        raise InputError(
            f"--weights {name} is not a plain state dict, and other pickles are not loaded. "
            "Save model.state_dict() with torch.save or safetensors."
        ) from None


def gpt2_architecture(state: State, config: Config, tokenizer: Any) -> Any:
    """The GPT-2 that these tensors belong to."""
    bare = {key.removeprefix("transformer."): value for key, value in state.items()}
    if not {"wte.weight", "wpe.weight", "h.0.mlp.c_fc.weight"} <= bare.keys():
        raise InputError(f"--weights {config.weights} is not a GPT-2. Name its architecture with --model.")
    vocabulary, width = bare["wte.weight"].shape
    heads = config.num_heads if "num_heads" in config.chosen else width // 64
    if not heads or width % heads:
        raise InputError(f"The weights have width {width}. Give a --num-heads that divides it.")
    return transformers.GPT2Config(
        vocab_size=vocabulary,
        n_embd=width,
        n_head=heads,
        n_inner=bare["h.0.mlp.c_fc.weight"].shape[1],
        n_layer=1 + max(int(key.split(".")[1]) for key in bare if key.startswith("h.")),
        n_positions=bare["wpe.weight"].shape[0],
        tie_word_embeddings=torch.equal(bare.get("lm_head.weight", bare["wte.weight"]), bare["wte.weight"]),
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )


def load_weights(model: Any, state: State, name: str, is_trained: bool) -> None:
    """`is_trained` says that the model has weights of its own, where the state has none."""
    own, prefix = model.state_dict(keep_vars=True), model.base_model_prefix + "."
    state = {prefix + key if prefix + key in own else key: value for key, value in state.items()}
    fitting = {key: value for key, value in state.items() if key in own}
    odd = [
        f"{k} {list(v.shape)} for {list(own[k].shape)}" for k, v in fitting.items() if v.shape != own[k].shape
    ]
    if odd or not fitting:
        raise InputError(
            f"--weights {name} does not fit the model: {console.some(odd or state, 3)}. "
            "Name the --model that it was saved from."
        )
    model.load_state_dict(fitting, strict=False)
    loaded = {id(own[key]) for key in fitting}  # a tied tensor needs only one of its names
    if unused := [key for key in state if key not in own and not _CAUSAL_MASKS.search(key)]:
        console.remark(f"The model has no place for these tensors of {name}: {console.some(unused)}.")
    if missing := [key for key, tensor in own.items() if id(tensor) not in loaded]:
        if not is_trained:
            raise InputError(f"--weights {name} lacks {console.some(missing, 3)}. Name its --model too.")
        console.remark(f"{name} lacks {console.some(missing)}, which stay as they were.")


def signature(model: Any) -> int:
    """A checksum of the start of each weight, without adapters, in bf16, which a model may be loaded in."""
    starts = (
        param.detach().flatten()[:256] for name, param in model.named_parameters() if "lora_" not in name
    )
    return zlib.crc32(
        torch.cat([each.to("cpu", torch.bfloat16) for each in starts]).view(torch.int16).numpy().data
    )
