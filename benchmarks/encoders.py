"""Did pretraining help? Fine-tune encoders in plain transformers, beside the same network untrained.

python benchmarks/encoders.py runs/mlm-*/best --intents data/banking77 --words data/ud-pud

The encoders are one recipe under several seeds, and the n-th is fine-tuned with seed n. Each side takes the
learning rate at which its first seed does best on the validation rows, and is scored once on the test rows.
"""

import argparse
import csv
import random
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.functional import cross_entropy, pad
from torch.nn.utils.rnn import pad_sequence

Row = tuple[list[str], list[str]]  # words and their tags, or one text and its label
Encoded = tuple[torch.Tensor, torch.Tensor]
EPOCHS, BATCH, ROWS = 5, 16, 1000
TASKS = {
    "tags": "parts of speech",
    "mean": "intents, from the mean of the tokens",
    "stock": "intents, by the stock head",
}


def read_intents(folder: Path) -> dict[str, list[Row]]:
    def rows(name: str) -> list[Row]:
        with (folder / name).open(newline="") as file:
            return [([row["text"]], [row["category"]]) for row in csv.DictReader(file)]

    drawn = random.Random(0).sample(rows("train.csv"), 2 * ROWS)
    return {"train": drawn[:ROWS], "valid": drawn[ROWS:], "test": rows("test.csv")}


def read_words(folder: Path) -> dict[str, list[Row]]:
    def sentences(name: str) -> list[Row]:
        blocks = (folder / f"{name}.conllu").read_text().strip().split("\n\n")
        lines = [[line.split("\t") for line in block.split("\n")] for block in blocks]
        words = [[cells for cells in block if cells[0].isdecimal()] for block in lines]
        return [([cells[1] for cells in block], [cells[3] for cells in block]) for block in words]

    return {"train": sentences("train"), "valid": sentences("dev"), "test": sentences("test")}


def encode(row: Row, tokenizer: Any, labels: list[str], tags: bool) -> Encoded:
    """A word's tag goes to the token that holds its first letter."""
    words, names = row
    encoding = tokenizer(" ".join(words), truncation=True, max_length=128)
    if not tags:
        return torch.tensor(encoding.input_ids), torch.tensor([labels.index(names[0])])
    targets, start = torch.full((len(encoding.input_ids),), -100), 0
    for word, name in zip(words, names, strict=True):
        if (token := encoding.char_to_token(start)) is not None:
            targets[token] = labels.index(name)
        start += len(word) + 1
    return torch.tensor(encoding.input_ids), targets


def new_model(path: str, task: str, labels: int, pretrained: bool) -> Any:
    head = "Sequence" if task == "stock" else "Token"
    auto = getattr(transformers, f"AutoModelFor{head}Classification")
    # On a CPU, the fused attention's backward pass takes longer in bf16 than all the rest.
    config = transformers.AutoConfig.from_pretrained(path, num_labels=labels, attn_implementation="eager")
    return auto.from_pretrained(path, config=config) if pretrained else auto.from_config(config)


def padded(rows: list[torch.Tensor], value: int) -> torch.Tensor:
    """To one of few lengths, since a CPU compiles a bf16 kernel for each shape."""
    table = pad_sequence(rows, True, value)
    return pad(table, (0, -table.shape[1] % 8), value=value)


def predict(model: Any, task: str, rows: list[Encoded]) -> Encoded:
    """Logits and targets, at the positions that have a target."""
    ids = padded([ids for ids, _ in rows], model.config.pad_token_id)
    mask = padded([torch.ones_like(ids) for ids, _ in rows], 0)
    targets = (
        padded([tags for _, tags in rows], -100) if task == "tags" else torch.stack([row[1] for row in rows])
    )
    with torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported()):
        logits = model(input_ids=ids, attention_mask=mask).logits.float()
    if task == "mean":  # the head is linear, so the mean of its logits is the head on the mean
        logits = (logits * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    return logits.view(*targets.shape, -1)[targets >= 0], targets[targets >= 0]


def fine_tune(model: Any, task: str, rows: list[Encoded], lr: float) -> Any:
    batches = [part for _ in range(EPOCHS) for part in torch.randperm(len(rows)).split(BATCH)]
    optimizer = torch.optim.AdamW(model.train().parameters(), lr, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    for batch in batches:
        cross_entropy(*predict(model, task, [rows[at] for at in batch])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model.eval()


@torch.no_grad()
def accuracy(model: Any, task: str, rows: list[Encoded]) -> float:
    rows = sorted(rows, key=lambda row: len(row[0]))
    parts = [predict(model, task, rows[at : at + 64]) for at in range(0, len(rows), 64)]
    return 100 * torch.cat([logits.argmax(-1) == targets for logits, targets in parts]).float().mean().item()


def side(arguments: argparse.Namespace, task: str, data: dict[str, list[Row]], pretrained: bool) -> str:
    labels = sorted({name for rows in data.values() for _, names in rows for name in names})

    def trained(seed: int, lr: float) -> tuple[float, Callable[[], float]]:
        """The validation accuracy, and how to get the one that is reported."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(path := arguments.encoders[seed])
        train, valid, scored = (
            [encode(row, tokenizer, labels, task == "tags") for row in data[split]]
            for split in ("train", "valid", arguments.split)
        )
        torch.manual_seed(seed)
        model = fine_tune(new_model(path, task, len(labels), pretrained), task, train, lr)
        return accuracy(model, task, valid), lambda: accuracy(model, task, scored)

    tried = {lr: trained(0, lr) for lr in arguments.lr}
    best = max(tried, key=lambda lr: tried[lr][0])
    scores = [tried[best][1](), *(trained(seed, best)[1]() for seed in range(1, len(arguments.encoders)))]
    return (
        f"{statistics.mean(scores):.1f} ({min(scores):.1f} to {max(scores):.1f}) at {best:g}; "
        f"validation {', '.join(f'{valid:.1f}' for valid, _ in tried.values())}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("encoders", nargs="+")
    parser.add_argument("--intents", type=Path, required=True, help="Banking77's train.csv and test.csv")
    parser.add_argument("--words", type=Path, required=True, help="train, dev and test files in CoNLL-U")
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--lr", nargs="+", type=float, default=[5e-4, 1e-3, 2e-3, 4e-3, 8e-3, 16e-3])
    parser.add_argument(
        "--sides", nargs="+", choices=["pretrained", "random"], default=["pretrained", "random"]
    )
    parser.add_argument("--split", choices=["valid", "test"], default="test", help="valid, while you tune")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for task in arguments.tasks:
        data = read_words(arguments.words) if task == "tags" else read_intents(arguments.intents)
        for name in arguments.sides:
            print(f"{TASKS[task]}, {name}: {side(arguments, task, data, name == 'pretrained')}", flush=True)


if __name__ == "__main__":
    main()
