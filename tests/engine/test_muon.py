import pytest
import torch
from ignite.engine import Events

import ignite_lm
import tiny
from ignite_lm.engine.muon import Muon, orthogonalize


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_muon_turns_a_matrix_towards_its_polar_factor(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, v = torch.linalg.svd(matrix, full_matrices=False)
    values = u.T @ orthogonalize(matrix[None])[0] @ v.T
    assert values.diagonal().min() > 0.6 and values.diagonal().max() < 1.25
    assert (values - values.diagonal().diag()).abs().max() < 1e-4


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_muon_equals_the_published_algorithm(shape):
    """Jordan et al., 2024, sized as AdamW's update by Liu et al., 2025: in float64, by singular values."""
    random = torch.Generator().manual_seed(0)
    start, *gradients = torch.randn(5, *shape, generator=random)
    param = torch.nn.Parameter(start.clone())
    ours = Muon([{"params": [param], "muon": True}], torch.float32, lr=0.02, weight_decay=0.1)
    expected, momentum = start.double(), 0
    for gradient in gradients:
        param.grad = gradient.clone()
        ours.step()
        momentum = 0.95 * momentum + gradient.double()
        u, values, v = torch.linalg.svd(gradient + 0.95 * momentum, full_matrices=False)
        values = values / values.norm()
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        expected = expected * (1 - 0.02 * 0.1) - 0.02 * 0.2 * 48**0.5 * (u * values) @ v
    torch.testing.assert_close(param.detach().double(), expected, atol=2e-6, rtol=0)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9 or later")
def test_a_run_with_muon_equals_torchs_muon_and_adamw():
    run = tiny.build(optimizer="muon", arch="llama", max_steps=3, schedule="constant", warmup_steps=0)
    copies = {name: torch.nn.Parameter(param) for name, param in tiny.snapshot(run).items()}
    start, config = tiny.snapshot(run), run.config
    hidden = [param for name, param in copies.items() if name.endswith("proj.weight")]
    rest = [
        {"params": [param], "weight_decay": config.weight_decay * (param.ndim > 1)}
        for name, param in copies.items()
        if not name.endswith("proj.weight")
    ]
    plain = [
        torch.optim.Muon(hidden, config.lr, config.weight_decay, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, config.lr, (config.adam_beta1, config.adam_beta2), config.adam_eps),
    ]

    @run.trainer.on(Events.ITERATION_COMPLETED)
    def follow():
        for name, param in run.objective.named_parameters():
            copies[name].grad = param.grad.clone()
        for optimizer in plain:
            optimizer.step()

    run.fit()
    for name, param in tiny.snapshot(run).items():  # torch's Muon computes in bf16
        assert (param - copies[name]).norm() < 0.05 * (param - start[name]).norm(), name


def test_the_embedding_alone_takes_the_scaled_learning_rate():
    options = {"max_steps": 1, "warmup_steps": 0, "weight_decay": 0, "lr": 0.01, "embedding_lr_scale": 3}
    run = tiny.build(**options)
    before = tiny.snapshot(run)
    run.fit()
    # AdamW's first update moves a weight by the learning rate.
    moved = {name: float((param - before[name]).abs().max()) for name, param in tiny.snapshot(run).items()}
    assert moved == pytest.approx({name: 0.03 if "wte" in name else 0.01 for name in moved}, rel=1e-2)


def test_residual_projections_take_their_own_learning_rate_and_decay_like_the_rest():
    options = {"arch": "llama", "max_steps": 1, "warmup_steps": 0, "weight_decay": 2, "lr": 0.01}
    run = tiny.build(residual_lr_scale=0.25, **options)
    before = {name: param for name, param in tiny.snapshot(run).items() if param.ndim == 2}
    run.fit()
    after = tiny.snapshot(run)
    moved = {name: float((after[name] - 0.98 * param).abs().max()) for name, param in before.items()}
    expected = {name: 0.0025 if "o_proj" in name or "down_proj" in name else 0.01 for name in moved}
    assert moved == pytest.approx(expected, rel=1e-2)
    with pytest.raises(ignite_lm.InputError, match="does not know the layers of gpt2"):
        tiny.build(residual_lr_scale=0.25)
