"""The access log. Each replica logs the fetches that it served, so the whole is their union."""

from __future__ import annotations

import logging
from collections.abc import Iterator

import msgspec

from fednode.errors import Malformed
from fednode.graph.validate import MAX_TIME
from fednode.replication.client.own_words.hearing import Hearing
from fednode.replication.client.quorum import Quorum
from fednode.v1 import api_pb2 as api

_PAGE = 1000
# Leaving a replica out loses rows, so it gets longer than for any other answer.
_STRAGGLER_SECONDS = 5.0

_log = logging.getLogger(__name__)


class _Asked(msgspec.Struct, forbid_unknown_fields=True):
    targets: list[str]
    count: int
    show: str


def union(quorum: Quorum, request: api.ReadAccessLogRequest) -> Iterator[api.ReadAccessLogResponse]:
    """Each row is one replica's word, so it names that replica."""
    hearing = Hearing(quorum, request, _rows)
    hearing.until_a_quorum(_STRAGGLER_SECONDS)
    for line in quorum.lines:
        if line not in hearing.heard:
            _log.warning("the access log lacks the fetches that %s served", line.name)
        for row in hearing.heard.get(line, ()):
            row.client = f"{row.client} at {line.name}"
    rows = sorted((row for own in hearing.heard.values() for row in own), key=lambda row: row.time)
    for number, row in enumerate(rows, 1):
        row.number = number
    for start in range(0, len(rows), _PAGE):
        yield api.ReadAccessLogResponse(accesses=rows[start : start + _PAGE])


def _rows(pages: Iterator[bytes]) -> list[api.Access]:
    rows = [row for page in pages for row in api.ReadAccessLogResponse.FromString(page).accesses]
    for row in rows:
        row.time = min(row.time, MAX_TIME)
        try:
            msgspec.json.decode(row.asked, type=_Asked)
        except msgspec.DecodeError:
            raise Malformed("its access log cannot be read") from None
    return rows
