"""Stock models of many families as folders, tiny but with their own windows and head sizes."""

import functools
import random
from pathlib import Path

import torch
import transformers

import tiny
from ignite_lm.data.tokenization.tokenizer import train_tokenizer

_TOKENS = {"vocab_size": 336, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
_SIZES = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 32}
_GROUPED = {"num_key_value_heads": 1}
_LATENT = {"num_key_value_heads": 2, "first_k_dense_replace": 2, "q_lora_rank": 16, "kv_lora_rank": 16}
_BOTH = {"layer_types": ["sliding_attention", "full_attention"]}
ENCODERS = {
    "bert": {},
    "roberta": {},
    "xlm-roberta": {},
    "distilbert": {"hidden_dim": 32},
    "electra": {},
    "albert": {},
    "mpnet": {},
    "deberta-v2": {"pooler_hidden_size": 128},
    "modernbert": {"cls_token_id": 0, "sep_token_id": 1},
    "gemma3_text": _GROUPED | _BOTH | {"use_bidirectional_attention": True, "sliding_window": 512},
}
DECODERS = {
    "gpt2": {},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "gpt_neox": {},
    "llama": _GROUPED,
    "mistral": _GROUPED,
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
    "gemma2": _GROUPED,
    "phi3": _GROUPED,
    "olmo2": _GROUPED,
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention"]},
    "doge": _GROUPED,
    "deepseek_v2": _LATENT,
    "deepseek_v3": _LATENT,
    "minicpm3": _LATENT,
}
OTHERS = {
    "gemma4_text": _GROUPED | _BOTH | {"vocab_size_per_layer_input": 336, "hidden_size_per_layer_input": 8},
    "minimax": _GROUPED | {"num_local_experts": 2},
    "big_bird": {"sep_token_id": 1},
}


@functools.cache
def tokenizer(lm_type):
    rng = random.Random(0)
    return train_tokenizer([tiny.sentence(rng) for _ in range(200)], 330, lm_type)


def text_of(tokens, seed=0):
    """A text with exactly so many tokens."""
    own = tokenizer("causal")
    text = tiny.sentence(random.Random(seed), tokens, tokens)
    return own.decode(own.encode(text)[:tokens]).strip()


def write(family, head, name="model", config=None, **changes):
    """`head` ends the name of an Auto class. The weights are far from their initialisation."""
    own = (ENCODERS | DECODERS | OTHERS).get(family, {})
    config = config or transformers.AutoConfig.for_model(family, **_TOKENS | _SIZES | own | changes)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModel{head}").from_config(config).eval()
    with torch.no_grad():
        for param in model.parameters():
            param += 0.1 * torch.randn_like(param)
    model.save_pretrained(name)
    tokenizer("causal" if head == "ForCausalLM" else "masked").save_pretrained(name)
    return model


def word_pieces(name="model", lower=False):
    """A tokenizer that has Latin letters alone, for a BERT."""
    letters = [chr(code) for code in range(33, 127)]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{each}" for each in letters)]
    for old in Path(name).glob("tokenizer*"):
        old.unlink()
    vocabulary = {piece: at for at, piece in enumerate(pieces)}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=lower).save_pretrained(name)
