"""CSV in which other people's text stays text when a spreadsheet opens it."""

from __future__ import annotations

import base64
import csv
import io
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal

# A spreadsheet keeps 15 digits of a number.
_LEAST_ROUNDED = 10**15
# Excel spills what is past 32,767 UTF-16 units into the next row, unguarded.
_MOST_UNITS = 32_000
# Without it, Excel reads UTF-8 as the system's code page.
_BYTE_ORDER_MARK = "\ufeff"

# Words that a spreadsheet reads as a truth value or a date, or that stand for a JSON value here.
_CONVERTED = re.compile(
    r"(true|false|null)\s*\Z|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\s./-]*\d"
    r"[\d\s,./:-]*([ap]m)?\Z",
    re.IGNORECASE,
)
# Where the list separator is not a comma, quotes do not hold, and a cell can start at any of these.
_INNER_FORMULA = re.compile(r'([;\t\r\n][ "]*+)(?=[=+@\uff1d\uff0b\uff0d\uff20-])')
_CONTROL = re.compile(r"[\0-\x08\v\f\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Own(str):
    """Text that the program made, and so needs no guard."""

    __slots__ = ()


def csv_lines(rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Each lacks its final line feed."""
    start = _BYTE_ORDER_MARK
    for row in rows:
        line = io.StringIO()
        csv.writer(line, quoting=csv.QUOTE_NONNUMERIC).writerow(map(cell, row))
        yield start + line.getvalue().removesuffix("\n")
        start = ""


def cell(value: object) -> str | int | float:
    if isinstance(value, Own):
        return value
    if isinstance(value, bytes):
        return _fitted(f"[base64] {base64.b64encode(value).decode()}")
    if isinstance(value, str):
        return _text(value)
    if isinstance(value, Decimal):
        return float(value) if Decimal(f"{float(value):.15g}") == value else f"'{value:f}"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return _fitted(json.dumps(value, ensure_ascii=False, default=str))
    exact = abs(value) < _LEAST_ROUNDED if isinstance(value, int) else math.isfinite(value)
    return value if exact else f"'{value}"


def _text(text: str) -> str:
    """Only what starts with a letter is let through, since no list of other starts is complete."""
    plain = not text or (text[0].isalpha() and not _CONVERTED.match(text))
    return _fitted(text if plain else f"'{text}")


def _fitted(text: str) -> str:
    shown = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text[: _MOST_UNITS + 1])
    shown = _INNER_FORMULA.sub(r"\1'", shown)
    units = shown.encode("utf-16-le")
    if len(units) <= 2 * _MOST_UNITS:
        return shown
    return units[: 2 * _MOST_UNITS].decode("utf-16-le", "ignore") + " [cut short]"
