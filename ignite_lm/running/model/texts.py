"""A sample of a new run's rows in tokens: whether the tokenizer reads them, and how long they are."""

from collections.abc import Iterable, Sequence

from ignite_lm.config.option import Values, declared
from ignite_lm.config.schema import Config
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.data.tokenization.lost_text import check_readable
from ignite_lm.models import loading
from ignite_lm.workloads.queries import Texts

_LONGEST = 8192  # tokens, where the model takes more. --max-length may go beyond it
_MEASURED = 64  # of the rows that have the most bytes
_AROUND_A_TEXT = 16  # tokens, for a template's markers
_SPARE = 1.25  # for the rows outside the sample
_LONGEST_ANSWER = 512  # tokens, for a model that comes with no run


def check_script(rows: Sequence[Texts], codec: Codec, lm_type: str) -> None:
    check_readable([text for row in rows for text in row.inputs], codec, lm_type, are_targets=False)
    check_readable([text for row in rows for text in row.targets], codec, lm_type, are_targets=True)


def _most_tokens(rows: Iterable[Sequence[str]], codec: Codec) -> int:
    """Of a row's texts together."""
    largest = sorted(rows, key=lambda texts: sum(len(text.encode()) for text in texts))[-_MEASURED:]
    most = codec.most_characters(_LONGEST)
    sizes = (sum(len(codec.encode(text[:most])) for text in texts) for texts in largest)
    return round(_SPARE * max(sizes, default=0))


def _limit(config: Config, codec: Codec) -> int:
    """What the model takes. One from scratch is built for the length that it is given."""
    limits = [_LONGEST, codec.tokenizer.model_max_length]
    if config.model:
        architecture = loading.read_architecture(config.model).get_text_config()
        limits.append(getattr(architecture, "max_position_embeddings", None))
    return min(filter(None, limits))


def lengths(config: Config, rows: Sequence[Texts] | None, codec: Codec, lm_type: str) -> Values:
    """Those that the user has left open: enough for the `rows`, or with none all that the model takes.

    A batch is only as wide as its rows, so room to spare costs nothing.
    """
    if not config.follows_data:
        return {}
    limit = config.max_length if "max_length" in config.chosen else _limit(config, codec)
    inputs, answer = limit, _LONGEST_ANSWER
    if rows is not None:
        around = _AROUND_A_TEXT * max((len(row.inputs) for row in rows), default=0)
        inputs = _most_tokens((row.inputs for row in rows), codec) + around
        answer = _most_tokens(((text,) for row in rows for text in row.targets), codec)
        answer += _AROUND_A_TEXT * bool(answer)
    needed = max(inputs, answer) if lm_type == "seq2seq" else inputs + answer
    found = {"max_length": min(limit, 1 << (needed - 1).bit_length())}
    if "max_new_tokens" in declared(config):
        # A decoder's prompt has its part of the positions.
        room = limit - (1 if lm_type == "seq2seq" else min(inputs, limit // 2))
        found["max_new_tokens"] = min(answer, room)
    return {
        name: size
        for name, size in found.items()
        if name not in config.chosen and size > getattr(config, name)
    }
