"""Tiny stock models of each family, with weights that are far from their initialisation."""

import torch
import transformers

from ignite_lm.data.batches import IGNORE

SIZE = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


TOKENS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


STACKS = {
    f"{side}_{name}": n
    for side in ("encoder", "decoder")
    for name, n in (("layers", 1), ("ffn_dim", 24), ("attention_heads", 2))
}


MODELS = {
    "gpt2": ("causal", {"n_embd": 16, "n_layer": 2, "n_head": 2, "scale_attn_by_inverse_layer_idx": True}),
    "llama": ("causal", SIZE | {"num_key_value_heads": 1}),
    "nanochat": ("causal", SIZE | {"final_logit_softcapping": 2.0}),
    "lfm2": (
        "causal",
        SIZE
        | {
            "num_key_value_heads": 2,
            "layer_types": ["conv", "full_attention"],
            "block_auto_adjust_ff_dim": False,
        },
    ),
    "gemma2": ("causal", SIZE | {"num_key_value_heads": 1, "head_dim": 8, "sliding_window": 3}),
    "cohere": ("causal", SIZE),
    "bert": ("masked", SIZE),
    "roberta": ("masked", SIZE),
    "modernbert": ("masked", SIZE | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2}),
    "t5": ("seq2seq", {"d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 1, "num_heads": 2}),
    "bart": ("seq2seq", STACKS | {"d_model": 16}),
}


AUTO = {"causal": "CausalLM", "masked": "MaskedLM", "seq2seq": "Seq2SeqLM"}


def stock(family):
    from ignite_lm.models.loading import with_dropout

    lm_type, sizes = MODELS[family]
    torch.manual_seed(0)
    config = with_dropout(transformers.AutoConfig.for_model(family, **TOKENS, **sizes), 0.0)
    model = getattr(transformers, f"AutoModelFor{AUTO[lm_type]}").from_config(config)
    with torch.no_grad():
        for tensor in [*model.parameters(), getattr(model, "final_logits_bias", torch.zeros(1))]:
            tensor += 0.2 * torch.randn_like(tensor)
    return lm_type, model.train()


def examples(lm_type):
    found = []
    for length in (14, 3, 5, 9, 2, 4):
        written = length // 2 + 1 if lm_type == "seq2seq" else length
        labels = torch.randint(3, 50, (written,))
        labels[: written // 3] = IGNORE
        decoder = {"decoder_input_ids": torch.randint(0, 50, (written,))} if lm_type == "seq2seq" else {}
        found.append({"input_ids": torch.randint(2, 50, (length,)), "labels": labels} | decoder)
    return found


def by_example(query, key, value, starts, _, longest, __, window_size):
    """What torch's variable-length kernel is documented to compute. It takes one width for all three."""
    assert value.shape == query.shape and starts.dtype == torch.int32 and starts.diff().max() <= longest
    before, after = (longest if reach < 0 else reach for reach in window_size)
    found = []
    for first, last in zip(starts[:-1], starts[1:], strict=True):
        distances = torch.arange(last - first) - torch.arange(last - first)[:, None]
        own = (x[first:last].transpose(0, 1) for x in (query, key, value))
        seen = (-before <= distances) & (distances <= after)
        found.append(torch.nn.functional.scaled_dot_product_attention(*own, seen).transpose(0, 1))
    return torch.cat(found)
