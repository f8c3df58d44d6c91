"""How a header records a total: whose sum it is, for which window, and the commitment to it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from decimal import Context, Decimal, Inexact

from fednode.errors import Malformed
from fednode.graph import kinds
from fednode.v1 import node_pb2 as pb

# An amount has at most this many digits on each side of the point.
MAX_DIGITS = 100

# It has room for the sum of more amounts than a log can have, and raises before it would round.
_EXACT = Context(prec=3 * MAX_DIGITS, traps=[Inexact])
_SUM = re.compile(rb"(0|[1-9][0-9]{0,149})(\.[0-9]{0,99}[1-9])?")

# The policy with which a total began, and its name.
TotalKey = tuple[bytes, str]


def holder_of(per: str, core: pb.Core) -> str:
    """Whose sum a step adds to, or an operator sets."""
    if core.kind == kinds.TOTAL:
        return core.total.holder
    return {kinds.PER_ACTOR: core.actor, kinds.PER_RUN: core.lineage}.get(per, "")


def sums_left_by(core: pb.Core) -> Sequence[pb.Tally]:
    """Those that a later step may cite: none of a refusal, or of a total that was only read."""
    tallies = [core.total.tally] if core.kind == kinds.TOTAL else core.decision.tallies[:]
    return [tally for tally in tallies if tally.counted]


def tallies_of(core: pb.Core) -> Sequence[pb.Tally]:
    """All that commit to a sum."""
    judged = core.refusal.candidate if core.kind == kinds.REFUSAL else core
    return judged.decision.tallies[:] or sums_left_by(core)


def totals_in_force(policy: pb.Core, id: bytes) -> dict[str, pb.Total]:
    """By name, as tallies give them."""
    return {
        one.name: pb.Total(name=one.name, per=one.per, window=one.window, since=one.since or id)
        for one in policy.policy.totals
    }


def carried_over(declared: Iterable[pb.Total], before: dict[str, pb.Total]) -> list[pb.Total]:
    """As a new policy's header lists them, given the totals in force before it."""
    totals = []
    for one in sorted(declared, key=lambda total: total.name):
        earlier = before.get(one.name)
        is_same = earlier is not None and (earlier.per, earlier.window) == (one.per, one.window)
        since = earlier.since if earlier is not None and is_same else b""
        totals.append(pb.Total(name=one.name, per=one.per, window=one.window, since=since))
    return totals


def plus(sum: Decimal, amount: Decimal) -> Decimal:
    return _EXACT.add(sum, amount)


def sum_text(sum: Decimal) -> str:
    return format(_EXACT.normalize(sum), "f")


def sum_field(name: str, sum: Decimal, salt: bytes) -> pb.Field:
    """The opening of a tally's `sum`, which is this field's commitment."""
    return pb.Field(name=name, salt=salt, value=sum_text(sum).encode())


def read_sum(opening: pb.Field) -> Decimal:
    if opening.encoding or not _SUM.fullmatch(opening.value):
        raise Malformed(f"the sum of the total {opening.name!r:.100} is not a plain number")
    return Decimal(opening.value.decode())
