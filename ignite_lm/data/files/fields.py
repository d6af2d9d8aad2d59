"""What --source and --target name: a column, or a template over the columns."""

import ast
import contextlib
import functools
import json
import re
from collections.abc import Callable
from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ignite_lm.data.files.json_records import Number, too_deep
from ignite_lm.data.files.records import Record
from ignite_lm.errors import InputError, first_line

# Not 007, which is a name.
_VALUE = re.compile(r"-?(0|[1-9]\d{0,99})(\.\d+)?(e[-+]?\d+)?|true|false", re.I | re.A)
# An item's end, and the gap after it where numpy prints no comma. Python would join two such strings.
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.}\]])(\s+(?=[^\s,:}\]]))?""", re.S)
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}


def unescaped(typed: str) -> str:
    """With a line break for a typed `\\n`, a tab for `\\t`, and one backslash for two."""
    return re.sub(r"\\([nt\\])", lambda match: _ESCAPES[match[1]], typed)


class _Empty(jinja2.Undefined):
    """A row's missing field is empty text. What is missing inside a field is still an error."""

    def __str__(self) -> str:
        return "" if self._undefined_obj is jinja2.utils.missing else self._fail_with_undefined_error()


class _Numeral(str):
    """A cell that is written out as it stands, and is a number in sums, comparisons and conditions."""

    @property
    def number(self) -> int | float:
        return json.loads(self.lower())

    def __bool__(self) -> bool:
        return bool(self.number)

    def __float__(self) -> float:
        return float(self.number)

    def __index__(self) -> int:
        return int(self.number)

    def __abs__(self) -> float:
        return abs(self.number)

    def __neg__(self) -> float:
        return -self.number

    def __round__(self, digits: int | None = None) -> float:
        return round(self.number, digits)


def _as_number(name: str) -> Callable[[_Numeral, Any], Any]:
    """The method for an operator. Beside plain text, a numeral is text too."""

    def method(self: _Numeral, other: Any) -> Any:
        other = other.number if isinstance(other, _Numeral) else other
        if not isinstance(other, int | float):
            return getattr(str, name)(self, other) if hasattr(str, name) else NotImplemented
        return getattr(float(self) if isinstance(other, float) else self.number, name)(other)

    return method


for _operator in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_Numeral, f"__{_operator}__", _as_number(f"__{_operator}__"))
for _operator in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(_Numeral, f"__{_operator}__", _as_number(f"__{_operator}__"))
    setattr(_Numeral, f"__r{_operator}__", _as_number(f"__r{_operator}__"))


def _key_in(table: Any, key: Any) -> Any:
    """A numeral finds the key `1` as well as the key `"1"`."""
    return key.number if isinstance(table, dict) and isinstance(key, _Numeral) and key not in table else key


class _Sandbox(ImmutableSandboxedEnvironment):
    def getitem(self, obj: Any, argument: Any) -> Any:
        return super().getitem(obj, _key_in(obj, argument))

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if args and getattr(function, "__name__", "") == "get":
            args = (_key_in(function.__self__, args[0]), *args[1:])
        return super().call(context, function, *args, **kwargs)


def _typed(value: Any, is_spelt: bool = False) -> Any:
    """With `is_spelt`, plain text may stand for a number too."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    may_be_one = isinstance(value, str if is_spelt else Number)
    return _Numeral(value) if may_be_one and _VALUE.fullmatch(value) else value


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return (
        list(map(_plain, value))
        if isinstance(value, list)
        else value.number
        if isinstance(value, _Numeral)
        else value
    )


def _to_json(value: Any, indent: int | None = None) -> str:
    """Jinja's own sorts the keys, and escapes what HTML would read."""
    return json.dumps(_plain(value), ensure_ascii=False, indent=indent)


def _shown(value: Any) -> Any:
    if isinstance(value, dict):
        return _to_json(value)
    return " ".join(map(str, value)) if isinstance(value, list) else "" if value is None else value


class Field:
    """With `structured`, a template that is a single `{{ }}` may give a list or an object."""

    def __init__(self, spec: str, option: str, structured: bool = False) -> None:
        self.spec, self.option, self._structured = spec, option, structured
        self.columns, self._template = [spec], None
        if "{{" in spec or "{%" in spec:
            sandbox = _Sandbox(undefined=_Empty, finalize=_shown, keep_trailing_newline=True)
            sandbox.filters["tojson"] = _to_json
            # Inside its brackets Jinja has escapes of its own.
            parts = re.split(r"({{.*?}}|{%.*?%})", spec, flags=re.S)
            spec = "".join(part if at % 2 else unescaped(part) for at, part in enumerate(parts))
            try:
                self.columns = sorted(jinja2.meta.find_undeclared_variables(sandbox.parse(spec)))
                self._template = sandbox.from_string(spec)
            except jinja2.TemplateError as error:
                raise InputError(
                    f"The {option} template is malformed: {first_line(error)}. "
                    "Write a space in a column's name as an underscore."
                ) from None

    @property
    def is_template(self) -> bool:
        return self._template is not None

    def value(self, record: Record) -> Any:
        """None where the record lacks the column, or all the fields of the template."""
        if self._template is None:
            return record.get(self.spec)
        values = {name: value for name in self.columns if (value := record.get(name)) not in (None, "")}
        if self.columns and not values:
            return None
        values = {name: _typed(value, record.all_text or self._structured) for name, value in values.items()}
        try:
            found = self._expression(values) if self._structured and self._expression else None
            return found if isinstance(found, list | dict) else self._template.render(values)
        except jinja2.UndefinedError:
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


def _as_pandas_wrote(text: str) -> Any:
    return ast.literal_eval(_ITEM.sub(lambda item: item[1] + ("," if item[2] else ""), text))


def spelt(text: str) -> Any:
    """The list or object that a table's cell spells, as JSON or as pandas writes one, or else the text."""
    for parse in (json.loads, _as_pandas_wrote):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            found = parse(text)
            return text if isinstance(found, list | dict) and too_deep(found) else found
    return text


def as_list(cell: Any) -> Any:
    """Any cell that spells no list stays as it is."""
    return spelt(cell) if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]") else cell
