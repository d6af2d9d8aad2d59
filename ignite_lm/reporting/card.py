"""A transformers folder, with a short model card."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ignite_lm import __version__
from ignite_lm.models.loading import usable_positions
from ignite_lm.workloads.base import Workload

_CARD = """---
library_name: transformers
---

# {workload} model

A {architecture}, trained with ignite_lm {version} {start} on {data} for {step:,} updates.

```python
from transformers import AutoTokenizer, {architecture}

model = {architecture}.from_pretrained(path_of_this_folder)
tokenizer = AutoTokenizer.from_pretrained(path_of_this_folder)
```
{scores}
It has been tested on nothing else, and can repeat what is in its training data.
"""


def _code(text: str) -> str:
    """A user's text as Markdown that shows just that."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {' '.join(text.split())} {fence}" if len(fence) > 1 else f"`{' '.join(text.split())}`"


def _public(name: str) -> str:
    """Cards get uploaded, and a home folder's path should not go with them."""
    return Path(name).name if Path(name).expanduser().is_absolute() else name


def export(workload: Workload, folder: Path, data: str, step: int, scores: Mapping[str, Any]) -> None:
    workload.tokenizer.model_max_length = min(
        workload.tokenizer.model_max_length, usable_positions(workload.objective.model) or 1 << 30
    )
    workload.objective.export(folder, workload.tokenizer)
    start = workload.config.model or workload.config.weights
    rows = "".join(
        f"| {name} | {value:.6g} |\n" for name, value in scores.items() if isinstance(value, int | float)
    )
    text = _CARD.format(
        workload=workload.name,
        architecture=type(workload.objective.model).__name__,
        version=__version__,
        start=f"from {_code(_public(start))}" if start else "from scratch",
        data=_code(_public(data)),
        step=step,
        scores=f"\n| Validation | |\n|---|---|\n{rows}" if rows else "",
    )
    (folder / "README.md").write_text(text, encoding="utf-8")
