"""A total's sum as a caller is told it, in words that no field stores.

A refusal's text finds its way into outcomes, prompts and results. Their readers may have no right
to the sum, and an erasure could not find it there. So the figures have one form, which is taken out
of every value as it is encoded. What is left is the same whether or not the caller was told, so
a run resumes either way.
"""

from __future__ import annotations

import re
from dataclasses import asdict, dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

NOT_SHOWN = "[fednode: not shown]"

_START = "[fednode: counted "
_NUMBER = r"[0-9]{1,150}(?:\.[0-9]{1,150})?"
_FIGURES = (
    rf"{re.escape(_START)}(?:{_NUMBER}|an erased sum)(?:, {_NUMBER} left)?"
    r"(?:, until [0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:00Z)?\]"
)
_START_BYTES = _START.encode()


@dataclass(frozen=True)
class TotalSum:
    name: str
    per: str
    window: str
    # The actor or the run.
    holder: str
    # Without a refused step's amount. None if it is erased, or is not for this caller.
    sum: Decimal | None
    # Where a rule that refused the step compares the total with a literal.
    left: Decimal | None
    # When the window ends.
    ends: datetime | None
    erased: bool
    # It refuses steps until an operator sets or accepts it.
    waits: bool
    # What an engine said of a rule that read totals. It may quote one, so it is in no message.
    detail: str

    def to_json(self) -> dict[str, Any]:
        """Its numbers are text, which no reader rounds."""
        return asdict(self) | {
            "sum": None if self.sum is None else f"{self.sum:f}",
            "left": None if self.left is None else f"{self.left:f}",
            "ends": self.ends and f"{self.ends:%Y-%m-%dT%H:%M:%SZ}",
        }

    def figures(self) -> str:
        shown = self.to_json()
        left = f", {shown['left']} left" if shown["left"] else ""
        until = f", until {shown['ends']}" if self.ends else ""
        return f"{_START}{shown['sum'] or 'an erased sum'}{left}{until}]"


def text_without_figures(text: str) -> str:
    return re.sub(_FIGURES, NOT_SHOWN, text) if _START in text else text


def json_without_figures(data: bytes) -> bytes:
    return re.sub(_FIGURES.encode(), NOT_SHOWN.encode(), data) if _START_BYTES in data else data
