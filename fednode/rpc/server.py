"""A port that serves gRPC: its TLS, how it tells callers apart, and its bound on calls."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import grpc

from fednode import errors
from fednode.errors import FednodeError, PortBusy, Unauthenticated
from fednode.rpc import methods
from fednode.rpc.client import TlsIdentity
from fednode.rpc.commit_streams.serving import ServedStreams
from fednode.rpc.handlers import Binding as Binding
from fednode.rpc.handlers import (
    Handler,
    Observer,
    on_pool,
    parse,
    plain_and_chunked,
    reporting,
    sending,
)
from fednode.rpc.health import Health
from fednode.rpc.lanes import REFLECTION, Lanes
from fednode.rpc.load import ServedCall
from fednode.trust.certificate import der_to_pem, pem_to_der
from fednode.trust.federation import Federation
from fednode.trust.manifest import PartitionEntry

_MOST_CONNECTIONS = 4096
_MOST_CALLS = 1024
_MOST_REQUEST_BYTES = 256 * 2**20
# For health checks, and calls that are being turned away. Past these, gRPC itself refuses.
_SPARE_CALLS = 1024
_OPTIONS = (
    # Otherwise a second peer would share a busy port without a word.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", methods.MAX_MESSAGE_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    ("grpc.keepalive_time_ms", 30_000),
    # A connection has one of a bounded number of places from before its handshake.
    ("grpc.server_handshake_timeout_ms", 20_000),
    # Of one connection. gRPC keeps a stream whose answer is unread after its call has ended.
    ("grpc.max_concurrent_streams", 4096),
)

_der_of = lru_cache(maxsize=1024)(pem_to_der)


def bearer(context: grpc.ServicerContext) -> str:
    return bearer_in(context.invocation_metadata())


def bearer_in(headers: Iterable[tuple[str, str | bytes]]) -> str:
    for name, value in headers:
        if name == "authorization" and isinstance(value, str) and value[:7].lower() == "bearer ":
            return value[7:].strip()
    raise Unauthenticated("the call carries no token")


def pinned_peer(context: grpc.ServicerContext, federation: Federation) -> PartitionEntry:
    """Any trusted root can issue any name, so only the exact certificate counts."""
    shown = list(context.auth_context().get("x509_pem_cert", ()))
    peer = federation.by_certificate(_der_of(shown[0])) if shown else None
    if peer is None:
        raise errors.UnpinnedCertificate("the caller's certificate is not in the manifest")
    return peer


def tls(identity: TlsIdentity) -> grpc.ServerCredentials:
    return grpc.ssl_server_credentials([identity])


def changing_tls(identity: Callable[[], TlsIdentity]) -> grpc.ServerCredentials:
    """Each handshake shows the certificate that is in force then."""
    configured = None

    def changed() -> Any:
        nonlocal configured
        if (current := identity()) == configured:
            return None
        configured = current
        return grpc.ssl_server_certificate_configuration([current])

    return grpc.dynamic_ssl_server_credentials(changed(), changed, False)


def mutual_tls(
    identity: Callable[[], TlsIdentity], federation: Callable[[], Federation]
) -> grpc.ServerCredentials:
    """Follows the manifest, so that members and certificates can change while the peer runs."""
    configured = None

    def changed() -> Any:
        nonlocal configured
        if (current := federation()) is configured:
            return None
        configured = current
        roots = b"".join(der_to_pem(one.certificate) for one in current.servers)
        return grpc.ssl_server_certificate_configuration([identity()], roots)

    return grpc.dynamic_ssl_server_credentials(changed(), changed, True)


class Listener(grpc.ServerInterceptor):
    def __init__(
        self,
        address: str,
        credentials: grpc.ServerCredentials,
        bindings: Sequence[Binding],
        *,
        most_connections: int = _MOST_CONNECTIONS,
        lanes: Lanes | None = None,
        ailment: Callable[[], str] | None = None,
        observe: Observer | None = None,
    ) -> None:
        """With `ailment`, it also serves health, and reflection to callers of the first binding.

        `lanes` may be shared with other ports. Whoever gives them also starts and closes them.
        """
        self._ailment = ailment or str
        self._observe = observe or (lambda _method, _code, _seconds: None)
        self._owns_lanes = lanes is None
        self._lanes = lanes = lanes or Lanes(_MOST_CALLS, _MOST_REQUEST_BYTES)
        self._draining = lanes.draining
        self._refusers = ThreadPoolExecutor(2, thread_name_prefix="fednode-refuse")
        self._pools = [self._refusers]
        self._chunked: dict[str, Handler] = {}
        handlers = [self._handlers(binding) for binding in bindings]
        self._streams: ServedStreams | None = None
        if bindings[0].descriptor is methods.API:
            self._streams = ServedStreams(bindings[0], lanes, self._observe)
            handlers.append(self._streams.handler())
        self._health = health = Health(self.ailment, self._draining)
        if ailment is not None:
            self._pools.append(health.threads)
            handlers += [health.handler(), self._reflection(bindings)]
        self._server = grpc.server(
            self._refusers,
            handlers=handlers,
            interceptors=[self],
            options=(*_OPTIONS, ("grpc.max_allowed_incoming_connections", most_connections)),
            maximum_concurrent_rpcs=sum(lane.most_calls for lane in lanes.all) + _SPARE_CALLS,
        )
        _check_free(address)
        try:
            self.port = self._server.add_secure_port(address, credentials)
        except RuntimeError as error:
            raise PortBusy(f"cannot listen on {address}") from error
        self._server.start()
        if self._streams:
            self._streams.start()
        if self._owns_lanes:
            lanes.start()

    def ailment(self) -> str:
        """Why a commit would fail now, or nothing."""
        if self._draining.is_set():
            return "it is draining"
        has_thread = self._lanes.has_thread_for_commit
        return self._ailment() or ("" if has_thread else "it has no thread free for a commit")

    def retire(self, grace: float) -> None:
        """As `stop`, but does not wait."""
        self._stop_serving(grace)

    def drain(self, grace: float) -> None:
        """As `stop`, but answers NOT_SERVING and `draining` while the last calls finish."""
        deadline = time.monotonic() + grace
        self._draining.set()
        for lane in self._lanes.all:
            lane.workers.wait_until_idle(max(0.0, deadline - time.monotonic()))
        self.stop(max(0.0, deadline - time.monotonic()))

    def stop(self, grace: float) -> None:
        """Takes no new call, and lets those under way finish."""
        self._draining.set()
        self._health.forget_checks()
        self._stop_serving(grace).wait()
        if self._streams:
            # A commit that is stuck is waited for as a call is, when its lane closes.
            self._streams.threads.shutdown(wait=False)
        if self._owns_lanes:
            self._lanes.close()
        for pool in self._pools:
            pool.shutdown()

    def _stop_serving(self, grace: float) -> threading.Event:
        if self._streams:
            self._streams.close()
        return self._server.stop(grace)

    def intercept_service(
        self, continuation: Callable[[Any], Any], handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        """Runs on gRPC's one accepting thread, before the call is queued."""
        path = handler_call_details.method
        if path == methods.CHUNKED_PATH:
            path = str(dict(handler_call_details.invocation_metadata).get(methods.METHOD_HEADER))
            handler = self._chunked.get(path)
        else:
            handler = continuation(handler_call_details)
        service, _, method = path[1:].partition("/")
        if handler is None or service == methods.HEALTH:
            return handler
        try:
            self._lanes.check_may_enter(self._lanes.of(method))
        except FednodeError as error:
            return self._refusing(method, error)
        if path == methods.STREAM_PATH and self._streams and self._streams.is_full:
            return on_pool(self._refusers, lambda _requests, _context: iter(()))
        return handler

    def _refusing(self, method: str, error: FednodeError) -> Handler:
        def refuse(_requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
            with reporting(context, method, self._observe):
                raise error

        return on_pool(self._refusers, refuse)

    def _handlers(self, binding: Binding) -> grpc.GenericRpcHandler:
        service = binding.descriptor
        handlers = {}
        for method in service.methods:
            handlers[method.name], chunked = plain_and_chunked(
                binding, method, self._lanes.of(method.name), self._observe
            )
            if service in methods.TAKE_CHUNKS:
                self._chunked[methods.describe(method).path] = chunked
        return grpc.method_handlers_generic_handler(service.full_name, handlers)

    def _reflection(self, bindings: Sequence[Binding]) -> grpc.GenericRpcHandler:
        from grpc_reflection.v1alpha import (  # type: ignore[import-untyped]
            reflection,
            reflection_pb2,
        )

        names = [one.descriptor.full_name for one in bindings]
        names += [methods.CHUNK.full_name, methods.STREAM]
        servicer = reflection.ReflectionServicer([*names, methods.HEALTH, reflection.SERVICE_NAME])
        lane, identify = self._lanes.of(REFLECTION), bindings[0].identify

        def reflect(requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
            call = ServedCall(context)
            with reporting(context, REFLECTION, self._observe, call):
                identify(context)
                shape = reflection_pb2.ServerReflectionRequest
                asked = (parse(shape, data) for data in call.receiving(requests))
                with lane.serving(call):
                    for answer in servicer.ServerReflectionInfo(asked, context):
                        identify(context)
                        yield from sending(call, [answer.SerializeToString()])

        handlers = {REFLECTION: on_pool(lane.workers, reflect)}
        return grpc.method_handlers_generic_handler(reflection.SERVICE_NAME, handlers)


def _check_free(address: str) -> None:
    """gRPC does not say why it could not bind."""
    host, _, port = address.rpartition(":")
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), int(port)), family=family).close()
    except OSError as error:
        reason = (error.strerror or "").partition(" (")[0]
        raise PortBusy(f"cannot listen on {address}: {reason}") from error
