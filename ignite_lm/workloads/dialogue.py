"""A decoder-only model learns to reply."""

from ignite_lm.config.schema import DialogueConfig
from ignite_lm.data import sampling
from ignite_lm.data.paired.encoded import EncodedPairs
from ignite_lm.data.paired.formats import DialogueFormat, Format
from ignite_lm.data.paired.pairs import by_source, one_by_one
from ignite_lm.workloads import finetuning

QUICK = finetuning.QUICK | {"model": "distilbert/distilgpt2", "max_length": 512, "epochs": 2, "lr": 3e-4}
REFERENCE = {
    "model": "microsoft/DialoGPT-small",
    "freeze_embeddings": True,
    "max_length": 512,
    "loss_on": "all",
    "batch_size": 4,
    "epochs": 10,
    "lr": 5e-6,
    "schedule": "linear",
}


class Dialogue(finetuning.Finetuning):
    config: DialogueConfig
    schema = DialogueConfig
    presets = {"quick": QUICK, "reference": REFERENCE}
    best_metric = "ppl"
    _sample = "dialogues"

    @property
    def _generates(self) -> bool:
        return self.config.generate

    def _format(self, prompt_length: int) -> DialogueFormat:
        template = self.tokenizer.chat_template
        return DialogueFormat(self.codec, self.max_length, prompt_length, self.config.loss_on, template)

    def final_evaluations(self) -> dict[str, EncodedPairs]:
        wanted = self.config.eval_train and "train" in self._data.pairs
        return {"train": self._evaluated("train", self._format_for())} if wanted else {}

    def _evaluated(self, split: str, format_: Format) -> EncodedPairs:
        """Every reply is scored. A source is generated for once, with all its replies as references."""
        pairs = list(sampling.limited(one_by_one(self._data.pairs[split]), self.config.eval_limit))
        if not self.config.generate:
            return EncodedPairs(pairs, format_, self.cache)
        unseen = dict(by_source(self._data.pairs[split]))
        return EncodedPairs(pairs, format_, self.cache, [unseen.pop(pair.context, ()) for pair in pairs])
