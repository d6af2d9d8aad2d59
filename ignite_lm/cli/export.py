"""`export --format`: what the check found, for a person."""

from pathlib import Path
from typing import Any

from ignite_lm import console
from ignite_lm.metrics.directions import DIRECTIONS

_MOSTLY = 0.95
_COSTLY = {"perplexity": 0.1, "mse": 0.1}  # of their value; other scores lose at most a point


def _warn(found: dict[str, Any]) -> None:
    if found["equal_tokenizations"] < _MOSTLY:
        console.notice(
            "Many texts get other tokens than the model was trained on, so it may do worse than its scores "
            "say."
        )
    if found.get("equal_labels", 1) < _MOSTLY:
        console.notice("Many rows get other labels than the model gives them.")
    if found.get("same_prompt") is False:
        console.notice(
            "llama.cpp writes another prompt than the run did. "
            "Send its /completion the prompt as text or tokens."
        )
    if (score := found.get("score")) and found["type"] not in ("f16", "fp32"):
        loss = (score["after"] - score["before"]) * (
            1 if DIRECTIONS.get(score["name"], "lower") == "lower" else -1
        )
        if loss > (_COSTLY[score["name"]] * score["before"] if score["name"] in _COSTLY else 0.01):
            console.notice(
                f"{found['type']} costs this model much of its {score['name']}. Consider more bits."
            )


def show(found: dict[str, Any], output: Path) -> None:
    rows = {
        "Model": f"{output / ('model.' + found['format'])}, {found['type']}, {found['bytes'] / 1e6:,.1f} MB"
    }
    if not found["checked"]:
        rows["Checked"] = "no, since llama-server and llama-perplexity are not on PATH"
        console.table(rows)
        return
    rows["Checked"] = f"in {found['runtime']}, on {found['checked_on']} ({found['texts']:,})"
    rows["Tokens"] = f"equal for {found['equal_tokenizations']:.1%} of the texts"
    if "largest_difference" in found:
        what = "log-probability" if found["format"] == "gguf" else "output"
        rows["Outputs"] = f"the largest difference in {what} is {found['largest_difference']:.2g}"
    if "least_cosine" in found:
        rows["Vectors"] = f"the least cosine with the model's is {found['least_cosine']:.6f}"
    if "equal_labels" in found:
        rows["Labels"] = f"equal for {found['equal_labels']:.1%} of the rows"
    if found.get("same_prompt"):
        rows["Chat"] = "the template gives the run's own prompt"
    if score := found.get("score"):
        rows["Score"] = (
            f"{score['name']} {score['before']:.4g} before, and {score['after']:.4g} in {found['type']}"
        )
    elif found["format"] == "gguf" and "least_cosine" not in found:
        rows["Score"] = "none, since there is too little text for llama-perplexity"
    console.table(rows)
    _warn(found)
