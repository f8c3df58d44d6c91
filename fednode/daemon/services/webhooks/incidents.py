"""Forks, a freeze and a lost quorum. They are states, and an event is a change in one."""

from __future__ import annotations

from fednode.daemon.services.webhooks.events import WebhookEvent, event_id
from fednode.federation.concerns import why_no_quorum
from fednode.federation.coordinator import Coordinator
from fednode.graph.times import SECOND
from fednode.peer.webhook_config import FORKED, FROZEN, QUORUM_LOST, QUORUM_REGAINED

# A quorum must last so many times as long as a loss, so that one which flaps is told of once.
_TIMES_TO_REGAIN = 10


class Incidents:
    def __init__(self, coordinator: Coordinator, quorum_after: float) -> None:
        self._coordinator = coordinator
        self._patience = quorum_after * SECOND
        self._was_lost: bool | None = None
        self._since = 0
        # None until it has been one way for long enough.
        self._is_lost: bool | None = None

    def watch_quorum(self, now: int) -> None:
        """A frozen peer asks for no cosignature, and so learns nothing of its quorum."""
        coordinator = self._coordinator
        is_lost = None if coordinator.signer.frozen else bool(why_no_quorum(coordinator))
        if is_lost != self._was_lost:
            self._was_lost, self._since = is_lost, now
        elif now - self._since >= self._patience * (1 if is_lost else _TIMES_TO_REGAIN):
            self._is_lost = is_lost

    def news(self, told: frozenset[str], now: int) -> tuple[list[WebhookEvent], frozenset[str]]:
        """For a receiver that knows of the incidents `told`, with those that it then knows of."""
        coordinator, is_lost = self._coordinator, self._is_lost
        own = coordinator.partition.entry
        present = {
            f"{FORKED} {entry.origin}": (FORKED, entry.prefix)
            for entry in (own, *coordinator.others)
            if coordinator.forks.of(entry.origin)
        }
        if coordinator.signer.frozen:
            present[f"{FROZEN} {own.origin}"] = FROZEN, own.prefix
        if is_lost or (is_lost is None and QUORUM_LOST in told):
            present[QUORUM_LOST] = QUORUM_LOST, own.prefix
        changes = [change for incident, change in present.items() if incident not in told]
        if QUORUM_LOST in told and QUORUM_LOST not in present:
            changes.append((QUORUM_REGAINED, own.prefix))
        events = [
            WebhookEvent(event_id(own.prefix, type, prefix, now), type, now, prefix)
            for type, prefix in changes
        ]
        return events, frozenset(present)
