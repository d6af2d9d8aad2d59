"""`reinforce` against TRL's GRPOTrainer, as whole commands, in CPU seconds on one thread.

python benchmarks/rewards.py data/snips --model runs/snips-50/best --work /tmp/rewards

Both sides have the same prompts, reward, rate and frozen layers. TRL has bf16, fused AdamW, our allocator
settings, and no dropout or recomputed layers. The gain is in field_f1 on validation rows, by greedy replies.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

from outcome.labelling import has_bf16
from outcomes import HERE, timed, write

PROMPTS, SAMPLES, RATE, LONGEST, SCORED = 4, 8, 5e-5, 96, 200


def theirs(folder: Path, model: str, updates: int, seed: int) -> None:
    import datasets
    import transformers
    import trl

    from ignite_lm.engine.metrics import answers

    def field_f1(completions: list, response: list[str], **rest: object) -> list[float]:
        pairs = zip(completions, response, strict=True)
        return [answers.f1([answers.compared(own[0]["content"], [wanted])]) for own, wanted in pairs]

    rows = map(json.loads, (folder / "train.jsonl").read_text().splitlines())
    chats = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    policy = transformers.AutoModelForCausalLM.from_pretrained(model)
    for frozen in (policy.model.embed_tokens, policy.model.layers[: len(policy.model.layers) // 3]):
        frozen.requires_grad_(False)
    settings = trl.GRPOConfig(
        str(folder / "trl"),
        per_device_train_batch_size=PROMPTS * SAMPLES // 2,
        gradient_accumulation_steps=2,
        num_generations=SAMPLES,
        max_completion_length=LONGEST,
        max_steps=updates,
        learning_rate=RATE,
        warmup_steps=updates // 10,
        seed=seed,
        optim="adamw_torch_fused",
        bf16=has_bf16(),
        use_cpu=True,
        gradient_checkpointing=False,
        disable_dropout=True,
        save_strategy="no",
        report_to="none",
    )
    trainer = trl.GRPOTrainer(policy, field_f1, settings, train_dataset=datasets.Dataset.from_list(chats))
    trainer.train()
    trainer.save_model()


def score(model: Path | str, rows: list[dict[str, str]]) -> float:
    import ignite_lm
    from ignite_lm.engine.metrics import answers

    prompts = [row["prompt"] for row in rows]
    replies = ignite_lm.load(model, max_new_tokens=LONGEST).generate(prompts, json_schema="none")
    return answers.json_scores(replies, [[row["response"]] for row in rows])["field_f1"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", type=lambda name: str(Path(name).resolve()), required=True)
    parser.add_argument("--work", type=lambda name: Path(name).resolve())
    parser.add_argument("--updates", type=int, default=20)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--theirs", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.theirs:
        sys.exit(theirs(arguments.data, arguments.model, arguments.updates, *arguments.seeds))
    train, valid = (
        list(map(json.loads, (arguments.data / f"{split}.jsonl").read_text("utf-8").splitlines()))
        for split in ("train", "valid")
    )
    folder, valid = arguments.work / "data", valid[-SCORED:]
    print(f"The start scores {score(arguments.model, valid):.3f}.\n")
    print("| Seed | Side | Seconds | MB | field_f1 |\n|---|---|---|---|---|")
    for seed in arguments.seeds:
        write({"train": train[-PROMPTS * arguments.updates :], "valid": valid[:1]}, folder)
        shutil.rmtree(run := arguments.work / "run", ignore_errors=True)
        shared = ["--model", arguments.model]
        ours = ["-m", "ignite_lm.run", "reinforce", "--data", str(folder), "--run-dir", str(run), *shared]
        ours += f"--batch-size {PROMPTS} --samples {SAMPLES} --lr {RATE} --max-new-tokens {LONGEST}".split()
        ours += f"--max-steps {arguments.updates} --eval-every 1000 --no-eval-first --seed {seed}".split()
        other = ["-m", "rewards", str(folder), "--theirs", *shared]
        other += ["--updates", str(arguments.updates), "--seeds", str(seed)]
        sides = {"ignite_lm": (ours, HERE.parent, run / "best"), "TRL": (other, HERE, folder / "trl")}
        for side, (command, package, model) in sides.items():
            seconds, memory = timed(command, arguments.work, package)[1].values()
            print(
                f"| {seed} | {side} | {seconds:.0f} | {memory:,.0f} | {score(model, valid):.3f} |", flush=True
            )


if __name__ == "__main__":
    main()
