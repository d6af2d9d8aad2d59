"""An extra loss term: the mean square of the last hidden state, as in AWD-LSTM. Not for electra.

--handler handlers/activation_penalty.py,weight=0.1
"""

from torch import Tensor

from ignite_lm import Run


def attach(run: Run, weight: float = 0.1) -> None:
    def penalty(inputs: dict, output: dict) -> Tensor:
        return output["hidden"].float().square().mean(-1).sum()  # [scored tokens, width]

    # A sum here, and a division by the global batch's tokens: ranks and micro-batches then change nothing.
    run.add_loss("activation_penalty", penalty, weight, per="tokens")
