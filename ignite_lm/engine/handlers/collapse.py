"""The warning about an encoder whose outputs have lost nearly all their variety."""

from ignite_lm import console


def warn_of_collapse(rank: float, width: int, step: int) -> None:
    if step and rank < min(16, width / 10):
        console.notice(
            f"The encoder's outputs have an effective rank of {rank:.1f} out of {width}. If it stays so "
            "low, the model will fine-tune worse than a random one. Lower --lr, or in electra raise "
            "--correction-weight."
        )
