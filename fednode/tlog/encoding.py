"""Base64 and decimal with one spelling for each value, as signed text needs."""

from __future__ import annotations

import base64
import re

from fednode.errors import Malformed
from fednode.tlog.merkle import MAX_SIZE

_DECIMAL = re.compile(r"0|[1-9][0-9]{0,18}")


def to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def from_base64(text: str, what: str) -> bytes:
    try:
        data = base64.b64decode(text, validate=True)
    except ValueError:
        raise Malformed(f"{what} is not base64") from None
    if to_base64(data) != text:
        raise Malformed(f"{what} is base64 with stray bits or padding")
    return data


def from_decimal(text: str, what: str) -> int:
    if not _DECIMAL.fullmatch(text) or int(text) > MAX_SIZE:
        raise Malformed(f"{what} is not a plain decimal number below 2^63: {text!r:.40}")
    return int(text)
