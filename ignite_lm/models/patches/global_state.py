"""The process-wide state that a run sets, and gives back to its host."""

import contextlib
import csv
import random
from collections.abc import Iterator

import numpy as np
import torch


@contextlib.contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """Put back the random generators and the limit on a CSV cell."""
    python, numpy, limit = random.getstate(), np.random.get_state(), csv.field_size_limit()
    accelerator = None if device.type == "cpu" else torch.get_device_module(device)
    on_cpu, on_device = torch.get_rng_state(), accelerator.get_rng_state(device) if accelerator else None
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        csv.field_size_limit(limit)
        torch.set_rng_state(on_cpu)
        if accelerator:
            accelerator.set_rng_state(on_device, device)


@contextlib.contextmanager
def no_tf32() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        try:
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        except RuntimeError:  # the host has used torch's newer switch, after which the older one refuses
            matmul = torch.backends.cuda.matmul
            undo.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "ieee"
        yield
