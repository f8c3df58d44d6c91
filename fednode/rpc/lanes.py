"""Keeps a port's readers apart from its writers: each kind of call has threads of its own."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from fednode.errors import Draining, Overloaded
from fednode.rpc.load import RequestMemory, Room, ServedCall, Turns, Workers
from fednode.rpc.long_waits import BEFORE_FETCH, CHECK_CALLER, MOST_LOG_WAITERS, MOST_WAITING

REFLECTION = "ServerReflectionInfo"
EXPORT = "Export"

# Local work keeps its threads however many calls wait on other peers.
_WRITER_THREADS = MOST_WAITING + 64
_STUCK_SECONDS = 10.0
_LOOKUPS = ("Get", "Query", "ListRuns", "Expand", "ReadState", "ReadStanding", "CountWaiting")
_LOOKUP_TURNS, _RELAYED_TURNS = 2, 32
# The methods of each lane of readers, how many are served at once, and how many of those compute.
# An auditor's fetch may wait for an anchor, and a status for other peers, so each has its own.
_READERS = (
    (
        (
            *_LOOKUPS,
            "CountRefusals",
            "ListTotals",
            "ListTokens",
            "ReadAccessLog",
            "Resolve",
            "ListMembers",
            "ReadManifest",
        ),
        32,
        _LOOKUP_TURNS,
    ),
    (("Disclose", "Review", "ExportFork", "ListRevived"), 8, 1),
    (("Fetch",), 8, 1),
    (("Status", REFLECTION), 8, 8),
)
# The methods that wait for the log to grow.
_WAITERS = ("Wait", "Watch")
_EXPORT_SEATS = 8
_CALLS_A_SEAT = 8
_READER_PATIENCE_SECONDS = 10.0
_READER_REQUEST_BYTES = 32 * 2**20
_ANSWER_BYTES = 128 * 2**20
_TEND_SECONDS = 0.1


class Lane:
    is_for_waiting = False

    def __init__(self, threads: int, most_calls: int, requests: RequestMemory, answers: Room):
        self.workers = Workers(threads)
        self.most_calls = most_calls
        self.requests = requests
        # What has been made, and not yet read by its client.
        self.answers = answers
        self._threads = threads
        self._running = Room(min(threads, most_calls - 1), "")

    @property
    def is_full(self) -> bool:
        return self.workers.calls >= self.most_calls

    @contextmanager
    def serving(self, call: ServedCall) -> Iterator[None]:
        self._running.add(call, 1)
        try:
            yield
        finally:
            self._running.leave(call)

    def computing(self, call: ServedCall, *, is_first: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def tend(self) -> None:
        """A call that waits for a thread has none with which to end a stalled one."""
        self._running.trim(also=max(0, self.workers.calls - self._threads))


class _ReaderLane(Lane):
    def __init__(
        self, seats: int, turns: int, most_calls: int, requests: RequestMemory, answers: Room
    ) -> None:
        threads = seats * _CALLS_A_SEAT
        super().__init__(threads, min(threads, most_calls), requests, answers)
        self._seats = Room(
            seats, f"{seats} such calls are already being served", _READER_PATIENCE_SECONDS
        )
        self._turns, self._fetching_turns = Turns(turns), Turns(turns)

    @contextmanager
    def serving(self, call: ServedCall) -> Iterator[None]:
        with super().serving(call), self._seats.holding(call):
            yield

    @contextmanager
    def computing(self, call: ServedCall, *, is_first: bool) -> Iterator[None]:
        """A page that needs object storage changes queues, so that it holds up only its like."""

        def change_turns() -> None:
            BEFORE_FETCH.set(None)
            held.close()
            held.enter_context(self._turn(self._fetching_turns, call, is_first=is_first))

        with ExitStack() as held:
            held.enter_context(self._turn(self._turns, call, is_first=is_first))
            BEFORE_FETCH.set(change_turns)
            try:
                yield
            finally:
                BEFORE_FETCH.set(None)

    @contextmanager
    def _turn(self, turns: Turns, call: ServedCall, *, is_first: bool) -> Iterator[None]:
        """An answer's size is unknown until it is made, so none is begun without space."""

        def meanwhile() -> None:
            call.queue(in_vain=turns is self._fetching_turns and turns.all_hang)

        while True:
            with turns.turn(is_first=is_first, meanwhile=meanwhile):
                call.queue(in_vain=False)
                if self.answers.has_space:
                    yield
                    return
            with self.answers.holding(call):
                pass

    def tend(self) -> None:
        super().tend()
        self._turns.give()
        self._fetching_turns.give()


class _WaiterLane(Lane):
    is_for_waiting = True

    @contextmanager
    def computing(self, call: ServedCall, *, is_first: bool) -> Iterator[None]:
        def check() -> None:
            call.check_wanted()
            call.identify()

        before = CHECK_CALLER.set(check)
        try:
            yield
        finally:
            CHECK_CALLER.reset(before)


class Lanes:
    def __init__(self, most_calls: int, most_request_bytes: int, *, relays: bool = False) -> None:
        """A port that `relays` its lookups only waits for them, so more have a turn at once."""
        self._answers = answers = Room(
            _ANSWER_BYTES, "{held:,} bytes of answers are still unread", _READER_PATIENCE_SECONDS
        )
        self._writers = Lane(
            _WRITER_THREADS, most_calls, RequestMemory(most_request_bytes), answers
        )
        self.all = [self._writers]
        self._by_method: dict[str, Lane] = {}
        requests = RequestMemory(min(most_request_bytes, _READER_REQUEST_BYTES))
        lookups = _RELAYED_TURNS if relays else _LOOKUP_TURNS
        for methods, seats, turns in _READERS:
            at_once = lookups if _LOOKUPS[0] in methods else turns
            self.all.append(_ReaderLane(seats, at_once, most_calls, requests, answers))
            self._by_method |= dict.fromkeys(methods, self.all[-1])
        self.all.append(_WaiterLane(MOST_LOG_WAITERS, MOST_LOG_WAITERS, requests, answers))
        self._by_method |= dict.fromkeys(_WAITERS, self.all[-1])
        # Telemetry can be sent again later, so it takes none of what agents' steps need.
        exports = RequestMemory(min(most_request_bytes, _READER_REQUEST_BYTES))
        self.all.append(_ReaderLane(_EXPORT_SEATS, 1, most_calls, exports, Room(_ANSWER_BYTES, "")))
        self._by_method[EXPORT] = self.all[-1]
        # What a write looks up is never sent as an answer, so it waits for no reader's client.
        self._lookups = _ReaderLane(1, lookups, most_calls, requests, Room(1, ""))
        self.all.append(self._lookups)
        self.draining = threading.Event()
        self._closed = threading.Event()

    def of(self, method: str) -> Lane:
        return self._by_method.get(method, self._writers)

    def within(self, home: Lane, method: str) -> Lane:
        """Where a call takes its turn, if it is one of several that serve a request in `home`."""
        lane = self.of(method)
        return self._lookups if home is self._writers and isinstance(lane, _ReaderLane) else lane

    def check_not_draining(self) -> None:
        if self.draining.is_set():
            raise Draining("the peer is stopping")

    def check_may_enter(self, lane: Lane) -> None:
        self.check_not_draining()
        if lane.is_full:
            raise Overloaded(f"{lane.most_calls:,} calls are already under way")

    @property
    def has_thread_for_commit(self) -> bool:
        writers = self._writers
        return not writers.is_full and writers.workers.seconds_without_thread() < _STUCK_SECONDS

    def start(self) -> None:
        threading.Thread(target=self._tend, name="fednode-lanes", daemon=True).start()

    def close(self) -> None:
        for lane in self.all:
            lane.workers.shutdown()
            # A commit on a stream has a thread of its own.
            lane.workers.wait_until_idle(None)
        self._closed.set()

    def _tend(self) -> None:
        while not self._closed.wait(_TEND_SECONDS):
            self._answers.trim()
            for lane in self.all:
                lane.tend()
