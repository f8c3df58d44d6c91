"""Rebuilds the values that a client sent as edits to stored ones.

It keeps no value: a base is read from the store, with the caller's own rights. The answer is the
same whether a base is absent, erased or another's, and it then says nothing of the digest.
"""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from fednode.errors import InvalidInput, LimitExceeded, NotFound
from fednode.graph.fields.splices import MOST_SPLICES, Splice, spliced
from fednode.graph.fields.values import BYTES, JSON, SHARED_SIZES, Unparsed, beyond
from fednode.graph.proposal import MAX_REQUEST_BYTES
from fednode.partition.auth.caller import Caller
from fednode.store.store import Store
from fednode.v1 import api_pb2 as api

# The bounds on requests saw only the edits. A request that is sent whole instead comes under them.
_BASES_OF_A_REQUEST = 4 * SHARED_SIZES[-1]
_BASES_AT_ONCE = 8 * _BASES_OF_A_REQUEST


class Rebuilder:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held = 0

    @contextmanager
    def whole(
        self, request: api.CommitRequest, store: Store, caller: Caller
    ) -> Iterator[dict[int, Unparsed]]:
        """Changes the request, whose new bytes are counted until the block ends.

        Gives what is left to parse of those values, by the proposal's number.
        """
        taken = 0
        unparsed: dict[int, Unparsed] = {}
        try:
            for number, proposal in enumerate(request.proposals):
                for edits in proposal.spliced:
                    stored = store.shared_value(edits.base_index, edits.base_field, caller.sees)
                    encoding, base = stored or (BYTES, b"")
                    with self._lock:
                        self._held += len(base)
                        taken += len(base)
                        has_room = taken <= _BASES_OF_A_REQUEST and self._held <= _BASES_AT_ONCE
                    if not (base and has_room):
                        raise _cannot_rebuild()
                    value = _rebuild(proposal, edits, base)
                    is_json = encoding == edits.encoding == JSON
                    rest = beyond(base, value) if is_json else value
                    unparsed.setdefault(number, {})[edits.field] = rest
                proposal.ClearField("spliced")
            if request.ByteSize() > MAX_REQUEST_BYTES:
                raise LimitExceeded(f"one request may have at most {MAX_REQUEST_BYTES >> 20} MiB")
            yield unparsed
        finally:
            with self._lock:
                self._held -= taken


def _rebuild(proposal: api.Proposal, edits: api.SplicedValue, base: bytes) -> bytes:
    if edits.field >= len(proposal.fields) or len(edits.splices) > MOST_SPLICES:
        raise InvalidInput(
            f"a spliced value needs a field of its proposal, and at most {MOST_SPLICES} splices"
        )
    splices = (Splice(one.start, one.removed, one.added) for one in edits.splices)
    value = spliced([Splice(0, 0, base), *splices])
    if hashlib.sha256(value).digest() != edits.sha256:
        raise _cannot_rebuild()
    field = proposal.fields[edits.field]
    field.encoding, field.value = edits.encoding, value
    return value


def _cannot_rebuild() -> NotFound:
    return NotFound("a spliced value cannot be rebuilt", remedy="Send the value whole.")
