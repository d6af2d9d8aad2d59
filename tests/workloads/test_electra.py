import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import tiny
from ignite_lm.data.batches import IGNORE, collate
from ignite_lm.engine.objectives import replaced_token_detection

PAPER = {"d_loss_weight": 50, "correction_weight": 0, "mlm_probability": 0.15}


def test_only_real_tokens_are_picked_and_none_is_swapped_at_random():
    workload, rng = tiny.workload("electra", max_length=128, **PAPER), np.random.default_rng(0)
    long = workload.datasets["train"].examples[0]
    short = long | {"input_ids": np.concatenate([long["input_ids"][:12], long["input_ids"][-1:]])}
    batch = collate(
        [workload.corrupt(example, rng) for example in [short, long] * 1000], workload.codec.pad_id
    )
    picked = batch["labels"] != IGNORE
    assert picked[::2].any(0).nonzero().flatten().tolist() == list(range(1, 12))
    assert float(picked[1::2, 1:-1].float().mean()) == pytest.approx(0.15, abs=0.003)
    masked = batch["input_ids"][picked] == workload.tokenizer.mask_token_id
    assert float(masked.float().mean()) == pytest.approx(0.85, abs=0.01)
    assert torch.equal(batch["input_ids"][picked][~masked], batch["labels"][picked][~masked])


def first_inputs(run):
    source = run._setup.datasets["train"]
    return run.objective.prepare(source.batch([0, 1, len(source.examples) - 1], 0))


@pytest.mark.parametrize("right", [True, False])
def test_a_correct_guess_counts_as_original(right, monkeypatch):
    run = tiny.build("electra")
    inputs = first_inputs(run)
    monkeypatch.setattr(
        replaced_token_detection,
        "sample",
        lambda probs, noise: inputs["targets"] if right else inputs["targets"] - 1,
    )
    replaced = inputs["real"][run.objective(inputs)["replaced"]]
    assert replaced.tolist() == ([] if right else inputs["positions"].tolist())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_samples_follow_the_probabilities(dtype):
    logits, places = torch.full((300,), -60000.0), [3, 150, 299]
    logits[places] = torch.tensor([0.7, 0.2, 0.1]).log()
    probs = logits.to(dtype).softmax(-1, dtype=torch.float32).expand(20_000, -1)
    noise = torch.empty(20_000, *replaced_token_detection.noise_shape(300)).exponential_(
        generator=torch.Generator().manual_seed(0)
    )
    shares = replaced_token_detection.sample(probs, noise).bincount() / 20_000
    assert shares[places].tolist() == pytest.approx([0.7, 0.2, 0.1], abs=0.015)
    assert float(shares[places].sum()) == pytest.approx(1)


def test_the_discriminators_loss_does_not_train_the_generator():
    run = tiny.build("electra")
    run.objective(first_inputs(run))["discriminator_loss"].backward()
    assert all(param.grad is None for param in run.objective.generator.electra.encoder.parameters())
    assert all(param.grad is not None for param in run.model.parameters())


def test_the_loss_of_zero_logits():
    run = tiny.build("electra", max_steps=1, **PAPER)
    for layer in (
        run.objective.generator.generator_lm_head,
        run.model.discriminator_predictions.dense_prediction,
    ):
        for param in layer.parameters():
            torch.nn.init.zeros_(param)
    run.fit()
    row, vocabulary = tiny.history(run.dir)[0], len(run.tokenizer)
    assert row["train/loss"] == pytest.approx(math.log(vocabulary) + 50 * math.log(2))
    assert (row["train/generator_nll"], row["train/discriminator_loss"]) == pytest.approx(
        np.log([vocabulary, 2])
    )


@pytest.mark.parametrize(
    ("arch", "auto"),
    [("electra", "ElectraForPreTraining"), ("modernbert", "AutoModelForTokenClassification")],
)
def test_embeddings_stay_shared_and_both_halves_load(arch, auto):
    tiny.fit("electra", arch=arch, run_dir="run", generator_size=0.5)
    run = tiny.fit("electra", arch=arch, run_dir="run", generator_size=0.5, max_steps=8)
    generator = run.objective.generator
    assert generator.base_model.embeddings is run.model.base_model.embeddings
    assert generator.get_output_embeddings().weight is run.model.get_input_embeddings().weight
    listed = [id(param) for group in run.optimizer.param_groups for param in group["params"]]
    assert len(listed) == len(set(listed))
    for name, folder in ((auto, "run/best"), ("AutoModelForMaskedLM", "run/best/generator")):
        _, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
        assert not report["missing_keys"] and not report["unexpected_keys"]

    for generator in (None, "run/best/generator"):
        again = tiny.build("electra", model="run/best", generator=generator, eval_only=True)
        assert again.objective.generator.config.hidden_size == (8 if arch == "electra" else 16)
        assert again.fit()["valid"]["loss"] == pytest.approx(tiny.metrics("run")["valid"]["loss"], abs=1e-4)


def test_padding_is_not_labelled():
    run = tiny.fit("electra", max_length=31)
    examples = run._setup.datasets["valid"].examples
    assert (
        tiny.metrics(run.dir)["valid"]["tokens"]
        == sum(len(e["input_ids"]) for e in examples)
        < 31 * len(examples)
    )


def test_it_learns_a_language_where_neighbours_give_a_replacement_away():
    """Each line says one word over and over. The generator is kept at chance, so there is much to find."""
    rng = random.Random(0)
    Path("toy.txt").write_text("".join(f" {rng.choice(tiny.WORDS[:8])}" * 300 + "\n" for _ in range(120)))
    options = {"embed_dim": 32, "hidden_dim": 64, "num_layers": 2, "max_length": 16, "batch_size": 32}
    run = tiny.build("electra", data="toy.txt", max_steps=300, log_every=50, eval_every=300, **options)
    nll = run.objective.output_layer.nll

    def at_chance(hidden, targets, draw=lambda *_: None):
        probs = torch.zeros(len(targets), len(run.tokenizer))
        probs[:, [run.tokenizer.encode(f" {word}")[1] for word in tiny.WORDS[:8]]] = 1 / 8
        draw(slice(None), probs)
        return nll(hidden, targets)

    run.objective.output_layer.nll = at_chance
    valid = run.fit()["valid"]
    assert valid["replaced_share"] > 0.1 and valid["auc"] > 0.98 and valid["recall"] > 0.8


def test_a_folder_of_documents_always_holds_out_the_same_part():
    rng = random.Random(0)
    Path("books").mkdir()
    for name in [*range(40), "train-station", "driving-lessons"]:
        Path(f"books/{name}.txt").write_text(tiny.sentence(rng, 30, 40) + "\n")
    runs = [tiny.workload("electra", data="books", seed=seed) for seed in (0, 1)]
    held = [[e["input_ids"].tolist() for e in workload.datasets["valid"].examples] for workload in runs]
    assert held[0] == held[1] != [] and len(runs[0].data_source.splits.files["train"]) == 42
