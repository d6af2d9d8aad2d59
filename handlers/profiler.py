"""Trace a few updates with torch.profiler, into the run's trace.json. Perfetto and chrome://tracing open it.

--handler handlers/profiler.py,start=10,updates=3
"""

import torch
from ignite.engine import Events

from ignite_lm import Run


def attach(run: Run, start: int = 10, updates: int = 3) -> None:
    if not run.is_main:
        return
    running: list[torch.profiler.profile] = []

    @run.trainer.on(Events.ITERATION_STARTED(once=start))
    def begin() -> None:
        running.append(torch.profiler.profile())
        running[0].start()

    @run.trainer.on(Events.ITERATION_COMPLETED(once=start + updates - 1) | Events.COMPLETED)
    def end() -> None:
        if running:
            profiler = running.pop()
            profiler.stop()
            profiler.export_chrome_trace(str(run.dir / "trace.json"))
            print(profiler.key_averages().table(sort_by=f"self_{run.device.type}_time_total", row_limit=10))
