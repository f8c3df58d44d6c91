"""Serving one call. It is authenticated before its request is read."""

from __future__ import annotations

import logging
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias, TypeVar

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from fednode import errors
from fednode.errors import FednodeError, InvalidInput
from fednode.graph.wire import check_parts
from fednode.rpc import chunks, methods
from fednode.rpc.lanes import EXPORT, Lane
from fednode.rpc.load import ServedCall
from fednode.v1.chunk_pb2 import CallRequest, CallResponse

M = TypeVar("M", bound=Message)

# The attribute by which gRPC runs a handler on threads of its own.
POOL = "experimental_thread_pool"
# A caller who was identified longer ago is identified again.
PROMPT_SECONDS = 0.1

# Sending takes a moment, however short the message.
_LEAST_CREDIT_BYTES = 32 * 1024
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
    service: methods.Service
    identify: Callable[[grpc.ServicerContext], object]


# Is told of each answer: the method, the error's code or `ok`, and the seconds that it took.
Observer = Callable[[str, str, float], None]


def plain_and_chunked(
    binding: Binding, method: MethodDescriptor, lane: Lane, observe: Observer
) -> tuple[Handler, Handler]:
    described = methods.describe(method)
    serve = partial(binding.service.dispatch, described)
    shape = GetMessageClass(method.input_type)

    def each(caller: object, request: Message) -> Iterator[Message]:
        if method.server_streaming:
            yield from serve(caller, request)
        else:
            yield serve(caller, request)

    # The request is taken as a stream of one, so a stranger's large message is never read.
    def answers(
        call: ServedCall, context: grpc.ServicerContext, requests: Iterator[bytes], held: ExitStack
    ) -> Iterator[bytes]:
        call.identify = partial(binding.identify, context)
        caller, asked = call.identify(), time.monotonic()
        held.enter_context(lane.serving(call))
        request = parse(shape, lane.requests.read(call, requests, _stated_size(context), held))
        with lane.computing(call, is_first=True):
            if time.monotonic() - asked > PROMPT_SECONDS:
                # A call that is held open must not outlive its token.
                caller = call.identify()
            pages = map(_serialised, each(caller, request))
            page = _counted(call, lane, next(pages, None))
        while page is not None:
            yield page
            lane.answers.leave(call)
            if not method.server_streaming:
                return
            with lane.computing(call, is_first=False):
                page = _counted(call, lane, next(pages, None))
            if page is not None:
                call.identify()

    def plain(
        call: ServedCall, context: grpc.ServicerContext, requests: Iterator[bytes], held: ExitStack
    ) -> Iterator[bytes]:
        for answer in answers(call, context, requests, held):
            is_left_out = (
                len(answer) > chunks.CHUNK_BYTES
                and described.only_reads
                and methods.SMALL_ONLY in dict(context.invocation_metadata())
            )
            if is_left_out:
                context.set_trailing_metadata(((methods.SMALL_ONLY, "left out"),))
            yield b"" if is_left_out else answer

    def chunked(
        call: ServedCall, context: grpc.ServicerContext, parts: Iterator[bytes], held: ExitStack
    ) -> Iterator[bytes]:
        for answer in answers(call, context, _joined(parts, context), held):
            yield from chunks.cut(answer, CallResponse)

    # A lone answer goes as a stream too. Sent with its status, it could no longer be taken back
    # from a client that does not read it.
    def handler(
        form: Callable[
            [ServedCall, grpc.ServicerContext, Iterator[bytes], ExitStack], Iterator[bytes]
        ],
    ) -> Handler:
        def stream(requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
            call = ServedCall(context)
            with reporting(context, method.name, observe, call), ExitStack() as held:
                held.callback(lane.answers.leave, call)
                yield from sending(call, form(call, context, call.receiving(requests), held))

        return on_pool(lane.workers, stream)

    return handler(plain), handler(chunked)


def on_pool(
    threads: ThreadPoolExecutor,
    serve: Callable[[Iterator[bytes], grpc.ServicerContext], Iterator[bytes]],
) -> Handler:
    vars(serve)[POOL] = threads
    return grpc.stream_stream_rpc_method_handler(serve)


def sending(call: ServedCall, messages: Iterable[bytes]) -> Iterator[bytes]:
    """gRPC asks for the next message only once the client has room for the last."""
    for message in messages:
        call.begin_wait()
        yield message
        call.end_wait(max(len(message), _LEAST_CREDIT_BYTES))
        call.check_wanted()


def _serialised(answer: Message) -> bytes:
    return answer.SerializeToString()


def _counted(call: ServedCall, lane: Lane, page: bytes | None) -> bytes | None:
    if page is not None:
        lane.answers.add(call, len(page))
    return page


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


def parse(shape: type[M], data: bytes | None) -> M:
    try:
        check_parts(shape, data or b"")
        request = None if data is None else shape.FromString(data)
    except DecodeError:
        request = None
    if request is None:
        raise InvalidInput(f"the call contains no {shape.__name__}")
    return request


@contextmanager
def reporting(
    context: grpc.ServicerContext, method: str, observe: Observer, call: ServedCall | None = None
) -> Iterator[None]:
    try:
        with observing(method, observe, call):
            yield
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
        drop_frames(caught)
        message = str(error).encode(errors="replace")[:_MOST_TRAILER_BYTES]
        context.set_trailing_metadata(
            (
                (methods.CODE_TRAILER, error.code),
                (methods.CAUSE_TRAILER, error.cause),
                (methods.ITEM_TRAILER, str(error.item)),
                (methods.ITEM_LEAD_TRAILER, str(error.item_lead)),
                (methods.MESSAGE_TRAILER, message),
                (methods.REMEDY_TRAILER, error.remedy.encode()[:_MOST_TRAILER_BYTES]),
            )
        )
        status = next(status for kind, status in _STATUSES if isinstance(error, kind))
        if method == EXPORT and not is_exporters_mistake(error):
            status = grpc.StatusCode.UNAVAILABLE
        context.abort(status, message[:500].decode(errors="ignore"))


@contextmanager
def observing(method: str, observe: Observer, call: ServedCall | None = None) -> Iterator[None]:
    code, started = "cancelled", time.monotonic()
    try:
        yield
        code = "ok"
    except grpc.RpcError:
        raise
    except Exception as error:
        code = error.code if isinstance(error, FednodeError) else FednodeError.code
        raise
    finally:
        note_answer(observe, method, code, time.monotonic() - started, call)


def note_answer(
    observe: Observer, method: str, code: str, seconds: float, call: ServedCall | None
) -> None:
    code = "stalled" if call is not None and call.was_ended else code
    observe(method, code, seconds)
    # Only the code: an error's message is for the caller, and may quote what it sent.
    facts = {"method": method, "code": code, "seconds": round(seconds, 6)}
    _log.debug("%s: %s", method, code, extra={"facts": facts})


def is_exporters_mistake(error: FednodeError) -> bool:
    """Whatever is not an OTLP exporter's own mistake may be mended before it gives up.

    Over gRPC it reads only the status, and drops its spans unless OTLP lists that one as retryable.
    INTERNAL and FAILED_PRECONDITION are not listed, and RESOURCE_EXHAUSTED is only with a
    RetryInfo. UNAVAILABLE always is.
    """
    return isinstance(error, InvalidInput | errors.Unauthenticated | errors.Forbidden)


def drop_frames(error: BaseException) -> None:
    """They hold the request, in a cycle that would keep it long after it has left the bound."""
    error.__traceback__ = error.__context__ = error.__cause__ = None
