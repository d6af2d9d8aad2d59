"""Log the norm of each layer's weights, and of its gradient after clipping.

--handler handlers/layer_norms.py,every=50
"""

import re
from collections import defaultdict

from ignite.engine import Events
from torch.nn.utils import get_total_norm

from ignite_lm import Run


def attach(run: Run, every: int = 50) -> None:
    layers = defaultdict(list)
    for name, param in run.model.named_parameters():
        numbered = re.match(r".*?\.\d+", name)  # transformer.h.3, of transformer.h.3.mlp.c_fc.weight
        layers[numbered[0] if numbered else name.rpartition(".")[0]].append(param)

    @run.trainer.on(Events.ITERATION_COMPLETED(every=every))
    def log_norms() -> None:
        for layer, params in layers.items():
            run.log({f"weight_norm/{layer}": get_total_norm([param.detach() for param in params])})
            if gradients := [param.grad for param in params if param.grad is not None]:
                run.log({f"gradient_norm/{layer}": get_total_norm(gradients)})
