"""The two listeners. Each call is authenticated before its request is read."""

from __future__ import annotations

import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from fednode import errors
from fednode.errors import FednodeError, InvalidInput, PortBusy, Unauthenticated
from fednode.federation.waiting import MOST_WAITING
from fednode.rpc import methods
from fednode.rpc.client import TlsIdentity
from fednode.rpc.health import Health, on_pool
from fednode.rpc.load import RequestMemory, Workers
from fednode.trust.certificate import der_to_pem, pem_to_der
from fednode.trust.federation import Federation
from fednode.trust.manifest import PartitionEntry

# Local work keeps its threads however many calls wait on other peers.
_WORKERS = MOST_WAITING + 64
_MOST_CALLS = 1024
_MOST_REQUEST_BYTES = 256 * 2**20
# For health checks, and calls that are being turned away. Past these, gRPC itself refuses.
_SPARE_CALLS = 1024
_PROMPT_SECONDS = 0.1
_MOST_TRAILER_BYTES = 2500
_OPTIONS = (
    # Otherwise a second peer would share a busy port without a word.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", methods.MAX_MESSAGE_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    ("grpc.keepalive_time_ms", 30_000),
)
_STATUSES = (
    (errors.Overloaded, grpc.StatusCode.RESOURCE_EXHAUSTED),
    (errors.Unreachable | errors.NotAnchored | errors.Closed, grpc.StatusCode.UNAVAILABLE),
    (errors.Unauthenticated | errors.UnpinnedCertificate, grpc.StatusCode.UNAUTHENTICATED),
    (errors.Forbidden | errors.NotOwned, grpc.StatusCode.PERMISSION_DENIED),
    (errors.NotFound, grpc.StatusCode.NOT_FOUND),
    (errors.KeyConflict | errors.AlreadyRecorded, grpc.StatusCode.ALREADY_EXISTS),
    (errors.InvalidInput | errors.BadPolicy, grpc.StatusCode.INVALID_ARGUMENT),
    (errors.StorageFailure | errors.Damaged, grpc.StatusCode.INTERNAL),
    (FednodeError, grpc.StatusCode.FAILED_PRECONDITION),
)

_log = logging.getLogger(__name__)
_der_of = lru_cache(maxsize=1024)(pem_to_der)


@dataclass(frozen=True)
class Binding:
    """A service, the object whose methods serve it, and how to tell who is calling."""

    descriptor: ServiceDescriptor
    service: object
    identify: Callable[[grpc.ServicerContext], object]


# Is told of each answer: the method, the error's code or `ok`, and the seconds that it took.
Observer = Callable[[str, str, float], None]


def bearer(context: grpc.ServicerContext) -> str:
    for name, value in context.invocation_metadata():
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
        roots = b"".join(der_to_pem(one.certificate) for one in current.current.partitions.values())
        return grpc.ssl_server_certificate_configuration([identity()], roots)

    return grpc.dynamic_ssl_server_credentials(changed(), changed, True)


class Listener(grpc.ServerInterceptor):
    def __init__(
        self,
        address: str,
        credentials: grpc.ServerCredentials,
        bindings: Sequence[Binding],
        *,
        most_calls: int = _MOST_CALLS,
        most_request_bytes: int = _MOST_REQUEST_BYTES,
        is_well: Callable[[], bool] | None = None,
        observe: Observer | None = None,
    ) -> None:
        """With `is_well`, it also serves health, and reflection to callers of the first binding."""
        self._most_calls = most_calls
        self._observe = observe or (lambda _method, _code, _seconds: None)
        self._draining = threading.Event()
        self._workers = Workers(_WORKERS)
        self._refusers = ThreadPoolExecutor(2, thread_name_prefix="fednode-refuse")
        self._pools = [self._workers, self._refusers]
        self._memory = RequestMemory(most_request_bytes)
        handlers = [self._handlers(binding) for binding in bindings]
        if is_well is not None:
            health = Health(is_well, self._draining)
            self._pools.append(health.threads)
            handlers += [health.handler(), self._reflection(bindings)]
        self._server = grpc.server(
            self._workers,
            handlers=handlers,
            interceptors=[self],
            options=_OPTIONS,
            maximum_concurrent_rpcs=most_calls + _SPARE_CALLS,
        )
        _check_free(address)
        try:
            self.port = self._server.add_secure_port(address, credentials)
        except RuntimeError as error:
            raise PortBusy(f"cannot listen on {address}") from error
        self._server.start()

    def retire(self, grace: float) -> None:
        """As `stop`, but does not wait."""
        self._server.stop(grace)

    def drain(self, grace: float) -> None:
        """As `stop`, but answers NOT_SERVING and `draining` while the last calls finish."""
        deadline = time.monotonic() + grace
        self._draining.set()
        self._workers.wait_until_idle(grace)
        self.stop(max(0.0, deadline - time.monotonic()))

    def stop(self, grace: float) -> None:
        """Takes no new call, and lets those under way finish."""
        self._draining.set()
        self._server.stop(grace).wait()
        for pool in self._pools:
            pool.shutdown()

    def intercept_service(
        self, continuation: Callable[[Any], Any], handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        """Runs on gRPC's one accepting thread, before the call is queued."""
        handler = continuation(handler_call_details)
        service, _, method = handler_call_details.method[1:].partition("/")
        if handler is None or service == methods.HEALTH:
            return handler
        if self._draining.is_set():
            return self._refusing(method, errors.Draining("the peer is stopping"))
        if self._workers.calls >= self._most_calls:
            busy = errors.Overloaded(f"{self._most_calls:,} calls are already under way")
            return self._refusing(method, busy)
        return handler

    def _refusing(self, method: str, error: FednodeError) -> grpc.RpcMethodHandler[bytes, bytes]:
        def refuse(_requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
            with _reporting(context, method, self._observe):
                raise error

        return on_pool(self._refusers, refuse)

    def _handlers(self, binding: Binding) -> grpc.GenericRpcHandler:
        service = binding.descriptor
        handlers = {method.name: self._handler(binding, method) for method in service.methods}
        return grpc.method_handlers_generic_handler(service.full_name, handlers)

    def _handler(
        self, binding: Binding, method: MethodDescriptor
    ) -> grpc.RpcMethodHandler[bytes, bytes]:
        serve = getattr(binding.service, methods.describe(method).handler)
        shape = GetMessageClass(method.input_type)

        # The request is taken as a stream of one, so a stranger's large message is never read.
        def run(requests: Iterator[bytes], context: grpc.ServicerContext, held: ExitStack) -> Any:
            caller, asked = binding.identify(context), time.monotonic()
            request = _parse(shape, self._memory.read(requests, _stated_size(context), held))
            if time.monotonic() - asked > _PROMPT_SECONDS:
                # A call that is held open must not outlive its token.
                caller = binding.identify(context)
            return serve(caller, request)

        def unary(requests: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
            with _reporting(context, method.name, self._observe), ExitStack() as held:
                return bytes(run(requests, context, held).SerializeToString())

        def streaming(requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
            with _reporting(context, method.name, self._observe), ExitStack() as held:
                for page, answer in enumerate(run(requests, context, held)):
                    if page:
                        binding.identify(context)
                    yield answer.SerializeToString()

        if method.server_streaming:
            return grpc.stream_stream_rpc_method_handler(streaming)
        return grpc.stream_unary_rpc_method_handler(unary)

    def _reflection(self, bindings: Sequence[Binding]) -> grpc.GenericRpcHandler:
        from grpc_reflection.v1alpha import (  # type: ignore[import-untyped]
            reflection,
            reflection_pb2,
        )

        names = [one.descriptor.full_name for one in bindings]
        servicer = reflection.ReflectionServicer([*names, methods.HEALTH, reflection.SERVICE_NAME])
        method = "ServerReflectionInfo"

        def reflect(requests: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:
            with _reporting(context, method, self._observe):
                bindings[0].identify(context)
                for answer in servicer.ServerReflectionInfo(requests, context):
                    bindings[0].identify(context)
                    yield answer

        handler = grpc.stream_stream_rpc_method_handler(
            reflect,
            reflection_pb2.ServerReflectionRequest.FromString,
            reflection_pb2.ServerReflectionResponse.SerializeToString,
        )
        return grpc.method_handlers_generic_handler(reflection.SERVICE_NAME, {method: handler})


def _check_free(address: str) -> None:
    """gRPC does not say why it could not bind."""
    host, _, port = address.rpartition(":")
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), int(port)), family=family).close()
    except OSError as error:
        reason = (error.strerror or "").partition(" (")[0]
        raise PortBusy(f"cannot listen on {address}: {reason}") from error


def _stated_size(context: grpc.ServicerContext) -> int | None:
    for name, value in context.invocation_metadata():
        if name == methods.SIZE_HEADER:
            if not (value.isdigit() and len(value) < 20):
                raise InvalidInput(f"the header {name} must be a number of bytes")
            if int(value) > methods.MAX_MESSAGE_BYTES:
                raise errors.LimitExceeded(
                    f"the request is larger than {methods.MAX_MESSAGE_BYTES:,} bytes"
                )
            return int(value)
    return None


def _parse(shape: type[Message], data: bytes | None) -> Message:
    try:
        request = None if data is None else shape.FromString(data)
    except DecodeError:
        request = None
    if request is None:
        raise InvalidInput(f"the call holds no {shape.__name__}")
    return request


@contextmanager
def _reporting(context: grpc.ServicerContext, method: str, observe: Observer) -> Iterator[None]:
    code, started = "cancelled", time.monotonic()
    try:
        yield
        code = "ok"
    except grpc.RpcError:
        raise
    except Exception as caught:
        if isinstance(caught, FednodeError):
            error = caught
        else:
            _log.exception("a call failed")
            error = FednodeError("the peer failed inside", remedy="Read the peer's log.")
        code = error.code
        message = str(error).encode(errors="replace")[:_MOST_TRAILER_BYTES]
        context.set_trailing_metadata(
            (
                (methods.CODE_TRAILER, error.code),
                (methods.MESSAGE_TRAILER, message),
                (methods.REMEDY_TRAILER, error.remedy.encode()[:_MOST_TRAILER_BYTES]),
            )
        )
        status = next(status for kind, status in _STATUSES if isinstance(error, kind))
        context.abort(status, message[:500].decode(errors="ignore"))
    finally:
        seconds = time.monotonic() - started
        observe(method, code, seconds)
        # Only the code: an error's message is for the caller, and may quote what it sent.
        facts = {"method": method, "code": code, "seconds": round(seconds, 6)}
        _log.debug("%s: %s", method, code, extra={"facts": facts})
