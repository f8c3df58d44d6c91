"""The cap of a total, where a policy's rules give one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fednode.admission.engines.cel.total_limits import TotalLimit, cap_in
from fednode.admission.engines.languages import CEL, DEFAULT_LANGUAGE


class TotalCap(NamedTuple):
    limit: TotalLimit
    rule: str
    # No approval takes the sum past it.
    is_firm: bool


def cap_of(name: str, tables: Sequence[Mapping[str, Any]]) -> TotalCap | None:
    """The lowest. `tables` are a policy's, as `PolicyFields.shown` gives them."""
    total = next(
        (one for one in tables if (one["table"], one.get("name")) == ("total", name)), None
    )
    if total is None:
        return None
    caps = []
    for rule in tables:
        if rule["table"] != "rule" or rule["withheld"] or rule.get("warn"):
            continue
        is_cel = rule.get("language", DEFAULT_LANGUAGE) == CEL
        when, require = rule.get("when", ""), rule["require"] if is_cel else ""
        # Most rules read no total, and parsing each would be slow.
        if "totals" in when + require:
            terms = when, require, name, total.get("when", "")
            if limit := cap_in(*terms, approved=False):
                caps.append(TotalCap(limit, rule["name"], limit == cap_in(*terms, approved=True)))
    return min(caps, key=lambda cap: (cap.limit, not cap.is_firm), default=None)
