"""`generate` against transformers with bf16 weights and sorted batches, in CPU seconds on one thread.

python benchmarks/generating.py data --work /tmp/generating

Both are whole commands. The prompts are users' turns of Schema-Guided Dialogue, whose answers are uneven.
"""

import argparse
import csv
import json
import random
import sys
from pathlib import Path

from outcome.cells import SMOLLM
from outcome.labelling import has_bf16
from outcomes import HERE, compared, timed, write

LONGEST = 96
JOBS = {"greedy-8": (8, 1), "greedy-128": (128, 1), "samples-2": (2, 8), "samples-24": (24, 8)}


def theirs(folder: Path, samples: int, batch_size: int) -> None:
    import torch
    import transformers

    dtype = torch.bfloat16 if has_bf16() else torch.float32
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=dtype)
    texts = sorted((json.loads(line)["prompt"] for line in (folder / "test.jsonl").open()), key=len)
    sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": samples} if samples > 1 else {}
    size, outputs = max(1, batch_size // samples), []
    for start in range(0, len(texts), size):
        chats = [[{"role": "user", "content": text}] for text in texts[start : start + size]]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=LONGEST, **sampling)[:, inputs.input_ids.shape[1] :]
        outputs += tokenizer.batch_decode(ids, skip_special_tokens=True)
    write({"theirs": [{"prediction": text} for text in outputs]}, folder / "other")


def characters(file: Path) -> int:
    return sum(len(json.loads(line)["prediction"]) for line in file.open())


def one_run(folder: Path, size: int, samples: int, batch_sizes: list[int]) -> tuple[float, float]:
    """The other side's time is that of its best batch size."""
    (folder / "ours.jsonl").unlink(missing_ok=True)
    command = ["-m", "ignite_lm.run", "generate", SMOLLM, "--max-new-tokens", str(LONGEST)]
    command += ["--input", f"{folder}/test.jsonl", "--output", f"{folder}/ours.jsonl"]
    if samples > 1:
        command += ["--temperature", "1", "--num-return-sequences", str(samples), "--seed", "0"]
    ours = timed(command, folder.parent, HERE.parent)[1]["seconds"]
    others = [
        ["-m", "generating", str(folder), "--theirs", str(samples), str(batch_size)]
        for batch_size in {min(own, size * samples) for own in batch_sizes}
    ]
    return ours, min(timed(other, folder.parent, HERE)[1]["seconds"] for other in others)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=lambda name: Path(name).resolve())
    parser.add_argument("--jobs", nargs="*", choices=list(JOBS), default=list(JOBS))
    parser.add_argument(
        "--batch-sizes", nargs="*", type=int, default=[32, 64], help="that transformers tries"
    )
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--theirs", nargs=2, type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.theirs:
        sys.exit(theirs(arguments.data, *arguments.theirs))
    with (arguments.data / "sgd-dialogue/Test.csv").open(encoding="utf-8", newline="") as file:
        prompts = [{"prompt": next(iter(row.values()))} for row in csv.DictReader(file)]
    random.Random(0).shuffle(prompts)
    print("| Prompts | Outputs for each | ignite_lm | transformers | Times as fast | Our text, of theirs |")
    print("|---|---|---|---|---|---|")
    for job in arguments.jobs:
        (size, samples), folder = JOBS[job], arguments.work / job
        write({"test": prompts[:size]}, folder)
        runs = [one_run(folder, size, samples, arguments.batch_sizes) for _ in range(arguments.runs)]
        share = characters(folder / "ours.jsonl") / characters(folder / "other/theirs.jsonl")
        print(f"| {size} | {samples} | {compared(runs)} | {share:.2f} |", flush=True)


if __name__ == "__main__":
    main()
