"""Collects what the checks find, grouped so that a report on a large bundle stays readable."""

from __future__ import annotations

from fednode.graph.refs import Ref
from fednode.proof.report import INSUFFICIENT, INVALID, UNTRUSTED, VERIFIED, Finding

MAX_FINDINGS_OF_A_CODE = 100

_WORST_FIRST = (INVALID, UNTRUSTED, INSUFFICIENT)


class Fault(Exception):
    """A failed check after which the rest of the bundle means nothing."""

    def __init__(self, code: str, message: str, ref: Ref | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.ref = ref


class Findings:
    def __init__(self) -> None:
        self._failed: dict[str, _Groups] = {verdict: _Groups() for verdict in _WORST_FIRST}
        self._unchecked = _Groups()

    def invalid(self, code: str, ref: Ref | None, message: str) -> None:
        self._failed[INVALID].add(code, ref, message)

    def untrusted(self, code: str, message: str) -> None:
        self._failed[UNTRUSTED].add(code, None, message)

    def insufficient(self, code: str, ref: Ref | None, message: str) -> None:
        self._failed[INSUFFICIENT].add(code, ref, message)

    def unchecked(self, code: str, ref: Ref | None, message: str) -> None:
        self._unchecked.add(code, ref, message)

    @property
    def verdict(self) -> str:
        return next((verdict for verdict in _WORST_FIRST if self._failed[verdict].counts), VERIFIED)

    @property
    def failures(self) -> list[Finding]:
        return [finding for groups in self._failed.values() for finding in groups.findings()]

    @property
    def not_checked(self) -> list[Finding]:
        return self._unchecked.findings()


class _Groups:
    """One finding for each code and message, which names the first node and counts the rest."""

    def __init__(self) -> None:
        self.counts: dict[tuple[str, str], int] = {}
        self._first: dict[tuple[str, str], Ref | None] = {}

    def add(self, code: str, ref: Ref | None, message: str) -> None:
        key = code, message
        if key not in self.counts:
            self.counts[key], self._first[key] = 1, ref
        elif ref != self._first[key]:
            self.counts[key] += 1

    def findings(self) -> list[Finding]:
        by_code: dict[str, list[Finding]] = {}
        for (code, message), count in self.counts.items():
            ref = self._first[code, message]
            text = message if count == 1 else f"{message} (this node and {count - 1:,} more)"
            by_code.setdefault(code, []).append(Finding(code, ref and str(ref), text))
        listed = []
        for code, group in by_code.items():
            listed += group[:MAX_FINDINGS_OF_A_CODE]
            if (rest := len(group) - MAX_FINDINGS_OF_A_CODE) > 0:
                listed.append(Finding(code, None, f"{rest:,} more of this kind are not listed"))
        return listed
