"""An HTTP caller's way to the API: the service that gRPC calls, in the same lanes."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TypeVar, cast

from google.protobuf.message import Message

from fednode.errors import FednodeError
from fednode.partition.auth.caller import Caller
from fednode.rpc.handlers import PROMPT_SECONDS, Observer, observing
from fednode.rpc.lanes import Lane, Lanes
from fednode.rpc.load import ServedCall
from fednode.rpc.methods import Method, Service, method_for

M = TypeVar("M", bound=Message)


@dataclass(frozen=True)
class ServedApi:
    """What the web port shares with the API port."""

    partition: str
    service: Service
    # The caller whose secret this is.
    identify: Callable[[str], Caller]
    lanes: Lanes
    observe: Observer


class CallOver(BaseException):
    """Carries an error past the SDK, which would wait for the peer to come back."""

    def __init__(self, error: FednodeError) -> None:
        self.error = error


class LaneEndpoint:
    """For one request, which has a thread and a seat in its `home` lane.

    What it asks of another lane takes a turn there, but no seat.
    """

    def __init__(self, api: ServedApi, call: ServedCall, home: Lane) -> None:
        self.partition = api.partition
        self.was_called = False
        self._api, self._call, self._home = api, call, home
        self._caller, self._identified = call.identify(), time.monotonic()

    def call(self, request: Message, reply: type[M]) -> M:
        method = method_for(request)
        with self._observed(method), self._turn(method, is_first=True):
            return cast("M", self._api.service.dispatch(method, self._caller, request))

    def stream(self, request: Message, reply: type[M]) -> Iterator[M]:
        method = method_for(request)
        with self._observed(method):
            with self._turn(method, is_first=True):
                pages = self._api.service.dispatch(method, self._caller, request)
                page = next(pages, None)
            while page is not None:
                try:
                    yield page
                except GeneratorExit:
                    # Its reader has all that it needs, which is no failure.
                    return
                with self._turn(method, is_first=False):
                    page = next(pages, None)

    def close(self) -> None:
        """The request holds nothing of its own."""

    @contextmanager
    def _observed(self, method: Method) -> Iterator[None]:
        self.was_called = True
        try:
            with observing(method.name, self._api.observe, self._call):
                self._call.check_wanted()
                yield
        except FednodeError:
            self._end_if_over()
            raise

    @contextmanager
    def _turn(self, method: Method, *, is_first: bool) -> Iterator[None]:
        lane = self._api.lanes.within(self._home, method.name)
        with nullcontext() if lane is self._home else lane.computing(self._call, is_first=is_first):
            if time.monotonic() - self._identified > PROMPT_SECONDS:
                # A call that is held open must not outlive its token.
                self._caller, self._identified = self._call.identify(), time.monotonic()
            yield

    def _end_if_over(self) -> None:
        try:
            self._call.check_wanted()
            if self._home.is_for_waiting:
                self._api.lanes.check_not_draining()
        except FednodeError as error:
            raise CallOver(error) from None
