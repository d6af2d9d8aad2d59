"""`check`: try this machine, with no network."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ignite_lm import console
from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.errors import InputError, first_line
from ignite_lm.models.patches.hardware import device_name
from ignite_lm.running.resume.identity import versions
from ignite_lm.tools.diagnostics import checks, throughput


@contextlib.contextmanager
def _shared_folder(ranks: Ranks) -> Iterator[Path]:
    """On several nodes it is in the working folder, since each has temporary folders of its own."""
    several = int(os.environ.get("LOCAL_WORLD_SIZE", ranks.size)) < ranks.size
    try:
        made = ranks.is_main and tempfile.mkdtemp(prefix=".ignite-lm-check-", dir="." if several else None)
    except OSError as error:
        raise InputError(
            f"Cannot make a folder: {first_line(error)}. Start in one that you may write to."
        ) from None
    folder = Path(ranks.broadcast(made))
    try:
        if ranks.sum([not folder.is_dir()])[0]:
            raise InputError("The nodes do not share this working folder. Start in one that all of them see.")
        yield folder
        ranks.wait()
    finally:
        if ranks.is_main:
            shutil.rmtree(folder, ignore_errors=True)


def check(device: str, as_json: bool) -> bool:
    """Whether every check passed."""
    ranks, results = Ranks.join(device), []
    say = (lambda text: None) if as_json else console.say
    found: dict[str, Any] = {"device": device_name(ranks.device), "ranks": ranks.size, "versions": versions()}
    found["versions"] |= {"cuda": torch.version.cuda} if ranks.device.type == "cuda" else {}
    say(", ".join(f"{name} {version}" for name, version in found["versions"].items()))
    say(f"{found['device']}" + f", {ranks.size} ranks" * (ranks.size > 1) + "\n")

    def speed() -> tuple[bool, str]:
        found["speed"] = measured = throughput.measure(shared / "speed", ranks)
        return True, (
            f"{measured['tokens_per_second']:,.0f} tokens/s in {measured['precision']}, which is "
            f"{measured['fraction_of_peak']:.0%} of the measured matmul peak of "
            f"{measured['matmul_peak_flops'] / 1e12:,.2f} TFLOP/s a rank"
        )

    def show(result: checks.Check) -> None:
        results.append(result)
        say(f"{'ok    ' if result.passed else 'FAILED'} {result.name} ({result.detail})")

    with _shared_folder(ranks) as shared, tempfile.TemporaryDirectory() as own:
        for result in checks.run_checks(shared, Path(own), ranks):
            show(result)
        show(
            checks.attempt(
                "a larger causal model trains", speed, "Check that the device's memory is free", ranks
            )
        )
    failed = sum(not result.passed for result in results)
    say(f"\n{failed} of {len(results)} checks failed." if failed else f"\nAll {len(results)} checks passed.")
    if as_json:
        console.say(json.dumps({"checks": [result._asdict() for result in results], **found}, indent=2))
    return not failed
