"""What makes a small pretrained encoder worth fine-tuning."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

import ignite_lm
import tiny
from ignite_lm import InputError, workloads
from ignite_lm.engine.handlers.collapse import warn_of_collapse
from ignite_lm.engine.metrics.collapse import EffectiveRank

ENCODERS = [("mlm", "modernbert"), ("mlm", "bert"), ("electra", "electra"), ("electra", "modernbert")]


def first_inputs(run):
    return run.objective.prepare(run._setup.datasets["train"].batch([0, 1, 2], 0))


@pytest.mark.parametrize(("name", "arch"), ENCODERS)
def test_the_scale_of_the_embeddings_changes_their_size_and_not_the_training(name, arch):
    options = {"arch": arch, "weight_decay": 0, "max_grad_norm": 0, "max_steps": 3, "lr": 1e-3}
    plain, small = (tiny.fit(name, embedding_scale=scale, **options) for scale in (1, 0.125))
    assert tiny.curve(small.dir, "train/loss") == pytest.approx(tiny.curve(plain.dir, "train/loss"), rel=1e-3)
    before, after = (run.model.get_input_embeddings().weight for run in (plain, small))
    assert float((8 * after - before).abs().mean()) < 1e-4  # an update moves each by up to 1e-3


def test_the_gain_is_that_of_the_first_norm_and_a_classifier_takes_these_options_too():
    body = tiny.build("mlm", arch="modernbert", embedding_gain=3).model.base_model
    assert body.embeddings.norm.weight.unique().tolist() == [3] != body.final_norm.weight.unique().tolist()
    plain, small = (tiny.build("tag", embedding_scale=s).model.get_input_embeddings() for s in (1, 0.5))
    assert torch.equal(plain.weight, 2 * small.weight)


@pytest.mark.parametrize("option", [{"embedding_scale": 0.5}, {"embedding_gain": 2}, {"local_init": True}])
def test_an_architecture_without_the_parts_for_an_option_is_refused(option):
    with pytest.raises(InputError, match="for --arch .*bert and electra"):
        tiny.build("wikitext", **option)


def test_a_new_electras_first_heads_attend_to_the_token_before_and_the_token_after():
    sizes = {"embed_dim": 192, "num_heads": 6, "max_length": 64}
    model = tiny.build("electra", **sizes).model.eval()
    model.set_attn_implementation("eager")
    ids = torch.randint(5, 100, (8, 64), generator=torch.Generator().manual_seed(0))
    weights = model(ids, output_attentions=True).attentions[0].mean(0)
    offsets = (weights.argmax(-1) - torch.arange(64))[:, 4:-4]
    assert sorted(offsets[head].unique().tolist() for head in (0, 1)) == [[-1], [1]]
    assert float(weights[-1].max()) < 0.1  # the last one looks everywhere


def test_the_correction_is_the_cross_entropy_of_the_original_tokens_through_the_embeddings(monkeypatch):
    run = tiny.build("electra", embedding_scale=0.25)
    monkeypatch.setattr(
        "ignite_lm.engine.objectives.replaced_token_detection.sample",
        lambda probs, _: torch.full([len(probs)], 7),
    )
    inputs = first_inputs(run)
    ids, masked = inputs["input_ids"], inputs["positions"]
    original, corrupted = (
        ids.flatten().index_put([masked], new) for new in (inputs["targets"], torch.tensor(7))
    )
    hidden = run.model.electra(corrupted.view_as(ids)).last_hidden_state.flatten(0, 1)
    logits = 4 * hidden @ run.model.get_input_embeddings().weight.T
    expected = (
        sum(cross_entropy(logits[at], original[at], reduction="sum") for at in (masked, masked - 1)) / 2
    )
    torch.testing.assert_close(run.objective(inputs)["correction_nll"], expected)


@pytest.mark.parametrize("preset", ["reference", "small", "base", "large"])
def test_the_papers_presets_keep_the_papers_objective(preset):
    values = workloads.find("electra").defaults({"preset": preset})
    assert not values.keys() & {"d_loss_weight", "correction_weight", "local_init", "embedding_scale"}
    assert values.get("mlm_probability", 0.15) == (0.25 if preset == "large" else 0.15)


def test_an_export_goes_on_under_its_own_objective_and_another_pair_under_the_papers():
    best = tiny.fit("electra").dir / "best"
    config = tiny.build("electra", model=str(best)).config
    assert (config.d_loss_weight, config.correction_weight, config.mlm_probability) == (5, 2, 0.2)
    for auto, folder in (
        (transformers.ElectraForPreTraining, "."),
        (transformers.AutoModelForMaskedLM, "generator"),
    ):
        auto.from_pretrained(best / folder).save_pretrained(Path("other", folder))
    config = tiny.build("electra", model="other", tokenizer=str(best)).config
    assert (config.d_loss_weight, config.correction_weight, config.mlm_probability) == (50, 0, 0.15)


@pytest.mark.parametrize(("name", "options"), [("wikitext", {"mlm": True}), ("electra", {})])
def test_a_default_encoder_has_128_positions_and_fine_tunes(name, options):
    run = ignite_lm.build(name, data="sample", max_steps=1, eval_limit=2, device="cpu", **options)
    assert 1 < run.fit()["valid"]["effective_rank"] <= 192
    exported = json.loads((run.dir / "best/config.json").read_text())
    assert exported["max_position_embeddings"] == 128 and exported.get("classifier_pooling", "mean") == "mean"
    tagger = tiny.build("tag", model=str(run.dir / "best")).model
    assert torch.equal(tagger.get_input_embeddings().weight, run.model.get_input_embeddings().weight)


def test_a_low_rank_gets_a_warning_once_training_has_begun(capsys):
    for rank, step in ((4.0, 0), (40.0, 10), (4.0, 10)):
        warn_of_collapse(rank, 128, step)
    assert capsys.readouterr().err.count("effective rank of 4.0 out of 128") == 1


def test_the_effective_rank_counts_the_directions_that_vary_whatever_the_mean():
    hidden = torch.eye(16)[:4].repeat(2, 1) * torch.tensor([1.0] * 4 + [-1.0] * 4)[:, None] + 5
    metric = EffectiveRank(16)
    for part in hidden.split(3):
        metric.update(part)
    assert metric.compute() == pytest.approx(4)
