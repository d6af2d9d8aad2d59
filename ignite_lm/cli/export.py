"""`export --format`: what the check found, for a person."""

from pathlib import Path
from typing import Any

from ignite_lm import console


def show(found: dict[str, Any], output: Path, remarks: list[str]) -> None:
    rows = {
        "Model": f"{output / ('model.' + found['format'])}, {found['type']}, {found['bytes'] / 1e6:,.1f} MB"
    }
    notes = {"Notes": "\n".join(remarks)} if remarks else {}
    if not found["checked"]:
        rows["Checked"] = "no, since llama-server and llama-perplexity are not on PATH"
        console.table(rows | notes)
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
    console.table(rows | notes)
