"""Adapters as peft has them: exported alone, trained further, and all that a checkpoint holds."""

import copy
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import ignite_lm
import tiny
from chats import base_model
from ignite_lm import InputError
from ignite_lm.models import merging
from ignite_lm.models.patches.attention import ATTENTION
from ignite_lm.models.patches.model import apply_patches

peft = pytest.importorskip("peft")
IDS = torch.tensor([[5, 6, 7, 8]])
LORA = {"lora_rank": 2, "lr": 0.02, "max_length": 32}


def logits(folder, adapter=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return (peft.PeftModel.from_pretrained(model, adapter) if adapter else model)(input_ids=IDS).logits


def test_the_exported_adapter_gives_the_best_models_logits(cli):
    options = {
        "lora_alpha": 7,
        "lora_dropout": 0.1,
        "lora_target": ["q_proj", "mlp.up_proj"],
        "eval_every": 2,
    }
    run = tiny.build("dialogue", model=base_model(arch="llama"), best_metric="score", **LORA, **options)
    tiny.scripted_scores(run, {2: 3, 4: 1, 6: 2})
    run.fit()
    assert cli("export", run.dir, "adapter", "--adapter")[0] == 0
    torch.testing.assert_close(logits("base", "adapter"), logits(run.dir / "best"))
    assert not torch.allclose(logits("base"), logits(run.dir / "best"), atol=1e-3)
    settings = json.loads(Path("adapter/adapter_config.json").read_text())
    assert (settings["r"], settings["lora_alpha"], settings["lora_dropout"]) == (2, 7, 0.1)
    saved = tiny.last_weights(run.dir)
    assert {name.split(".")[-4] for name in saved if name != "frozen.crc32"} == {"q_proj", "up_proj"}
    with pytest.raises(InputError, match="--lora-target query.*It has q_proj"):
        tiny.build("dialogue", model="base", lora_target=["query"], **LORA)


def test_training_goes_on_from_an_adapter_which_a_resume_no_longer_needs(cli):
    first = tiny.fit("dialogue", model=base_model(), **LORA)
    assert cli("export", first.dir, "adapter", "--adapter")[0] == 0
    options = {
        "name": "dialogue",
        "adapter": "adapter",
        "model": "base",
        "max_length": 32,
        "eval_first": True,
    }
    whole = tiny.fit(**options)
    assert tiny.metrics(whole.dir)["baseline"]["nll"] == pytest.approx(
        tiny.metrics(first.dir)["valid"]["nll"]
    )
    tiny.interrupted(3, run_dir="cut", **options)
    shutil.rmtree("adapter")
    tiny.fit(run_dir="cut", **options)
    tiny.assert_same_run(whole.dir, "cut")


def test_the_base_is_known_by_its_content_and_may_move(cli):
    options = {"name": "dialogue", "run_dir": "run", **LORA}
    whole = tiny.fit("dialogue", model=base_model(), **LORA).dir
    tiny.interrupted(3, model="base", **options)
    shutil.move("base", "moved")
    with pytest.raises(InputError, match="base is gone.*--model"):
        tiny.build(model="base", **options)
    base_model(seed=1)
    with pytest.raises(InputError, match="other weights"):
        tiny.fit(model="base", **options)
    assert cli("export", "run", "exported", "--model", "moved")[0] == 0
    ignite_lm.build("dialogue", run_dir="run", model="moved", precision="fp32").fit()
    torch.testing.assert_close(tiny.last_weights("run"), tiny.last_weights(whole), rtol=0, atol=0)


def test_a_base_that_is_stored_in_bf16_stays_so(monkeypatch):
    monkeypatch.setattr(merging, "_FILE_BYTES", 4000)
    transformers.AutoModelForCausalLM.from_pretrained(
        base_model(arch="llama"), dtype=torch.bfloat16
    ).save_pretrained("base")
    run = tiny.build("dialogue", model="base", precision="bf16", generate=True, run_dir="run", **LORA)
    assert {(p.requires_grad, p.dtype) for p in run.model.parameters()} == {
        (True, torch.float32),
        (False, torch.bfloat16),
    }
    assert run.objective.layout == "packed"
    half, full = run.fit(), tiny.build("dialogue", model="base", **LORA).fit()
    assert half["test"]["nll"] == pytest.approx(full["test"]["nll"], abs=0.01)
    torch.testing.assert_close(logits("base", "run/best/adapter"), logits("run/best"))
    assert len(list(Path("run/best").glob("model-*.safetensors"))) > 1
    assert (
        tiny.build("dialogue", model="base", run_dir="run", generate=True, max_steps=8, **LORA).fit()["step"]
        == 8
    )


def test_a_classifiers_new_head_does_not_count_as_its_base(cli):
    transformers.AutoModel.from_pretrained(base_model("mlm"), dtype=torch.bfloat16).save_pretrained("base")
    rows = [{"text": f"red {n}", "label": n % 2} for n in range(20)]
    ignite_lm.build(
        "classify", data=rows, model="base", max_steps=2, precision="bf16", run_dir="run", **LORA
    ).fit()
    assert cli("export", "run", "exported")[0] == 0


def test_subclasses_of_linear_get_adapters():
    tokenizer = tiny.workload("dialogue").tokenizer
    config = transformers.FalconConfig(
        vocab_size=320, hidden_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    run = tiny.build("dialogue", model=transformers.FalconForCausalLM(config), tokenizer=tokenizer, **LORA)
    assert sum(param.requires_grad for param in run.model.parameters()) == 8


def test_a_merged_export_makes_no_second_model_and_equals_pefts_merge(monkeypatch):
    run = tiny.build("dialogue", model=tiny.fit("dialogue").dir / "best", lora_rank=2)
    with torch.no_grad():
        for name, param in run.model.named_parameters():
            param += torch.randn_like(param) * ("lora_B" in name)
    expected = copy.deepcopy(run.objective.adapters[0]).merge_and_unload()
    monkeypatch.setattr(torch.nn.Parameter, "__deepcopy__", lambda *_: pytest.fail("a weight was copied"))
    run.objective.export(Path("merged"), run.tokenizer)
    found = type(expected).from_pretrained("merged")
    torch.testing.assert_close(found.state_dict(), expected.state_dict())


def test_under_autocast_an_adapters_input_is_not_cast_to_fp32():
    run, seen = tiny.build("dialogue", arch="llama", lora_rank=2, precision="bf16", max_steps=1), set()
    for name, module in run.model.named_modules():
        if name.endswith("lora_A.default"):
            module.register_forward_pre_hook(lambda _, inputs: seen.add(inputs[0].dtype))
    run.fit()
    assert seen == {torch.bfloat16}


def test_a_base_whose_config_was_edited_is_refused(cli):
    options = {"name": "dialogue", "model": base_model(), "run_dir": "run", **LORA}
    tiny.interrupted(3, **options)
    config = json.loads(Path("base/config.json").read_text())
    Path("base/config.json").write_text(json.dumps(config | {"n_head": 1}))
    with pytest.raises(InputError, match="config.json of base has changed.*n_head was 2, and is 1"):
        tiny.build(**options)
    assert "n_head was 2" in cli("export", "run", "out")[2] and not Path("out").exists()
    Path("base/config.json").write_text(json.dumps(config))
    assert tiny.build(**options).fit()["status"] == "finished"


def test_a_cut_adapter_is_named_and_costs_nothing_that_is_whole(cli):
    def start(**more):
        run = tiny.build("dialogue", model="base", run_dir="run", **options, **more)
        tiny.scripted_scores(run, {2: 1, 4: 2, 6: 3, 8: 4})
        return run

    options = LORA | {"eval_every": 2, "best_metric": "score", "keep_checkpoints": 1}
    base_model()
    start().fit()
    merged = Path("run/best/model.safetensors").read_bytes()
    os.truncate("run/best/adapter/adapter_model.safetensors", 100)
    status, _, errors = cli("export", "run", "out", "--adapter")
    assert status == 2 and "adapter_model.safetensors is damaged" in errors and not Path("out").exists()
    assert cli("generate", "run", "red")[0] == 0
    assert start(max_steps=8).fit()["best_step"] == 2
    assert Path("run/best/model.safetensors").read_bytes() == merged
    os.truncate("run/best/model.safetensors", 100)
    left = Path("run/best/config.json").read_bytes()
    run = tiny.build("dialogue", model="base", run_dir="run", max_steps=10, **options)
    tiny.scripted_scores(run, {10: 5})
    assert run.fit()["best_step"] == 10 and Path("run/best-damaged-2/config.json").read_bytes() == left


def test_rounding_in_bf16_does_not_cost_a_deep_model_its_fast_paths():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 12}
    config = transformers.LlamaConfig(vocab_size=50, initializer_range=1.0, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).eval().bfloat16(), torch.arange(4, 20)[None]
    before = model(ids).logits
    apply_patches(model)
    assert model.config._attn_implementation == ATTENTION
    assert (model(ids).logits - before).abs().max() > 0.1 * before.abs().max()
