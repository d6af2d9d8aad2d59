"""What --source and --target name: a column, or a template over the columns."""

import functools
import re
from pathlib import Path
from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ignite_lm import console
from ignite_lm.data.files.records import Record
from ignite_lm.data.files.tables import normal
from ignite_lm.errors import InputError, first_line

_TRUTHS, _NUMBER = {"true": "1", "false": "0"}, re.compile(r"[-+]?\d+(\.\d+)?([eE][-+]?\d+)?")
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


class Field:
    def __init__(self, spec: str, option: str, first_rules: bool = False) -> None:
        self.spec, self.option, self._first_rules = spec, option, first_rules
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

    def check(self, path: Path, found: list[str]) -> None:
        for name in self.columns:
            if normal(name) not in map(normal, found):
                raise InputError(
                    f"{path} has no column {name!r}. Its columns are {console.some(found, 20)}. "
                    f"Name one of them in {self.option}."
                )

    def value(self, record: Record) -> Any:
        """None where the record lacks the column, or all the fields of the template."""
        if self._template is None:
            return record.get(self.spec)
        values = {name: value for name in self.columns if (value := record.get(name)) not in (None, "")}
        if self.columns and not (values or self._first_rules):
            return None
        try:
            return self._rendered({name: self._given(value) for name, value in values.items()})
        except (_MissingField, jinja2.UndefinedError):
            return None
        except Exception as error:  # a template can raise anything
            raise InputError(
                f"{record.place}: the {self.option} template failed: {first_line(error)}."
            ) from None

    def _given(self, value: Any) -> Any:
        return value

    def _rendered(self, values: dict[str, Any]) -> Any:
        return self._template and self._template.render(values)

    def text(self, record: Record) -> str:
        return record.text(self.value(record), self.spec)


class _Numeral(str):
    """A cell that is written out as it stands, and is a number in comparisons and conditions."""

    __hash__ = str.__hash__

    def __float__(self) -> float:
        return float(_TRUTHS.get(self.lower(), str(self)))

    def __bool__(self) -> bool:
        return bool(float(self))

    def __eq__(self, other: Any) -> bool:
        return (
            float(self) == float(other) if isinstance(other, int | float | _Numeral) else str(self) == other
        )

    def __ne__(self, other: Any) -> bool:
        return not self == other

    def __lt__(self, other: Any) -> bool:
        return float(self) < float(other)

    def __le__(self, other: Any) -> bool:
        return float(self) <= float(other)

    def __gt__(self, other: Any) -> bool:
        return float(self) > float(other)

    def __ge__(self, other: Any) -> bool:
        return float(self) >= float(other)


class ValueField(Field):
    """For templates that choose among columns. One that is a single `{{ }}` may give a list or an object."""

    def _given(self, value: Any) -> Any:
        is_number = isinstance(value, str) and (value.lower() in _TRUTHS or _NUMBER.fullmatch(value))
        return _Numeral(value) if is_number else value

    def _rendered(self, values: dict[str, Any]) -> Any:
        found = self._expression(values) if self._expression else None
        return found if isinstance(found, list | dict) else super()._rendered(values)

    @functools.cached_property
    def _expression(self) -> Any:
        whole = re.fullmatch(r"{{((?:(?!}}).)*)}}", self.spec, re.S)
        return (
            whole and self._template and self._template.environment.compile_expression(whole[1].strip("-+"))
        )
