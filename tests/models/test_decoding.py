"""Generation computes fewer rows than transformers does, and writes what transformers writes."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from families import MODELS, stock
from ignite_lm import InputError
from ignite_lm.models.decoding import cache, generation, loop
from ignite_lm.models.decoding.generation import generate
from ignite_lm.models.decoding.settings import Decoding
from ignite_lm.models.patches import decoding, packed_weights
from ignite_lm.models.patches.model import apply_patches

ENDS, LONGEST = [2, 11, 23, 30, 41], 12
PROMPTS = [[7, 8], [20, 21, 22, 2, 24], list(range(40, 49)), [9, 9, 2], [31], [5, 17, 6, 33]]
SETTINGS = {
    "greedy": {},
    "penalised": {"repetition_penalty": 1.7, "min_new_tokens": 3},
    "no repeats": {"no_repeat_ngram_size": 2},
    "beams": {"beam_size": 3},
    "two best": {"beam_size": 3, "num_return_sequences": 2, "repetition_penalty": 1.0},
    "long": {"beam_size": 2, "length_penalty": 2.0, "min_new_tokens": 2},
    "short": {"beam_size": 4, "length_penalty": -0.5},
}
GENERATING = [family for family, (kind, _) in MODELS.items() if kind != "masked"]


def pair(family):
    plain = stock(family)[1].eval()
    plain.generation_config.update(
        eos_token_id=ENDS,
        max_new_tokens=LONGEST,
        decoder_start_token_id=0,
        forced_eos_token_id=None,
        num_beams=1,
    )
    ours = copy.deepcopy(plain)
    apply_patches(ours)
    return plain, ours


def counting(model):
    rows = []
    model.get_output_embeddings().register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    return rows


def by_transformers(model, prompts=PROMPTS, **settings):
    """Of each prompt alone, so that no padding has a say."""
    found = []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        rows = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings)
        for row in rows[:, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist():
            found.append(row[: next((at for at, token in enumerate(row) if token in ENDS), None)])
    return found


def written(model, prompts=PROMPTS, **settings):
    return [output.ids for output in generate(model, prompts, Decoding(**settings))]


def stock_log_probs(model, prompt, output):
    if model.config.is_encoder_decoder:
        inputs = {"input_ids": torch.tensor([prompt]), "decoder_input_ids": torch.tensor([[0, *output]])}
        return model(**inputs).logits[0].detach()
    return model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 :].detach()


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("family", GENERATING)
def test_the_texts_are_those_of_transformers(family, name, monkeypatch):
    monkeypatch.setattr(packed_weights, "SMALLEST", 1)
    plain, ours = pair(family)
    expected = by_transformers(plain, **Decoding(**SETTINGS[name]).overrides())
    assert written(ours, **SETTINGS[name]) == expected
    assert not {"forward", "_reorder_cache"} & vars(ours).keys()


@pytest.mark.parametrize("tokens_of_a_pass", [4, 512])
@pytest.mark.parametrize("family", GENERATING)
def test_a_common_start_and_long_outputs_change_nothing(family, tokens_of_a_pass, monkeypatch):
    monkeypatch.setattr(cache, "_CPU_PASS", tokens_of_a_pass)
    monkeypatch.setattr(loop, "_SPARE", 1)
    plain, ours = pair(family)
    prompts = [[12, 13, 14, 15, 16, *prompt] for prompt in [*PROMPTS, [], [31]]]
    assert written(ours, prompts, min_new_tokens=6) == by_transformers(plain, prompts, min_new_tokens=6)
    assert written(ours, [[9], [8]]) == by_transformers(plain, [[9], [8]])


def test_a_start_and_a_prompt_are_computed_once_and_a_row_until_it_ends():
    model, sizes, start = pair("llama")[1], [], list(range(3, 33))
    model.get_input_embeddings().register_forward_hook(lambda _, ids, output: sizes.append(ids[0].numel()))
    prompts = [[*start, token, 7, 8] for token in (5, 9, 17)]
    outputs = written(model, prompts, temperature=1, num_return_sequences=8)
    assert len(set(map(len, outputs))) > 3
    assert sum(sizes) == len(start) + 3 * 3 + sum(min(len(ids), LONGEST - 1) for ids in outputs)


def test_the_cache_is_copied_only_now_and_then():
    layer, places = cache.Layer(), set()
    for _ in range(400):
        keys, _ = layer.update(torch.ones(3, 2, 1, 4), torch.ones(3, 2, 1, 4))
        places.add(keys.untyped_storage().nbytes())
    assert keys.shape[2] == 400 and len(places) < 16


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("family", ["gpt2", "lfm2", "t5"])
def test_a_sample_depends_on_the_seed_the_row_and_the_draw_alone(family, beams):
    model = pair(family)[1]
    settings = {"temperature": 0.9, "top_p": 0.95, "seed": (3,), "beam_size": beams}
    together = written(model, num_return_sequences=2, **settings)
    alone = [
        written(model, [p], rows=[at], num_return_sequences=2, **settings) for at, p in enumerate(PROMPTS)
    ]
    assert together == sum(alone, [])
    assert together != written(model, num_return_sequences=2, **settings | {"seed": (4,)})
    assert len(set(map(tuple, written(model, [PROMPTS[1]] * 8, **settings)))) > 2
    assert beams > 1 or written(model, **settings) == together[::2]


def test_our_loop_and_that_of_transformers_draw_the_same_samples(monkeypatch):
    model, settings = (
        pair("llama")[1],
        {"temperature": 1.2, "top_k": 20, "seed": (0,), "num_return_sequences": 3},
    )
    ours = written(model, **settings)
    monkeypatch.setattr(loop, "knows", lambda model: False)
    assert written(model, **settings) == ours


def test_looking_at_the_ends_only_now_and_then_changes_nothing(monkeypatch):
    model, settings = pair("llama")[1], {"temperature": 1, "seed": (0,), "num_return_sequences": 3}
    expected = written(model, **settings)
    monkeypatch.setitem(loop.STEPS_BETWEEN_LOOKS, "cpu", 5)
    assert written(model, **settings) == expected


@pytest.mark.parametrize("settings", [{"temperature": 1.0}, {"temperature": 0.5, "top_k": 6}])
def test_samples_follow_the_models_distribution(settings):
    (plain, ours), draws, prompt = pair("llama"), 20_000, PROMPTS[1]
    ours.generation_config.eos_token_id = []

    def distribution(before):
        logits = stock_log_probs(plain, prompt, before)[-1] / settings["temperature"]
        return logits.masked_fill(logits < logits.topk(settings.get("top_k", 50)).values[-1], -1e9).softmax(
            -1
        )

    expected = draws * torch.stack([p * distribution([first]) for first, p in enumerate(distribution([]))])
    pairs = torch.tensor(
        written(ours, [prompt], max_new_tokens=2, num_return_sequences=draws, seed=(0,), **settings)
    )
    found = (pairs[:, 0] * 50 + pairs[:, 1]).bincount(minlength=2500).view(50, 50)
    cells = expected > 5
    chi_squared, freedom = ((found - expected) ** 2 / expected)[cells].sum(), int(cells.sum())
    assert freedom > 20 and abs(chi_squared - freedom) < 4 * (2 * freedom) ** 0.5
    assert not found[expected == 0].any()


@pytest.mark.parametrize("family", GENERATING)
def test_log_probabilities_are_those_of_the_stock_model_at_the_temperature(family):
    plain, ours = pair(family)
    outputs = generate(ours, PROMPTS, Decoding(temperature=0.7, log_probs=True))
    assert any(output.end for output in outputs)
    for prompt, (ids, end, found) in zip(PROMPTS, outputs, strict=True):
        tokens = ids if end is None else [*ids, end]
        expected = (stock_log_probs(plain, prompt, ids) / 0.7).log_softmax(-1)[range(len(tokens)), tokens]
        assert found == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_batch_whose_cache_would_be_too_large_is_split(monkeypatch):
    model, settings = pair("llama")[1], {"temperature": 1, "seed": (0,), "num_return_sequences": 2}
    expected, rows = written(model, **settings), counting(model)
    monkeypatch.setattr(generation, "_CPU_CACHE", 3000)
    assert written(model, **settings) == expected and max(rows) <= 4


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_beams_share_one_copy_of_their_source(family):
    model, seen = pair(family)[1], []

    def look(module, arguments, options, output):
        cache = next(value for value in options.values() if hasattr(value, "cross_attention_cache"))
        seen.append(len(output[0]) / len(cache.cross_attention_cache.layers[0].keys))

    written(model, PROMPTS[:2], beam_size=2)
    model.get_decoder().register_forward_hook(look, with_kwargs=True)
    written(model, beam_size=3)
    assert seen[0] == 1 and set(seen[1:]) == {3}


def test_a_model_whose_rows_cannot_be_dropped_computes_them_all(monkeypatch):
    plain, ours = pair("gpt2")
    monkeypatch.setattr(decoding._Rows, "reorder", lambda self, cache, beams: cache)
    assert written(ours, beam_size=3) == by_transformers(plain, num_beams=3)
    assert not decoding._narrowable[ours]


def test_threads_may_generate_from_one_model():
    plain, ours = pair("t5")
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda _: written(ours, beam_size=3), range(6)))
    assert found == [by_transformers(plain, num_beams=3)] * 6


@pytest.mark.parametrize(
    ("given", "said"), [({"top_p": 2}, "at most 1"), ({"beam_size": 1.5}, "whole number")]
)
def test_a_setting_out_of_its_range_is_refused(given, said):
    with pytest.raises(InputError, match=said):
        Decoding(**given)
