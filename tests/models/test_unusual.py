"""Experts, local attention and state-space models give the stock model's loss, or say what is off."""

import math

import pytest
import torch
import transformers

import folders
import ignite_lm
import tiny
from chats import on
from families import SIZE
from ignite_lm.data import sampling
from ignite_lm.data.batches import IGNORE
from ignite_lm.models.decoding.generation import generate
from ignite_lm.models.decoding.settings import Decoding

HEADS = SIZE | {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = HEADS | {"num_local_experts": 4, "num_experts_per_tok": 2}
VISION = SIZE | {"image_size": 8, "patch_size": 4}
MODELS = {
    "mixtral": EXPERTS | {"output_router_logits": True, "router_aux_loss_coef": 0.5},
    "gemma3": {
        "text_config": HEADS | {"sliding_window": 3, "vocab_size": 320},
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    },
    "mistral": HEADS | {"sliding_window": 3},
    "llama4_text": EXPERTS
    | {"attention_chunk_size": 3, "intermediate_size_mlp": 24, "num_experts_per_tok": 1},
    "gpt_neo": {
        "hidden_size": 16,
        "num_layers": 2,
        "num_heads": 2,
        "window_size": 3,
        "attention_types": [[["global", "local"], 1]],
    },
    "gpt_oss": EXPERTS | {"sliding_window": 3},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
    "cohere": SIZE,
    "albert": SIZE | {"embedding_size": 8},
}


def saved(family):
    tokenizer = tiny.workload("mlm" if family == "albert" else "dialogue").tokenizer
    ids = (
        {}
        if family == "gemma3"
        else {"vocab_size": 320, "pad_token_id": 2, "bos_token_id": 0, "eos_token_id": 1}
    )
    auto = transformers.AutoModelForMaskedLM if family == "albert" else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(family, **ids, **MODELS[family])).eval()
    with torch.no_grad():
        for param in model.parameters():
            param += 0.2 * torch.randn_like(param)
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")
    return model


@pytest.mark.parametrize("family", ["gemma3", "mistral", "llama4_text", "gpt_neo", "gpt_oss"])
def test_examples_longer_than_a_window_get_the_stock_models_loss(family):
    stock, total = saved(family), 0
    run = tiny.build("dialogue", model="base", eval_only=True, max_length=64)
    for example in run._setup.datasets["valid"].examples:
        logits = stock(input_ids=torch.tensor(example["input_ids"])[None].long()).logits[0]
        total += torch.nn.functional.cross_entropy(
            logits, torch.tensor(example["labels"]).long(), reduction="sum"
        )
    assert run.fit()["valid"]["nll_sum"] == pytest.approx(total.item(), rel=1e-5)
    assert run.objective.layout != "packed"


@pytest.mark.parametrize("family", sorted({*MODELS, *folders.DECODERS, "gemma4_text"} - {"albert"}))
def test_greedy_tokens_are_those_of_transformers(family):
    stock = saved(family) if family in MODELS else folders.write(family, "ForCausalLM", "base")
    model = ignite_lm.load("base", precision="fp32").model
    ends = model.generation_config.eos_token_id
    prompts = [[12, 13, 14, 15, *range(20, 20 + size)] for size in (1, 9, 4, 0)]
    settings = {"max_new_tokens": 10, "eos_token_id": ends, "do_sample": False}
    settings |= {"output_router_logits": False} if family == "mixtral" else {}
    for prompt, (ids, end, _) in zip(
        prompts, generate(model, prompts, Decoding(max_new_tokens=10)), strict=True
    ):
        expected = stock.generate(torch.tensor([prompt]), **settings)[0, len(prompt) :].tolist()
        assert ids + [end] * (end is not None) == expected


def test_the_balancing_loss_is_a_logged_term_and_the_total_is_the_stock_models():
    stock, rows = (
        saved("mixtral"),
        [{"source": "red fox runs far", "target": "old man"}, {"source": "a", "target": "b"}],
    )
    run = tiny.build("dialogue", **on(*rows, model="base", generate=True))
    batch = run._setup.datasets["train"].batch([0, 1], sampling.EXAMPLE)
    output = stock(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"])
    nll = torch.nn.functional.cross_entropy(
        output.logits.flatten(0, 1), batch["labels"].flatten(), ignore_index=IGNORE
    )
    run.fit()
    assert tiny.curve(run.dir, "train/aux_loss")[0] == pytest.approx(output.aux_loss.item(), rel=1e-5)
    assert tiny.curve(run.dir, "train/loss")[0] == pytest.approx(
        (nll + 0.5 * output.aux_loss).item(), rel=1e-5
    )


@pytest.mark.parametrize("family", ["mamba", "llama4_text", "gpt_oss"])
def test_lora_works_and_names_the_experts_that_it_leaves(family, opening):
    saved(family)
    options = {"lora_rank": 2, "lr": 0.02, "max_length": 64, "eval_first": True}
    result = tiny.build("dialogue", model="base", run_dir="run", **options).fit()
    assert result["valid"]["nll"] < result["baseline"]["nll"]
    assert ("does not reach this model's experts" in opening()) == (family != "mamba")
    merged = tiny.build("dialogue", model="run/best", eval_only=True, max_length=64).fit()
    assert merged["valid"]["nll"] == pytest.approx(result["valid"]["nll"], abs=1e-4)


def test_nanochat_from_scratch_packs_and_still_starts_at_zero():
    run = tiny.build("dialogue", arch="nanochat")
    assert run.objective.layout == "packed" and not run.model.model.layers[0].self_attn.o_proj.weight.any()


def test_muon_finds_alberts_shared_layer():
    saved("albert")
    run = tiny.build("mlm", model="base", optimizer="muon", max_length=32)
    assert sum(len(group["params"]) for group in run.optimizer.param_groups if group["muon"]) == 6
    assert math.isfinite(run.fit()["valid"]["nll"])


def test_hidden_is_the_output_layers_input_where_the_loss_is_not_chunked():
    saved("cohere")
    run, widths = tiny.build("dialogue", model="base", max_length=64), set()
    run.add_loss("width", lambda inputs, output: widths.add(output["hidden"].shape[1]) or output["nll"] * 0)
    run.fit()
    assert not run.objective.output_layer.chunked and widths == {16}
