"""Serves one receiver: gathers its events, sends them in order, and tries again."""

from __future__ import annotations

import logging
import time

from fednode.daemon.services.webhooks import step_events
from fednode.daemon.services.webhooks.incidents import Incidents
from fednode.daemon.services.webhooks.outbox import Outbox, OwedEvent
from fednode.daemon.services.webhooks.sending import Endpoint, NotTaken
from fednode.errors import FednodeError, NoAnswer
from fednode.graph.times import SECOND, format_time
from fednode.peer.open import OpenPeer
from fednode.peer.webhook_config import ReceiverConfig

WORK = "webhooks"

# While the log grows with no event.
_SAVE_CURSOR_EVERY = 60 * SECOND
# Then it saves, and looks for incidents again.
_SENDING_SECONDS = 1.0
_TRIES_IN_LINE = 3
_LONGEST_PAUSE = 60
_LONGEST_ASIDE = 600

_log = logging.getLogger(__name__)


class Courier:
    def __init__(self, peer: OpenPeer, receiver: ReceiverConfig, incidents: Incidents) -> None:
        self._peer = peer
        self._coordinator = coordinator = peer.coordinator
        self._store = store = coordinator.partition.store
        self._receiver = receiver
        self._incidents = incidents
        self._endpoint = Endpoint(peer.directory.path, receiver)
        self._outbox = Outbox(store, receiver.name)
        self._progress = progress = self._outbox.progress
        with store.reading() as tables:
            self._cursor = step_events.resume(tables, store.size, progress.cursor, receiver)
        for owed in list(self._outbox.owed.values()):
            # The settings may have become narrower, and the URL somebody else's.
            if not step_events.is_for(receiver, owed.event):
                self._outbox.remove(owed)
        self._next_save = 0
        # These are not stored, so that a restart with better settings tries at once.
        self._due: dict[str, int] = {}
        self._paused_until = self._aside_until = self._failures = 0
        self._problem = ""
        self._is_checked = False
        self.name = f"webhook {receiver.name}"
        coordinator.sinks[self.name] = ""

    def begin(self) -> None:
        """A new receiver is owed all from here on, however soon the peer is killed."""
        self._save(self._coordinator.world.clock())

    def round(self, now: int) -> bool:
        """Says whether there is more to do at once."""
        has_more = self._gather(now)
        self._save(now)
        until = time.monotonic() + _SENDING_SECONDS
        while (owed := self._next(now)) and self._send(owed, now):
            has_more = True
            if time.monotonic() > until:
                break
        self._save(now)
        self._report(now)
        return has_more

    def _gather(self, now: int) -> bool:
        progress, before = self._progress, self._cursor
        events, progress.told = self._incidents.news(progress.told, now)
        for event in events:
            if step_events.is_for(self._receiver, event):
                self._outbox.add(event)
        # For a receiver that is away, the log keeps the rest.
        if sum(not one.is_aside for one in self._outbox.owed.values()) >= step_events.BATCH:
            return False
        size = self._store.size
        # A store that fails must not keep back the news of a freeze.
        self._coordinator.troubles.attempt("reading events", self.name, lambda: self._read(size))
        after = self._cursor
        return after != before and (after.position < size or after.earlier != before.earlier)

    def _read(self, size: int) -> None:
        with self._store.reading() as tables:
            events, self._cursor = step_events.next_events(
                tables, size, self._cursor, self._receiver
            )
        for event in events:
            self._outbox.add(event)

    def _save(self, now: int) -> None:
        """A write that fails holds back no event."""

        def save() -> None:
            self._progress.cursor = self._cursor
            self._outbox.save()
            self._next_save = now + _SAVE_CURSOR_EVERY

        has_moved = self._cursor != self._progress.cursor
        if self._outbox.has_changed or (has_moved and now >= self._next_save):
            self._coordinator.troubles.attempt("saving progress", self.name, save)

    def _next(self, now: int) -> OwedEvent | None:
        """Incidents go before steps, and what was set aside goes last."""
        if now < self._paused_until:
            return None
        due = (
            one
            for id, one in self._outbox.owed.items()
            if not one.is_aside or max(self._aside_until, self._due.get(id, 0)) <= now
        )
        return min(
            due,
            key=lambda one: (one.is_aside and one.last_failed, bool(one.event.ref), one.number),
            default=None,
        )

    def _send(self, owed: OwedEvent, now: int) -> bool:
        config = self._peer.directory.config
        web_url = config.web_url(self._peer.advertised_api) if config.web.listen else ""
        try:
            self._endpoint.send(owed.event, web_url)
        except FednodeError as error:
            self._coordinator.troubles.count(WORK, error)
            self._note(error)
            # The attempt may have taken long, and a wait counts from its end.
            self._back_off(owed, error, max(now, self._coordinator.world.clock()))
            return False
        self._failures = 0
        self._settle(owed)
        return True

    def _back_off(self, owed: OwedEvent, error: FednodeError, now: int) -> None:
        answer = error if isinstance(error, NotTaken) else None
        is_rejection = answer is not None and answer.is_rejection
        self._failures = 1 if is_rejection else self._failures + 1
        asked = 0 if answer is None else int(answer.retry_after * SECOND)
        self._aside_until = now + max(asked, self._delay(self._failures, _LONGEST_PAUSE))
        # One that is never taken is tried for ever, and must not hold up new ones each time.
        self._paused_until = now + asked if owed.is_aside else self._aside_until
        if not isinstance(error, NoAnswer):
            # Nothing was sent, so the event is not to blame.
            return
        owed.failures, owed.last_failed = owed.failures + 1, now
        owed.is_aside |= is_rejection or owed.failures >= _TRIES_IN_LINE
        self._outbox.put(owed)
        if owed.is_aside:
            self._due[owed.event.id] = now + self._delay(owed.failures, _LONGEST_ASIDE)

    def _delay(self, failures: int, most_seconds: int) -> int:
        seconds = min(1 << min(failures - 1, 16), most_seconds)
        return int(seconds * SECOND * self._coordinator.world.rng.uniform(0.5, 1.0))

    def _settle(self, owed: OwedEvent) -> None:
        self._outbox.remove(owed)
        self._due.pop(owed.event.id, None)
        if not any(one.failures for one in self._outbox.owed.values()):
            self._problem = ""

    def _note(self, error: FednodeError) -> None:
        problem = str(error) if isinstance(error, NoAnswer) else f"{error}. {error.remedy}"
        if problem != self._problem:
            _log.warning("%s: %s", self.name, problem)
        self._problem = problem

    def _report(self, now: int) -> None:
        owed = self._outbox.owed
        if not owed and (self._problem or not self._is_checked):
            # A missing secret should show before the first event needs it.
            self._is_checked = True
            try:
                self._endpoint.check()
                self._problem = ""
            except FednodeError as error:
                self._note(error)
        problems = [self._problem]
        if owed and (self._problem or any(one.failures for one in owed.values())):
            oldest = format_time(min(one.event.time for one in owed.values()))
            problems.append(f"{len(owed):,} or more undelivered, the oldest from {oldest}")
        self._coordinator.sinks[self.name] = "; ".join(filter(None, problems))
