"""Checks on what programs pass, so that a wrong type gets a coded error."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fednode.errors import InvalidInput


def path_of(what: str, value: object) -> Path:
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str) or "\0" in text:
        raise InvalidInput(f"{what} must be a path, not {value!r:.60}")
    return Path(text)


def fields_of(values: object, named: Mapping[str, Any]) -> dict[str, Any]:
    """Fields given as one mapping, as keywords, or both."""
    if values is not None and not isinstance(values, Mapping):
        raise InvalidInput(
            f"fields must map names to values, not be a {type(values).__name__}",
            remedy="Give each value a name, as in `result=value`.",
        )
    return {**(values or {}), **named}


def count_of(what: str, given: object) -> int:
    if isinstance(given, bool) or not isinstance(given, int) or not 0 <= given < 2**32:
        raise InvalidInput(f"`{what}` is a whole number that is not negative, not {given!r:.40}")
    return given
