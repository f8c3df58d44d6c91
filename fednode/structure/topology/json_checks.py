"""Problems found in parsed JSON, and the checks of shape that bundles and topologies share."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeGuard


class Problem(NamedTuple):
    code: str
    # As in `bundle.steps[2].parentStepIds[0]`.
    path: str
    message: str

    def __str__(self) -> str:
        return f"{self.code} at {self.path}: {self.message}"


def quoted(value: object) -> str:
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    return f"{value!r:.80}"


def is_name(value: object) -> TypeGuard[str]:
    if not isinstance(value, str) or not value:
        return False
    return value.isascii() or not any("\ud800" <= char <= "\udfff" for char in value)


def key_problems(
    value: Mapping[Any, Any], path: str, required: Collection[str], optional: Collection[str] = ()
) -> Iterator[Problem]:
    for key in required:
        if key not in value:
            yield Problem("MISSING_FIELD", f"{path}.{key}", f"{key} is required")
    for key in value:
        if key not in required and key not in optional:
            message = f"the format has no key {quoted(key)}"
            yield Problem("UNKNOWN_FIELD", f"{path}.{key!s:.80}", message)
