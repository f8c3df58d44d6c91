"""Settings from FEDNODE_* variables, which override those of the file."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import msgspec
from msgspec import inspect

from fednode.errors import InvalidInput


class Setting(NamedTuple):
    # Empty for a key outside any table.
    table: str
    key: str
    type: inspect.Type

    @property
    def name(self) -> str:
        return f"{self.table}.{self.key}" if self.table else self.key

    @property
    def variable(self) -> str:
        return f"FEDNODE_{self.name.replace('.', '_').upper()}"

    def put(self, document: dict[str, Any], value: object) -> dict[str, Any]:
        if not self.table:
            return document | {self.key: value}
        table = document.get(self.table, {})
        if not isinstance(table, dict):
            # That is the file's mistake, and is reported as such.
            return document
        return document | {self.table: table | {self.key: value}}


@cache
def settings_of(shape: type[msgspec.Struct]) -> list[Setting]:
    return list(_settings("", inspect.type_info(shape)))


def overrides(shape: type[msgspec.Struct]) -> dict[str, tuple[Setting, object]]:
    """By variable. An empty one counts as unset, or a missing secret would select SQLite."""
    return {
        setting.variable: (setting, _parse(setting, text))
        for setting in settings_of(shape)
        if (text := os.environ.get(setting.variable, "").strip())
    }


def _settings(table: str, kind: inspect.Type) -> Iterator[Setting]:
    for field in kind.fields if isinstance(kind, inspect.StructType) else ():
        if isinstance(field.type, inspect.StructType):
            yield from _settings(field.name, field.type)
        else:
            yield Setting(table, field.name, field.type)


def _parse(setting: Setting, text: str) -> object:
    kind, expected = setting.type, "a JSON array"
    try:
        if isinstance(kind, inspect.IntType):
            expected = "a whole number"
            return int(text)
        if isinstance(kind, inspect.FloatType):
            expected = "a number"
            return float(text)
        if isinstance(kind, inspect.BoolType):
            expected = "true or false"
            return msgspec.convert(text, bool, strict=False)
        if isinstance(kind, inspect.VarTupleType):
            if isinstance(kind.item_type, inspect.StrType) and not text.startswith("["):
                return [item.strip() for item in text.split(",")]
            return msgspec.json.decode(text, type=list)
    except (ValueError, msgspec.MsgspecError, RecursionError):
        raise InvalidInput(
            f"{setting.variable} must be {expected}", remedy="Correct that variable, or unset it."
        ) from None
    return text
