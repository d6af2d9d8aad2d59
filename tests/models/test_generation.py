import copy
from pathlib import Path

import pytest
import torch
import transformers

import tiny
from ignite_lm.models.decoding.generation import generate


def lively(name, **changes):
    """Weights large enough that what is written depends on every token and position."""
    run = tiny.build(name, **changes)
    torch.manual_seed(0)
    with torch.no_grad():
        for param in run.model.parameters():
            param += torch.randn_like(param)
    return run


@pytest.mark.parametrize("beams", [1, 4])
@pytest.mark.parametrize("name", ["summarize", "seq2seq"])
def test_batched_generation_equals_one_at_a_time(name, beams):
    model = lively(name, beam_size=beams).model.eval()
    prompts = [[7, 8], [20, 21, 22, 23, 24], list(range(40, 49))]
    stock = type(model)(copy.deepcopy(model.config)).eval()
    stock.set_attn_implementation("eager")
    stock.load_state_dict(model.state_dict())
    stock.generation_config = model.generation_config
    outputs = [stock.generate(torch.tensor([prompt]))[0].tolist() for prompt in prompts]
    alone = [
        ids[len(prompt) if name == "summarize" else 1 :] for prompt, ids in zip(prompts, outputs, strict=True)
    ]
    assert [each.ids for each in generate(model, prompts)] == alone
    assert [each.ids for each in generate(model, prompts[::-1])] == alone[::-1]
    assert len(set(map(tuple, alone))) > 1


def test_a_checkpoints_decoding_settings_have_no_say():
    start = lively("summarize", max_length=128)
    start.model.generation_config = transformers.GenerationConfig(max_length=20, no_repeat_ngram_size=1)
    start.objective.export(Path("start"), start.tokenizer)
    other = tiny.write_rows(
        "other.jsonl", [row | {"target": "x"} for row in tiny.lines(tiny.DATA["pairs"] / "test.jsonl")]
    )
    runs = [
        tiny.fit("summarize", model="start", max_new_tokens=40, lr=0, test=test) for test in (None, other)
    ]
    result = tiny.metrics(runs[0].dir)
    assert result["valid"]["at_limit"] == result["test"]["at_limit"] == 1
    assert result["scoring"]["max_new_tokens"] == 40
    exported = transformers.AutoModelForCausalLM.from_pretrained(runs[0].dir / "best")
    assert exported.generate(torch.tensor([[5, 6]])).shape == (1, 42)
    assert exported.generation_config.no_repeat_ngram_size is None
    written = [[row["prediction"] for row in tiny.lines(run.dir / "predictions/test.jsonl")] for run in runs]
    assert written[0] == written[1]
