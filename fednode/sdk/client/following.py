"""Waiting for the log to grow, and reading what it gains."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator

from fednode.errors import CutOff
from fednode.rpc.declarations import PASSING
from fednode.sdk.client.endpoint import Endpoint
from fednode.v1 import api_pb2 as api

# A fork waits 5 seconds for the calls under way, so a long wait is made of shorter ones.
_CALL_SECONDS = 3.0
_PAUSE_SECONDS = 0.2

_log = logging.getLogger(__name__)


def wait_for_growth(
    endpoint: Endpoint,
    size: int,
    seconds: float = _CALL_SECONDS,
    mark: bytes = b"",
    lineage: str = "",
) -> api.WaitResponse:
    """Returns once a node past `size` is under the lineage, or after `seconds`, at most three."""
    milliseconds = round(1000 * max(0.0, min(seconds, _CALL_SECONDS)))
    request = api.WaitRequest(size=size, milliseconds=milliseconds, mark=mark, lineage=lineage)
    return endpoint.call(request, api.WaitResponse)


def followed(endpoint: Endpoint, request: api.QueryRequest) -> Iterator[list[api.StoredNode]]:
    """Pages without end, and an empty one after each wait, so that a caller can stop.

    Until its first page it raises as a query does. From then on it outlasts the peer's absence.
    """
    end = wait_for_growth(endpoint, 0, 0)
    has_begun = is_away = False
    while True:
        try:
            if has_begun and (is_away or request.start == end.size):
                is_caught_up = request.start == end.size
                seconds = 0 if is_away else _CALL_SECONDS
                end = wait_for_growth(endpoint, end.size, seconds, end.mark, request.lineage)
                is_away = False
                if is_caught_up and not end.has_news:
                    request.start = end.size
            if request.start < end.size or not has_begun:
                request.at = end.size
                for page in endpoint.stream(request, api.QueryResponse):
                    has_begun = True
                    if page.nodes:
                        request.start = page.nodes[-1].index + 1
                    yield list(page.nodes)
                has_begun, request.start = True, end.size
        except (*PASSING, CutOff) as error:
            if not has_begun:
                raise
            if not is_away:
                _log.warning("Waiting to follow %s again: %s", endpoint.partition, error)
            is_away = True
            time.sleep(_PAUSE_SECONDS)
        yield []
