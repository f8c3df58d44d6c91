"""A framework's objects as values that a field can hold."""

from __future__ import annotations

from typing import Any

from pydantic_core import to_jsonable_python


def plain(value: Any) -> Any:
    """Models, enums and dates as JSON. Of an object with no such form, only its type is kept."""
    if isinstance(value, bytes):
        return value
    try:
        return to_jsonable_python(value, by_alias=False, bytes_mode="base64", fallback=_type_of)
    except ValueError:
        # Such as a lone surrogate, which a field can hold, or a cycle, which it will refuse.
        return value


def _type_of(value: object) -> str:
    # A repr may hold an address, and then a second process would not find the same step.
    return f"<{type(value).__module__}.{type(value).__qualname__}>"
