"""Sends a long value as edits to one that the peer has, so that a history is sent once."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable

from fednode.errors import NotFound, UnencodableField
from fednode.graph.fields.recent_values import RecentValue, RecentValues, continued
from fednode.graph.fields.values import SHARED_SIZES
from fednode.v1 import api_pb2 as api

# A node's index, and a field's name.
_Place = tuple[int, str]
Send = Callable[[api.CommitRequest], api.CommitResponse]

_REMEMBERED_BYTES = 2**25
# All went with one token, which may read them all.
_REACH = ""


class SentValues:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recent = RecentValues[_Place](_REMEMBERED_BYTES)

    def commit(self, request: api.CommitRequest, send: Send) -> api.CommitResponse:
        long = {
            (number, at): value
            for number, proposal in enumerate(request.proposals)
            for at, field in enumerate(proposal.fields)
            if len(value := field.value) in SHARED_SIZES
        }
        abridged, bases = self._abridged(request, long)
        try:
            response = send(abridged)
        except (NotFound, UnencodableField):
            # The peer could not rebuild a value, or is too old to. It has stored nothing.
            if abridged is request:
                raise
            response = send(request)
        with self._lock:
            for base in bases:
                self._recent.remove(base)
            for (number, at), value in long.items():
                proposal = request.proposals[number]
                place = response.receipts[number].index, proposal.fields[at].name
                self._recent.add(place, RecentValue(value, proposal.lineage, place), _REACH)
        return response

    def _abridged(
        self, request: api.CommitRequest, long: dict[tuple[int, int], bytes]
    ) -> tuple[api.CommitRequest, list[_Place]]:
        abridged, bases = request, []
        for (number, at), value in long.items():
            lineage = request.proposals[number].lineage
            way = continued(self._recent.candidates(value, lineage, _REACH), value, lineage)
            if way is None:
                continue
            if abridged is request:
                abridged = api.CommitRequest()
                abridged.CopyFrom(request)
            base, splices = way
            proposal = abridged.proposals[number]
            field = proposal.fields[at]
            proposal.spliced.add(
                field=at,
                encoding=field.encoding,
                base_index=base.place[0],
                base_field=base.place[1],
                splices=[api.ValueSplice(**one._asdict()) for one in splices],
                sha256=hashlib.sha256(value).digest(),
            )
            field.ClearField("value")
            field.ClearField("encoding")
            bases.append(base.place)
        return abridged, bases
