"""Calling one address, whose certificate is pinned."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import grpc
from google.protobuf.message import DecodeError, Message

from fednode.errors import (
    Closed,
    CutOff,
    ExpiredCertificate,
    FednodeError,
    LimitExceeded,
    Malformed,
    NewerFormat,
    NoAnswer,
    Overloaded,
    UnpinnedCertificate,
    error_class,
)
from fednode.graph.wire import check_parts
from fednode.processes import GRPC, Origin, in_children, never_free
from fednode.rpc import chunks, methods
from fednode.rpc.after_fork import check_grpc_may_work, prove_grpc_works
from fednode.trust.certificate import TLS_NAME, pem_to_der
from fednode.v1.api_pb2 import CommitRequest
from fednode.v1.chunk_pb2 import CallRequest, CallResponse

if TYPE_CHECKING:
    from fednode.rpc.commit_streams.sending import Headers, SentStreams

M = TypeVar("M", bound=Message)

_OPTIONS = (
    # The pinned certificate is the only root and cannot issue others, so its name is a formality.
    ("grpc.ssl_target_name_override", TLS_NAME),
    ("grpc.max_receive_message_length", methods.MAX_MESSAGE_BYTES),
    ("grpc.max_metadata_size", 65536),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    # A peer that hangs must fail a call, while one that works for minutes must not.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)
# None of these can be part of a host's name, which gRPC's messages also hold.
_TLS_FAULTS = (":certificate_verify_failed", "tls handshake failed", "ssl handshake failed")
_HANG_UPS = ("socket closed", "connection reset", "broken pipe")
# A peer that is stopping may hang up once, but will not answer the next dial.
_DIALS = 3
# Opening a stream costs more than a call, so it takes so many commits, none after a longer pause.
_CALLS_FIRST = 4
_PAUSE_SECONDS = 1.0


class TlsIdentity(NamedTuple):
    key_pem: bytes
    certificate_pem: bytes


class Connection:
    def __init__(
        self,
        name: str,
        address: str,
        pinned_pem: bytes,
        *,
        identity: TlsIdentity | None = None,
        secret: str = "",
    ) -> None:
        self._who = f"{name} at {address}"
        self._address = address
        self._certificates = {name: pinned_pem}
        if identity:
            self._certificates["this peer"] = identity.certificate_pem
        check_grpc_may_work()
        self._origin = Origin()
        in_children(self, never_free)
        self._credentials = grpc.ssl_channel_credentials(pinned_pem, *(identity or ()))
        self.secret = secret
        self._channel: grpc.Channel | None = None
        self._in_a_row, self._last_commit = 0, 0.0
        self._closed = False

    def call(
        self, request: Message, reply: type[M], seconds: float | None = None, secret: str = ""
    ) -> M:
        """With a `secret`, it is the call of another holder, who shares the connection."""
        if isinstance(request, CommitRequest) and not secret:
            streamed = self._on_stream(request, seconds)
            if streamed is not None:
                return cast("M", streamed)
        method, data = methods.method_for(request), request.SerializeToString()
        for _ in range(_DIALS):
            channel = self._open()
            try:
                with GRPC:
                    answer = self._answer(
                        channel, method, data, self._headers(data, secret), seconds
                    )
                return self._parse(reply, answer)
            except (grpc.RpcError, ValueError) as error:
                failure = self._translate(error, channel)
                if not (isinstance(failure, NoAnswer) and _hung_up_after_handshake(error)):
                    raise failure from None
        raise self._tls_failure("does not accept our certificate")

    def stream(self, request: Message, reply: type[M]) -> Iterator[M]:
        channel = self._open()
        method, data = methods.method_for(request), request.SerializeToString()
        try:
            with ExitStack() as stack:
                with GRPC:
                    chunked = self._in_chunks(channel, method, data, self._headers(data), None)
                    answers = stack.enter_context(chunked)
                while (answer := self._next(answers)) is not None:
                    yield self._parse(reply, answer)
        except (grpc.RpcError, ValueError) as error:
            raise self._translate(error, channel) from None

    def ailment(self, seconds: float) -> str:
        """Why the peer's health check fails, or nothing."""
        from grpc_health.v1.health_pb2 import HealthCheckResponse  # type: ignore[import-untyped]

        channel = self._open()
        try:
            send: Any = channel.unary_unary(f"/{methods.HEALTH}/Check")
            with GRPC:
                answer, call = send.with_call(b"", seconds)
        except (grpc.RpcError, ValueError) as error:
            raise self._translate(error, channel) from None
        if self._parse(HealthCheckResponse, answer).status == HealthCheckResponse.SERVING:
            return ""
        trailers = dict(call.trailing_metadata())
        return str(trailers.get(methods.AILMENT_TRAILER, "it is frozen or draining"))

    def close(self) -> None:
        self._closed = True
        if (channel := self._channel) is not None and self._origin.is_here:
            channel.close()

    def _on_stream(self, request: CommitRequest, seconds: float | None) -> Message | None:
        """None if the commit was not begun. Threads may miscount, which only moves the change."""
        last, self._last_commit = self._last_commit, time.monotonic()
        self._in_a_row = self._in_a_row + 1 if self._last_commit - last < _PAUSE_SECONDS else 1
        if self._in_a_row <= _CALLS_FIRST:
            return None
        channel = self._open()
        try:
            with GRPC:
                return self._streams.commit(channel, self._bearer(), request, seconds)
        except DecodeError:
            raise Malformed(f"the answer of {self._who} does not parse") from None
        except (grpc.RpcError, ValueError) as error:
            # The error has ended the stream. Opening one for each would cost more than calls.
            self._in_a_row = 0
            raise self._translate(error, channel) from None

    @cached_property
    def _streams(self) -> SentStreams:
        from fednode.rpc.commit_streams.sending import SentStreams

        return SentStreams()

    def _next(self, answers: Iterator[bytes]) -> bytes | None:
        self._check_process()
        with GRPC:
            return next(answers, None)

    def _check_process(self) -> None:
        self._origin.check(f"this call to {self._who}", "Make the call again in this process.")

    def _answer(
        self,
        channel: grpc.Channel,
        method: methods.Method,
        data: bytes,
        headers: Headers,
        seconds: float | None,
    ) -> bytes:
        send: Any = channel.unary_unary(method.path)
        is_small = len(data) <= chunks.CHUNK_BYTES
        if not method.takes_chunks or (is_small and not method.answers_with_fields):
            return bytes(send(data, seconds, headers))
        if is_small and method.only_reads:
            # A stream costs a thread, and most answers are small.
            started = time.monotonic()
            answer, call = send.with_call(data, seconds, (*headers, (methods.SMALL_ONLY, "yes")))
            if methods.SMALL_ONLY not in dict(call.trailing_metadata()):
                return bytes(answer)
            if seconds is not None:
                seconds -= time.monotonic() - started
        with self._in_chunks(channel, method, data, headers, seconds) as answers:
            given = list(islice(answers, 2))
        if len(given) != 1:
            raise Malformed(f"{self._who} did not give exactly one answer")
        return given[0]

    @contextmanager
    def _in_chunks(
        self,
        channel: grpc.Channel,
        method: methods.Method,
        data: bytes,
        headers: Headers,
        seconds: float | None,
    ) -> Iterator[Iterator[bytes]]:
        headers = (*headers, (methods.METHOD_HEADER, method.path))
        if len(data) > chunks.CHUNK_BYTES:
            send: Any = channel.stream_stream(methods.CHUNKED_PATH)
            call = send(chunks.cut(data, CallRequest), seconds, headers)
        else:
            # The same on the wire, and with no thread to feed it.
            send = channel.unary_stream(methods.CHUNKED_PATH)
            call = send(CallRequest(data=data).SerializeToString(), seconds, headers)
        # Freeing a call cancels it.
        in_children(call, never_free)
        try:
            yield chunks.join(call, CallResponse, methods.MAX_MESSAGE_BYTES)
        finally:
            if self._origin.is_here:
                call.cancel()

    def _headers(self, data: bytes, secret: str = "") -> Headers:
        return (*self._bearer(secret), (methods.SIZE_HEADER, str(len(data))))

    def _bearer(self, secret: str = "") -> Headers:
        secret = secret or self.secret
        return (("authorization", f"Bearer {secret}"),) if secret else ()

    def _open(self) -> grpc.Channel:
        if self._closed:
            raise Closed(f"the connection to {self._who} is closed")
        self._check_process()
        if (channel := self._channel) is None:
            prove_grpc_works(self._probe)
            channel = self._channel = self._dial()
        return channel

    def _dial(self) -> grpc.Channel:
        # With no scheme, gRPC would take a host named `unix` or `ipv4` for one.
        with GRPC:
            return grpc.secure_channel(f"dns:///{self._address}", self._credentials, _OPTIONS)

    def _probe(self, seconds: float) -> bool:
        """Any answer will do, and so will any failure but silence."""
        with self._dial() as channel:
            try:
                _ask_health(channel, seconds)
            except grpc.RpcError as error:
                return error.code() != grpc.StatusCode.DEADLINE_EXCEEDED
        return True

    def _parse(self, reply: type[M], data: bytes) -> M:
        try:
            # Another member's answer. A program trusts its own peer.
            if reply.DESCRIPTOR.file == methods.PEER.file:
                check_parts(reply, data)
            return reply.FromString(data)
        except DecodeError:
            raise Malformed(f"the answer of {self._who} does not parse") from None

    def _tls_failure(self, otherwise: str) -> UnpinnedCertificate:
        """TLS does not say why it failed, but both certificates are known here."""
        from fednode.trust.expiry import expired

        for owner, pem in self._certificates.items():
            with suppress(Malformed):
                if ended := expired(owner, pem_to_der(pem), time.time_ns() // 1000):
                    return ExpiredCertificate(f"no connection to {self._who}, since {ended}")
        return UnpinnedCertificate(f"{self._who} {otherwise}")

    def _translate(self, error: Any, channel: grpc.Channel) -> FednodeError:
        if self._closed or isinstance(error, ValueError):
            return Closed(f"the connection to {self._who} is closed")
        trailers = dict(error.trailing_metadata() or ())
        if methods.CODE_TRAILER in trailers:
            translated = error_class(trailers[methods.CODE_TRAILER])(
                trailers.get(methods.MESSAGE_TRAILER, b"").decode(errors="replace"),
                remedy=trailers.get(methods.REMEDY_TRAILER, b"").decode(errors="replace") or None,
            )
            translated.cause = trailers.get(methods.CAUSE_TRAILER, "")
            translated.item = _count_in(trailers.get(methods.ITEM_TRAILER, ""))
            translated.item_lead = _count_in(trailers.get(methods.ITEM_LEAD_TRAILER, ""))
            return translated
        status, details = error.code(), error.details() or ""
        if status == grpc.StatusCode.RESOURCE_EXHAUSTED:
            too_large = "larger than" in details
            return (LimitExceeded if too_large else Overloaded)(f"{self._who}: {details}")
        if status == grpc.StatusCode.UNIMPLEMENTED:
            return NewerFormat(
                f"{self._who} does not serve this call",
                remedy="Check that the address is the right port, and that the peer is up to date.",
            )
        if status == grpc.StatusCode.DEADLINE_EXCEEDED:
            return NoAnswer(f"{self._who} did not answer in time")
        if status == grpc.StatusCode.CANCELLED:
            return CutOff(f"{self._who} ended the call before its answer was complete")
        # A failed channel waits before it dials again. A new one dials at once.
        if self._channel is channel:
            self._channel = None
        if any(fault in details.lower() for fault in _TLS_FAULTS):
            return self._tls_failure(
                "does not have the pinned certificate, or does not accept ours"
            )
        return NoAnswer(f"{self._who} cannot be reached: {details.rpartition('last error: ')[2]}")


def _ask_health(channel: grpc.Channel, seconds: float) -> bytes:
    send: Any = channel.unary_unary(f"/{methods.HEALTH}/Check")
    with GRPC:
        return bytes(send(b"", seconds))


def _hung_up_after_handshake(error: Any) -> bool:
    """All that TLS 1.3 shows of a refused client certificate. The request was never sent."""
    details = (error.details() or "").lower()
    return (
        details.startswith("failed to connect")
        and "handshake " not in details
        and any(sign in details for sign in _HANG_UPS)
    )


def _count_in(trailer: str) -> int:
    return int(trailer) if trailer.isdecimal() and len(trailer) < 10 else 0
