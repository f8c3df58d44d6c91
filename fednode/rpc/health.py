"""gRPC's standard health service.

It takes no token, so it reads no request and has threads of its own: a stranger can make it hold
neither memory nor a worker. Every service name therefore gets the peer's one answer.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health_pb2  # type: ignore[import-untyped]

from fednode.rpc import methods
from fednode.rpc.handlers import POOL, Handler, on_pool

_Answer = health_pb2.HealthCheckResponse
_MOST_WATCHERS = 8
_WATCH_SECONDS = 0.2
_MOST_KEPT = 512


class Health:
    def __init__(self, ailment: Callable[[], str], draining: threading.Event) -> None:
        """`ailment` must answer at once, from what is already known."""
        self._ailment = ailment
        self._draining = draining
        self._watchers = threading.Semaphore(_MOST_WATCHERS)
        self._lock = threading.Lock()
        self._checks: deque[grpc.ServicerContext] = deque()
        self.threads = ThreadPoolExecutor(_MOST_WATCHERS + 2, thread_name_prefix="fednode-health")

    def handler(self) -> grpc.GenericRpcHandler:
        # Not a stream, whose thread would wait for a caller that does not read.
        def check(_requests: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
            self._keep(context)
            if ailment := self._ailment():
                context.set_trailing_metadata(((methods.AILMENT_TRAILER, ailment),))
            return _answer(ailment)

        def watch(_requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
            if not self._watchers.acquire(blocking=False):
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many watchers: use Check")
            try:
                yield from self._changes(context)
            finally:
                self._watchers.release()

        vars(check)[POOL] = self.threads
        handlers: dict[str, Handler] = {
            "Check": grpc.stream_unary_rpc_method_handler(check),
            "Watch": on_pool(self.threads, watch),
        }
        return grpc.method_handlers_generic_handler(methods.HEALTH, handlers)

    def forget_checks(self) -> None:
        """Once draining: a server does not stop while its calls are referred to."""
        with self._lock:
            self._checks.clear()

    def _keep(self, context: grpc.ServicerContext) -> None:
        """gRPC holds an unread answer until its call is cancelled. That harms no finished one."""
        with self._lock:
            if not self._draining.is_set():
                self._checks.append(context)
            if len(self._checks) > _MOST_KEPT:
                self._checks.popleft().cancel()

    def _changes(self, context: grpc.ServicerContext) -> Iterator[bytes]:
        last, ending = None, False
        while context.is_active() and not ending:
            ending = self._draining.is_set()
            if (answer := _answer(self._ailment())) != last:
                yield (last := answer)
            self._draining.wait(_WATCH_SECONDS)


def _answer(ailment: str) -> bytes:
    answer = _Answer(status=_Answer.NOT_SERVING if ailment else _Answer.SERVING)
    return bytes(answer.SerializeToString())
