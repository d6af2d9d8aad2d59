"""The other ways to learn from pairs of texts: to rewrite, to reply, to prefer and to search."""

import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from outcome.labelling import Answers, Row, Splits, has_bf16

_SCORED = ("valid", "test")
_MOST_NEW_TOKENS = 64


def nearest(rows: list[Row], encode: Callable[[list[str]], Any]) -> list[str]:
    """For each query, among all the rows' passages."""
    passages = list(dict.fromkeys(row["positive"] for row in rows))
    similarities = encode([row["query"] for row in rows]) @ encode(passages).T
    return [passages[at] for at in np.asarray(similarities.argmax(1)).ravel()]


def simple(workload: str, data: Splits) -> Answers:
    """By TF-IDF, the nearest passage or the nearest training row's target. Of two replies, the longer."""
    if workload == "prefer":
        return {
            split: [len(row["chosen"]) > len(row["rejected"]) for row in data[split]] for split in _SCORED
        }
    from sklearn.feature_extraction.text import TfidfVectorizer

    train = data["train"]
    if workload == "embed":
        words = TfidfVectorizer(sublinear_tf=True).fit(
            row["positive"] for rows in data.values() for row in rows
        )
        return {split: nearest(data[split], words.transform) for split in _SCORED}
    words = TfidfVectorizer(ngram_range=(1, 2))
    known = words.fit_transform(row["prompt"] for row in train)
    found = {
        split: (words.transform(row["prompt"] for row in data[split]) @ known.T).argmax(1)
        for split in _SCORED
    }
    return {split: [train[at]["response"] for at in np.asarray(own).ravel()] for split, own in found.items()}


def _as_chat(role: str, text: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text}]


def _generated(model: Any, tokenizer: Any, rows: list[Row]) -> list[str]:
    import torch

    texts, is_chat = [row["prompt"] for row in rows], not model.config.is_encoder_decoder
    if is_chat:
        asked = [_as_chat("user", text) for text in texts]
        texts = tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
    found, model = [], model.to(torch.bfloat16 if has_bf16() else torch.float32).eval()
    for start in range(0, len(texts), 32):
        side = "left" if is_chat else "right"
        batch = tokenizer(texts[start : start + 32], return_tensors="pt", padding=True, padding_side=side)
        ids = model.generate(
            **batch, max_new_tokens=_MOST_NEW_TOKENS, use_cache=True, num_beams=1 if is_chat else 2
        )
        found += tokenizer.batch_decode(
            ids[:, batch.input_ids.shape[1] * is_chat :], skip_special_tokens=True
        )
    return found


def frozen(workload: str, data: Splits, model: str) -> Answers:
    """The embedding model as it is."""
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer(model)
    return {split: nearest(data[split], encoder.encode) for split in _SCORED}


def _embed(data: Splits, model: str, settings: dict[str, Any]) -> Answers:
    import datasets
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    encoder = st.SentenceTransformer(model)
    arguments = st.SentenceTransformerTrainingArguments(**settings, batch_sampler="no_duplicates")
    rows = datasets.Dataset.from_list(data["train"]).select_columns(["query", "positive"])
    trainer = st.SentenceTransformerTrainer(
        encoder, arguments, rows, loss=MultipleNegativesRankingLoss(encoder)
    )
    trainer.train()
    trainer.save_model()
    return {split: nearest(data[split], encoder.encode) for split in _SCORED}


def _seq2seq(data: Splits, model: str, settings: dict[str, Any]) -> Answers:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    rows = [dict(tokenizer(row["prompt"], text_target=row["response"])) for row in data["train"]]
    trainer = transformers.Trainer(
        transformers.AutoModelForSeq2SeqLM.from_pretrained(model),
        transformers.TrainingArguments(**settings, train_sampling_strategy="group_by_length"),
        transformers.DataCollatorForSeq2Seq(tokenizer),
        rows,
    )
    trainer.train()
    trainer.save_model()
    return {split: _generated(trainer.model, tokenizer, data[split]) for split in _SCORED}


def chats(rows: list[Row], **columns: str) -> Any:
    import datasets

    def chat(row: Row) -> Row:
        replies = {name: _as_chat("assistant", row[column]) for name, column in columns.items()}
        return {"prompt": _as_chat("user", row["prompt"])} | replies

    return datasets.Dataset.from_list(list(map(chat, rows)))


def _dialogue(data: Splits, model: str, settings: dict[str, Any]) -> Answers:
    """Generating is not timed, since a `dialogue` run does none."""
    import trl

    arguments = trl.SFTConfig(
        **settings, gradient_checkpointing=False, train_sampling_strategy="group_by_length"
    )
    trainer = trl.SFTTrainer(model, arguments, train_dataset=chats(data["train"], completion="response"))
    trainer.train()
    trainer.save_model()
    started = time.process_time()
    found = {split: _generated(trainer.model, trainer.processing_class, data[split]) for split in _SCORED}
    return found | {"untimed": [time.process_time() - started]}


def _prefer(data: Splits, model: str, settings: dict[str, Any]) -> Answers:
    """TRL gives only the share of the pairs that it gets right, so the answers are in no order."""
    import trl

    rows = {split: chats(own, chosen="chosen", rejected="rejected") for split, own in data.items()}
    arguments = trl.DPOConfig(**settings, gradient_checkpointing=False, precompute_ref_log_probs=True)
    trainer = trl.DPOTrainer(
        model, args=arguments, train_dataset=rows["train"], eval_dataset={s: rows[s] for s in _SCORED}
    )
    trainer.train()
    trainer.save_model()
    trainer.evaluate()
    logged = {name: value for row in trainer.state.log_history for name, value in row.items()}
    shares = {
        split: next(v for name, v in logged.items() if split in name and "accuracies" in name)
        for split in _SCORED
    }
    return {split: right_ones(share, len(data[split])) for split, share in shares.items()}


def right_ones(share: float, size: int) -> list[bool]:
    return [at < round(share * size) for at in range(size)]


def usual(workload: str, data: Splits, model: str, epochs: int, batch_size: int, lr: float) -> Answers:
    """sentence-transformers, transformers' Trainer or TRL, with fused AdamW and bf16."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "num_train_epochs": epochs,
            "per_device_train_batch_size": batch_size,
            "per_device_eval_batch_size": 5,  # it divides each split, and TRL averages over the batches
            "learning_rate": lr,
            "warmup_steps": 0.1,
            "optim": "adamw_torch_fused",
            "bf16": has_bf16(),
            "use_cpu": True,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        train = {"embed": _embed, "seq2seq": _seq2seq, "dialogue": _dialogue, "prefer": _prefer}[workload]
        return train(data, model, settings)
