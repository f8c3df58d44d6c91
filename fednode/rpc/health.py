"""gRPC's standard health service.

It takes no token, so it reads no request and has threads of its own: a stranger can make it hold
neither memory nor a worker. Every service name therefore gets the peer's one answer.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health_pb2  # type: ignore[import-untyped]

from fednode.rpc import methods

_Answer = health_pb2.HealthCheckResponse
_MOST_WATCHERS = 8
_WATCH_SECONDS = 0.2


class Health:
    def __init__(self, is_well: Callable[[], bool], draining: threading.Event) -> None:
        self._is_well = is_well
        self._draining = draining
        self._watchers = threading.Semaphore(_MOST_WATCHERS)
        self.threads = ThreadPoolExecutor(_MOST_WATCHERS + 2, thread_name_prefix="fednode-health")

    def handler(self) -> grpc.GenericRpcHandler:
        def check(_requests: Iterator[bytes], _context: grpc.ServicerContext) -> Iterator[bytes]:
            yield self._answer()

        def watch(_requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
            if not self._watchers.acquire(blocking=False):
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many watchers: use Check")
            try:
                yield from self._changes(context)
            finally:
                self._watchers.release()

        handlers = {"Check": on_pool(self.threads, check), "Watch": on_pool(self.threads, watch)}
        return grpc.method_handlers_generic_handler(methods.HEALTH, handlers)

    def _answer(self) -> bytes:
        serving = not self._draining.is_set() and self._is_well()
        answer = _Answer(status=_Answer.SERVING if serving else _Answer.NOT_SERVING)
        return bytes(answer.SerializeToString())

    def _changes(self, context: grpc.ServicerContext) -> Iterator[bytes]:
        last, ending = None, False
        while context.is_active() and not ending:
            ending = self._draining.is_set()
            if (answer := self._answer()) != last:
                yield (last := answer)
            self._draining.wait(_WATCH_SECONDS)


def on_pool(
    threads: ThreadPoolExecutor,
    serve: Callable[[Iterator[bytes], grpc.ServicerContext], Iterator[bytes]],
) -> grpc.RpcMethodHandler[bytes, bytes]:
    """A handler that does not queue behind the port's workers."""
    vars(serve)["experimental_thread_pool"] = threads
    return grpc.stream_stream_rpc_method_handler(serve)
