import signal

import pytest
import torch

import tiny
from ignite_lm.models.patches import gpu_attention, varlen

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-3), ("bf16", 0.03), ("fp16", 0.03)])
@pytest.mark.parametrize("name", [*tiny.WORKLOADS, "prefer", "embed", "rerank"])
def test_a_gpu_run_equals_the_cpus(name, precision, error):
    gpu, cpu = (
        tiny.build(name, device="cuda", precision=precision, max_steps=12),
        tiny.fit(name, max_steps=12),
    )
    gpu.trainer.update.precision.start_low()  # skipped updates would leave it behind
    gpu.fit()
    assert gpu.model.device.type == "cuda"
    assert tiny.curve(gpu.dir, "train/loss")[-1] == pytest.approx(
        tiny.curve(cpu.dir, "train/loss")[-1], rel=error
    )


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", [*tiny.WORKLOADS, "prefer", "embed", "rerank"])
def test_a_steady_step_never_waits_for_the_gpu(name, precision, optimizer):
    run = tiny.build(
        name,
        device="cuda",
        precision=precision,
        optimizer=optimizer,
        log_every=100,
        train_limit=32,
        max_steps=8,
    )
    tiny.at_step(run, 5, lambda: torch.cuda.set_sync_debug_mode("error"))
    tiny.at_step(run, 7, lambda: torch.cuda.set_sync_debug_mode("default"))
    try:
        assert run.fit()["status"] == "finished"
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_run_moves_from_gpu_to_cpu():
    run = tiny.build(device="cuda", run_dir="run")
    tiny.at_step(run, 3, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        run.fit()
    assert tiny.build(run_dir="run").fit()["valid"] == pytest.approx(tiny.build().fit()["valid"], rel=1e-3)


def test_compiling_changes_nothing():
    compiled, plain = (tiny.build(device="cuda", compile=on).fit() for on in (True, False))
    assert compiled["valid"] == pytest.approx(plain["valid"], rel=1e-3)


def test_packed_rows_reach_the_variable_length_kernel():
    if varlen._kernel is None or torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("needs a recent torch and a GPU with flash attention")
    for window in (varlen.CAUSAL, (-1, -1), (64, 64)):
        assert varlen.agrees(torch.device("cuda"), torch.bfloat16, 64, window)


@pytest.mark.parametrize("name", [*tiny.WORKLOADS, "prefer", "reinforce", "embed", "rerank"])
def test_no_workload_falls_to_the_math_kernel(name, capsys, monkeypatch):
    monkeypatch.setattr(gpu_attention, "_tried", set())
    monkeypatch.setattr(gpu_attention, "_reported", set())
    tiny.fit(name, device="cuda", precision="auto", embed_dim=192, num_heads=3, dropout=0.1)
    assert "no fused kernel" not in capsys.readouterr().err
