"""Telling a span or a log record that is sent again from a new one.

The log cannot tell: a span's nodes depend on the records that joined it, and a record has no id.
So each is known by a keyed digest of its contents. An erasure destroys the key, so that no guess
can be tried. A span that came before that is known by what is left of it. A record that may have
come before is rejected, since to keep it could undo the erasure and to pass over it could lose it.
"""

from __future__ import annotations

import hashlib
import hmac
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import count, takewhile
from typing import NamedTuple

from fednode.errors import KeyConflict
from fednode.integrations.otlp.joining import (
    contents_of,
    may_join_elsewhere,
    spans_of,
    stored_contents,
)
from fednode.integrations.otlp.mapping import run_of
from fednode.integrations.otlp.spans import LogRecord, Span
from fednode.integrations.otlp.stored_spans import SpanContents
from fednode.sdk.run import keys
from fednode.store.tables.spans import RECORD, SpanKey
from fednode.store.transaction import Transaction
from fednode.v1 import api_pb2 as api

_DIGEST_BYTES = 16
_MAY_BE_ERASED = "it cannot be told from one that came before an erasure, which is not replaced"

# By the name and time of a record, each span or child that has one such.
_Holders = dict[tuple[str, str], list[SpanContents]]


class ArrivalTraits(NamedTuple):
    # Of a span's id, or of a record's span, time and sort. Several records may share one.
    place: bytes
    # It has no key yet, so it must not be stored.
    contents: bytes


def span_traits(span: Span, lineage: str, actor: str) -> ArrivalTraits:
    return ArrivalTraits(_span_place(run_of(span, lineage), span.id), _digest([actor, span]))


def record_traits(
    records: Sequence[LogRecord], lineage: str, actor: str
) -> Iterator[ArrivalTraits]:
    """Equal records of one request are numbered, so that each is kept."""
    equals: Counter[bytes] = Counter()
    for one in records:
        equals[contents := _digest(one)] += 1
        # A place outlives an erasure, and any other name could be a user's text.
        sort = one.name if one.name.startswith("gen_ai.") else ""
        place = _digest([lineage, actor, one.trace, one.span, one.time, sort])
        yield ArrivalTraits(place, contents + equals[contents].to_bytes(8))


def kept_span(transaction: Transaction, run: str, id: str) -> tuple[str, SpanContents] | None:
    """Its actor and contents, whether it is held, in its run, or in one that took it instead."""
    held = transaction.held_spans
    if twin := held.get(run, id):
        step, outcome = held.proposals(twin).proposals
        return step.actor, SpanContents.of(step.labels, [step.fields, outcome.fields])
    if (earlier := transaction.by_key(held.run_entered(run, id), keys.span(id))) is None:
        return None
    if (contents := contents_of(transaction, earlier, id)) is None:
        raise KeyConflict(f"its key belongs to {earlier.header.ref}, which is no span")
    return earlier.header.core.actor, contents


class Resends:
    def __init__(self, transaction: Transaction, random: Callable[[int], bytes]) -> None:
        self._transaction, self._arrivals = transaction, transaction.arrivals
        # None where something was erased. With no span's id, it is of the whole run.
        self._imported: dict[SpanKey, _Holders | None] = {}
        self._era, self._key = transaction.held_spans.arrivals_key(random)

    def has_seen(self, traits: ArrivalTraits) -> bool:
        return self._arrivals.era_of(self._keyed(traits)) is not None

    def would_know(self, traits: ArrivalTraits) -> bool:
        """What first came to this place did so under the key that is in use."""
        return self._arrivals.era_of(traits.place) == self._era

    def is_resent_record(self, traits: ArrivalTraits) -> bool:
        if self.has_seen(traits):
            return True
        if self._arrivals.era_of(traits.place) not in (None, self._era):
            raise KeyConflict(_MAY_BE_ERASED)
        return False

    def was_imported(self, run: str, record: LogRecord, child: api.CommitRequest) -> bool:
        """An import leaves no digest. Each record that it stored answers for one."""
        key = run, "" if may_join_elsewhere(record.name) else record.span
        if key not in self._imported:
            self._imported[key] = self._imported_with(*key)
        if (holders := self._imported[key]) is None:
            raise KeyConflict(_MAY_BE_ERASED)
        alike = holders[record.name, str(record.time)]
        for number, holder in enumerate(reversed(alike), 1):
            if holder.has(record, child):
                del alike[-number]
                return True
        return False

    def note(self, traits: ArrivalTraits) -> None:
        self._arrivals.add(self._keyed(traits), self._era)
        self._arrivals.add(traits.place, self._era)

    def _imported_with(self, run: str, span: str) -> _Holders | None:
        tables = self._transaction
        children = (keys.imported_record(span, number) for number in count(1))
        stored = takewhile(lambda id: tables.by_key(run, keys.span(id)), children)
        ids = [span, *stored] if span else spans_of(tables, run)
        imported = (id for id in ids if not self._was_received(run, id))
        found = [one for id in imported if (one := stored_contents(tables, run, id))]
        holders: _Holders = defaultdict(list)
        for contents in reversed(found):
            for record in contents.records:
                holders[record].append(contents)
        return None if any(one.is_erased for one in found) else holders

    def _was_received(self, run: str, id: str) -> bool:
        """Then the records in it are known by their digests."""
        if id.startswith(RECORD) or keys.is_call_in_span(id):
            return True
        has_come = self._arrivals.era_of(_span_place(run, id)) is not None
        return has_come and not self._transaction.held_spans.was_imported(run, id)

    def _keyed(self, traits: ArrivalTraits) -> bytes:
        return hmac.digest(self._key, traits.place + traits.contents, "sha256")[:_DIGEST_BYTES]


def _span_place(run: str, id: str) -> bytes:
    return _digest([run, id])


def _digest(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value, default=vars).encode()).digest()[:_DIGEST_BYTES]
