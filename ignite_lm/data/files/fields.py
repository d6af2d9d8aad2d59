"""What --source and --target name: a column, or a template over the columns."""

import functools
import re
from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ignite_lm import console
from ignite_lm.data.files.columns import Table
from ignite_lm.data.files.json_records import Number
from ignite_lm.data.files.records import Record
from ignite_lm.errors import InputError, first_line
from ignite_lm.legacy import rules

_TRUTHS = {"true": True, "false": False}
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,99})(\.\d+)?([eE][-+]?\d+)?")  # not 007, which is a name
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}


def unescaped(typed: str) -> str:
    """With a line break for a typed `\\n`, a tab for `\\t`, and one backslash for two."""
    return re.sub(r"\\([nt\\])", lambda match: _ESCAPES[match[1]], typed)


class _MissingField(Exception):
    pass


class _Undefined(jinja2.Undefined):
    """False in a condition, and an error where it would be written out."""

    __str__ = jinja2.StrictUndefined.__str__


class _Empty(jinja2.Undefined):
    """A row's missing field is empty text. What is missing inside a field is still an error."""

    def __str__(self) -> str:
        return "" if self._undefined_obj is jinja2.utils.missing else self._fail_with_undefined_error()


class _AsWritten:
    """A number in sums and conditions, which is written out as its file has it."""

    written: str

    def __str__(self) -> str:
        return self.written

    def __hash__(self) -> int:
        return super().__hash__()

    def __eq__(self, other: Any) -> bool:
        return self.written == other if isinstance(other, str) else super().__eq__(other)

    def __ne__(self, other: Any) -> bool:
        return not self == other


class _Whole(_AsWritten, int): ...


class _Fraction(_AsWritten, float): ...


def _is_a_value(cell: Any) -> bool:
    return isinstance(cell, str) and bool(cell.lower() in _TRUTHS or _NUMBER.fullmatch(cell))


def _typed(value: Any, is_spelt: bool = False) -> Any:
    """With `is_spelt`, plain text may stand for a number too."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    if not ((is_spelt or isinstance(value, Number)) and _is_a_value(value)):
        return value
    is_whole = value.lstrip("-").isdecimal() or value.lower() in _TRUTHS
    number = _Whole(_TRUTHS.get(value.lower(), value)) if is_whole else _Fraction(value)
    number.written = str(value)
    return number


class Field:
    """With `structured`, a template that is a single `{{ }}` may give a list or an object."""

    def __init__(self, spec: str, option: str, first_rules: bool = False, structured: bool = False) -> None:
        self.spec, self.option, self._first_rules = spec, option, first_rules
        self._structured, self._has_numbers = structured, True
        self._numeric: set[str] = set()  # the columns of a table whose text stands for numbers
        self.columns, self._template = [spec], None
        if "{{" in spec or "{%" in spec:
            sandbox = ImmutableSandboxedEnvironment(
                undefined=_Undefined if first_rules else _Empty,
                finalize=self._shown,
                keep_trailing_newline=not first_rules,
            )
            if not first_rules:  # inside its brackets Jinja has escapes of its own
                parts = re.split(r"({{.*?}}|{%.*?%})", spec, flags=re.S)
                spec = "".join(part if at % 2 else unescaped(part) for at, part in enumerate(parts))
            try:
                self.columns = sorted(jinja2.meta.find_undeclared_variables(sandbox.parse(spec)))
                self._template = sandbox.from_string(spec)
            except jinja2.TemplateError as error:
                raise InputError(f"The {option} template is malformed: {first_line(error)}.") from None

    @property
    def is_template(self) -> bool:
        return self._template is not None

    def _shown(self, value: Any) -> Any:
        if value is None and self._first_rules:
            raise _MissingField
        return " ".join(map(str, value)) if isinstance(value, list) else "" if value is None else value

    def check(self, table: Table) -> None:
        for name in self.columns:
            if not table.find(name):
                raise InputError(
                    f"{table.path} has no column {name!r}. Its columns are {console.some(table.names, 20)}. "
                    f"Name one of them in {self.option}."
                )
        self._has_numbers = self._structured or not rules.ASKS_LESS(table.reading)
        if self.is_template and table.head[0].all_text:
            self._numeric = {name for name in self.columns if all(map(_is_a_value, table.values(name)))}

    def value(self, record: Record) -> Any:
        """None where the record lacks the column, or all the fields of the template."""
        if self._template is None:
            return record.get(self.spec)
        values = {name: value for name in self.columns if (value := record.get(name)) not in (None, "")}
        if self.columns and not (values or self._first_rules):
            return None
        if self._has_numbers:
            values = {name: _typed(value, name in self._numeric) for name, value in values.items()}
        try:
            found = self._expression(values) if self._structured and self._expression else None
            return found if isinstance(found, list | dict) else self._template.render(values)
        except (_MissingField, jinja2.UndefinedError):
            return None
        except Exception as error:  # a template can raise anything
            raise InputError(
                f"{record.place}: the {self.option} template failed: {first_line(error)}."
            ) from None

    def text(self, record: Record) -> str:
        return record.text(self.value(record), self.spec)

    @functools.cached_property
    def _expression(self) -> Any:
        whole = re.fullmatch(r"{{((?:(?!}}).)*)}}", self.spec, re.S)
        return (
            whole and self._template and self._template.environment.compile_expression(whole[1].strip("-+"))
        )
