"""What runs that started under earlier rules do otherwise. The rest of the package asks these switches."""

from typing import Any, NamedTuple


class Switch(NamedTuple):
    last: int  # the newest rules that have it

    def __call__(self, settings: Any) -> bool:
        return settings.rules <= self.last


# Finding and reading files.
FIRST_SPLIT_NAMES = Switch(1)  # splits.py says which file is which split
FIRST_LAYOUTS = Switch(1)  # pairs.py chooses the columns, and a system turn alone is a question
FIRST_TEMPLATES = Switch(1)  # --source and --target have no escapes, and an empty field skips the row
FIRST_JSON_WRAPPERS = Switch(1)
SHORT_TABLE_HEAD = Switch(1)  # the columns are those of the first 100 rows
UNCHECKED_FILES = Switch(1)  # for a missing header or a failed download
ALL_HUB_SHARDS = Switch(1)
ALWAYS_HOLDS_OUT = Switch(1)  # even where nothing trains, and whatever --model was trained on
NO_SPLIT_ENDINGS = Switch(3)  # `ptb.valid` in a folder is no data
TRAINS_ON_REJECTED = Switch(3)  # a file of preferences is read as any other
# Today such input is refused, or gives other rows or another head, which a stored run could not go on with.
ASKS_LESS = Switch(4)
# Numbers have no names, -1 and 0/1 vectors are classes, each row is a sentence, and numbered tags have an f1.
LABELS_AS_WRITTEN = Switch(3)

# Examples.
FIRST_DIALOGUE = Switch(1)  # dialogue.py lays out the turns, and --eval-limit counts replies
NO_LANGUAGE_TOKENS = Switch(1)

# A tokenizer that is trained splits text by a pattern that llama.cpp lacks.
OWN_WORD_PATTERN = Switch(3)
FIRST_WORDS = (
    r" ?<unk>| ?\n| ?'?[\p{L}\p{M}]{1,64}| ?\p{N}{1,64}| ?[^\s\p{L}\p{M}\p{N}]{1,64}|[^\S\n]{1,64}(?!\S)|\s"
)

# What trains.
FIRST_LORA = Switch(1)  # on every linear layer, with an fp32 base that checkpoints hold, and no token rows
NO_BALANCING_LOSS = Switch(1)
NO_LFM2_DROPOUT = Switch(1)
BIASED_INDUCTION = Switch(3)  # --induction-init opens the gates with biases, which llama.cpp lacks
MUON_SKIPS_ALBERT = Switch(1)  # a stack of layers was known by an attribute that ALBERT's lacks

# The step. Dropout masks depend on these shapes.
WHOLE_LAST_LAYER = Switch(1)
UNROUNDED_TOKENS = Switch(2)

# The rules above gave some files other examples than today's do.
MAY_MISREAD = Switch(1)
MAY_MISREAD_LABELS = LABELS_AS_WRITTEN
