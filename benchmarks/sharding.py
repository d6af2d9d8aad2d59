"""Each rank's peak memory with --shard, beside one unsharded process's. It needs no network.

python benchmarks/sharding.py --layers 31 --width 1024 --ranks 4

Each side starts, trains, evaluates, saves and exports, and is then started again to resume and do the same.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import ignite_lm
from ignite_lm.engine.parallel import fsdp  # noqa: F401 (it counts among the libraries)
from ignite_lm.models.patches.allocator import TUNABLES

RUN = {"data": "sample", "arch": "gpt2", "optimizer": "adamw", "max_length": 32, "batch_size": 4, "lr": 1e-4}
RUN |= {"eval_limit": 4, "keep_checkpoints": 1, "precision": "fp32", "device": "cpu", "eval_first": False}


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def one_start(arguments: argparse.Namespace) -> None:
    """A tiny run comes first. What it takes is the libraries' own."""
    folder, shard = Path(arguments.folder), "RANK" in os.environ
    tiny = {"embed_dim": 16, "num_layers": 1, "max_steps": 1, "run_dir": folder / f"tiny-{arguments.steps}"}
    ignite_lm.build("wikitext", **RUN | tiny, shard=shard).fit()
    libraries = peak_mb()
    sizes = {"embed_dim": arguments.width, "num_layers": arguments.layers, "max_steps": arguments.steps}
    sizes["hidden_dim"] = 4 * arguments.width
    run = ignite_lm.build("wikitext", **RUN | sizes, run_dir=folder / "run", shard=shard)
    nll = run.fit()["valid"]["nll"]
    found = {"mb": peak_mb() - libraries, "nll": nll, "size": run.model.num_parameters()}
    (folder / f"peak-{arguments.steps}-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(found))


def measure(ranks: int) -> float:
    os.environ["GLIBC_TUNABLES"] = TUNABLES  # as the command line has them
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks), "--master-addr", "127.0.0.1"]
    with tempfile.TemporaryDirectory() as folder:
        for steps in ("2", "3"):
            command = [
                sys.executable,
                *launcher * (ranks > 1),
                *sys.argv,
                "--folder",
                folder,
                "--steps",
                steps,
            ]
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                sys.exit(done.stdout + done.stderr)
        found = [json.loads(path.read_text()) for path in sorted(Path(folder).glob("peak-*"))]
    peaks = ", ".join(f"{each['mb']:,.0f}" for each in found)
    print(f"{found[0]['size'] / 1e6:,.0f}M parameters, ranks {ranks}: NLL {found[-1]['nll']:.5f}, MB {peaks}")
    return max(each["mb"] for each in found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=31)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    parser.add_argument("--steps", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.folder:
        one_start(arguments)
    else:
        print(f"The largest rank takes {measure(arguments.ranks) / measure(1):.2f} of one process's memory.")


if __name__ == "__main__":
    main()
