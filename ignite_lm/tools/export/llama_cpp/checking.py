"""A GGUF file in llama.cpp, against the model that it came from."""

import math
import statistics
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from ignite_lm.data import sampling
from ignite_lm.tools.export.llama_cpp import runtime
from ignite_lm.tools.export.llama_cpp.writing import Plan
from ignite_lm.tools.export.subject import Subject

_LONGEST, _PROMPTS, _LIKELIEST, _CHUNKS = 256, 16, 20, 16
_QUESTION = [{"role": "user", "content": "Where is the old bridge?"}]


def _prompts(subject: Subject, length: int) -> list[list[int]]:
    """Of many lengths."""
    rows = [list(map(int, example["input_ids"])) for example in sampling.limited(subject.examples, _PROMPTS)]
    rows = rows or subject.workload.tokenizer(subject.texts[:_PROMPTS]).input_ids
    return [ids[: max(1, min(len(ids), length - 2) * (at % 4 + 1) // 4)] for at, ids in enumerate(rows[::-1])]


def _log_probability_difference(subject: Subject, server: runtime.Server, ids: list[int]) -> float:
    expected = subject.model(torch.tensor([ids]), logits_to_keep=1).logits[0, -1].log_softmax(-1)
    # A token that is half a character would come with no probabilities.
    forced = [[subject.workload.codec.encode("a")[-1], 1000]]
    answer = server.post(
        "/completion", prompt=ids, n_predict=1, n_probs=_LIKELIEST, logit_bias=forced, cache_prompt=False
    )
    # Far down, fp32 rounds a probability to nothing.
    likeliest = (
        each for each in answer["completion_probabilities"][0]["top_logprobs"] if each["logprob"] > -30
    )
    return max(abs(each["logprob"] - float(expected[each["id"]])) for each in likeliest)


def _cosine(subject: Subject, server: runtime.Server, ids: list[int]) -> float:
    """The least, over the tokens."""
    expected = subject.model.base_model(torch.tensor([ids])).last_hidden_state[0]
    found = torch.tensor(server.post("/embedding", content=ids)[0]["embedding"])
    return float(functional.cosine_similarity(found, expected).min())


def _perplexity(subject: Subject, ids: list[int], length: int, chunks: int, start: list[int]) -> float:
    """As llama-perplexity takes it."""
    losses = []
    for at in range(0, chunks * length, length):
        chunk = torch.tensor(start + ids[at + len(start) : at + length])
        logits = subject.model(chunk[None]).logits[0]
        losses.append(float(functional.cross_entropy(logits[length // 2 : -1], chunk[length // 2 + 1 :])))
    return math.exp(statistics.fmean(losses))


def _writes_the_runs_prompt(subject: Subject, server: runtime.Server) -> bool:
    prompt = server.post("/apply-template", messages=_QUESTION)["prompt"]
    return server.tokens(prompt) == subject.workload.prompt_ids(_QUESTION[0]["content"])


@torch.no_grad()
def check(subject: Subject, plan: Plan, file: Path) -> dict[str, Any]:
    tokenizer, length = subject.workload.tokenizer, min(_LONGEST, plan.converted.settings["context_length"])
    is_encoder, prompts = plan.converted.is_encoder, _prompts(subject, length)
    with runtime.serving(
        file, length, *(["--embedding", "--pooling", "none"] if is_encoder else [])
    ) as server:
        start, end = server.tokens(""), subject.workload.codec.suffix if is_encoder else []
        start = start[: len(start) - len(end)]
        expected = (start + ids + end for ids in tokenizer(subject.texts, add_special_tokens=False).input_ids)
        found = {
            "runtime": "llama.cpp",
            "equal_tokenizations": statistics.fmean(
                map(list.__eq__, map(server.tokens, subject.texts), expected)
            ),
        }
        if is_encoder:
            return found | {"least_cosine": min(_cosine(subject, server, ids) for ids in prompts)}
        found["largest_difference"] = max(
            _log_probability_difference(subject, server, ids) for ids in prompts
        )
        found |= {"same_prompt": _writes_the_runs_prompt(subject, server)} if plan.template else {}
        text = "\n".join(text.rstrip("\n") for text in subject.texts)[: 8 * length * _CHUNKS]
        ids = server.tokens(text, special=False)
    # llama-perplexity needs two chunks.
    if (chunks := min(_CHUNKS, len(ids) // length)) < 2:
        return found
    before = _perplexity(subject, ids, length, chunks, start)
    after = runtime.perplexity(file, text, length, chunks)
    return found | {"score": {"name": "perplexity", "before": before, "after": after}}
