"""The engines that vote, as the manifest has listed them over time."""

from __future__ import annotations

import hashlib
from itertools import groupby

from fednode.trust.federation import Federation
from fednode.trust.manifest import log_origin

# With three votes of power 1, the engine's median time is the earliest, which one liar could set.
POWER = 10

Roster = tuple[bytes, ...]

_KEY_BYTES = 32


def rosters_of(federation: Federation, prefix: str) -> list[Roster]:
    """Oldest first. The chain began with the first."""
    terms = federation.history.terms[log_origin(prefix, 1)]
    each = (tuple(one.engine_key for one in term.entry.replicas) for term in terms)
    return [roster for roster, _ in groupby(each)]


def engine_id(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()[:40]


def transaction_for(number: int, roster: Roster) -> bytes:
    """It holds the keys, since a replica that is behind must follow it with no manifest."""
    return number.to_bytes(4, "big") + b"".join(roster)


def roster_in(transaction: bytes) -> tuple[int, Roster]:
    starts = range(4, len(transaction), _KEY_BYTES)
    keys = (transaction[at : at + _KEY_BYTES] for at in starts)
    return int.from_bytes(transaction[:4], "big"), tuple(keys)
