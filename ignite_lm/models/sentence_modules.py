"""What a sentence-transformers folder says beside its transformers model, read and written."""

import contextlib
import json
import re
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ignite_lm.errors import InputError, first_line
from ignite_lm.store import atomic

_POOLINGS = {"mean_tokens": "mean", "mean": "mean", "cls_token": "cls", "cls": "cls", "lasttoken": "last"}
_PASSAGE_NAMES = ("document", "passage", "corpus")
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")
_OF_DENSE = ("in_features", "out_features", "bias", "activation_function")
# In a file's name.
_FAMILIES = (
    "bert",
    "roberta",
    "distilbert",
    "camembert",
    "albert",
    "xlm-roberta",
    "xlnet",
)
# Any other setting of the first module is refused, since it may change the vectors.
_USUAL = {"transformer_task": "feature-extraction", "module_output_name": "token_embeddings"}
_HARMLESS = ("max_seq_length", "modality_config", "unpad_inputs", "do_lower_case")


class Modules(NamedTuple):
    pooling: str | None = None
    max_length: int | None = None
    normalizes: bool = True
    prompts: dict[str, str] = {}
    default_prompt: str | None = None  # its name
    similarity: str | None = None
    dense: list[dict[str, Any]] = []  # the settings of each linear layer after the pooling
    lowers: bool = False  # texts are put in lower case before the tokenizer sees them
    pools_prompts: bool = True
    unpooled: dict[str, int] = {}  # if not, each prompt's number of tokens, by its name

    @property
    def passage_prompt(self) -> str:
        return next(filter(None, map(self.prompts.get, _PASSAGE_NAMES)), "")

    def with_prompts(self, query: str, passage: str) -> "Modules":
        names = (name for name in _PASSAGE_NAMES if name in self.prompts or name != "corpus")
        return self._replace(prompts=self.prompts | {"query": query} | dict.fromkeys(names, passage))


def _file(model: str, name: str, read: Callable[[Path], Any] = atomic.read_json) -> Any:
    folder = Path(model).expanduser()
    try:
        return read(folder / name if folder.is_dir() else Path(hf_hub_download(model, name)))
    except LocalEntryNotFoundError as error:  # a mirror's 404 comes as this too
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status != 404 and try_to_load_from_cache(model, name) is None:
            raise InputError(
                f"The hub does not say whether {model} has a {name}, which would decide its vectors. "
                "Check the network, or give --model a local folder."
            ) from None
        return {}
    except (FileNotFoundError, EntryNotFoundError):
        return {}


def is_listed(model: str) -> bool:
    """Whether the model has a pooling module. A reranker's folder has modules too."""
    with contextlib.suppress(Exception):  # such a model is then opened as what its config says
        return any(module["type"].endswith(".Pooling") for module in _file(model, "modules.json"))
    return False


def _refusal(model: str, what: str) -> InputError:
    return InputError(f"{model} has {what}, which `embed` cannot keep. Choose another --model.")


def _dense_folders(listed: list[dict[str, Any]]) -> list[str]:
    return [module["path"] for module in listed if module["type"].endswith(".Dense")]


def _dense(model: str, folder: str) -> dict[str, Any]:
    found = _file(model, f"{folder}/config.json")
    if odd := [
        name for name in found if name not in _OF_DENSE and found[name] not in (False, "sentence_embedding")
    ]:
        raise _refusal(model, f"a Dense module with {odd[0]}")
    activation = found["activation_function"]
    if not (activation.startswith("torch.nn.") and activation.rpartition(".")[2] in _ACTIVATIONS):
        raise _refusal(model, f"the activation {activation}")
    return {name: found[name] for name in _OF_DENSE}


def dense_layers(modules: Modules) -> nn.Sequential:
    def layer(in_features: int, out_features: int, bias: bool, activation_function: str) -> nn.Module:
        activation = getattr(nn, activation_function.rpartition(".")[2])()
        return nn.Sequential(OrderedDict(linear=nn.Linear(in_features, out_features, bias), after=activation))

    return nn.Sequential(*(layer(**own) for own in modules.dense))


def load_dense(layers: nn.Sequential, model: str) -> None:
    """A folder that holds only an architecture lists none, and a checkpoint then fills them."""
    for layer, folder in zip(layers, _dense_folders(_file(model, "modules.json")), strict=False):
        try:
            layer.load_state_dict(
                _file(model, f"{folder}/model.safetensors", load_file)
                or _file(
                    model,
                    f"{folder}/pytorch_model.bin",
                    lambda path: torch.load(path, "cpu", weights_only=True),
                )
            )
        except Exception as error:
            raise InputError(
                f"Cannot read {folder} of {model}: {first_line(error)}. Fetch it again."
            ) from None


def _read(model: str) -> Modules | None:
    if not (listed := _file(model, "modules.json")):
        return None
    kinds = [module["type"].rpartition(".")[2] for module in listed]
    for at, module in enumerate(listed):
        is_in_order = re.fullmatch("Transformer( Pooling( Dense)*( Normalize)?)?", " ".join(kinds[: at + 1]))
        if not (is_in_order and module["type"].startswith("sentence_transformers.")):
            raise _refusal(model, f"the module {module['type']}")
    pooling = _file(model, f"{listed[1]['path']}/config.json") if listed[1:] else {}
    named = pooling.get("pooling_mode") or [
        name.removeprefix("pooling_mode_") for name, on in pooling.items() if "pooling_mode_" in name and on
    ]
    modes = [named] if isinstance(named, str) else named
    if len(modes) != 1 or modes[0] not in _POOLINGS:
        raise _refusal(model, f"the pooling {' and '.join(modes)}" if modes else "no pooling of its tokens")
    body: dict[str, Any] = next(
        filter(None, (_file(model, f"sentence_{family}_config.json") for family in _FAMILIES)), {}
    )
    whole = _file(model, "config_sentence_transformers.json")
    tokenizer = _file(model, "tokenizer_config.json")
    odd = {name: value for name, value in body.items() if value != _USUAL.get(name) and name not in _HARMLESS}
    odd |= {f"modality_config.{name}": name != "text" for name in body.get("modality_config") or ()}
    odd |= {
        "truncate_dim": whole.get("truncate_dim"),
        "truncation_side left": tokenizer.get("truncation_side") == "left",
    }
    if any(odd.values()):
        raise _refusal(model, next(name for name, on in odd.items() if on))
    length = body.get("max_seq_length") or tokenizer.get("model_max_length")
    return Modules(
        _POOLINGS[modes[0]],
        length if length and length < 1 << 30 else None,
        "Normalize" in kinds,
        {name: text or "" for name, text in (whole.get("prompts") or {}).items()},
        whole.get("default_prompt_name"),
        whole.get("similarity_fn_name"),
        [_dense(model, path) for path in _dense_folders(listed)],
        bool(body.get("do_lower_case")),
        pooling.get("include_prompt") is not False,
    )


def read(model: str) -> Modules | None:
    """None for a plain transformers model."""
    try:
        return _read(model)
    except InputError:
        raise
    except Exception as error:  # the hub's client lets its transport's errors through
        raise InputError(
            f"Cannot read the sentence-transformers files of {model}: {first_line(error)}. "
            "Check those files, and the network."
        ) from None


def write(folder: Path, modules: Modules, width: int, dense: dict[str, Tensor]) -> None:
    """In the older form, which every release of that library loads."""
    kinds = ["Transformer", "Pooling", *["Dense"] * len(modules.dense), *["Normalize"] * modules.normalizes]
    width = modules.dense[0]["in_features"] if modules.dense else width
    listed = [
        {
            "idx": at,
            "name": str(at),
            "path": f"{at}_{kind}" * bool(at),
            "type": f"sentence_transformers.models.{kind}",
        }
        for at, kind in enumerate(kinds)
    ]
    modes = {
        f"pooling_mode_{name}": _POOLINGS[name] == modules.pooling for name in _POOLINGS if "token" in name
    }
    modes |= {} if modules.pools_prompts else {"include_prompt": False}
    prompts = {"prompts": modules.prompts, "default_prompt_name": modules.default_prompt}
    files = {
        "modules.json": listed,
        "1_Pooling/config.json": {"word_embedding_dimension": width} | modes,
        "sentence_bert_config.json": {"max_seq_length": modules.max_length, "do_lower_case": modules.lowers},
        "config_sentence_transformers.json": prompts | {"similarity_fn_name": "cosine"},
    }
    files |= {f"{at}_Dense/config.json": own for at, own in enumerate(modules.dense, 2)}
    for name, content in files.items():
        atomic.write_text(folder / name, json.dumps(content, indent=2))
    for at in range(len(modules.dense)):
        own = {
            name.partition(".")[2]: weights for name, weights in dense.items() if name.startswith(f"{at}.")
        }
        save_file(own, folder / f"{at + 2}_Dense/model.safetensors")
