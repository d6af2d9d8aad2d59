"""Generation computes fewer rows than transformers does, and writes what transformers writes."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from families import MODELS, stock
from ignite_lm.models.generation import generate
from ignite_lm.models.patches import decoding, packed_weights
from ignite_lm.models.patches.model import apply_patches

ENDS, LONGEST = [2, 11, 23, 30, 41], 12
PROMPTS = [[7, 8], [20, 21, 22, 2, 24], list(range(40, 49)), [9, 9, 2], [31], [5, 17, 6, 33]]
SETTINGS = {
    "greedy": {},
    "samples": {"do_sample": True, "top_k": 0, "num_return_sequences": 2},
    "beams": {"num_beams": 3},
    "two best": {"num_beams": 3, "num_return_sequences": 2, "repetition_penalty": 1.0},
    "long": {"num_beams": 2, "length_penalty": 2.0, "min_new_tokens": 2},
    "short": {"num_beams": 4, "length_penalty": -0.5},
    "sampled beams": {"num_beams": 2, "do_sample": True, "top_k": 0},
}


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


def by_transformers(model, **settings):
    width, continues = max(map(len, PROMPTS)), not model.config.is_encoder_decoder
    padded = [([0] * (width - len(p)) + p if continues else p + [0] * (width - len(p))) for p in PROMPTS]
    ids = torch.tensor(padded)
    found = model.generate(input_ids=ids, attention_mask=(ids > 0).long(), **settings)
    rows = found[:, width if continues else 1 :].tolist()
    return [row[: next((at for at, token in enumerate(row) if token in ENDS), None)] for row in rows]


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("family", [family for family, (kind, _) in MODELS.items() if kind != "masked"])
def test_the_texts_are_those_of_transformers_from_fewer_rows(family, name, monkeypatch):
    monkeypatch.setattr(packed_weights, "SMALLEST", 1)
    plain, ours = pair(family)
    generate(ours, PROMPTS[:2])  # the first call tries the patch
    theirs, own = counting(plain), counting(ours)
    torch.manual_seed(0)
    expected = by_transformers(plain, **SETTINGS[name])
    torch.manual_seed(0)
    assert [ids for ids, _ in generate(ours, PROMPTS, **SETTINGS[name])] == expected
    assert own[0] == len(PROMPTS) and len(own) <= len(theirs)
    if name == "greedy":  # a row is computed until it has written its end
        assert sum(own) == sum(min(len(ids) + 1, LONGEST) for ids in expected)
    else:
        assert sum(own) < sum(theirs)
    assert not {"forward", "_reorder_cache"} & vars(ours).keys()


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_beams_share_one_copy_of_their_source(family):
    model, seen = pair(family)[1], []

    def look(module, arguments, options, output):
        cache = next(value for value in options.values() if hasattr(value, "cross_attention_cache"))
        seen.append(len(output[0]) / len(cache.cross_attention_cache.layers[0].keys))

    generate(model, PROMPTS[:2])
    model.get_decoder().register_forward_hook(look, with_kwargs=True)
    generate(model, PROMPTS, num_beams=3)
    assert seen[0] == 1 and set(seen[1:]) == {3}


def test_a_model_whose_rows_cannot_be_dropped_computes_them_all(monkeypatch):
    plain, ours = pair("gpt2")
    monkeypatch.setattr(decoding._Rows, "reorder", lambda self, cache, beams: cache)
    assert [ids for ids, _ in generate(ours, PROMPTS, num_beams=3)] == by_transformers(plain, num_beams=3)
    assert not decoding._narrowable[ours]


def test_threads_may_generate_from_one_model():
    plain, ours = pair("t5")
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda _: generate(ours, PROMPTS, num_beams=3), range(6)))
    assert [[ids for ids, _ in each] for each in found] == [by_transformers(plain, num_beams=3)] * 6
