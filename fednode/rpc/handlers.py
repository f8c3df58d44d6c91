"""Serving one call. It is authenticated before its request is read."""

from __future__ import annotations

import logging
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from fednode import errors
from fednode.errors import FednodeError, InvalidInput
from fednode.graph.density import check_parts
from fednode.rpc import chunks, exporters, methods
from fednode.rpc.load import RequestMemory
from fednode.v1.chunk_pb2 import CallRequest, CallResponse

_PROMPT_SECONDS = 0.1
_MOST_TRAILER_BYTES = 2500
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

Handler: TypeAlias = "grpc.RpcMethodHandler[bytes, bytes]"


@dataclass(frozen=True)
class Binding:
    """A service, the object whose methods serve it, and how to tell who is calling."""

    descriptor: ServiceDescriptor
    service: object
    identify: Callable[[grpc.ServicerContext], object]


# Is told of each answer: the method, the error's code or `ok`, and the seconds that it took.
Observer = Callable[[str, str, float], None]


def plain_and_chunked(
    binding: Binding, method: MethodDescriptor, memory: RequestMemory, observe: Observer
) -> tuple[Handler, Handler]:
    described = methods.describe(method)
    serve = getattr(binding.service, described.handler)
    shape = GetMessageClass(method.input_type)

    # The request is taken as a stream of one, so a stranger's large message is never read.
    def run(requests: Iterator[bytes], context: grpc.ServicerContext, held: ExitStack) -> Any:
        caller, asked = binding.identify(context), time.monotonic()
        request = _parse(shape, memory.read(requests, _stated_size(context), held))
        if time.monotonic() - asked > _PROMPT_SECONDS:
            # A call that is held open must not outlive its token.
            caller = binding.identify(context)
        return serve(caller, request)

    def unary(requests: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        with reporting(context, method.name, observe), ExitStack() as held:
            answer = bytes(run(requests, context, held).SerializeToString())
        if (
            len(answer) > chunks.CHUNK_BYTES
            and described.only_reads
            and methods.SMALL_ONLY in dict(context.invocation_metadata())
        ):
            context.set_trailing_metadata(((methods.SMALL_ONLY, "left out"),))
            return b""
        return answer

    def streaming(requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        with reporting(context, method.name, observe), ExitStack() as held:
            answers = run(requests, context, held)
            for page, answer in enumerate(answers if method.server_streaming else [answers]):
                if page:
                    binding.identify(context)
                yield answer.SerializeToString()

    def chunked(parts: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        for answer in streaming(_joined(parts, context), context):
            yield from chunks.cut(answer, CallResponse)

    plain: Handler = (
        grpc.stream_stream_rpc_method_handler(streaming)
        if method.server_streaming
        else grpc.stream_unary_rpc_method_handler(unary)
    )
    return plain, grpc.stream_stream_rpc_method_handler(chunked)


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


def _joined(parts: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
    stated = _stated_size(context)
    most = methods.MAX_MESSAGE_BYTES if stated is None else stated
    yield from chunks.join(parts, CallRequest, most)


def _parse(shape: type[Message], data: bytes | None) -> Message:
    try:
        check_parts(shape, data or b"")
        request = None if data is None else shape.FromString(data)
    except DecodeError:
        request = None
    if request is None:
        raise InvalidInput(f"the call holds no {shape.__name__}")
    return request


@contextmanager
def reporting(context: grpc.ServicerContext, method: str, observe: Observer) -> Iterator[None]:
    code, started = "cancelled", time.monotonic()
    try:
        yield
        code = "ok"
    except grpc.RpcError as cancelled:
        # gRPC keeps this error in a cycle, and its frames hold the chunks that had come.
        traceback.clear_frames(cancelled.__traceback__)
        raise
    except Exception as caught:
        if isinstance(caught, FednodeError):
            error = caught
        else:
            _log.exception("a call failed")
            error = FednodeError("the peer failed inside", remedy="Read the peer's log.")
        _drop_frames(caught)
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
        if exporters.must_retry(method, error):
            status = grpc.StatusCode.UNAVAILABLE
        context.abort(status, message[:500].decode(errors="ignore"))
    finally:
        seconds = time.monotonic() - started
        observe(method, code, seconds)
        # Only the code: an error's message is for the caller, and may quote what it sent.
        facts = {"method": method, "code": code, "seconds": round(seconds, 6)}
        _log.debug("%s: %s", method, code, extra={"facts": facts})


def _drop_frames(error: BaseException) -> None:
    """They hold the request, in a cycle that would keep it long after it has left the bound."""
    error.__traceback__ = error.__context__ = error.__cause__ = None
