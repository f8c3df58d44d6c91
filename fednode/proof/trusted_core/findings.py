"""What the checks find, and the verdict that follows from it.

Invariant: a finding is never taken back, so a verdict can only get worse.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from fednode.graph.refs import Ref

VERIFIED = "verified"
INSUFFICIENT = "insufficient"
UNTRUSTED = "untrusted"
INVALID = "invalid"
_BEST_FIRST = (VERIFIED, INSUFFICIENT, UNTRUSTED, INVALID)

# A gap is something left unchecked, and only a code of this table can be one. It is *chosen* if no
# honest bundle of that shape could do better. It is *owed* if the verdict means little without it.
GAP, CHOSEN, OWED = "gap", "chosen", "owed"
GAP_KINDS = {
    "policy-currency": OWED,
    "policy-before-recovery": OWED,
    "rule-text": OWED,
    "engine": OWED,
    "engine-version": OWED,
    "citation": OWED,
    "missing-parent": OWED,
    "missing-node": OWED,
    "second-hand": OWED,
    "delegation-not-followed": OWED,
    "generation-gap": OWED,
    "decision": CHOSEN,
    "gate-lacked-input": CHOSEN,
    "selection": CHOSEN,
    "cut-edge": CHOSEN,
    "outcome": CHOSEN,
    "run-currency": CHOSEN,
    "approval-currency": CHOSEN,
    "state-currency": CHOSEN,
    "total": CHOSEN,
    "fan-out": CHOSEN,
    "other-partition": CHOSEN,
    "recovered": CHOSEN,
    "observed": CHOSEN,
    "unwitnessed": CHOSEN,
    "unwitnessed-parent": CHOSEN,
    "replaced-signers": CHOSEN,
    "not-extended": CHOSEN,
    "governance": CHOSEN,
    "partial-history": CHOSEN,
}


def worst(*verdicts: str) -> str:
    return max(verdicts, key=_BEST_FIRST.index, default=VERIFIED)


@dataclass(frozen=True)
class Demand:
    """Which gaps an auditor does not accept. Each of those makes the verdict `insufficient`."""

    allow: frozenset[str] = frozenset()
    strict: bool = False

    def refuses(self, code: str) -> bool:
        return code not in self.allow and (self.strict or GAP_KINDS[code] == OWED)


class Fault(Exception):
    """A failed check after which the rest of the bundle means nothing."""

    def __init__(self, code: str, message: str, ref: Ref | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.ref = ref


class Noted(NamedTuple):
    # The verdict that it leads to, or `GAP`.
    level: str
    code: str
    detail: str
    # Whom to ask. It defaults to the partition of the node.
    owner: str


class Findings:
    def __init__(self) -> None:
        self.demand = Demand()
        # With every node that each applies to.
        self.noted: dict[Noted, list[Ref]] = {}

    def invalid(self, code: str, ref: Ref | None, detail: str, owner: str = "") -> None:
        self._add(INVALID, code, ref, detail, owner)

    def untrusted(self, code: str, detail: str) -> None:
        self._add(UNTRUSTED, code, None, detail, "")

    def insufficient(self, code: str, ref: Ref | None, detail: str = "", owner: str = "") -> None:
        self._add(INSUFFICIENT, code, ref, detail, owner)

    def gap(self, code: str, ref: Ref | None, detail: str = "", owner: str = "") -> None:
        if code not in GAP_KINDS:
            raise KeyError(code)
        self._add(GAP, code, ref, detail, owner)

    @property
    def verdict(self) -> str:
        failed = {one.level for one in self.noted if one.level != GAP}
        if any(one.level == GAP and self.demand.refuses(one.code) for one in self.noted):
            failed.add(INSUFFICIENT)
        return worst(*failed)

    def _add(self, level: str, code: str, ref: Ref | None, detail: str, owner: str) -> None:
        noted = Noted(level, code, detail, owner or (ref.partition if ref else ""))
        refs = self.noted.setdefault(noted, [])
        if ref is not None:
            refs.append(ref)
