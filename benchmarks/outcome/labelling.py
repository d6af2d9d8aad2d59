"""The other ways to label texts and words."""

import tempfile
from collections import Counter, defaultdict
from typing import Any

Row = dict[str, Any]
Splits = dict[str, list[Row]]
Answers = dict[str, list[Any]]
_SCORED = ("valid", "test")
_IGNORE = -100


def _by_sentence(tags: list[str], rows: list[Row]) -> list[list[str]]:
    each = iter(tags)
    return [[next(each) for _ in row["tokens"]] for row in rows]


def simple(workload: str, data: Splits, strength: float) -> Answers:
    """TF-IDF of words and letters with a linear head, or the commonest tag of each word."""
    train = data["train"]
    if workload == "tag":
        tags: dict[str, Counter[str]] = defaultdict(Counter)
        for row in train:
            for word, tag in zip(row["tokens"], row["tags"], strict=True):
                tags[word.lower()][tag] += 1
        usual = Counter(tag for row in train for tag in row["tags"])
        return {
            split: [
                [tags.get(word.lower(), usual).most_common(1)[0][0] for word in row["tokens"]]
                for row in data[split]
            ]
            for split in _SCORED
        }
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline, make_union
    from sklearn.svm import LinearSVC

    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    letters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    model = make_pipeline(make_union(words, letters), LinearSVC(C=strength))
    model.fit([row["text"] for row in train], [row["label"] for row in train])
    return {split: model.predict([row["text"] for row in data[split]]).tolist() for split in _SCORED}


def _tokens(row: Row, tokenizer: Any, names: list[str]) -> dict[str, Any]:
    if "text" in row:
        return {"input_ids": tokenizer(row["text"]).input_ids, "labels": names.index(row["label"])}
    # A word that the tokenizer drops still needs a token.
    words = [word if tokenizer.tokenize(word) else "?" for word in row["tokens"]]
    tokens = tokenizer(words, is_split_into_words=True)
    owners = tokens.word_ids()
    firsts = (None if word == before else word for word, before in zip(owners, [None, *owners], strict=False))
    labels = [_IGNORE if word is None else names.index(row["tags"][word]) for word in firsts]
    return {"input_ids": tokens.input_ids, "labels": labels}


def _encoded(data: Splits, model: str) -> tuple[Any, list[str], dict[str, list[Row]]]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model, add_prefix_space=True)
    names = sorted(
        {name for rows in data.values() for row in rows for name in row.get("tags") or [row["label"]]}
    )
    return (
        tokenizer,
        names,
        {split: [_tokens(row, tokenizer, names) for row in rows] for split, rows in data.items()},
    )


def has_bf16() -> bool:
    import torch

    return torch.cpu._is_avx512_bf16_supported()


def frozen(workload: str, data: Splits, model: str) -> Answers:
    """A logistic regression on a frozen encoder's mean vector, or on each word's first token."""
    import numpy as np
    import torch
    import transformers
    from sklearn.linear_model import LogisticRegression

    from outcome.scores import score

    tokenizer, names, encoded = _encoded(data, model)
    encoder = transformers.AutoModel.from_pretrained(
        model, dtype=torch.bfloat16 if has_bf16() else torch.float32
    )

    @torch.inference_mode()
    def vectors(rows: list[Row]) -> np.ndarray:
        order, found = sorted(range(len(rows)), key=lambda at: len(rows[at]["input_ids"])), {}
        for start in range(0, len(rows), 64):
            part = order[start : start + 64]
            batch = tokenizer.pad([{"input_ids": rows[at]["input_ids"]} for at in part], return_tensors="pt")
            for at, hidden in zip(part, encoder(**batch)[0].float(), strict=True):
                own, labels = hidden[: len(rows[at]["input_ids"])], torch.tensor(rows[at]["labels"])
                found[at] = own[labels != _IGNORE] if workload == "tag" else own.mean(0, keepdim=True)
        return torch.cat([found[at] for at in range(len(rows))]).numpy()

    features = {split: vectors(rows) for split, rows in encoded.items()}
    centre = features["train"].mean(0)
    scale = np.linalg.norm(features["train"] - centre, axis=1).mean()
    features = {split: (own - centre) / scale for split, own in features.items()}
    labels = [name for row in data["train"] for name in row.get("tags") or [row["label"]]]

    def answers(strength: float) -> Answers:
        head = LogisticRegression(C=strength, max_iter=300).fit(features["train"], labels)
        found = {split: head.predict(features[split]).tolist() for split in _SCORED}
        return {
            split: _by_sentence(own, data[split]) if workload == "tag" else own
            for split, own in found.items()
        }

    return max(
        map(answers, (1, 3, 10, 30, 100)), key=lambda own: score(workload, own["valid"], data["valid"])
    )


def usual(workload: str, data: Splits, model: str, epochs: int, batch_size: int, lr: float) -> Answers:
    """transformers' Trainer, with fused AdamW, length grouping and bf16.

    With many rows it keeps its best epoch. With few it keeps the last, since validating would take longest.
    """
    import transformers

    from outcome.scores import score

    tokenizer, names, encoded = _encoded(data, model)
    tags, each_epoch = workload == "tag", len(data["train"]) > 2 * len(data["valid"])

    def named(logits: Any, labels: Any) -> list[Any]:
        if not tags:
            return [names[id_] for id_ in logits.argmax(-1)]
        return [
            [names[id_] for id_ in row[own != _IGNORE]]
            for row, own in zip(logits.argmax(-1), labels, strict=True)
        ]

    # Sorted, so that evaluation pads little.
    orders = {
        split: sorted(range(len(encoded[split])), key=lambda at: len(encoded[split][at]["input_ids"]))
        for split in _SCORED
    }
    scored = {split: [encoded[split][at] for at in order] for split, order in orders.items()}
    valid = [data["valid"][at] for at in orders["valid"]]
    transformers.set_seed(0)
    auto = getattr(transformers, f"AutoModelFor{'Token' if tags else 'Sequence'}Classification")
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=batch_size,
            per_device_eval_batch_size=64,
            num_train_epochs=epochs,
            learning_rate=lr,
            weight_decay=0.01,
            warmup_steps=0.1,
            optim="adamw_torch_fused",
            train_sampling_strategy="group_by_length",
            eval_strategy="epoch" if each_epoch else "no",
            save_strategy="epoch" if each_epoch else "no",
            save_only_model=True,
            load_best_model_at_end=each_epoch,
            metric_for_best_model="score",
            bf16=has_bf16(),
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
        )

        class InOrder(transformers.Trainer):
            def _get_eval_sampler(self, eval_dataset: Any) -> None:
                """Length grouping would shuffle the answers."""

        trainer = InOrder(
            auto.from_pretrained(model, num_labels=len(names)),
            arguments,
            transformers.DataCollatorForTokenClassification(tokenizer) if tags else None,
            encoded["train"],
            scored["valid"],
            tokenizer,
            compute_metrics=lambda found: {"score": score(workload, named(*found), valid)},
        )
        trainer.train()
        trainer.save_model()
        trainer.compute_metrics = None
        found = {split: named(*trainer.predict(rows)[:2]) for split, rows in scored.items()}
    return {
        split: [own for _, own in sorted(zip(orders[split], found[split], strict=True))] for split in _SCORED
    }
