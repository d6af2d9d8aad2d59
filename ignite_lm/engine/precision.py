"""One AMP path for every device: autocast, and a loss scaler where fp16 needs it."""

import contextlib
import sys
from collections.abc import Iterator

import torch

from ignite_lm.models.patches import gpu_attention
from ignite_lm.models.patches.global_state import no_tf32
from ignite_lm.models.patches.hardware import cpu_has_bf16

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def has_native_bf16(device: torch.device) -> bool:
    """torch's own checks count emulation, which is slower than fp32."""
    if device.type == "cuda":
        return torch.version.hip is not None or torch.cuda.get_device_capability(device)[0] >= 8
    # Apple's chips report bf16, but torch multiplies it there by a fallback that is far slower than fp32.
    if device.type != "cpu" or sys.platform == "darwin" or not torch.backends.mkldnn.is_available():
        return False
    return cpu_has_bf16()


def is_bf16(asked: str, device: torch.device) -> bool:
    return asked == "bf16" or (asked == "auto" and has_native_bf16(device))


def choose_precision(asked: str, device: torch.device, family: str) -> str:
    overflows = "t5" in family
    if asked != "auto":
        return asked
    return (
        "bf16" if has_native_bf16(device) else "fp16" if device.type == "cuda" and not overflows else "fp32"
    )


class Precision:
    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.dtype, self._device = name, _DTYPES[name], device.type
        self.scaler = torch.amp.GradScaler(device.type, enabled=name == "fp16")

    @contextlib.contextmanager
    def backend_settings(self) -> Iterator[None]:
        """Around all of a run's work, its backward passes too."""
        with gpu_attention.cudnn(False), no_tf32() if self.name == "fp32" else contextlib.nullcontext():
            yield

    def autocast(self) -> torch.autocast:
        enabled = self.name != "fp32"
        return torch.autocast(self._device, dtype=self.dtype if enabled else None, enabled=enabled)

    def start_low(self) -> None:
        """Start fp16 from a loss scale that skips no early update."""
        if self.scaler.is_enabled():
            self.scaler.load_state_dict(self.scaler.state_dict() | {"scale": 256.0})

    def state_dict(self) -> dict:
        return self.scaler.state_dict()

    def load_state_dict(self, state: dict) -> None:
        if state:  # empty if the run was not in fp16 before
            self.scaler.load_state_dict(state)
