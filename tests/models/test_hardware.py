import pytest
import torch

import tiny
from ignite_lm.data import sampling
from ignite_lm.data.batches import to_device
from ignite_lm.errors import is_out_of_memory
from ignite_lm.models.patches.hardware import free_memory_bytes

V2 = {
    "proc/self/cgroup": "0::/job/step\n",
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/memory.max": "1000\n",
    "sys/fs/cgroup/job/memory.current": "990\n",
    "sys/fs/cgroup/job/memory.stat": "anon 300\nactive_file 90\ninactive_file 600\n",
}
V1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/job\n",
    "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/job/memory.usage_in_bytes": "990\n",
    "sys/fs/cgroup/memory/job/memory.stat": "inactive_file 1\ntotal_inactive_file 600\n",
}


@pytest.mark.parametrize(("files", "free"), [(V2, 610), (V1, 610), ({}, 4096)])
def test_under_a_limit_the_page_cache_counts_as_free(files, free, tmp_path):
    for name, text in (files | {"proc/meminfo": "MemAvailable:  4 kB\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_memory_bytes(tmp_path) == free


def test_an_apple_gpu_that_is_full_is_recognised():
    assert is_out_of_memory(RuntimeError("MPS backend out of memory (MPS allocated: 9.01 GB, other: 1 MB)."))
    assert not is_out_of_memory(RuntimeError("Placeholder storage has not been allocated on MPS device!"))


def test_no_float64_goes_to_an_apple_gpu(monkeypatch):
    rows = tiny.write_rows(
        "rows.jsonl", [{"text": word, "label": at / 7} for at, word in enumerate(tiny.WORDS)]
    )
    run = tiny.build("classify", data=str(rows), problem="regression")
    batch = run._setup.datasets["train"].batch([0, 1], sampling.EXAMPLE)
    assert run.objective.prepare(batch)["targets"].dtype == torch.float32
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *_, **__: tensor)
    assert to_device(batch, torch.device("mps"))["target"].dtype == torch.float32
