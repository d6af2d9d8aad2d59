"""Every setting, with its type, default and help. The command line and the checks are made from these."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Option:
    help: str
    choices: tuple[str, ...] = ()
    low: float | None = None
    high: float | None = None
    also: tuple[str, ...] = ()
    free: bool = False


def option(default: Any, help: str, **rules: Any) -> Any:
    """Declare a setting.

    Rules: `choices`; `low` and `high`, inclusive; `also`, other names that are accepted; and
    `free=True` for a setting that does not define the run, and so may change on a resume.
    """
    return field(default=default, metadata={"option": Option(help, **rules)})


RULES = 3
LONGEST_PLANNED = 2048  # the most --max-length that a --budget chooses
DECODING: tuple[str, ...] = (
    "beam_size",
    "max_new_tokens",
    "min_new_tokens",
    "length_penalty",
    "repetition_penalty",
)
DECODING += ("no_repeat_ngram_size",)
ARCHS = ("nanochat", "lfm2", "gpt2", "llama", "modernbert", "bert", "electra", "t5", "bart")


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings that all workloads share."""

    preset: str = option("quick", "Named defaults. The `presets` command lists them.")

    data: str | tuple[str, ...] | None = option(None, "A folder, file or glob, a known name (wikitext-2), hf:REPO[:CONFIG][@REVISION], or `sample`. Repeat it to mix sources.", also=("dataset_path", "train_data_path"))
    data_weights: str | None = option(None, "Each source's share of the examples drawn, such as 3,1. Default: by their sizes.")
    train: str | None = option(None, "The training split: a file, folder or glob, or hf:REPO[:CONFIG[:SPLIT]][@REVISION].")
    valid: str | None = option(None, "The validation split, named likewise.")
    test: str | None = option(None, "The test split, named likewise.")
    source: str | None = option(None, "The column with the input text, or a Jinja template over the columns.")
    encoding: str | None = option(None, "The files' encoding, where it is not UTF-8 or UTF-16.")
    no_header: bool = option(False, "Tables have no header. Their columns are column1, column2 and so on.")
    sheet: str | None = option(None, "The sheet to read, in a workbook that has several with data.")
    valid_size: float | None = option(None, "What to hold out where there is no validation split: a fraction below 1, or a count. Default: 5%, at most 1,000.", low=1e-9)
    test_size: float = option(0.0, "What to hold out where there is no test split.", low=0)
    train_limit: int | None = option(None, "Train on a fixed sample of this many examples.", low=1)
    cache_dir: str | None = option(None, "Where tokens are cached. Default: $IGNITE_LM_CACHE or ~/.cache/ignite_lm.", also=("dataset_cache",), free=True)
    num_workers: int | None = option(None, "Threads that prepare batches ahead of the step. Default: 1 on a GPU, 0 on a CPU.", low=0, free=True)

    model: str | None = option(None, "Hub name or folder of the model to start from.")
    random_init: bool = option(False, "Take the architecture and tokenizer of --model, and not its weights.")
    weights: str | None = option(None, "A bare state dict to load into the model.")
    tokenizer: str | None = option(None, "Hub name, folder, SentencePiece file, or `train`.")
    vocab_size: int | None = option(None, "Size of a trained tokenizer.", low=261, high=1 << 22)
    add_token: tuple[str, ...] = option((), "A token to add; the embedding grows to fit. Repeatable.")
    arch: str | None = option(None, "Architecture of a model from scratch.", choices=ARCHS)
    embed_dim: int | None = option(None, "Its width.", low=1)
    hidden_dim: int | None = option(None, "Its feed-forward width. Default: 2 to 4 times the width.", low=1)
    num_layers: int | None = option(None, "Its layers.", low=1)
    num_heads: int | None = option(None, "Its attention heads.", low=1)
    local_window: int | None = option(None, "Tokens that the local layers of modernbert see.", low=2)
    init_std: float | None = option(None, "Standard deviation of its initialisation.", low=0, also=("initializer_range",))
    sinusoidal_embeddings: bool = option(False, "Fixed sinusoidal positions in place of learned ones.")
    embedding_scale: float = option(1.0, "A masked model's embeddings and their learning rate are multiplied by this. Small ones fine-tune sooner.", low=1e-3, high=1e3)
    embedding_gain: float = option(1.0, "The first gain of the norm after a masked model's embeddings.", low=1e-3, high=1e3)
    local_init: bool = option(False, "Start the heads of bert or electra attending to neighbouring tokens.")
    induction_init: bool = option(False, "Start lfm2 with the circuit that copies names and phrases from its context.")
    dropout: float | None = option(None, "The probability of every dropout in the model, a pretrained one too.", low=0, high=0.99)
    max_length: int = option(128, "Tokens in a training sequence, and in an evaluation window.", low=2, also=("num_max_positions",))

    batch_size: int = option(16, "Examples per update, over all ranks.", low=1)
    micro_batch_size: int | None = option(None, "Most examples per forward pass on a rank. Affects only memory and speed.", low=1, free=True)
    train_batch_size: int | None = option(None, "Per rank: sets the micro-batch and, in a new run, --batch-size.", low=1, free=True)
    gradient_accumulation_steps: int | None = option(None, "Micro-batches per update, with --train-batch-size.", low=1, free=True)
    epochs: int | None = option(None, "The run's length in passes over the data. 0 only evaluates.", low=0, also=("n_epochs",))
    max_steps: int | None = option(None, "The run's length in updates.", low=0, also=("total_iteration",))
    min_steps: int | None = option(None, "Add epochs until the run has this many updates.", low=0)
    optimizer: str = option("adamw", "Muon takes the hidden matrices and leaves the rest to AdamW.", choices=("adamw", "muon"))
    lr: float = option(1e-3, "Peak learning rate.", low=0)
    embedding_lr_scale: float = option(1.0, "The token embeddings' learning rate, as a multiple of --lr.", low=0)
    residual_lr_scale: float = option(1.0, "The learning rate of the projections that add to the residual stream, as a multiple of --lr.", low=1e-3, high=1e3)
    schedule: str = option("cosine", "The learning rate after warm-up. With `none` it is left to handlers.", choices=("cosine", "linear", "constant", "wsd", "none"))
    warmup_steps: int = option(0, "Updates over which the learning rate rises.", low=0, also=("n_warmup", "warm_up_steps"))
    max_warmup_share: float = option(1.0, "Warm-up takes at most this fraction of the run.", low=0, high=1)
    decay_share: float = option(0.6, "The last fraction of the run, over which wsd decays.", low=1e-9, high=1)
    weight_decay: float = option(0.0, "Decoupled weight decay; never on biases and norms.", low=0, also=("wd",))
    adam_beta1: float = option(0.9, "AdamW's first beta.", low=0, high=0.999999)
    adam_beta2: float = option(0.999, "AdamW's second beta.", low=0, high=0.999999)
    adam_eps: float = option(1e-8, "AdamW's epsilon.", low=0, also=("Adam_eps",))
    max_grad_norm: float = option(1.0, "Clip the gradient to this norm; 0 does not clip.", low=0, also=("max_norm",))
    max_skipped: int | None = option(None, "Non-finite updates in a row that end the run. Default: 10, or 25 in fp16.", low=1, free=True)

    seed: int = option(0, "Decides the initialisation, data order, masks and dropout.", low=0, high=2**32 - 1)
    precision: str = option("auto", "Of the forward pass; weights stay fp32.", choices=("auto", "bf16", "fp16", "fp32"), free=True)
    device: str = option("auto", "Where to compute.", choices=("auto", "cpu", "cuda", "mps"), free=True)
    compile: bool = option(False, "On a GPU, torch.compile the layers, the loss and Muon.", free=True)
    shard: bool = option(False, "Under torchrun, spread the weights, gradients and optimizer state over the ranks (FSDP2).", free=True)
    activation_checkpointing: bool = option(False, "Recompute activations in the backward pass, to save memory.", free=True)

    eval_every: int | None = option(None, "Updates between evaluations. Default: each epoch. Always at the end too.", low=1)
    eval_limit: int | None = option(None, "Evaluate on a fixed sample of this many examples of each split.", low=1)
    eval_batch_size: int = option(16, "Examples per evaluation pass. Affects only memory and speed.", low=1, also=("valid_batch_size",), free=True)
    eval_first: bool = option(False, "Evaluate before training too, as a baseline.")
    eval_only: bool = option(False, "Score --model without training.")
    best_metric: str | None = option(None, "The validation score that picks the best model and stops early.")
    patience: int | None = option(None, "Stop after this many evaluations without gain; 0 never stops.", low=0)
    min_epochs: int = option(0, "Do not stop early before this many epochs.", low=0)
    plateau_patience: int | None = option(None, "Halve the learning rate after this many evaluations without gain.", low=0)

    run_dir: str | None = option(None, "The run's folder; one that holds a run resumes it. Default: a new one in runs/.", free=True)
    save_every: int | None = option(None, "Updates between checkpoints. Default: at each evaluation.", low=1, also=("save_period",), free=True)
    save_minutes: float = option(15.0, "Also save when the last checkpoint is this old; 0 never does.", low=0, free=True)
    keep_checkpoints: str = option("2", "How many checkpoints to keep, or `all`.", free=True)
    max_time: str | None = option(None, "Save and exit within this time: 90, 45m, 2h or 1:30:00.", free=True)
    log_every: int = option(10, "Updates between lines of the history.", low=1, also=("verbose_period",), free=True)
    tracker: tuple[str, ...] = option((), "Also log to this experiment tracker. Repeatable.", choices=("wandb", "mlflow", "neptune"), free=True)
    handler: tuple[str, ...] = option((), "file.py[:name] or package.module[:name], then any ,key=value. Repeatable.", free=True)

    # The names of the settings that the user gave, as opposed to those from a preset.
    chosen: frozenset[str] = frozenset()
    # How files become examples, and what trains. A stored run keeps the rules that it started under.
    rules: int = RULES
    # The files that a stored run took from the hub: what named them, their split, and their path.
    pinned: tuple[tuple[str, str, str], ...] = ()

    @property
    def trains(self) -> bool:
        return not (self.eval_only or self.epochs == 0 or self.max_steps == 0)


@dataclass(frozen=True, kw_only=True)
class StudentConfig(Config):
    teacher: str | None = option(None, "Hub name or folder of a trained model with the same tokenizer, whose predictions are learnt too.")
    teacher_weight: float = option(0.5, "The teacher's part of the loss. The labels have the rest.", low=1e-9, high=1)
    teacher_temperature: float = option(1.0, "Both models' logits are divided by this in the teacher's part.", low=0.1, high=100)


@dataclass(frozen=True, kw_only=True)
class PretrainingConfig(Config):
    budget: str | None = option(None, "Choose the model and its recipe for this much training: a time (30m, 2h) or FLOPs (2e14).")
    documents: str = option("file", "Where a document ends. A table's row counts as one line.", choices=("line", "blank-line", "file"))
    mlm_probability: float = option(0.15, "The fraction of tokens that become masked positions.", low=1e-9, high=1)
    recut: bool = option(False, "Cut the training text into blocks at new places in each epoch.")

    # What --budget came to. Start-up decides it once for a run.
    budget_flops: float | None = None


@dataclass(frozen=True, kw_only=True)
class WikitextConfig(PretrainingConfig, StudentConfig):
    """Pretrain a causal or masked language model on text."""

    mlm: bool = option(False, "Masked in place of causal language modelling.")
    stride: int | None = option(None, "Tokens between causal evaluation windows. Default: --max-length, so no overlap.", low=1)
    residual_dropout: float = option(0.0, "Dropout on the embeddings and on what each layer adds, for architectures whose --dropout is in attention alone.", low=0, high=0.99)


@dataclass(frozen=True, kw_only=True)
class ElectraConfig(PretrainingConfig):
    """Pretrain an encoder to detect replaced tokens."""

    generator: str | None = option(None, "The generator that goes with --model. Default: its generator/ folder.")
    generator_size: float = option(0.25, "The generator's fraction of the width (modernbert: of the layers).", low=1e-9, high=1)
    embedding_size: int | None = option(None, "Width of the shared embeddings. Default: --embed-dim.", low=1)
    d_loss_weight: float = option(50.0, "Weight of the discriminator's loss.", low=0)
    correction_weight: float = option(0.0, "Weight of a loss in which the discriminator names the original tokens too.", low=0)


@dataclass(frozen=True, kw_only=True)
class AdaptingConfig(StudentConfig):
    freeze_embeddings: bool = option(False, "Do not train the token and position embeddings.")
    freeze_layers: int = option(0, "Do not train this many of the lowest layers (of each stack).", low=0)
    lora_rank: int | None = option(None, "Train LoRA adapters of this rank in place of the weights.", low=1, high=4096)
    lora_alpha: float | None = option(None, "An adapter's output is scaled by alpha / rank. Default: twice the rank.", low=1e-9)
    lora_dropout: float = option(0.0, "The dropout probability of the adapters' input.", low=0, high=0.99)
    lora_target: tuple[str, ...] = option((), "A layer to adapt, by the end of its name. Repeatable. Default: every linear layer.")
    adapter: str | None = option(None, "A folder with a LoRA adapter to go on training. --model may name it too.")

    # The tokens whose embeddings train though the rest are frozen. Start-up decides it once for a run.
    token_rows: tuple[int, ...] | None = None
    # A classifier's labels, in the order of its outputs. Start-up decides them once too.
    label_names: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class FinetuningConfig(AdaptingConfig):
    target: str | None = option(None, "The column with the target text, or a Jinja template over the columns.")
    conversation_column: str | None = option(None, "In a table with one turn a row: the column that names the conversation.")
    role_column: str | None = option(None, "There, the column that names the speaker. --source names the text.")
    source_lang: str | None = option(None, "The source's language, for translation models and `translation` rows.")
    target_lang: str | None = option(None, "The target's language.")
    beam_size: int = option(1, "Beams in decoding; 1 is greedy.", low=1, high=1024)
    max_new_tokens: int = option(64, "The longest output, in tokens.", low=1)
    min_new_tokens: int = option(0, "The shortest output, in tokens.", low=0)
    length_penalty: float | None = option(None, "With beams, above 1 favours longer outputs and below 1 shorter ones.")
    repetition_penalty: float | None = option(None, "Above 1, tokens that have come before are less likely.", low=1e-9)
    no_repeat_ngram_size: int = option(0, "No run of this many tokens comes twice; 0 allows any.", low=0)


@dataclass(frozen=True, kw_only=True)
class SummarizeConfig(FinetuningConfig):
    """Fine-tune a decoder-only model to generate summaries."""

    separator: str = option(" TL;DR:", "The text between document and summary.")


@dataclass(frozen=True, kw_only=True)
class Seq2SeqConfig(FinetuningConfig):
    """Fine-tune an encoder-decoder model to rewrite text."""

    prefix: str = option("", "Text put before every source, such as T5's 'summarize: '.")


@dataclass(frozen=True, kw_only=True)
class DialogueConfig(FinetuningConfig):
    """Fine-tune a decoder-only model to reply."""

    loss_on: str = option("replies", "The turns that are scored.", choices=("replies", "last", "all"))
    system: str | None = option(None, "A system prompt for conversations that have none, and for `generate`.")
    chat_template: str | None = option(None, "`chatml`, a Jinja file, or a model that has one. Default: the model's own.")
    eval_train: bool = option(False, "Score the training split too, at the end.", free=True)
    generate: bool = option(False, "Generate replies in evaluation, and score them with ROUGE and BLEU.")
    generate_on: str = option("last", "The replies that --generate generates: each conversation's last, or all.", choices=("last", "replies"))


@dataclass(frozen=True, kw_only=True)
class LabellingConfig(AdaptingConfig):
    target: str | None = option(None, "The column with the labels. In a CoNLL file, its number from 1, or a CoNLL-U field.")


@dataclass(frozen=True, kw_only=True)
class ClassifyConfig(LabellingConfig):
    """Fine-tune a model to give a text one label, several, or a number."""

    second_source: str | None = option(None, "The column with the second text of a pair.")
    problem: str = option("auto", "One label, several, or a number. `auto` tells by the labels.", choices=("auto", "single", "multi", "regression"))
    label_separator: str | None = option(None, "What stands between several labels in one cell.")
    class_weights: str | None = option(None, "`balanced`, or weights in the training loss such as `spam=5,ham=1`.")


@dataclass(frozen=True, kw_only=True)
class TagConfig(LabellingConfig):
    """Fine-tune a model to give each word a tag."""
# fmt: on


# The headings of --help, by the first setting under each.
SECTIONS = {
    "data": "Data",
    "model": "Model",
    "batch_size": "Training",
    "precision": "Hardware",
    "eval_every": "Evaluation",
    "run_dir": "The run's folder, saving and logging",
}
SCHEMAS: dict[str, type[Config]] = {
    "wikitext": WikitextConfig,
    "electra": ElectraConfig,
    "summarize": SummarizeConfig,
    "seq2seq": Seq2SeqConfig,
    "dialogue": DialogueConfig,
    "classify": ClassifyConfig,
    "tag": TagConfig,
}
