"""transformers' Trainer on the work that ignite_lm does: the same model, examples, batch and precision."""

import time
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn import functional

from ignite_lm.data.batches import IGNORE
from ignite_lm.running.budget.timing import clock
from ignite_lm.running.startup.sequence import Setup
from ignite_lm.workloads.base import Workload


class Electra(nn.Module):
    """The two stock models, joined as the usual scripts join them."""

    def __init__(self, discriminator: Any, generator: Any) -> None:
        super().__init__()
        self.discriminator, self.generator = discriminator, generator

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor, labels: torch.Tensor) -> dict:
        made, picked = self.generator(input_ids, attention_mask, labels=labels), labels != IGNORE
        corrupted = input_ids.clone()
        corrupted[picked] = functional.gumbel_softmax(made.logits[picked].detach().float()).argmax(-1)
        found = self.discriminator(corrupted, attention_mask, labels=(picked & (corrupted != labels)).long())
        return {"loss": made.loss + 50 * found.loss}


def _example(example: dict[str, Any], lm_type: str) -> dict[str, Any]:
    if "actual" in example:  # a text with its label, or words with their tags
        return {"input_ids": example["input_ids"], "labels": example.get("labels", example.get("target"))}
    ids, labels = example["input_ids"].tolist(), example.get("labels")
    if lm_type == "masked":
        return {"input_ids": ids}
    if lm_type == "seq2seq":
        return {"input_ids": ids, "labels": labels.tolist()}
    # A stock causal model shifts the labels itself. Blocks keep their length, pairs their last token.
    if "words" in example:
        return {"input_ids": ids, "labels": ids}
    return {"input_ids": [*ids, int(labels[-1])], "labels": [IGNORE, *labels.tolist()]}


def _collator(workload: Workload) -> Any:
    tokenizer = workload.tokenizer
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if workload.name == "classify":
        return transformers.DataCollatorWithPadding(tokenizer)
    if workload.name == "tag":
        return transformers.DataCollatorForTokenClassification(tokenizer)
    if workload.lm_type != "masked":
        return transformers.DataCollatorForSeq2Seq(tokenizer)
    fates = {"mask_replace_prob": 0.85, "random_replace_prob": 0.0} if workload.name == "electra" else {}
    return transformers.DataCollatorForLanguageModeling(tokenizer, **fates)


def _arguments(workload: Workload, folder: str, precision: str) -> dict[str, Any]:
    return {
        "output_dir": folder,
        "per_device_train_batch_size": workload.config.batch_size,
        "per_device_eval_batch_size": workload.config.eval_batch_size,
        "bf16": precision == "bf16",
        "fp16": precision == "fp16",
        "use_cpu": workload.config.device == "cpu",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


class Clock(transformers.TrainerCallback):
    def __init__(self, warm_up: int) -> None:
        self.warm_up = warm_up
        self.times: list[float] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step in (self.warm_up, args.max_steps):
            self.times.append(clock(args.device))


def train(setup: Setup, folder: str, precision: str, grouped: bool, warm_up: int) -> float:
    """Tokens a second, without padding. Examples would not do, since grouping starts with the longest."""
    workload = setup.workload
    config, parts = workload.config, list(workload.objective.parts().values())
    examples = [_example(example, workload.lm_type) for example in setup.datasets["train"].examples]
    collator, tokens = _collator(workload), []

    def collate(rows: list[dict[str, list[int]]]) -> Any:
        sides = ("input_ids", "labels") if workload.lm_type == "seq2seq" else ("input_ids",)
        tokens.append(sum(len(row[side]) for row in rows for side in sides))
        return collator(rows)

    arguments = transformers.TrainingArguments(
        **_arguments(workload, folder, precision),
        max_steps=config.max_steps,
        learning_rate=config.lr,
        optim="adamw_torch_fused",
        train_sampling_strategy="group_by_length" if grouped else "random",
        torch_compile=config.compile,
        logging_nan_inf_filter=False,  # it reads the loss back at each step
    )
    model, timer = Electra(*parts) if len(parts) > 1 else parts[0], Clock(warm_up)
    transformers.Trainer(model, arguments, collate, examples, callbacks=[timer]).train()
    return sum(tokens[warm_up : config.max_steps]) / (timer.times[1] - timer.times[0])


def generate(setup: Setup, folder: str, precision: str) -> float:
    """Examples a second, for the loss and the generated text. The model has ignite_lm's decoding settings."""
    workload = setup.workload
    examples = [_example(example, "seq2seq") for example in setup.datasets["valid"].examples]
    arguments = transformers.Seq2SeqTrainingArguments(
        **_arguments(workload, folder, precision), predict_with_generate=True
    )
    trainer = transformers.Seq2SeqTrainer(workload.objective.model, arguments, _collator(workload))
    started = time.perf_counter()
    trainer.predict(examples)
    return len(examples) / (time.perf_counter() - started)
