"""The groups of options that a workload's schema is made of, each with its own checks."""

import codecs
import re
from dataclasses import dataclass
from typing import Any

from ignite_lm.config.amounts import data_weights, parse_budget, seconds
from ignite_lm.config.option import Group, Need, Trait, decided, defaults_of, flag, named, option
from ignite_lm.errors import InputError

ARCHS = ("nanochat", "lfm2", "gpt2", "llama", "modernbert", "bert", "electra", "t5", "bart")
TRAINING = Need(lambda config: config.trains, "in a run that only evaluates")
_COUNTS_EPOCHS = Need(
    lambda config: (
        config.epochs or (PretrainingOptions.of(config).budget_flops and "max_steps" not in config.chosen)
    ),
    "without --epochs",
)
_SCHEDULE = Need(lambda config: config.schedule != "none", "with --schedule none")


def changed(config: Group, traits: Trait) -> list[str]:
    """The options with any of these traits that are not at their default."""
    return [name for name, default in defaults_of(config, traits).items() if getattr(config, name) != default]


# fmt: off
@dataclass(frozen=True, kw_only=True)
class DataOptions(Group):
    _heading = "Data"
    data: str | tuple[str, ...] | None = option(None, "A folder, file or glob, a known name (wikitext-2), hf:REPO[:CONFIG][@REVISION], or `sample`. Repeat it to mix sources.", also=("dataset_path", "train_data_path"), traits=Trait.NAME | Trait.DATA, replaces=(Trait.DATA, "data_weights"), elsewhere=("dataset_name",))
    data_weights: str | None = option(None, "Each source's share of the examples drawn, such as 3,1. Default: by their sizes.", needs=(TRAINING,))
    train: str | None = option(None, "The training split: a file, folder or glob, or hf:REPO[:CONFIG[:SPLIT]][@REVISION].", traits=Trait.NAME | Trait.DATA | Trait.ONCE, elsewhere=("train_file",))
    valid: str | None = option(None, "The validation split, named likewise.", traits=Trait.NAME | Trait.DATA | Trait.ONCE, elsewhere=("validation_file",))
    test: str | None = option(None, "The test split, named likewise.", traits=Trait.NAME | Trait.DATA | Trait.ONCE, elsewhere=("test_file",))
    source: str | None = option(None, "The column with the input text, or a Jinja template over the columns.", traits=Trait.NAME | Trait.ONCE | Trait.READING | Trait.SPLITTING, elsewhere=("text_column", "text_column_name"))
    encoding: str | None = option(None, "The files' encoding, where it is not UTF-8 or UTF-16.")
    no_header: bool = option(False, "Tables have no header. Their columns are column1, column2 and so on.", traits=Trait.SPLITTING)
    sheet: str | None = option(None, "The sheet to read, in a workbook that has several with data.", traits=Trait.NAME)
    valid_size: float | None = option(None, "What to hold out where there is no validation split: a fraction below 1, or a count. Default: 5%, at most 1,000.", low=1e-9, traits=Trait.SPLITTING, elsewhere=("validation_split_percentage",))
    test_size: float = option(0.0, "What to hold out where there is no test split.", low=0, traits=Trait.SPLITTING)
    train_limit: int | None = option(None, "Train on a fixed sample of this many examples.", low=1, needs=(TRAINING,), elsewhere=("max_train_samples",))
    cache_dir: str | None = option(None, "Where tokens are cached. Default: $IGNITE_LM_CACHE or ~/.cache/ignite_lm.", also=("dataset_cache",), free=True, traits=Trait.NAME)
    num_workers: int | None = option(None, "Threads that prepare batches ahead of the step. Default: 1 on a GPU, 0 on a CPU.", low=0, free=True, elsewhere=("dataloader_num_workers",), traits=Trait.RECIPE)

    def _check(self) -> None:
        data_weights(self.data_weights, self.data)
        if isinstance(self.data, tuple) and (self.train or len(set(self.data)) < len(self.data)):
            raise InputError("Give each source of a mixture once, with --data and without --train.")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise InputError(f"--encoding {self.encoding} is unknown. Try cp1252 or cp949.") from None


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Group):
    _heading = "Model"
    model: str | None = option(None, "Hub name or folder of the model to start from.", traits=Trait.NAME | Trait.ORIGIN, replaces=(Trait.SCRATCH, "tokenizer", "vocab_size"), elsewhere=("model_name_or_path", "model_name"))
    random_init: bool = option(False, "Take the architecture and tokenizer of --model, and not its weights.", traits=Trait.LOADING | Trait.TUNING)
    weights: str | None = option(None, "A bare state dict to load into the model.", traits=Trait.NAME | Trait.ONCE | Trait.ORIGIN | Trait.LOADING | Trait.TUNING)
    tokenizer: str | None = option(None, "Hub name, folder, SentencePiece file, or `train`.", traits=Trait.NAME | Trait.ORIGIN, replaces=("vocab_size",), elsewhere=("tokenizer_name",))
    vocab_size: int | None = option(None, "Size of a trained tokenizer.", low=261, high=1 << 22)
    add_token: tuple[str, ...] = option((), "A token to add; the embedding grows to fit. Repeatable.")
    dropout: float | None = option(None, "The probability of every dropout in the model, a pretrained one too.", low=0, high=0.99, traits=Trait.LOADING, needs=(TRAINING,))
    max_length: int = option(128, "Tokens in a training sequence, and in an evaluation window. In fine-tuning the default grows to hold the data, up to what the model takes.", low=2, also=("num_max_positions",), traits=Trait.FORMAT, elsewhere=("block_size", "max_seq_length", "max_source_length"))

    def _check(self) -> None:
        if self.vocab_size and self.tokenizer != "train":
            raise InputError("--vocab-size sizes a trained tokenizer. Add --tokenizer train, or drop it.")
        if self.tokenizer == "train" and (self.model or self.weights) and not self.random_init:
            raise InputError("A newly trained tokenizer cannot fit trained weights. Name their own --tokenizer.")
        if self.random_init and (not self.model or self.weights):
            raise InputError("--random-init takes the architecture of --model. Give that, and no --weights.")


@dataclass(frozen=True, kw_only=True)
class ScratchOptions(Group):
    _heading = "A model from scratch"
    arch: str | None = option(None, "Architecture of a model from scratch.", choices=ARCHS, traits=Trait.SCRATCH | Trait.LOADING, replaces=("model",), elsewhere=("model_type",))
    embed_dim: int | None = option(None, "Its width.", low=1, traits=Trait.SCRATCH | Trait.LOADING, elsewhere=("hidden_size",))
    hidden_dim: int | None = option(None, "Its feed-forward width. Default: 2 to 4 times the width.", low=1, traits=Trait.RECIPE | Trait.SCRATCH | Trait.LOADING, elsewhere=("intermediate_size",))
    num_layers: int | None = option(None, "Its layers.", low=1, traits=Trait.SCRATCH | Trait.LOADING)
    num_heads: int | None = option(None, "Its attention heads.", low=1, traits=Trait.RECIPE | Trait.SCRATCH | Trait.LOADING)
    local_window: int | None = option(None, "Tokens that the local layers of modernbert see.", low=2, traits=Trait.RECIPE | Trait.SCRATCH | Trait.LOADING, needs=(Need(lambda config: config.arch == "modernbert", "without --arch modernbert"),))
    init_std: float | None = option(None, "Standard deviation of its initialisation.", low=0, also=("initializer_range",), traits=Trait.RECIPE | Trait.SCRATCH | Trait.LOADING, needs=(Need(lambda config: config.arch != "t5", "with --arch t5"),))
    sinusoidal_embeddings: bool = option(False, "Fixed sinusoidal positions in place of learned ones.", traits=Trait.RECIPE | Trait.SCRATCH | Trait.LOADING)
    embedding_scale: float = option(1.0, "A masked model's embeddings and their learning rate are multiplied by this. Small ones fine-tune sooner.", low=1e-3, high=1e3, traits=Trait.RECIPE | Trait.SCRATCH)
    embedding_gain: float = option(1.0, "The first gain of the norm after a masked model's embeddings.", low=1e-3, high=1e3, traits=Trait.RECIPE | Trait.SCRATCH | Trait.LOADING)
    local_init: bool = option(False, "Start the heads of bert or electra attending to neighbouring tokens.", traits=Trait.RECIPE | Trait.SCRATCH | Trait.LOADING)
    induction_init: bool = option(False, "Start lfm2 with the circuit that copies names and phrases from its context.", traits=Trait.RECIPE | Trait.SCRATCH | Trait.LOADING)

    def _check(self: Any) -> None:
        if self.model and (sizes := changed(self, Trait.SCRATCH)):
            raise InputError(f"{flag(sizes[0])} describes a model from scratch, but --model brings its own. Drop one of them.")
        if self.induction_init and (self.arch != "lfm2" or self.num_layers == 1):
            raise InputError("--induction-init is for --arch lfm2 with two layers or more. Choose that, or drop it.")


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(Group):
    _heading = "Training"
    batch_size: int = option(16, "Examples per update, over all ranks.", low=1, needs=(TRAINING,))
    micro_batch_size: int | None = option(None, "Most examples per forward pass on a rank. Affects only memory and speed.", low=1, free=True, needs=(TRAINING,), elsewhere=("per_device_train_batch_size",))
    train_batch_size: int | None = option(None, "Per rank: sets the micro-batch and, in a new run, --batch-size.", low=1, free=True, needs=(TRAINING,), traits=Trait.RECIPE)
    gradient_accumulation_steps: int | None = option(None, "Micro-batches per update, with --train-batch-size.", low=1, free=True, needs=(TRAINING,), traits=Trait.RECIPE)
    epochs: int | None = option(None, "The run's length in passes over the data. 0 only evaluates. In fine-tuning the default follows the number of rows.", low=0, also=("n_epochs",), traits=Trait.LENGTH, replaces=(Trait.LENGTH,), elsewhere=("num_train_epochs", "num_epochs"))
    max_steps: int | None = option(None, "The run's length in updates.", low=0, also=("total_iteration",), traits=Trait.LENGTH, replaces=(Trait.LENGTH,))
    min_steps: int | None = option(None, "Add epochs until the run has this many updates.", low=0, traits=Trait.RECIPE | Trait.LENGTH, needs=(TRAINING, _COUNTS_EPOCHS))
    optimizer: str = option("adamw", "Muon takes the hidden matrices and leaves the rest to AdamW.", choices=("adamw", "muon"), needs=(TRAINING,), elsewhere=("optim",))
    lr: float = option(1e-3, "Peak learning rate.", low=0, needs=(TRAINING,), elsewhere=("learning_rate",))
    embedding_lr_scale: float = option(1.0, "The token embeddings' learning rate, as a multiple of --lr.", low=0, needs=(TRAINING,), traits=Trait.RECIPE)
    residual_lr_scale: float = option(1.0, "The learning rate of the projections that add to the residual stream, as a multiple of --lr.", low=1e-3, high=1e3, needs=(TRAINING,), traits=Trait.RECIPE)
    schedule: str = option("cosine", "The learning rate after warm-up. With `none` it is left to handlers.", choices=("cosine", "linear", "constant", "wsd", "none"), needs=(TRAINING,), elsewhere=("lr_scheduler_type",))
    warmup_steps: int = option(0, "Updates over which the learning rate rises.", low=0, also=("n_warmup", "warm_up_steps"), needs=(TRAINING, _SCHEDULE), replaces=("max_warmup_share",))
    max_warmup_share: float = option(1.0, "Warm-up takes at most this fraction of the run.", low=0, high=1, needs=(TRAINING, _SCHEDULE), traits=Trait.RECIPE)
    decay_share: float = option(0.6, "The last fraction of the run, over which wsd decays.", low=1e-9, high=1, needs=(TRAINING, Need(lambda config: config.schedule == "wsd", "without --schedule wsd")), traits=Trait.RECIPE)
    weight_decay: float = option(0.0, "Decoupled weight decay; never on biases and norms.", low=0, also=("wd",), needs=(TRAINING,))
    adam_beta1: float = option(0.9, "AdamW's first beta.", low=0, high=0.999999, needs=(TRAINING,), traits=Trait.RECIPE)
    adam_beta2: float = option(0.999, "AdamW's second beta.", low=0, high=0.999999, needs=(TRAINING,), traits=Trait.RECIPE)
    adam_eps: float = option(1e-8, "AdamW's epsilon.", low=0, also=("Adam_eps",), needs=(TRAINING,), elsewhere=("adam_epsilon",), traits=Trait.RECIPE)
    max_grad_norm: float = option(1.0, "Clip the gradient to this norm; 0 does not clip.", low=0, also=("max_norm",), needs=(TRAINING,), traits=Trait.RECIPE)
    max_skipped: int | None = option(None, "Non-finite updates in a row that end the run. Default: 10, or 25 in fp16.", low=1, free=True, needs=(TRAINING,), traits=Trait.RECIPE)
    seed: int = option(0, "Decides the initialisation, data order, masks and dropout.", low=0, high=2**32 - 1)

    def _check(self: Any) -> None:
        if self.trains and self.epochs is None and self.max_steps is None:
            raise InputError("The run has no length. Give --epochs or --max-steps.")


@dataclass(frozen=True, kw_only=True)
class HardwareOptions(Group):
    _heading = "Hardware"
    precision: str = option("auto", "Of the forward pass; weights stay fp32.", choices=("auto", "bf16", "fp16", "fp32"), free=True, traits=Trait.STICKY, elsewhere=("bf16", "fp16"))
    device: str = option("auto", "Where to compute.", choices=("auto", "cpu", "cuda", "mps"), free=True, elsewhere=("use_cpu",))
    compile: bool = option(False, "On a GPU, torch.compile the layers, the loss and Muon.", free=True, elsewhere=("torch_compile",))
    shard: bool = option(False, "Under torchrun, spread the weights, gradients and optimizer state over the ranks (FSDP2).", free=True, elsewhere=("fsdp",))
    activation_checkpointing: bool = option(False, "Recompute activations in the backward pass, to save memory.", free=True, needs=(TRAINING,), elsewhere=("gradient_checkpointing",))


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions(Group):
    _heading = "Evaluation"
    eval_every: int | None = option(None, "Updates between evaluations. Default: each epoch, but at most four times if the data chose the epochs. Always at the end too.", low=1, needs=(TRAINING,), elsewhere=("eval_steps", "eval_strategy"))
    eval_limit: int | None = option(None, "Evaluate on a fixed sample of this many examples of each split.", low=1, elsewhere=("max_eval_samples",))
    eval_batch_size: int = option(16, "Examples per evaluation pass. Affects only memory and speed.", low=1, also=("valid_batch_size",), free=True, elsewhere=("per_device_eval_batch_size",))
    eval_first: bool = option(False, "Evaluate before training too, as a baseline.", elsewhere=("eval_on_start",))
    eval_only: bool = option(False, "Score --model without training.")
    skip_test: bool = option(False, "Leave the test split unscored, for `evaluate` to score later.", free=True, traits=Trait.STICKY, needs=(TRAINING,))
    best_metric: str | None = option(None, "The validation score that picks the best model and stops early.", elsewhere=("metric_for_best_model",))
    patience: int | None = option(None, "Stop after this many evaluations without gain; 0 never stops.", low=0, needs=(TRAINING,), elsewhere=("early_stopping_patience",))
    min_epochs: int = option(0, "Do not stop early before this many epochs.", low=0, needs=(TRAINING, Need(lambda config: config.patience, "without --patience")), traits=Trait.RECIPE)
    plateau_patience: int | None = option(None, "Halve the learning rate after this many evaluations without gain.", low=0, needs=(TRAINING,), traits=Trait.RECIPE)

    def _check(self: Any) -> None:
        if self.eval_only and not (self.model or self.weights):
            raise InputError("--eval-only needs a model to score. Add --model.")


@dataclass(frozen=True, kw_only=True)
class SavingOptions(Group):
    _heading = "The run's folder, saving and logging"
    run_dir: str | None = option(None, "The run's folder; one that holds a run resumes it. Default: a new one in runs/.", free=True, traits=Trait.NAME, elsewhere=("output_dir", "resume_from_checkpoint"))
    save_every: int | None = option(None, "Updates between checkpoints. Default: at each evaluation.", low=1, also=("save_period",), free=True, traits=Trait.STICKY, needs=(TRAINING,), elsewhere=("save_steps", "save_strategy"))
    save_minutes: float = option(15.0, "Also save when the last checkpoint is this old; 0 never does.", low=0, free=True, traits=Trait.STICKY, needs=(TRAINING,))
    keep_checkpoints: str | None = option(None, "How many checkpoints to keep, or `all`. Default: 2, and 1 once the run has ended.", free=True, traits=Trait.STICKY, needs=(TRAINING,), elsewhere=("save_total_limit",))
    max_time: str | None = option(None, "Save and exit within this time: 90, 45m, 2h or 1:30:00.", free=True)
    log_every: int = option(10, "Updates between lines of the history.", low=1, also=("verbose_period",), free=True, traits=Trait.STICKY, elsewhere=("logging_steps",))
    tracker: tuple[str, ...] = option((), "Also log to this experiment tracker. Repeatable.", choices=("wandb", "mlflow", "neptune"), free=True, elsewhere=("report_to",))
    handler: tuple[str, ...] = option((), "file.py[:name] or package.module[:name], then any ,key=value. Repeatable. On a resume, `none` drops those of the run that are not named again.", free=True, traits=Trait.NAME)

    def _check(self) -> None:
        if self.keep_checkpoints is not None and not re.fullmatch(r"all|[1-9]\d*", self.keep_checkpoints):
            raise InputError(f"--keep-checkpoints takes a count from 1, or `all`, not {self.keep_checkpoints}.")
        if self.max_time is not None:
            seconds(self.max_time)


@dataclass(frozen=True, kw_only=True)
class AdapterOptions(Group):
    _heading = "LoRA and freezing"
    freeze_embeddings: bool = option(False, "Do not train the token and position embeddings.", traits=Trait.TUNING, needs=(TRAINING,))
    freeze_layers: int = option(0, "Do not train this many of the lowest layers (of each stack).", low=0, traits=Trait.TUNING, needs=(TRAINING,))
    lora_rank: int | None = option(None, "Train LoRA adapters of this rank in place of the weights.", low=1, high=4096, traits=Trait.TUNING, elsewhere=("lora_r", "use_peft"))
    lora_alpha: float | None = option(None, "An adapter's output is scaled by alpha / rank. Default: twice the rank.", low=1e-9)
    lora_dropout: float = option(0.0, "The dropout probability of the adapters' input.", low=0, high=0.99, needs=(TRAINING,))
    lora_target: tuple[str, ...] = option((), "A layer to adapt, by the end of its name. Repeatable. Default: every linear layer.", elsewhere=("lora_target_modules",))
    adapter: str | None = option(None, "A folder with a LoRA adapter to go on training. --model may name it too.", traits=Trait.NAME | Trait.ONCE | Trait.ORIGIN | Trait.TUNING)
    # The tokens whose embeddings train though the rest are frozen.
    token_rows: tuple[int, ...] | None = decided(None)

    def _check(self) -> None:
        for name in () if self.lora_rank else ("lora_alpha", "lora_dropout", "lora_target"):
            if getattr(self, name):
                raise InputError(f"{flag(name)} describes adapters. Add --lora-rank.")


@dataclass(frozen=True, kw_only=True)
class TeacherOptions(Group):
    _heading = "Distillation"
    teacher: str | None = option(None, "Hub name or folder of a trained model with the same tokenizer, whose predictions are learnt too.", traits=Trait.NAME | Trait.ONCE | Trait.ORIGIN, needs=(TRAINING,))
    teacher_weight: float = option(0.5, "The teacher's part of the loss. The labels have the rest.", low=1e-9, high=1, needs=(TRAINING,))
    teacher_temperature: float = option(1.0, "Both models' logits are divided by this in the teacher's part.", low=0.1, high=100, needs=(TRAINING,), traits=Trait.RECIPE)

    def _check(self) -> None:
        for name in () if self.teacher else ("teacher_weight", "teacher_temperature"):
            if getattr(self, name) != getattr(TeacherOptions, name):
                raise InputError(f"{flag(name)} describes distillation. Add --teacher.")


@dataclass(frozen=True, kw_only=True)
class ChoicesOptions(Group):
    _heading = "Multiple choice"
    choices: str | None = option(None, "Multiple-choice questions or minimal pairs to score: a file, folder or glob, or hf:REPO[:CONFIG[:SPLIT]].", traits=Trait.NAME | Trait.ONCE | Trait.ORIGIN)
    choices_prompt: str | None = option(None, "The column, or a Jinja template, that gives what comes before each choice. Default: 'Question: {{ question }}\\nAnswer:'.", traits=Trait.NAME | Trait.ONCE)
    choices_key: str | None = option(None, "How that file gives an answer: by a choice's letter or label, its number from 0 or from 1, or its text. Default: the way that suits all rows.", choices=("letter", "from-0", "from-1", "text"))
    choices_group: str | None = option(None, "A column of that file, for each of whose values `evaluate` gives a score.", traits=Trait.NAME | Trait.ONCE)

    def _check(self) -> None:
        for name in () if self.choices else ("choices_prompt", "choices_key", "choices_group"):
            if getattr(self, name):
                raise InputError(f"{flag(name)} describes a file of questions. Name it with --choices.")


@dataclass(frozen=True, kw_only=True)
class PretrainingOptions(Group):
    _heading = "Pretraining"
    budget: str | None = option(None, "Choose the model and its recipe for this much training: a time (30m, 2h) or FLOPs (2e14).", needs=(TRAINING,))
    documents: str | None = option(None, "Where a document ends. A table's row counts as one line. Default: at each row of a table, and at the end of a text file.", choices=("line", "blank-line", "file"), traits=Trait.READING | Trait.FORMAT)
    mlm_probability: float = option(0.15, "The fraction of tokens that become masked positions.", low=1e-9, high=1, traits=Trait.FORMAT, needs=(Need(lambda config: config.masks, "without --mlm"),))
    recut: bool = option(False, "Cut the training text into blocks at new places in each epoch.", needs=(TRAINING,), traits=Trait.RECIPE)
    budget_flops: float | None = decided(None)  # what --budget came to, or the preset's own

    def _check(self: Any) -> None:
        if self.budget is not None:
            parse_budget(self.budget)
            if self.preset != "quick":
                raise InputError(f"--budget and --preset {self.preset} both choose the recipe. Drop one.")
            if self.chosen.intersection(named(self, Trait.LENGTH)) == {"min_steps"}:
                raise InputError("--budget and --min-steps both choose the number of updates. Drop one.")
        if self.recut and self.train_limit:
            raise InputError("--recut would read text outside the blocks of --train-limit. Drop one.")


@dataclass(frozen=True, kw_only=True)
class PairOptions(Group):
    _heading = "Pairs and conversations"
    target: str | None = option(None, "The column with the target text, or a Jinja template over the columns.", traits=Trait.NAME | Trait.ONCE | Trait.READING | Trait.SPLITTING, elsewhere=("summary_column",))
    conversation_column: str | None = option(None, "In a table with one turn a row: the column that names the conversation.", traits=Trait.READING | Trait.SPLITTING)
    role_column: str | None = option(None, "There, the column that names the speaker. --source names the text.", traits=Trait.READING | Trait.SPLITTING)
    source_lang: str | None = option(None, "The source's language, for translation models and `translation` rows.", traits=Trait.READING | Trait.FORMAT)
    target_lang: str | None = option(None, "The target's language.", traits=Trait.READING | Trait.FORMAT)

    def _check(self) -> None:
        if bool(self.conversation_column) != bool(self.role_column):
            raise InputError("--conversation-column and --role-column go together. Give both.")


@dataclass(frozen=True, kw_only=True)
class DecodingOptions(Group):
    _heading = "Decoding"
    beam_size: int = option(1, "Beams in decoding; 1 is greedy.", low=1, high=1024, traits=Trait.DECODING | Trait.FORMAT, elsewhere=("num_beams", "generation_num_beams"))
    max_new_tokens: int = option(64, "The longest output, in tokens. The default grows to hold the training targets.", low=1, traits=Trait.DECODING | Trait.FORMAT, elsewhere=("generation_max_length", "max_target_length"))
    min_new_tokens: int = option(0, "The shortest output, in tokens.", low=0, traits=Trait.DECODING | Trait.FORMAT)
    length_penalty: float | None = option(None, "With beams, above 1 favours longer outputs and below 1 shorter ones.", traits=Trait.DECODING | Trait.FORMAT)
    repetition_penalty: float | None = option(None, "Above 1, tokens that have come before are less likely.", low=1e-9, traits=Trait.DECODING | Trait.FORMAT)
    no_repeat_ngram_size: int = option(0, "No run of this many tokens comes twice; 0 allows any.", low=0, traits=Trait.DECODING | Trait.FORMAT)
    json_schema: str | None = option(None, "A file with a JSON schema that every output must fit, or `none`. Default: any object, where all training targets are JSON objects.", traits=Trait.DECODING | Trait.FORMAT | Trait.NAME | Trait.ONCE, elsewhere=("response_format", "guided_json"))


@dataclass(frozen=True, kw_only=True)
class MetricOptions(Group):
    _heading = "Scores of your own"
    metric: tuple[str, ...] = option((), "FILE.py:FUNCTION, which gives each generated output a number, the higher the better. Repeatable. The first picks the best model.", free=True, traits=Trait.NAME | Trait.CODE, elsewhere=("compute_metrics",))
# fmt: on
