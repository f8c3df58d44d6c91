"""JSON that keeps each number as it was written. `graph`'s own takes too long to load."""

from __future__ import annotations

import json
from typing import Any


class Numeral:
    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Numeral):
            return False
        if self.text == other.text:
            return True
        from decimal import Decimal

        return Decimal(self.text) == Decimal(other.text)

    def __hash__(self) -> int:
        return hash(float(self.text))


def load(data: bytes | str) -> Any:
    """Raises `ValueError`. A repeated key is one, since the host may act on the other value."""
    try:
        return json.loads(
            data if isinstance(data, str) else data.decode("utf-8-sig"),
            object_pairs_hook=_object,
            parse_float=Numeral,
            parse_int=Numeral,
            parse_constant=_no_number,
        )
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8") from None


def dump(value: Any) -> str:
    if isinstance(value, Numeral):
        return value.text
    if isinstance(value, dict):
        return "{" + ",".join([f"{json.dumps(key)}:{dump(value[key])}" for key in value]) + "}"
    if isinstance(value, list):
        return "[" + ",".join([dump(item) for item in value]) + "]"
    return json.dumps(value)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("an object repeats a key")
    return members


def _no_number(text: str) -> None:
    raise ValueError(f"{text} is not a number")
