"""How a setting is declared. The command line, the checks and the reference are made from these."""

import dataclasses
import enum
import functools
import operator
import typing
from collections.abc import Callable
from typing import Any, NamedTuple, Self

Values = dict[str, Any]


class Trait(enum.Flag):
    """What the rest of the package must know of an option."""

    NAME = enum.auto()  # of a file, a folder or a column, and so never empty
    ONCE = enum.auto()  # a second value on the command line is an error
    DATA = enum.auto()  # it names data, which a resume compares by content
    LENGTH = enum.auto()  # of the run, which a resume may raise
    STICKY = enum.auto()  # it may change on a resume, but only when asked
    ORIGIN = enum.auto()  # it names what the run starts from, which is known by its content
    SCRATCH = enum.auto()  # it describes a model from scratch
    LOADING = enum.auto()  # only our own loading of a model honours it
    TUNING = enum.auto()  # a trained model has it in its weights, and is opened without it
    READING = enum.auto()  # it decides what a file's rows give, and so keys the cache
    SPLITTING = enum.auto()  # it decides which rows are held out
    FORMAT = enum.auto()  # an export carries it, since the model's use depends on it
    DECODING = enum.auto()
    PROMPT = enum.auto()  # text that is put into every input
    CODE = enum.auto()  # it may name functions, which are run only if the command itself names them
    RECIPE = enum.auto()  # it is seldom worth changing, and so is not in the short help
    LIST = enum.auto()  # given once, it has commas between its values
    # Unless it is given, the data decides it, and it does not carry over to other runs.
    INFERRED = enum.auto()


class Need(NamedTuple):
    """What must hold of the settings for an option to have an effect."""

    holds: Callable[[Any], Any]
    otherwise: str  # it ends the sentence "--option has no effect ..."


@dataclasses.dataclass(frozen=True)
class Option:
    help: str
    choices: tuple[str, ...] = ()
    low: float | None = None
    high: float | None = None
    also: tuple[str, ...] = ()
    free: bool = False
    traits: Trait = Trait(0)
    needs: tuple[Need, ...] = ()
    replaces: tuple[str | Trait, ...] = ()  # giving it sets aside what a preset or file says of these
    elsewhere: tuple[str, ...] = ()  # its names in other tools, for the message that points to ours


def option(default: Any, help: str, **rules: Any) -> Any:
    """Declare a setting.

    Rules: `choices`; `low` and `high`, inclusive; `also`, other names that are accepted; and
    `free=True` for a setting that does not define the run, and so may change on a resume.
    """
    return dataclasses.field(default=default, metadata={"option": Option(help, **rules)})


def decided(default: Any) -> Any:
    """Declare a value that no option sets. A run's first start decides it, and config.json keeps it."""
    return dataclasses.field(default=default, metadata={"decided": True})


class Group:
    """Options that belong together, under a `_heading`, with a `_check` if they need one. Not for users."""

    @classmethod
    def of(cls, config: object) -> Self:
        """The group as `config` has it, or at its defaults for a workload that lacks it."""
        return config if isinstance(config, cls) else cls()


class Setting(NamedTuple):
    value_type: type
    default: Any
    rules: Option
    heading: str | None = None  # None for a workload's own


@functools.cache
def _declared(schema: Any) -> dict[str, Setting]:
    hints, found = typing.get_type_hints(schema), {}
    for field in (field for field in dataclasses.fields(schema) if "option" in field.metadata):
        # From the base down. An option that a workload declares again, for another default, keeps its traits.
        groups = [
            g for g in reversed(schema.__mro__) if field.name in vars(g).get("__dataclass_fields__", ())
        ]
        each = [vars(group)["__dataclass_fields__"][field.name] for group in groups]
        earlier = [own.metadata["option"] for own in each if "option" in own.metadata]
        rules = dataclasses.replace(
            earlier[-1],
            traits=functools.reduce(operator.or_, (own.traits for own in earlier)),
            replaces=earlier[0].replaces,
        )
        hint = hints[field.name]
        value_type = tuple if typing.get_origin(hint) is tuple else (typing.get_args(hint) or (hint,))[0]
        heading = vars(groups[each.index(field)]).get("_heading")
        found[field.name] = Setting(value_type, field.default, rules, heading)
    return found


def declared(schema: Any) -> dict[str, Setting]:
    """The options of a schema or of its instance."""
    return _declared(schema if isinstance(schema, type) else type(schema))


def named(schema: Any, traits: Trait) -> list[str]:
    """The options that have any of these traits."""
    return [name for name, setting in declared(schema).items() if setting.rules.traits & traits]


def values_of(config: object, traits: Trait | None = None) -> Values:
    return {name: getattr(config, name) for name in (named(config, traits) if traits else declared(config))}


def defaults_of(schema: Any, traits: Trait) -> Values:
    return {name: declared(schema)[name].default for name in named(schema, traits)}


def undecided(schema: Any) -> Values:
    """The values that no option sets, as they are before a run's first start."""
    return {field.name: field.default for field in dataclasses.fields(schema) if "decided" in field.metadata}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
