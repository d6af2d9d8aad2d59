"""An export for another runtime: written aside, checked in that runtime, and only then put in its place."""

import importlib.util
from pathlib import Path
from typing import Any

from ignite_lm.errors import InputError, RunError
from ignite_lm.export import for_onnxruntime, onnx_check
from ignite_lm.export.llama_cpp import checking, runtime, writing
from ignite_lm.export.runs import check_free
from ignite_lm.export.subject import opened
from ignite_lm.inference.opening import Spec
from ignite_lm.store import atomic

_PACKAGES = {"gguf": ("gguf",), "onnx": ("onnx", "onnxscript", "onnxruntime")}
_TYPES = {"gguf": ("f16", "q8_0", "q4_0"), "onnx": ("fp32", "int8")}
# Beyond these, an export that is not quantized is wrong, and not just rounded.
_MOST_DIFFERENCE, _LEAST_COSINE = 0.5, 0.99


def _refuse_if_wrong(found: dict[str, Any]) -> None:
    difference, cosine = found.get("largest_difference", 0), found.get("least_cosine", 1)
    if not (difference <= _MOST_DIFFERENCE and cosine >= _LEAST_COSINE):
        how = (
            f"differ by up to {difference:.3g}"
            if "largest_difference" in found
            else f"have a cosine of {cosine:.3g}"
        )
        raise RunError(
            f"In {found['runtime']} the export's outputs and the model's {how}, so it was not kept. "
            "Serve the model with transformers."
        )


def export_for(
    format_: str, source: Path, output: Path, quantize: str | None, spec: Spec, base: str | None
) -> dict[str, Any]:
    """What check.json holds."""
    plain, *quantized = _TYPES[format_]
    if quantize not in (None, *quantized):
        raise InputError(f"--format {format_} has no --quantize {quantize}. Choose {' or '.join(quantized)}.")
    if missing := [name for name in _PACKAGES[format_] if not importlib.util.find_spec(name)]:
        raise InputError(f"--format {format_} needs {missing[0]}. Run `pip install {' '.join(missing)}`.")
    check_free(output)
    with opened(source.expanduser(), spec, base) as subject:
        plan = (writing.Plan if format_ == "gguf" else for_onnxruntime.Plan)(subject, quantize)
        with atomic.new_folder(output.resolve()) as aside:
            plan.write(aside)
            if isinstance(plan, for_onnxruntime.Plan):
                found = onnx_check.Check(subject, plan.outputs)(aside)
            elif runtime.is_installed():
                found = checking.check(subject, plan, aside / writing.FILE)
            else:
                found = (
                    {"equal_tokenizations": 1 - plan.vocabulary.differing}
                    if plan.vocabulary.differing
                    else {}
                )
            if not quantize:
                _refuse_if_wrong(found)
            size = sum(path.stat().st_size for path in aside.glob("model.*"))
            record = {
                "format": format_,
                "type": quantize or plain,
                "bytes": size,
                "checked": "runtime" in found,
            }
            record |= {"checked_on": subject.checked_on, "texts": len(subject.texts), **found}
            atomic.write_json(aside / "check.json", record)
    return record
