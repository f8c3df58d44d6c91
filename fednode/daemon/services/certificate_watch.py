"""Warns before the end of a certificate in no manifest: the receiver's or an evaluator's."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import trio
from cryptography import x509

from fednode.errors import FednodeError
from fednode.rpc.credentials import EvaluatorCredential, read_credential
from fednode.trust.expiry import warning_of

if TYPE_CHECKING:
    from fednode.peer.open import OpenPeer

EVALUATOR = "the evaluator"

_CHECK_SECONDS = 5.0
_REMINDER_SECONDS = 86_400.0

_log = logging.getLogger(__name__)


def expiry_warning(owner: str, pem: bytes, now: datetime) -> str:
    """Empty until the notice begins. One that does not parse fails in TLS, with its own error."""
    try:
        end = x509.load_pem_x509_certificate(pem).not_valid_after_utc
    except (ValueError, x509.InvalidVersion):
        return ""
    return warning_of(owner, end, now)


async def watch(
    owner: str,
    certificate: Callable[[], bytes],
    sinks: dict[str, str],
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Logs the warning when it is new, and then daily. It stays in `sinks` while it holds."""
    due: dict[str, float] = {}

    def check() -> None:
        name, now = f"certificate of {owner}", trio.current_time()
        if not (warning := expiry_warning(owner, certificate(), datetime.now(UTC))):
            sinks.pop(name, None)
            return
        sinks[name] = warning
        if due.get(warning, now) <= now:
            _log.warning("%s", warning)
            due[warning] = now + _REMINDER_SECONDS

    check()
    task_status.started()
    while True:
        await trio.sleep(_CHECK_SECONDS)
        check()


async def watch_evaluator(
    peer: OpenPeer, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
) -> None:
    """A peer warns too, since it is the peer that would refuse every step."""
    directory, pinned = peer.directory, b""

    def certificate() -> bytes:
        nonlocal pinned
        # The file may be in the middle of being replaced.
        with suppress(FednodeError):
            path = directory.path / directory.config.evaluator
            pinned = read_credential(path, EvaluatorCredential).certificate.encode()
        return pinned

    if directory.config.evaluator:
        await watch(EVALUATOR, certificate, peer.coordinator.sinks, task_status)
    else:
        task_status.started()
