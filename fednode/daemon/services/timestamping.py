"""Gets an RFC 3161 timestamp for each new anchor. No commit or anchor waits for the authority."""

from __future__ import annotations

import logging
import secrets
from functools import lru_cache

import trio

from fednode.errors import Closed, FednodeError, NoAnswer
from fednode.federation.coordinator import Coordinator
from fednode.peer.open import OpenPeer
from fednode.proof.timestamps.tokens import check_answer
from fednode.proof.timestamps.unsupported import UnsupportedToken
from fednode.rpc import http
from fednode.store.tables.log import SINK
from fednode.tlog.checkpoint import Checkpoint

_ANSWER_SECONDS = 10.0
_IDLE_SECONDS = 1.0
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 60.0
_HEADERS = {"Content-Type": "application/timestamp-query"}

_log = logging.getLogger(__name__)


async def run(
    peer: OpenPeer, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
) -> None:
    coordinator, authority = peer.coordinator, peer.directory.config.timestamps.authority
    if not authority:
        task_status.started()
        return
    coordinator.sinks[SINK] = ""
    task_status.started()
    pause = _FIRST_PAUSE
    while True:
        if await trio.to_thread.run_sync(_attempt, coordinator, authority, abandon_on_cancel=True):
            pause = _FIRST_PAUSE
        else:
            await trio.sleep(pause * coordinator.world.rng.uniform(0.8, 1.0))
            pause = min(2 * pause, _LONGEST_PAUSE)


def _attempt(coordinator: Coordinator, authority: str) -> bool:
    problem = ""
    try:
        if anchor := _next_anchor(coordinator):
            token = _ask(authority, anchor.text)
            coordinator.partition.store.write(lambda tables: tables.timestamps.add(anchor, token))
    except Closed:
        return False
    except FednodeError as error:
        coordinator.troubles.count("timestamping", error)
        problem = str(error)
    except Exception as error:  # Nothing that an authority sends may end the peer.
        coordinator.troubles.count("timestamping", error)
        problem = f"the request failed with {type(error).__name__}"
    if problem and problem != coordinator.sinks[SINK]:
        _log.warning("no timestamp from the authority: %s", problem)
    # A disclosure may be waiting for the token, or to hear that none is coming.
    with coordinator.book.changed:
        coordinator.sinks[SINK] = problem
        coordinator.book.changed.notify_all()
    return not problem


def _next_anchor(coordinator: Coordinator) -> Checkpoint | None:
    """Only the newest matters, because its token covers every anchor before it."""
    newest = coordinator.anchoring.newest
    if newest is not None:
        with coordinator.partition.store.reading() as tables:
            if tables.timestamps.first_from(newest.checkpoint) is None:
                return newest.checkpoint
    with coordinator.book.changed:
        coordinator.book.changed.wait_for(
            lambda: coordinator.anchoring.newest is not newest, _IDLE_SECONDS
        )
    return None


def _ask(authority: str, text: bytes) -> bytes:
    from fednode.proof.timestamps.token_format import request_for

    nonce = secrets.randbits(64)
    status, token = http.request(authority, request_for(text, nonce), _ANSWER_SECONDS, _HEADERS)
    if status != 200:
        raise NoAnswer(f"the authority answered with HTTP status {status}")
    try:
        check_answer(token, text, nonce)
    except UnsupportedToken as error:
        # An auditor may be able to check it, and this time cannot be asked for again.
        _warn_once(str(error))
    return token


@lru_cache(maxsize=1)
def _warn_once(problem: str) -> None:
    _log.warning("the authority's timestamps are kept unchecked: %s", problem)
