"""Which sums stay closed: those withheld by name, and those that give a closed amount away."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from fednode.admission.engines.cel.engine import compile_quantity
from fednode.admission.missing_inputs import Unavailable
from fednode.admission.policy_fields import PolicyFields
from fednode.errors import BadPolicy, Malformed
from fednode.graph.header import Header
from fednode.graph.tallies import TotalKey, holder_of, tallies_of, totals_in_force
from fednode.proof.redaction.withholding import TOTAL, Withholding
from fednode.v1 import node_pb2 as pb


class SumGuard:
    """Two sums differ by an amount, so one amount closes all for its holder and window.

    `policies` are all that could have counted a step. `nodes` are read once.
    """

    def __init__(
        self,
        withholding: Withholding,
        policies: Iterable[tuple[Header, pb.Body | None]],
        nodes: Iterable[tuple[Header, pb.Body]],
    ) -> None:
        self._withholding = withholding
        # By total, the fields that it adds up. None stands for any.
        self._reads: dict[TotalKey, set[str | None]] = {}
        self._closed: set[TotalKey] = set()
        self._closed_series: set[tuple[TotalKey, str, int]] = set()
        for header, body in policies:
            adds = _adds_of(body)
            for name, total in totals_in_force(header.core, header.ref.id).items():
                self._note_total((total.since, name), adds.get(name), withholding.names)
        for header, body in nodes:
            self._note_node(header, body)

    def leaving(self, header: Header, openings: Mapping[str, pb.Field]) -> list[pb.Field]:
        names, left = self._withholding.names, []
        for tally in tallies_of(header.core):
            name, series = tally.total.name, _series(header, tally)
            if name not in openings or name in names or TOTAL + name in names:
                continue
            is_unknown = bool(names) and series[0] not in self._reads
            if is_unknown or series[0] in self._closed or series in self._closed_series:
                self._withholding.copies.add(TOTAL + name)
            else:
                left.append(openings[name])
        return left

    def _note_total(self, total: TotalKey, add: str | None, withheld: Collection[str]) -> None:
        """`add` is empty for a count, and None if its text is closed."""
        fields: Collection[str] | None = None
        if add is not None:
            with suppress(BadPolicy):
                fields = compile_quantity(add).reads.fields if add else ()
        self._reads.setdefault(total, set()).update([None] if fields is None else fields)
        for name in withheld:
            # A withheld name may also be a key inside a field, as in `fields.order.amount`.
            if fields is None or name in fields or _has_word(add or "", name):
                self._closed.add(total)

    def _note_node(self, header: Header, body: pb.Body) -> None:
        for tally in tallies_of(header.core):
            read = self._reads.get((tally.total.since, tally.total.name), {None})
            fields = (one for one in body.fields if None in read or one.name in read)
            if tally.counted and any(self._withholding.closes(header, one) for one in fields):
                self._closed_series.add(_series(header, tally))


def _has_word(text: str, word: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text) is not None


def _adds_of(policy: pb.Body | None) -> dict[str, str]:
    """By total, where its table is open."""
    with suppress(Unavailable, BadPolicy, Malformed):
        return {
            str(table.values.get("name")): str(table.values.get("add", ""))
            for table in PolicyFields(policy).tables()
            if table.kind == "total" and table.lack is None
        }
    return {}


def _series(header: Header, tally: pb.Tally) -> tuple[TotalKey, str, int]:
    total = tally.total
    return (total.since, total.name), holder_of(total.per, header.core), tally.start
