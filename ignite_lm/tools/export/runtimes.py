"""An export for another runtime: written aside, checked in that runtime, and only then put in its place."""

import importlib.util
from pathlib import Path
from typing import Any

from ignite_lm.errors import InputError, RunError
from ignite_lm.running.using.opening import Spec
from ignite_lm.store import atomic
from ignite_lm.tools.export import for_onnxruntime, onnx_check
from ignite_lm.tools.export.llama_cpp import checking, runtime, writing
from ignite_lm.tools.export.runs import check_free
from ignite_lm.tools.export.subject import opened

_PACKAGES = {"gguf": ("gguf",), "onnx": ("onnx", "onnxscript", "onnxruntime")}
_TYPES = {"gguf": ("f16", "q8_0", "q4_0"), "onnx": ("fp32", "int8")}
# Beyond these, an export that is not quantized is wrong, and not just rounded.
_MOST_DIFFERENCE, _LEAST_COSINE, _MOSTLY = 0.5, 0.99, 0.95


def _fault(found: dict[str, Any], is_quantized: bool, known_to_differ: float) -> str | None:
    """What shows that the export is not the model. What fewer bits cost is reported, and no fault."""
    if found.get("equal_tokenizations", 1) < _MOSTLY - known_to_differ:
        return f"only {found['equal_tokenizations']:.0%} of the texts get the model's tokens"
    if found.get("same_prompt") is False:
        return "the chat template writes another prompt than the run did"
    if is_quantized:
        return None
    if not found.get("largest_difference", 0) <= _MOST_DIFFERENCE:
        return f"the export's outputs and the model's differ by up to {found['largest_difference']:.3g}"
    if not found.get("least_cosine", 1) >= _LEAST_COSINE:
        return f"the export's outputs and the model's have a cosine of {found['least_cosine']:.3g}"
    if found.get("equal_labels", 1) < _MOSTLY:
        return f"only {found['equal_labels']:.0%} of the rows get the model's labels"
    return None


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
            known = plan.vocabulary.differing if isinstance(plan, writing.Plan) else 0
            if fault := _fault(found, bool(quantize), known):
                raise RunError(
                    f"In {found['runtime']} {fault}, so it was not kept. Serve the model with transformers."
                )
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
