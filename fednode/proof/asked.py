"""Reads an auditor's options into the question that the verifier answers."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import TypedDict, Unpack

from fednode.errors import InvalidInput
from fednode.graph.refs import Ref
from fednode.graph.times import to_datetime
from fednode.graph.user_input import When, is_meant_as_ref, parse_period, parse_time, typed_lineage
from fednode.proof.trusted_core.expectations import Expected, Target
from fednode.proof.trusted_core.findings import GAP_KINDS, Demand
from fednode.proof.trusted_core.periods import Bounds
from fednode.text import choices

Given = str | Sequence[str] | None


class Asked(TypedDict, total=False):
    """What an auditor requires of a bundle."""

    # Refs with their ancestry, and lineages with every node.
    expect: Given
    # The whole list of the runs under these lineages, and proof that these have none.
    expect_runs: Given
    expect_absent: Given
    # With `expect_runs`: the list must cover this period, which leaves out `before` itself.
    after: When | None
    before: When | None
    # Every governance event behind these refs.
    expect_governance: Given
    # Bounds the report's `as_of`.
    not_before: datetime | None
    # The codes of missing evidence to accept. With `strict`, nothing else may go unchecked.
    allow: str | Iterable[str] | None
    strict: bool


def expected_of(**asked: Unpack[Asked]) -> Expected:
    if unknown := asked.keys() - Asked.__annotations__:
        raise TypeError(f"there is no option {min(unknown)!r}")
    oldest = asked.get("not_before")
    bounds = _bounds(asked.get("after"), asked.get("before"))
    if bounds and not asked.get("expect_runs"):
        raise InvalidInput(
            "a period is required only of a list of runs", remedy="Add --expect-runs LINEAGE."
        )
    return Expected(
        parse_targets(asked.get("expect")),
        _lineages(asked.get("expect_runs")),
        _lineages(asked.get("expect_absent")),
        [Ref.parse(text) for text in _texts(asked.get("expect_governance"))],
        None if oldest is None else to_datetime(parse_time(oldest)),
        demand_of(asked.get("allow"), asked.get("strict", False)),
        bounds,
    )


def demand_of(allow: str | Iterable[str] | None, strict: bool) -> Demand:
    given = [allow] if isinstance(allow, str) else allow or ()
    codes = {code.strip(" []").lower() for text in given for code in str(text).split(",")}
    if unknown := codes - GAP_KINDS.keys():
        raise InvalidInput(
            f"{min(unknown)!r:.60} is no kind of missing evidence that can be allowed",
            remedy=choices(min(unknown), GAP_KINDS),
        )
    return Demand(frozenset(codes), strict)


def parse_targets(given: Given) -> list[Target]:
    return [parse_target(one) for one in _texts(given)]


def parse_target(text: str) -> Target:
    return Ref.parse(text.strip()) if is_meant_as_ref(text) else typed_lineage(text)


def _texts(given: Given) -> Sequence[str]:
    return [given] if isinstance(given, str) else given or ()


def _lineages(given: Given) -> list[str]:
    if any(map(is_meant_as_ref, _texts(given))):
        raise InvalidInput("a list of runs, or an absence, is expected of a lineage, not of a ref")
    return [typed_lineage(text) for text in _texts(given)]


def _bounds(after: When | None, before: When | None) -> Bounds:
    now, names = time.time_ns() // 1000, ("after", "before")
    return Bounds(*parse_period(after, before, now, names=names, with_last_day=False))
