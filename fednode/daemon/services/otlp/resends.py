"""Telling a span or a log record that is sent again from a new one.

The log cannot tell: a span's nodes depend on the records that joined it, and a record has no id.
So each is known by a keyed digest of its contents. An erasure destroys the key, so that no guess
can be tried, and what came before that is known by what is left of it.
"""

from __future__ import annotations

import hashlib
import hmac
import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from fednode.errors import KeyConflict
from fednode.integrations.otlp.spans import LogRecord, Span
from fednode.store.transaction import Transaction

_DIGEST_BYTES = 16


class ArrivalTraits(NamedTuple):
    # Of a span's id, or of a record's span and time. Several records may share one.
    place: bytes
    # It has no key yet, so it must not be stored.
    contents: bytes
    # Of all the places in a record's request. Empty if it has no time, and so no place of its own.
    request: bytes = b""


def span_traits(span: Span, lineage: str, actor: str) -> ArrivalTraits:
    return ArrivalTraits(_digest([lineage, span.trace, span.id]), _digest([actor, span]))


def record_traits(records: Sequence[LogRecord], lineage: str, actor: str) -> list[ArrivalTraits]:
    """Equal records of one request are numbered, so that each is kept."""
    places = [_digest([lineage, actor, one.trace, one.span, one.time]) for one in records]
    request = _digest(sorted(one.hex() for one in places))
    equals: Counter[bytes] = Counter()
    traits = []
    for record, place in zip(records, places, strict=True):
        equals[contents := _digest(record)] += 1
        numbered = contents + equals[contents].to_bytes(8)
        traits.append(ArrivalTraits(place, numbered, request if record.time else b""))
    return traits


class Resends:
    def __init__(self, transaction: Transaction, random: Callable[[int], bytes]) -> None:
        self._arrivals = transaction.arrivals
        self._era, self._key = transaction.held_spans.arrivals_key(random)

    def has_seen(self, traits: ArrivalTraits) -> bool:
        return self._arrivals.era_of(self._keyed(traits)) is not None

    def would_know(self, traits: ArrivalTraits) -> bool:
        """What first came to this place did so under the key that is in use."""
        return self._arrivals.era_of(traits.place) == self._era

    def is_resent_record(self, traits: ArrivalTraits) -> bool:
        if self.has_seen(traits):
            return True
        if not self._is_old(traits.place):
            return False
        if self._is_old(traits.request):
            return True
        raise KeyConflict(
            "it cannot be told from one with the same span and time that came before an erasure"
        )

    def note(self, traits: ArrivalTraits) -> None:
        self._arrivals.add(self._keyed(traits), self._era)
        self._arrivals.add(traits.place, self._era)

    def note_request(self, traits: Iterable[ArrivalTraits]) -> None:
        """Once every record of it has been kept."""
        for request in {one.request for one in traits} - {b""}:
            self._arrivals.add(request, self._era)

    def _is_old(self, digest: bytes) -> bool:
        return self._arrivals.era_of(digest) not in (None, self._era)

    def _keyed(self, traits: ArrivalTraits) -> bytes:
        return hmac.digest(self._key, traits.place + traits.contents, "sha256")[:_DIGEST_BYTES]


def _digest(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value, default=vars).encode()).digest()[:_DIGEST_BYTES]
