"""Each workload's schema: the groups of options that it honours, and options of its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from ignite_lm.config import groups
from ignite_lm.config.groups import TRAINING
from ignite_lm.config.option import Need, Trait, decided, option
from ignite_lm.errors import InputError

RULES = 3  # legacy/rules.py says what the earlier ones did
LONGEST_PLANNED = 2048  # the most --max-length that a --budget chooses
_OWN_TEACHER = "A workload of your own loads its teacher itself, and marks it with hold_frozen()."


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Config(groups.SavingOptions, groups.EvaluationOptions, groups.HardwareOptions, groups.TrainingOptions, groups.ScratchOptions, groups.ModelOptions, groups.DataOptions):
    """The settings that all workloads share."""

    _heading = "General"
    preset: str = option("quick", "Named defaults. The `presets` command lists them.")

    # The names of the settings that the user gave, as opposed to those from a preset.
    chosen: frozenset[str] = frozenset()
    # How files become examples, and what trains. A stored run keeps the rules that it started under.
    rules: int = RULES
    # The files that a stored run took from the hub: what named them, their split, and their path.
    pinned: tuple[tuple[str, str, str], ...] = ()

    # What a user's workload has asked to remember, as JSON.
    remembered: str = decided("")

    loads_model: ClassVar[bool] = False  # through ignite_lm, which honours the options for that
    reads_running_text: ClassVar[bool] = False  # and not rows that are each an example
    reads_turns: ClassVar[bool] = False  # a list as the source is a conversation
    # For the groups that other workloads have, why this one does not.
    lacks_because: ClassVar[Mapping[type, str]] = {groups.AdapterOptions: "Derive its schema from ignite_lm.ModelConfig, and call load_model().", groups.TeacherOptions: _OWN_TEACHER}

    @property
    def trains(self) -> bool:
        return not (self.eval_only or self.epochs == 0 or self.max_steps == 0)


@dataclass(frozen=True, kw_only=True)
class ModelConfig(groups.AdapterOptions, Config):
    """The settings of a workload whose model comes from `load_model`."""

    loads_model = True
    lacks_because = {groups.TeacherOptions: _OWN_TEACHER}


@dataclass(frozen=True, kw_only=True)
class PretrainingConfig(groups.PretrainingOptions, Config):
    loads_model = reads_running_text = True

    @property
    def masks(self) -> bool:
        return True

    @property
    def scored_fraction(self) -> float:
        """Rows of logits for each token of training."""
        return self.mlm_probability if self.masks else 1.0


@dataclass(frozen=True, kw_only=True)
class WikitextConfig(groups.TeacherOptions, groups.AdapterOptions, PretrainingConfig):
    """Pretrain a causal or masked language model on text."""

    mlm: bool = option(False, "Masked in place of causal language modelling.", traits=Trait.FORMAT)
    stride: int | None = option(None, "Tokens between causal evaluation windows. Default: --max-length, so no overlap.", low=1, traits=Trait.FORMAT)
    residual_dropout: float = option(0.0, "Dropout on the embeddings and on what each layer adds, for architectures whose --dropout is in attention alone.", low=0, high=0.99, traits=Trait.TUNING, needs=(TRAINING,))

    @property
    def masks(self) -> bool:
        return self.mlm


@dataclass(frozen=True, kw_only=True)
class ElectraConfig(PretrainingConfig):
    """Pretrain an encoder to detect replaced tokens."""

    generator: str | None = option(None, "The generator that goes with --model. Default: its generator/ folder.", traits=Trait.NAME | Trait.ORIGIN | Trait.TUNING)
    generator_size: float = option(0.25, "The generator's fraction of the width (modernbert: of the layers).", low=1e-9, high=1, traits=Trait.SCRATCH)
    embedding_size: int | None = option(None, "Width of the shared embeddings. Default: --embed-dim.", low=1, traits=Trait.SCRATCH, needs=(Need(lambda config: config.arch == "electra", "without --arch electra"),))
    d_loss_weight: float = option(50.0, "Weight of the discriminator's loss.", low=0, traits=Trait.FORMAT)
    correction_weight: float = option(0.0, "Weight of a loss in which the discriminator names the original tokens too.", low=0, traits=Trait.FORMAT)

    lacks_because = dict.fromkeys((groups.AdapterOptions, groups.TeacherOptions), "ELECTRA trains two whole models together, and its generator is its teacher.")

    @property
    def scored_fraction(self) -> float:
        return self.mlm_probability * (3 if self.correction_weight else 1)


@dataclass(frozen=True, kw_only=True)
class FinetuningConfig(groups.DecodingOptions, groups.PairOptions, groups.TeacherOptions, ModelConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class SummarizeConfig(FinetuningConfig):
    """Fine-tune a decoder-only model to generate summaries."""

    separator: str = option(" TL;DR:", "The text between document and summary.", traits=Trait.FORMAT | Trait.PROMPT)


@dataclass(frozen=True, kw_only=True)
class Seq2SeqConfig(FinetuningConfig):
    """Fine-tune an encoder-decoder model to rewrite text."""

    prefix: str = option("", "Text put before every source, such as T5's 'summarize: '.", traits=Trait.FORMAT | Trait.PROMPT, elsewhere=("source_prefix",))


@dataclass(frozen=True, kw_only=True)
class DialogueConfig(FinetuningConfig):
    """Fine-tune a decoder-only model to reply."""

    loss_on: str = option("replies", "The turns that are scored.", choices=("replies", "last", "all"), traits=Trait.FORMAT)
    system: str | None = option(None, "A system prompt for conversations that have none, and for `generate`.", traits=Trait.FORMAT | Trait.PROMPT)
    chat_template: str | None = option(None, "`chatml`, a Jinja file, or a model that has one. Default: the model's own.", traits=Trait.NAME | Trait.ORIGIN)
    eval_train: bool = option(False, "Score the training split too, at the end.", free=True)
    generate: bool = option(False, "Generate replies in evaluation, and score them with ROUGE and BLEU.", traits=Trait.FORMAT, elsewhere=("predict_with_generate",))
    generate_on: str = option("last", "The replies that --generate generates: each conversation's last, or all.", choices=("last", "replies"), traits=Trait.FORMAT)

    reads_turns = True

    def _check(self) -> None:
        if self.generate_on != "last" and not self.generate:
            raise InputError("--generate-on chooses what --generate generates. Add --generate.")


@dataclass(frozen=True, kw_only=True)
class LabellingConfig(groups.TeacherOptions, ModelConfig):
    target: str | None = option(None, "The column with the labels. In a CoNLL file, its number from 1, or a CoNLL-U field.", traits=Trait.NAME | Trait.ONCE | Trait.READING | Trait.SPLITTING, elsewhere=("label_column_name",))
    label_names: tuple[str, ...] = decided(())  # in the order of the model's outputs


@dataclass(frozen=True, kw_only=True)
class ClassifyConfig(LabellingConfig):
    """Fine-tune a model to give a text one label, several, or a number."""

    second_source: str | None = option(None, "The column with the second text of a pair.", traits=Trait.READING | Trait.FORMAT)
    problem: str = option("auto", "One label, several, or a number. `auto` tells by the labels.", choices=("auto", "single", "multi", "regression"), traits=Trait.FORMAT)
    label_separator: str | None = option(None, "What stands between several labels in one cell.", traits=Trait.FORMAT)
    class_weights: str | None = option(None, "`balanced`, or weights in the training loss such as `spam=5,ham=1`.", traits=Trait.TUNING, needs=(TRAINING,))


@dataclass(frozen=True, kw_only=True)
class TagConfig(LabellingConfig):
    """Fine-tune a model to give each word a tag."""
# fmt: on
