"""Each workload's schema and presets. They are apart from its code, so that `--help` need not load torch."""

from ignite_lm.config.recipes import finetuning, pretraining
from ignite_lm.config.recipes.base import Recipe

BUILT_IN: dict[str, type[Recipe]] = {
    "wikitext": pretraining.WikitextRecipe,
    "electra": pretraining.ElectraRecipe,
    "summarize": finetuning.SummarizeRecipe,
    "seq2seq": finetuning.Seq2SeqRecipe,
    "dialogue": finetuning.DialogueRecipe,
    "prefer": finetuning.PreferRecipe,
    "reinforce": finetuning.ReinforceRecipe,
    "classify": finetuning.ClassifyRecipe,
    "tag": finetuning.TagRecipe,
    "embed": finetuning.EmbedRecipe,
    "rerank": finetuning.RerankRecipe,
}
