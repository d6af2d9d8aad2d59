"""Evaluate and export an exponential moving average of the weights.

--handler handlers/weight_average.py,decay=0.999
"""

import torch
from ignite.engine import Events

from ignite_lm import Run, RunEvents


class Average:
    def __init__(self, module: torch.nn.Module, decay: float) -> None:
        self.params = {name: param for name, param in module.named_parameters() if param.requires_grad}
        self.decay, self.updates = decay, 0
        self.average = {name: param.detach().clone() for name, param in self.params.items()}

    @torch.no_grad()
    def update(self) -> None:
        self.updates += 1
        # Corrected as Adam corrects its moments, so that the initial weights have no say.
        weight = (1 - self.decay) / (1 - self.decay**self.updates)
        for name, param in self.params.items():
            self.average[name].lerp_(param, weight)

    @torch.no_grad()
    def swap(self) -> None:
        for name, param in self.params.items():
            held = param.clone()
            param.copy_(self.average[name])
            self.average[name] = held

    def state_dict(self) -> dict:
        return {"updates": self.updates, "average": self.average}

    def load_state_dict(self, state: dict) -> None:
        self.updates = state["updates"]
        for name, tensor in state["average"].items():
            self.average[name].copy_(tensor)


def attach(run: Run, decay: float = 0.99) -> None:
    average = Average(run.objective, decay)
    run.track("weight_average", average)
    run.trainer.add_event_handler(Events.ITERATION_COMPLETED, average.update)
    run.trainer.add_event_handler(RunEvents.EVALUATION_STARTED | RunEvents.EVALUATION_ENDED, average.swap)
