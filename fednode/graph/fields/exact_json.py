"""JSON from another program, read and written again with every digit of its numbers."""

from __future__ import annotations

import json
import re
from decimal import Decimal
from typing import Any

from fednode.errors import InvalidInput
from fednode.graph.fields.json_forms import DECIMAL_MARK, TOO_DEEP, WrittenNumber, to_text
from fednode.graph.fields.values import (
    BYTES,
    JSON,
    RESERVED_PREFIX,
    utf8_json,
    without_repeated_keys,
)
from fednode.graph.node import Node

_FRACTION = re.compile(rb"[0-9][.eE]")
_NOT_PRINTABLE = re.compile("[^ -~]+")


def read_json(data: bytes | str) -> Any:
    """An object that it returns can be given as a proposal's fields."""
    try:
        return _decode(data if isinstance(data, str) else data.decode("utf-8-sig"))
    except RecursionError:
        raise InvalidInput(f"this is not valid JSON: {TOO_DEEP}") from None
    except UnicodeDecodeError:
        raise InvalidInput("this is not valid JSON: it is not UTF-8") from None
    except ArithmeticError:
        raise InvalidInput("this is not valid JSON: an exponent is too large") from None
    except ValueError as error:
        raise InvalidInput(f"this is not valid JSON: {error}") from None


def write_json(value: Any) -> bytes:
    try:
        return utf8_json(to_text(value, ""))
    except RecursionError:
        raise InvalidInput(f"this cannot be written as JSON: {TOO_DEEP}") from None


def ascii_json(value: Any) -> str:
    """As `json.dumps`, which is far quicker, unless a number has digits that it would not keep."""
    try:
        return json.dumps(value)
    except TypeError:
        return _NOT_PRINTABLE.sub(lambda text: json.dumps(text[0])[1:-1], to_text(value, ""))


def exact_row(node: Node) -> dict[str, Any]:
    """`node.to_json()` for `ascii_json`: a decimal is a number, and so cannot pass for text."""
    row = node.to_json()
    for one in node.encoded_fields:
        if one.encoding == JSON and one.name in row["fields"] and _FRACTION.search(one.value):
            row["fields"][one.name] = json.loads(one.value, parse_float=_stored)
    return row


def exact_fields(node: Node) -> dict[str, Any]:
    """`node.fields`, in the form that `write_json` takes. Raw bytes stay bytes."""
    return {
        one.name: one.value if one.encoding == BYTES else json.loads(one.value, parse_float=_stored)
        for one in node.encoded_fields
        if not (one.commitment or one.name.startswith(RESERVED_PREFIX))
    }


def _number(text: str) -> float | Decimal:
    number = float(text)
    return number if repr(number) == text else WrittenNumber(text)


def _stored(text: str) -> float | Decimal:
    return _number(text.removesuffix(DECIMAL_MARK))


def _no_number(text: str) -> None:
    raise ValueError(f"{text} is not a number")


_decode = json.JSONDecoder(
    object_pairs_hook=without_repeated_keys, parse_float=_number, parse_constant=_no_number
).decode
