"""Collects what the checks find, grouped so that a report on a large bundle stays readable."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fednode.graph.refs import Ref
from fednode.proof.failures import FAILURES
from fednode.proof.gaps import GAPS, Demand
from fednode.proof.report import INSUFFICIENT, INVALID, UNTRUSTED, VERIFIED, Finding

MAX_FINDINGS_OF_A_CODE = 100

_WORST_FIRST = (INVALID, UNTRUSTED, INSUFFICIENT)
_ANY_OWNER = "the owner"


class Fault(Exception):
    """A failed check after which the rest of the bundle means nothing."""

    def __init__(self, code: str, message: str, ref: Ref | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.ref = ref


class Findings:
    """`owner` is whom to ask. It defaults to the partition of `ref`."""

    def __init__(self) -> None:
        self.demand = Demand()
        self._failed = {verdict: _Groups() for verdict in _WORST_FIRST}
        self._gaps = _Groups()

    def invalid(self, code: str, ref: Ref | None, detail: str, owner: str = "") -> None:
        self._failed[INVALID].add(code, FAILURES[code], ref, detail, owner)

    def untrusted(self, code: str, detail: str) -> None:
        self._failed[UNTRUSTED].add(code, FAILURES[code], None, detail, "")

    def insufficient(self, code: str, ref: Ref | None, detail: str = "", owner: str = "") -> None:
        self._failed[INSUFFICIENT].add(code, FAILURES[code], ref, detail, owner)

    def gap(self, code: str, ref: Ref | None, detail: str = "", owner: str = "") -> None:
        self._gaps.add(code, GAPS[code].words, ref, detail, owner)

    @property
    def verdict(self) -> str:
        if failed := next((one for one in _WORST_FIRST if self._failed[one].refs), None):
            return failed
        refused = any(self.demand.refuses(said.code) for said in self._gaps.refs)
        return INSUFFICIENT if refused else VERIFIED

    @property
    def failures(self) -> list[Finding]:
        """What falls short in a file that proves nothing is not worth saying."""
        worst = [*self._failed[INVALID].findings(), *self._failed[UNTRUSTED].findings()]
        # Nothing counts without its quorum, so that lack is the cause of others, and comes first.
        short = sorted(
            self._failed[INSUFFICIENT].findings(), key=lambda one: one.code != "no-quorum"
        )
        return worst or [*short, *self._gaps.findings(self.demand.refuses)]

    @property
    def not_checked(self) -> list[Finding]:
        return list(self._gaps.findings(lambda code: not self.demand.refuses(code)))


class _Said(NamedTuple):
    code: str
    words: str
    detail: str
    owner: str


class _Groups:
    """One finding for each code and message, with every node that it applies to."""

    def __init__(self) -> None:
        self.refs: dict[_Said, list[Ref]] = defaultdict(list)

    def add(self, code: str, words: str, ref: Ref | None, detail: str, owner: str) -> None:
        refs = self.refs[_Said(code, words, detail, owner or (ref.partition if ref else ""))]
        if ref is not None:
            refs.append(ref)

    def findings(self, wanted: Callable[[str], bool] = lambda _: True) -> Iterator[Finding]:
        by_code: dict[str, list[_Said]] = defaultdict(list)
        for said in self.refs:
            if wanted(said.code):
                by_code[said.code].append(said)
        for code, group in by_code.items():
            for said in group[:MAX_FINDINGS_OF_A_CODE]:
                yield _finding(code, _sentences(said), self.refs[said])
            if rest := group[MAX_FINDINGS_OF_A_CODE:]:
                message = f"{len(rest):,} more of this kind are not listed one by one."
                yield _finding(code, message, [ref for said in rest for ref in self.refs[said]])


def _sentences(said: _Said) -> str:
    text = said.words.format(detail=said.detail.rstrip("."), owner=said.owner or _ANY_OWNER)
    return text if said.owner else text[0].upper() + text[1:]


def _finding(code: str, message: str, refs: list[Ref]) -> Finding:
    names = tuple(map(str, dict.fromkeys(refs)))
    return Finding(code, names[0] if names else None, message, names)
