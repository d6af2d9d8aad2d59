import math
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import ignite_lm
import tiny


@pytest.mark.parametrize("arch", ["gpt2", "nanochat", "lfm2", "llama"])
def test_best_gives_the_reported_nll_in_plain_transformers(arch):
    run = tiny.fit(arch=arch, max_steps=12, num_layers=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(run.dir / "best")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.dir / "best")
    text = (tiny.DATA["text"] / "valid.txt").read_text()
    ids, total = torch.tensor([tokenizer.bos_token_id, *tokenizer.encode(text)]), 0.0
    for start in range(0, len(ids) - 1, 32):
        window = ids[start : start + 33]
        logits = model(window[None, :-1]).logits[0]
        total += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()
    words, valid = len(text.split()) + 25, tiny.metrics(run.dir)["valid"]
    assert (valid["tokens"], valid["words"], valid["bytes"]) == (len(ids) - 1, words, len(text))
    expected = {"nll": total / (len(ids) - 1), "word_ppl": math.exp(total / words)}
    expected["bits_per_byte"] = total / math.log(2) / len(text)
    assert {name: valid[name] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("arch", ["bert", "modernbert"])
def test_a_masked_model_loads_whole_and_can_be_continued(arch):
    run = tiny.fit("mlm", arch=arch)
    _, report = transformers.AutoModelForMaskedLM.from_pretrained(run.dir / "best", output_loading_info=True)
    assert not report["missing_keys"]
    valid = tiny.metrics(run.dir)["valid"]
    text = (tiny.DATA["text"] / "valid.txt").read_text()
    tokens, words = len(run.tokenizer.encode(text, add_special_tokens=False)), len(text.split()) + 25
    assert "word_ppl" not in valid
    assert valid["pseudo_word_ppl"] == pytest.approx(math.exp(valid["nll"] * tokens / words))
    again = tiny.build("mlm", model=run.dir / "best", eval_only=True, seed=5, eval_batch_size=3).fit()
    assert again["valid"]["nll"] == pytest.approx(valid["nll"], abs=1e-5)
    continued = ignite_lm.build("wikitext", mlm=True, model=run.dir / "best", data=tiny.DATA["text"]).config
    assert (continued.optimizer, continued.lr, continued.max_length) == ("adamw", 5e-5, 32)


@pytest.mark.parametrize(
    "own", [{"arch": "lfm2", "dropout": 0.3}, {"arch": "nanochat", "residual_dropout": 0.3}]
)
def test_residual_dropout_acts_in_training_alone_and_a_recut_run_resumes_exactly(own):
    options = own | {"recut": True, "epochs": 3}
    run = tiny.fit(run_dir="whole", **options)
    ids, stock = torch.tensor([[5, 6, 7, 8]]), transformers.AutoModelForCausalLM.from_pretrained("whole/best")
    torch.testing.assert_close(run.model.eval()(ids).logits, stock(ids).logits)
    assert not torch.allclose(run.model.train()(ids).logits, stock(ids).logits, atol=1e-3)
    tiny.interrupted(run.trainer.epoch_length + 2, run_dir="cut", **options)
    tiny.fit(run_dir="cut", **options)
    tiny.assert_same_run("whole", "cut")


def uniform_model():
    """Ten ids, all as likely; a word is one letter, and a space or a line end is a token too."""
    from tokenizers import Tokenizer, decoders, models

    backend = Tokenizer(models.BPE({text: id_ for id_, text in enumerate([*"abcdefg \n", "</s>"])}, []))
    backend.decoder = decoders.Fuse()
    transformers.TokenizersBackend(tokenizer_object=backend, eos_token="</s>").save_pretrained("uniform")
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=10, n_embd=4, n_head=1, n_layer=1)
    )
    torch.nn.init.zeros_(model.lm_head.weight)
    model.save_pretrained("uniform")
    return "uniform"


@pytest.mark.parametrize(("length", "stride"), [(4, None), (5, 2), (128, None)])
def test_perplexities_by_token_and_by_word(length, stride):
    Path("text.txt").write_text("ab cd e f g\n")
    options = {"valid": "text.txt", "max_length": length, "stride": stride, "precision": "fp32"}
    result = ignite_lm.build("wikitext", model=uniform_model(), eval_only=True, **options).fit()
    expected = {
        "tokens": 12,
        "words": 6,
        "bytes": 12,
        "ppl": 10,
        "word_ppl": 100,
        "nll_sum": 12 * math.log(10),
    }
    assert {name: result["valid"][name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert result["scoring"] == {"max_length": length, "stride": stride or length, "precision": "fp32"}


def test_three_tokens_train_as_one_block():
    Path("text.txt").write_text("ab\n")
    result = ignite_lm.build("wikitext", model=uniform_model(), train="text.txt", valid="text.txt").fit()
    assert (result["step"], result["valid"]["tokens"]) == (1, 3)


def test_evaluating_more_often_leaves_the_weights_as_they_are():
    often, once = (tiny.fit("mlm", dropout=0.1, eval_every=every) for every in (1, 100))
    torch.testing.assert_close(tiny.last_weights(often.dir), tiny.last_weights(once.dir), rtol=0, atol=0)


class Largest(TorchDispatchMode):
    """The most bytes that the tensors made inside it hold at once."""

    def __init__(self):
        super().__init__()
        self.alive, self.most = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        from torch.multiprocessing.reductions import StorageWeakRef

        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.alive = {ref: size for ref, size in self.alive.items() if not ref.expired()}
            self.alive[StorageWeakRef(result.untyped_storage())] = result.untyped_storage().nbytes()
            self.most = max(self.most, sum(self.alive.values()))
        return result


def test_evaluation_memory_does_not_grow_with_the_split():
    config = transformers.GPT2Config(vocab_size=50_000, n_embd=4, n_head=1, n_layer=1, n_positions=128)
    transformers.GPT2LMHeadModel(config).save_pretrained("wide")
    tiny.build().tokenizer.save_pretrained("wide")
    Path("text.txt").write_text("red fox runs\n" * 7000)
    peaks = []
    for batches in (20, 200):
        run = tiny.build(
            model="wide", data=None, valid="text.txt", eval_only=True, eval_batch_size=1, eval_limit=batches
        )
        with Largest() as memory:
            assert run.fit()["valid"]["examples"] == batches
        peaks.append(memory.most)
    assert 128 * 50_000 * 4 < peaks[1] < 1.1 * peaks[0]


def test_sinusoidal_positions_stay_fixed():
    run = tiny.build(sinusoidal_embeddings=True)
    before = run.model.transformer.wpe.weight.clone()
    run.fit()
    assert torch.equal(run.model.transformer.wpe.weight, before)
    torch.testing.assert_close(before[:, 0] / before[0, 1], torch.arange(32.0).sin())


def test_the_classic_scripts_options():
    options = {"batch_size": None, "train_batch_size": 2, "gradient_accumulation_steps": 3, "max_norm": 0.25}
    config = tiny.build(**options, warmup_steps=None, n_warmup=7).config
    assert (config.batch_size, config.micro_batch_size, config.max_grad_norm, config.warmup_steps) == (
        6,
        2,
        0.25,
        7,
    )
    result = tiny.build(max_steps=None, n_epochs=0).fit()
    assert result["step"] == 0 and result["valid"]["nll"] == pytest.approx(math.log(320), abs=0.1)


def test_the_unigram_baseline_is_the_training_counts_plus_one():
    Path("train.txt").write_text("aaab\n")
    Path("valid.txt").write_text("ac\n")
    result = ignite_lm.build("wikitext", model=uniform_model(), train="train.txt", valid="valid.txt").fit()
    # Five tokens and ten ids: `a` has 4 of 15, `c` has 1, and the line end 2.
    assert result["valid"]["unigram_nll"] == pytest.approx(-math.log(4 * 1 * 2 / 15**3) / 3)
