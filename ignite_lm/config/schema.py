"""Each workload's schema: the groups of options that it honours, and options of its own."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from ignite_lm.config import groups
from ignite_lm.config.groups import TRAINING
from ignite_lm.config.option import Need, Trait, decided, option
from ignite_lm.errors import InputError

LONGEST_PLANNED = 2048  # the most --max-length that a --budget chooses
_FURTHER = ("prefer", "reinforce")  # which keep the format of the run that they start from
_OWN_TEACHER = "A workload of your own loads its teacher itself, and marks it with hold_frozen()."


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Config(groups.SavingOptions, groups.EvaluationOptions, groups.HardwareOptions, groups.TrainingOptions, groups.ScratchOptions, groups.ModelOptions, groups.DataOptions):
    """The settings that all workloads share."""

    _heading = "General"
    preset: str = option("quick", "Named defaults. The `presets` command lists them.")

    # The names of the settings that the user gave, as opposed to those from a preset.
    chosen: frozenset[str] = frozenset()
    # The files that a stored run took: what named them, their split, and their path.
    pinned: tuple[tuple[str, str, str], ...] = ()

    # What a user's workload has asked to remember, as JSON.
    remembered: str = decided("")
    # What decides whether a row is held out: its `content`, or in a stored run its `position`.
    hold_out: str = decided("content")
    # The values of transformers' config for a model from scratch, as JSON.
    architecture: str = decided("")
    # Options that say how a migrated run read its files, for where today's reading would ask. As JSON.
    answers: str = decided("")

    loads_model: ClassVar[bool] = False  # through ignite_lm, which honours the options for that
    reads_running_text: ClassVar[bool] = False  # and not rows that are each an example
    follows_data: ClassVar[bool] = False  # its lengths grow to hold the rows, unless they are given
    reads_turns: ClassVar[bool] = False  # a list as the source is a conversation
    needs_its_start: ClassVar[bool] = False  # a resume loads --model again, to compare with
    # The workloads from whose runs it takes over how --model is prompted.
    inherits_from: ClassVar[tuple[str, ...]] = ()
    # For the groups that other workloads have, why this one does not.
    lacks_because: ClassVar[Mapping[type, str]] = {groups.AdapterOptions: "Derive its schema from ignite_lm.ModelConfig, and call load_model().", groups.TeacherOptions: _OWN_TEACHER}

    @property
    def scored_together_with(self) -> str | None:
        """Another model that has a part in the scores."""
        return None

    @property
    def trains(self) -> bool:
        return not (self.eval_only or self.epochs == 0 or self.max_steps == 0)


@dataclass(frozen=True, kw_only=True)
class ModelConfig(groups.AdapterOptions, Config):
    """The settings of a workload whose model comes from `load_model`."""

    loads_model = True
    lacks_because = {groups.TeacherOptions: _OWN_TEACHER}


@dataclass(frozen=True, kw_only=True)
class PretrainingConfig(groups.ChoicesOptions, groups.PretrainingOptions, Config):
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
    residual_dropout: float = option(0.0, "Dropout on the embeddings and on what each layer adds, for architectures whose --dropout is in attention alone.", low=0, high=0.99, traits=Trait.RECIPE | Trait.TUNING, needs=(TRAINING,))
    sampled_softmax: int = option(0, "In training, score about this many of the vocabulary's tokens: the batch's targets and a sample of the rest. 0 scores all.", low=0, traits=Trait.RECIPE | Trait.TUNING, needs=(TRAINING,))

    inherits_from = ("wikitext",)

    @property
    def masks(self) -> bool:
        return self.mlm

    def _check(self) -> None:
        if self.sampled_softmax and self.teacher:
            raise InputError("A --teacher gives every token a probability, so --sampled-softmax cannot leave some out. Drop one.")


@dataclass(frozen=True, kw_only=True)
class ElectraConfig(PretrainingConfig):
    """Pretrain an encoder to detect replaced tokens."""

    generator: str | None = option(None, "The generator that goes with --model. Default: its generator/ folder.", traits=Trait.NAME | Trait.ORIGIN | Trait.TUNING)
    generator_size: float = option(0.25, "The generator's fraction of the width (modernbert: of the layers).", low=1e-9, high=1, traits=Trait.RECIPE | Trait.SCRATCH)
    embedding_size: int | None = option(None, "Width of the shared embeddings. Default: --embed-dim.", low=1, traits=Trait.RECIPE | Trait.SCRATCH, needs=(Need(lambda config: config.arch == "electra", "without --arch electra"),))
    d_loss_weight: float = option(50.0, "Weight of the discriminator's loss.", low=0, traits=Trait.RECIPE | Trait.FORMAT)
    correction_weight: float = option(0.0, "Weight of a loss in which the discriminator names the original tokens too.", low=0, traits=Trait.RECIPE | Trait.FORMAT)

    inherits_from = ("electra",)
    lacks_because = dict.fromkeys((groups.AdapterOptions, groups.TeacherOptions), "ELECTRA trains two whole models together, and its generator is its teacher.")

    @property
    def scored_fraction(self) -> float:
        return self.mlm_probability * (3 if self.correction_weight else 1)


@dataclass(frozen=True, kw_only=True)
class PairedConfig(groups.ChoicesOptions, groups.DecodingOptions, groups.PairOptions, ModelConfig):
    follows_data = True


@dataclass(frozen=True, kw_only=True)
class FinetuningConfig(groups.TeacherOptions, groups.MetricOptions, PairedConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class SummarizeConfig(FinetuningConfig):
    """Fine-tune a decoder-only model to generate summaries."""

    separator: str = option(" TL;DR:", "The text between document and summary.", traits=Trait.FORMAT | Trait.PROMPT)

    inherits_from = ("summarize", *_FURTHER)


@dataclass(frozen=True, kw_only=True)
class Seq2SeqConfig(FinetuningConfig):
    """Fine-tune an encoder-decoder model to rewrite text."""

    prefix: str = option("", "Text put before every source, such as T5's 'summarize: '.", traits=Trait.FORMAT | Trait.PROMPT, elsewhere=("source_prefix",))

    inherits_from = ("seq2seq", *_FURTHER)


@dataclass(frozen=True, kw_only=True)
class DialogueConfig(FinetuningConfig):
    """Fine-tune a decoder-only model to reply."""

    loss_on: str = option("replies", "The turns that are scored.", choices=("replies", "last", "all"), traits=Trait.FORMAT)
    system: str | None = option(None, "A system prompt for conversations that have none, and for `generate`.", traits=Trait.FORMAT | Trait.PROMPT)
    chat_template: str | None = option(None, "`chatml`, a Jinja file, or a model that has one. Default: the model's own.", traits=Trait.NAME | Trait.ORIGIN)
    eval_train: bool = option(False, "Score the training split too, at the end.", free=True)
    generate: bool = option(False, "Generate replies in evaluation, and score them. Default: where all training targets are JSON objects, and with --json-schema or --metric.", traits=Trait.FORMAT, elsewhere=("predict_with_generate",))
    generate_on: str = option("last", "The replies that --generate generates: each conversation's last, or all.", choices=("last", "replies"), traits=Trait.FORMAT)

    reads_turns = True
    inherits_from = ("dialogue", *_FURTHER)

    def _check(self) -> None:
        if self.generate_on != "last" and not self.generate:
            raise InputError("--generate-on chooses what --generate generates. Add --generate.")


@dataclass(frozen=True, kw_only=True)
class FurtherTuningConfig(PairedConfig):
    """For a model that replies already, in any of the formats."""

    system: str | None = option(None, "A system prompt for conversations that have none. Default: that of --model's run.", traits=Trait.FORMAT | Trait.PROMPT)
    chat_template: str | None = option(None, "`chatml`, a Jinja file, or a model that has one. Default: the model's own.", traits=Trait.NAME | Trait.ORIGIN)
    separator: str | None = option(None, "The text between prompt and reply, in place of a chat's turns. Default: that of --model's run.", traits=Trait.FORMAT | Trait.PROMPT)
    prefix: str = option("", "For an encoder-decoder, text put before every prompt. Default: that of --model's run.", traits=Trait.FORMAT | Trait.PROMPT, elsewhere=("source_prefix",))

    reads_turns = True
    inherits_from = ("summarize", "seq2seq", "dialogue", *_FURTHER)


@dataclass(frozen=True, kw_only=True)
class PreferConfig(FurtherTuningConfig):
    """Tune a model on pairs of a better and a worse reply, or on ratings of single replies."""

    loss: str = option("dpo", "The loss. Ratings of single replies take kto.", choices=("dpo", "ipo", "simpo", "kto"), traits=Trait.FORMAT, elsewhere=("loss_type",))
    beta: float = option(0.1, "What log-probabilities are multiplied by in the loss. A higher one keeps the model nearer to its reference. With simpo the default is 2.", low=1e-9, high=1e3, traits=Trait.FORMAT)
    sft_weight: float = option(0.0, "Weight of the chosen replies' NLL, which keeps them likely.", low=0, traits=Trait.FORMAT, elsewhere=("rpo_alpha", "cpo_alpha"))
    simpo_gamma: float = option(0.5, "The margin that simpo asks for.", low=0, traits=Trait.RECIPE | Trait.FORMAT, needs=(Need(lambda config: config.loss == "simpo", "without --loss simpo"),))
    rejected_weight: float = option(1.0, "In kto, the weight of a bad reply, where a good one has 1.", low=1e-9, traits=Trait.FORMAT, needs=(Need(lambda config: config.loss == "kto", "without --loss kto"),), elsewhere=("undesirable_weight",))
    reference: str | None = option(None, "Hub name or folder of the model that rewards are measured from. Default: the model that the run starts from.", traits=Trait.NAME | Trait.ONCE | Trait.ORIGIN | Trait.FORMAT, elsewhere=("ref_model",))
    target: str | None = option(None, "The column with the chosen reply, or with the reply that is rated.")
    rejected: str | None = option(None, "The column with the rejected reply.", traits=Trait.NAME | Trait.ONCE | Trait.READING | Trait.SPLITTING)
    rating: str | None = option(None, "The column that says whether a single reply is good, or a Jinja template such as '{{ stars > 3 }}'.", traits=Trait.NAME | Trait.ONCE | Trait.READING | Trait.SPLITTING)

    lacks_because = {groups.TeacherOptions: "`prefer` learns from its data's preferences, and --reference names the model that it stays near."}

    def _check(self) -> None:
        if self.conversation_column:
            raise InputError("`prefer` reads a whole conversation from one row. Drop --conversation-column, and give lists of messages.")
        if self.rejected and self.rating:
            raise InputError("--rejected is for pairs, and --rating for single replies. Drop one.")


@dataclass(frozen=True, kw_only=True)
class ReinforceConfig(FurtherTuningConfig):
    """Improve a model's replies by a reward: a function of your own, or one of the scores."""

    reward: tuple[str, ...] = option((), "FILE.py:FUNCTION, or a score against the targets: field_f1, exact_match, valid_json, rougeL, rouge1, rouge2 or chrf. Repeatable. Default: field_f1 for JSON targets, and rougeL for others.", free=True, traits=Trait.NAME | Trait.CODE, elsewhere=("reward_funcs", "metric"))
    reward_weights: str | None = option(None, "What each reward is multiplied by in their sum, such as 1,0.5. Default: 1 each.", traits=Trait.FORMAT)
    samples: int = option(8, "Replies that are sampled for each prompt. --batch-size counts prompts.", low=2, high=256, needs=(TRAINING,), elsewhere=("num_generations",))
    temperature: float = option(1.0, "Of those samples.", low=0.01, high=10, needs=(TRAINING,))
    kl_weight: float = option(0.0, "Weight of the divergence from the model that the run starts from, which keeps it near.", low=0, needs=(TRAINING,), elsewhere=("beta", "kl_coef"))
    target: str | None = option(None, "The column with a right answer, for a reward that needs one.")

    needs_its_start = True
    lacks_because = {groups.TeacherOptions: "`reinforce` learns from its rewards, and --kl-weight keeps it near its start."}

    @property
    def weights_of_rewards(self) -> list[float]:
        given = self.reward_weights
        return list(map(float, given.split(","))) if given else [1.0] * len(self.reward)

    def _check(self) -> None:
        if self.adapter and self.trains:
            raise InputError("`reinforce` compares with the model without adapters, and so cannot go on from one. Give --model the merged best/ of its run.")
        if self.reward_weights is not None and not re.fullmatch(r"-?\d*\.?\d+(, *-?\d*\.?\d+)*", self.reward_weights):
            raise InputError(f"--reward-weights takes numbers such as 1,0.5, not {self.reward_weights!r}.")


@dataclass(frozen=True, kw_only=True)
class PassagesConfig(ModelConfig):

    target: str | None = option(None, "The column with the passage that answers the query, or with a pair's second text. It may be a Jinja template.", traits=Trait.NAME | Trait.ONCE | Trait.READING | Trait.SPLITTING)
    negative: tuple[str, ...] = option((), "A column with passages that do not answer the query. Repeatable.", traits=Trait.NAME | Trait.READING)
    score_column: str | None = option(None, "The column that says how similar a pair is, a Jinja template, or `none` if every pair matches.", traits=Trait.NAME | Trait.ONCE | Trait.READING)
    class_column: str | None = option(None, "The column with a class, whose texts all belong together.", traits=Trait.NAME | Trait.ONCE | Trait.READING)
    mine_negatives: int = option(0, "Give each training query this many more negatives: passages that a search ranks high, and that are no likely answer.", low=0, high=100, needs=(TRAINING,), elsewhere=("num_negatives",))
    retriever: str | None = option(None, "The embedding model or run that searches together with BM25, or `none` for BM25 alone. Default: --model, if it is an embedding model.", traits=Trait.NAME | Trait.ONCE | Trait.ORIGIN, needs=(Need(lambda config: config.retrieves, "without --mine-negatives"),))

    follows_data = True
    lacks_because = {groups.TeacherOptions: "To learn from another model, write its similarities into a column and name that with --score-column."}

    @property
    def retrieves(self) -> bool:
        return bool(self.mine_negatives)

    def _check(self) -> None:
        if self.score_column not in (None, "none") and (self.negative or self.class_column):
            raise InputError("Pairs with a --score-column take no --negative or --class-column. Drop one.")


@dataclass(frozen=True, kw_only=True)
class RerankConfig(PassagesConfig):
    """Train a cross-encoder to put the hits of a search in a better order."""

    has_read_its_data: bool = decided(False)

    @property
    def retrieves(self) -> bool:
        return True

    @property
    def scored_together_with(self) -> str | None:
        return self.retriever


@dataclass(frozen=True, kw_only=True)
class EmbedConfig(PassagesConfig):
    """Train a model to give texts vectors, for search and similarity."""

    pooling: str | None = option(None, "Which tokens make a text's vector. Default: the model's own, or else mean for an encoder and last for a decoder.", choices=("mean", "cls", "last"), traits=Trait.FORMAT, elsewhere=("pooling_mode",))
    query_prompt: str | None = option(None, "Text put before every query, such as 'query: '. Default: the model's own.", traits=Trait.FORMAT | Trait.PROMPT, elsewhere=("prompts",))
    passage_prompt: str | None = option(None, "Text put before every passage. Default: the model's own.", traits=Trait.FORMAT | Trait.PROMPT, elsewhere=("document_prompt",))
    matryoshka_dims: str | None = option(None, "Train the vector's first values to work alone too, for sizes such as 128,64.", traits=Trait.FORMAT)
    similarity_scale: float = option(20.0, "What cosines are multiplied by in the loss: 1 over the temperature.", low=1, high=1e3, traits=Trait.RECIPE | Trait.FORMAT, elsewhere=("scale", "temperature"))
    modules: str = decided("")  # what a sentence-transformers folder says beside those, as JSON

    inherits_from = ("embed",)

    @property
    def smaller_sizes(self) -> list[int]:
        return sorted({int(size) for size in (self.matryoshka_dims or "").split(",") if size}, reverse=True)

    def _check(self) -> None:
        if self.matryoshka_dims is not None and not re.fullmatch(r"[1-9]\d{0,8}(, *[1-9]\d{0,8})*", self.matryoshka_dims):
            raise InputError(f"--matryoshka-dims takes sizes such as 128,64, not {self.matryoshka_dims!r}.")


@dataclass(frozen=True, kw_only=True)
class LabellingConfig(groups.TeacherOptions, ModelConfig):
    target: str | None = option(None, "The column with the labels, or A,B,C for a 0/1 column for each label. In a CoNLL file, its number from 1, or a CoNLL-U field.", traits=Trait.NAME | Trait.ONCE | Trait.READING | Trait.SPLITTING, elsewhere=("label_column_name",))
    label_names: tuple[str, ...] = option((), "The labels in the order of their numbers, as A,B,C. Default: from the file's metadata, the model or the rows.", traits=Trait.LIST | Trait.INFERRED)
    fit_head: bool = option(False, "Before the first update, fit a pretrained model's new head to the frozen model's vectors.", needs=(TRAINING,))
    calibrate: bool = option(False, "Scale the head of each model that is validated, so that its probabilities come true as often as they say.", needs=(TRAINING,))
    label_origin: str = decided("")  # where those came from

    follows_data = True
    widens_head: bool = decided(False)  # a head of one output gets a second for two classes


@dataclass(frozen=True, kw_only=True)
class ClassifyConfig(LabellingConfig):
    """Fine-tune a model to give a text one label, several, or a number."""

    second_source: str | None = option(None, "The column with the second text of a pair.", traits=Trait.READING | Trait.FORMAT)
    problem: str = option("auto", "One label, several, or a number. `auto` tells by the labels.", choices=("auto", "single", "multi", "regression"), traits=Trait.FORMAT)
    label_separator: str | None = option(None, "What stands between several labels in one cell.", traits=Trait.READING | Trait.FORMAT)
    class_weights: str | None = option(None, "`balanced`, or weights in the training loss such as `spam=5,ham=1`.", traits=Trait.TUNING, needs=(TRAINING,))


@dataclass(frozen=True, kw_only=True)
class TagConfig(LabellingConfig):
    """Fine-tune a model to give each word a tag."""
# fmt: on
