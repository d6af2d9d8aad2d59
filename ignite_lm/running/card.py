"""An export's model card."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ignite_lm import __version__
from ignite_lm.config.groups import AdapterOptions
from ignite_lm.config.option import Trait, flag, values_of
from ignite_lm.config.schema import Config
from ignite_lm.data.files.hub import WIKITEXT
from ignite_lm.engine.objectives.base import EXTRAS
from ignite_lm.models.loading import public_name
from ignite_lm.store import atomic
from ignite_lm.store.folder import TOTALS
from ignite_lm.workloads.base import Workload

_CARD = """---
library_name: transformers
---

# {workload} model

A {architecture}, trained with ignite_lm {version} {start} on {data} for {step:,} updates.{lora}

```python
from transformers import AutoTokenizer, {architecture}

model = {architecture}.from_pretrained(path_of_this_folder)
tokenizer = AutoTokenizer.from_pretrained(path_of_this_folder)
```
{extras}{format}{scores}
It can repeat what is in its training data.
"""


_EXTRAS = f"""
That loads the model alone. The layers that were trained beside it are in `{EXTRAS}`, \
and the scores need them.
"""


_POOLED = """
That gives a vector for each token. `SentenceTransformer(path_of_this_folder).encode(texts)` pools them \
as training did, into one for each text.
"""


def _code(text: str) -> str:
    """A user's text as Markdown that shows just that."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {' '.join(text.split())} {fence}" if len(fence) > 1 else f"`{' '.join(text.split())}`"


def _data(name: str) -> str:
    """Cards get uploaded, and the names of local files should not go with them."""
    return _code(name) if name.startswith("hf:") or name in ("sample", *WIKITEXT) else "local data"


def _start(config: Config) -> str:
    if config.random_init or not (config.model or config.weights):
        return "from scratch"
    return f"from {_code(name)}" if (name := public_name(config.model)) else "from a local model"


def _scores(splits: Mapping[str, Mapping[str, Any]]) -> str:
    tables = (
        f"\n| Score | {title} |\n|---|---|\n"
        + "".join(
            f"| {_cell(name)} | {v:.6g} |\n"
            for name, v in splits[split].items()
            if isinstance(v, int | float) and (name == "examples" or name not in TOTALS)
        )
        for split, title in (("valid", "Validation"), ("test", "Test"))
        if splits.get(split)
    )
    return "".join(tables)


def _cell(text: str) -> str:
    return text if re.fullmatch(r"\w+", text) else _code(text).replace("|", "\\|")


def _format(config: Config) -> str:
    """Such as a system prompt, which the model's own files do not carry."""
    said = {name: value for name, value in values_of(config, Trait.PROMPT).items() if value}
    lines = "".join(
        f"- {flag(name)[2:]}: {_code(json.dumps(text, ensure_ascii=False))}\n" for name, text in said.items()
    )
    return f"\nIts inputs were written with these, so use them too:\n\n{lines}" if said else ""


def write(
    workload: Workload, folder: Path, data: str, step: int, splits: Mapping[str, Mapping[str, Any]]
) -> None:
    """`splits` has the scores that are known by now."""
    config = workload.config
    rank = AdapterOptions.of(config).lora_rank
    text = _CARD.format(
        workload=workload.name,
        architecture=type(workload.objective.model).__name__,
        version=__version__,
        start=_start(config),
        data=" and ".join(dict.fromkeys(map(_data, data.split(" + ")))),
        step=step,
        lora=f" What trained were LoRA adapters of rank {rank}, which are merged in." if rank else "",
        extras=_EXTRAS * bool(workload.objective.extra_tensors() and not workload.objective.sentence_modules)
        + _POOLED * bool(workload.objective.sentence_modules),
        format=_format(config),
        scores=_scores(splits),
    )
    atomic.write_text(folder / "README.md", text)
