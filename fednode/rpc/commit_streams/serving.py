"""A port's streams of commits.

Invariant: each commit is admitted, identified, counted and reported as a call of its own is.
Between two commits a stream holds nothing that a call needs. One that ends with OK has begun no
request that it did not answer.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import grpc

from fednode.errors import LimitExceeded
from fednode.rpc import methods
from fednode.rpc.handlers import Binding, Handler, Observer, on_pool, parse, reporting
from fednode.rpc.lanes import Lanes
from fednode.rpc.load import ServedCall, Workers
from fednode.v1.stream_pb2 import StreamServiceCommitRequest, StreamServiceCommitResponse

MOST_STREAMS = 64
IDLE_SECONDS = 2.0

_COMMIT = methods.describe(methods.API.methods_by_name["Commit"])

# Sends an answer, or for None the status OK. Any thread may call it.
_Send = Callable[[bytes | None], None]


class _ServedStream:
    def __init__(self, context: grpc.ServicerContext, send: _Send) -> None:
        self._context, self._send = context, send
        self._lock = threading.Lock()
        self._idle_since: float | None = None
        self._has_ended = False

    def rest(self) -> None:
        self._idle_since = time.monotonic()

    def begin(self) -> bool:
        """False if the client has been told that nothing more is begun."""
        with self._lock:
            self._idle_since = None
            return not self._has_ended

    def end_if_idle(self, seconds: float) -> None:
        with self._lock:
            if self._idle_since is None or (idle := time.monotonic() - self._idle_since) < seconds:
                return
            if not self._has_ended:
                self._has_ended = True
                self._send(None)
            elif idle > 2 * IDLE_SECONDS:
                # Its client does not even take the status.
                self._context.cancel()


class ServedStreams:
    def __init__(self, binding: Binding, lanes: Lanes, observe: Observer) -> None:
        self._binding, self._lanes, self._observe = binding, lanes, observe
        self._lane = lanes.of(_COMMIT.name)
        self._open: set[_ServedStream] = set()
        self._closed = threading.Event()
        self.threads = Workers(MOST_STREAMS)

    @property
    def is_full(self) -> bool:
        return self.threads.calls >= MOST_STREAMS

    def handler(self) -> grpc.GenericRpcHandler:
        def serve(requests: Iterator[bytes], context: grpc.ServicerContext, send: _Send) -> None:
            self._serve(requests, context, send)

        # gRPC then gives it `send`, by which another thread can end a stream that waits.
        vars(serve)["experimental_non_blocking"] = True
        behaviour: Any = serve
        handlers: dict[str, Handler] = {_COMMIT.name: on_pool(self.threads, behaviour)}
        return grpc.method_handlers_generic_handler(methods.STREAM, handlers)

    def start(self) -> None:
        threading.Thread(target=self._tend, name="fednode-idle", daemon=True).start()

    def close(self) -> None:
        """Ends each stream as soon as it is between two commits."""
        self._closed.set()
        self._end_idle(0.0)

    def _tend(self) -> None:
        while not self._closed.wait(IDLE_SECONDS / 4):
            self._end_idle(IDLE_SECONDS)

    def _end_idle(self, seconds: float) -> None:
        for stream in self._open.copy():
            stream.end_if_idle(seconds)

    def _serve(self, requests: Iterator[bytes], context: grpc.ServicerContext, send: _Send) -> None:
        try:
            # A stranger's message is never read.
            self._binding.identify(context)
        except Exception:
            with reporting(context, _COMMIT.name, self._observe):
                raise
        self._open.add(stream := _ServedStream(context, send))
        try:
            # Its client has gone.
            with suppress(grpc.RpcError):
                while (data := self._next(stream, requests)) is not None:
                    self._commit(data, context, send)
        finally:
            self._open.remove(stream)

    def _next(self, stream: _ServedStream, requests: Iterator[bytes]) -> bytes | None:
        stream.rest()
        data = None if self._closed.is_set() else next(requests, None)
        if data is None:
            stream.end_if_idle(0.0)
        return data if stream.begin() else None

    def _commit(self, data: bytes, context: grpc.ServicerContext, send: _Send) -> None:
        lane, call = self._lane, ServedCall(context)
        with reporting(context, _COMMIT.name, self._observe, call):
            self._lanes.check_may_enter(lane)
            with lane.workers.counting(), lane.serving(call):
                caller = self._binding.identify(context)
                if len(data) > methods.MOST_STREAMED_BYTES:
                    raise LimitExceeded(
                        f"a message on a stream may have {methods.MOST_STREAMED_BYTES:,} bytes",
                        remedy="Send this commit as a call. Nothing was stored.",
                    )
                request = parse(StreamServiceCommitRequest, data).request
                response = self._binding.service.dispatch(_COMMIT, caller, request)
                answer = StreamServiceCommitResponse(response=response).SerializeToString()
                if not context.is_active():
                    raise grpc.RpcError
                lane.answers.add(call, len(answer))
                try:
                    call.begin_wait()
                    send(answer)
                finally:
                    lane.answers.leave(call)
