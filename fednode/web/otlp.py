"""OTLP over HTTP: from an exporter's request to the answer that the protocol prescribes."""

from __future__ import annotations

import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fednode.errors import FednodeError, InvalidInput, LimitExceeded, Overloaded
from fednode.graph.limits.json_values import count_values
from fednode.graph.wire import MAX_OTLP_MESSAGES
from fednode.integrations.otlp.spans import OTLP_JSON
from fednode.rpc.handlers import is_exporters_mistake, note_answer, parse
from fednode.rpc.lanes import EXPORT
from fednode.rpc.methods import ExportService
from fednode.rpc.server import bearer_in
from fednode.sdk.peer import Peer
from fednode.web.authenticated import AuthenticatedRequest
from fednode.web.json_api.failures import status_for
from fednode.web.lane_endpoint import ServedApi
from fednode.web.request_body import LATE_BODY

# What the protocol recommends, and the most that its exporters put in a request.
MAX_EXPANDED_BYTES = 64 * 2**20
# An attribute is two messages, and in JSON seven values and keys.
MAX_EXPORT_VALUES = 4 * MAX_OTLP_MESSAGES

_PROTOBUF, _JSON = "application/x-protobuf", "application/json"
# Exporters resend about five times within ten seconds. A shorter wait would use those up early.
_RETRY_AFTER = {"Retry-After": "2"}
_HEADERS_BY_STATUS: dict[int, dict[str, str]] = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.METHOD_NOT_ALLOWED: {"Allow": "POST"},
    HTTPStatus.TOO_MANY_REQUESTS: _RETRY_AFTER,
    HTTPStatus.SERVICE_UNAVAILABLE: _RETRY_AFTER,
}
# Python's exporter can be set to `deflate`.
_COMPRESSIONS = ("gzip", "deflate")
_MOST_STREAMS = 16


class OtlpOverHttp:
    def __init__(self, api: ServedApi, services: Mapping[str, ExportService]) -> None:
        self._api, self._services = api, services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, signal = Request(scope, receive), scope["path"].removeprefix("/v1/")
        export = _ExportRequest(request)
        service = self._services.get(signal)
        if service is None:
            advice = f"Set OTEL_{signal.upper()}_EXPORTER=none."
            refusal = export.status(HTTPStatus.NOT_FOUND, f"fednode takes no {signal}. {advice}")
        elif (found := export.refusal_by_headers()) is not None:
            refusal = found
        else:
            await self._take(service, export, request, send)
            return
        await refusal(scope, receive, send)

    async def _take(
        self, service: ExportService, export: _ExportRequest, request: Request, send: Send
    ) -> None:
        began = time.monotonic()

        def identify() -> object:
            return service.identify(bearer_in(request.headers.items()))

        def work(_: Peer, body: bytes) -> Response:
            shape = GetMessageClass(service.descriptor.methods_by_name[EXPORT].input_type)
            given = export.read(body, shape)
            # Again, since a request that is held open must not outlive its token.
            answer = service.export(identify(), given)
            note_answer(self._api.observe, EXPORT, "ok", time.monotonic() - began, None)
            return export.answer(HTTPStatus.OK, answer)

        served = AuthenticatedRequest(self._api, request, EXPORT, export.failure)
        await served.serve(identify, work, send)


class _ExportRequest:
    """The form that a request's headers state, in which it is also answered."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        self._encoding = ",".join(request.headers.getlist("content-encoding")).strip().lower()

    def refusal_by_headers(self) -> Response | None:
        unsupported = HTTPStatus.UNSUPPORTED_MEDIA_TYPE
        if self._request.scope["scheme"] != "https":
            return self.status(HTTPStatus.BAD_REQUEST, "OTLP is taken only over https://")
        if self._request.method != "POST":
            return self.status(HTTPStatus.METHOD_NOT_ALLOWED, "this path takes only POST")
        if self._type not in (_PROTOBUF, _JSON):
            return self.status(unsupported, f"Content-Type must be {_PROTOBUF} or {_JSON}")
        if self._encoding not in ("", "identity", *_COMPRESSIONS):
            return self.status(unsupported, "Content-Encoding must be gzip or deflate, if any")
        return None

    def read(self, body: bytes, shape: type[Message]) -> Message | dict[str, Any]:
        if self._encoding in _COMPRESSIONS:
            body = _expanded(body, self._encoding)
        return parse(shape, body) if self._type == _PROTOBUF else _json_object(body)

    def failure(self, error: FednodeError) -> Response:
        """An exporter drops its request unless the status is one of the few that it retries."""
        status: int = HTTPStatus.SERVICE_UNAVAILABLE
        if isinstance(error, Overloaded):
            status = HTTPStatus.TOO_MANY_REQUESTS
        elif is_exporters_mistake(error) and error.cause != LATE_BODY:
            status = status_for(error)
        return self.status(status, f"{error.code}: {error}")

    def status(self, status: int, message: str) -> Response:
        return self.answer(status, Status(message=message.encode(errors="replace")))

    def answer(self, status: int, message: Message) -> Response:
        headers = _HEADERS_BY_STATUS.get(status)
        if self._type == _PROTOBUF:
            return Response(message.SerializeToString(), status, headers, _PROTOBUF)
        return Response(MessageToJson(message, indent=None), status, headers, _JSON)


def _expanded(body: bytes, encoding: str) -> bytes:
    """A gzip body may be several streams, one after another."""
    whole = bytearray()
    for _ in range(_MOST_STREAMS):
        # It tells the two formats apart by their headers.
        stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
        with suppress(zlib.error):
            whole += stream.decompress(body, MAX_EXPANDED_BYTES + 1 - len(whole))
        if len(whole) > MAX_EXPANDED_BYTES:
            raise LimitExceeded(f"the body expands to more than {MAX_EXPANDED_BYTES:,} bytes")
        if not stream.eof:
            raise InvalidInput(f"the body is cut short, or is not {encoding}")
        if not (body := stream.unused_data):
            return bytes(whole)
    raise LimitExceeded(f"the body is more than {_MOST_STREAMS} {encoding} streams")


def _json_object(body: bytes) -> dict[str, Any]:
    if count_values(body, MAX_EXPORT_VALUES) > MAX_EXPORT_VALUES:
        raise LimitExceeded(f"one request holds at most {MAX_EXPORT_VALUES:,} JSON values and keys")
    try:
        # Only UTF-8, in which the values were counted.
        given = OTLP_JSON.decode(body.decode("utf-8-sig") or "{}")
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"the body is not JSON in UTF-8: {error}") from None
    if not isinstance(given, dict):
        raise InvalidInput("the body is not a JSON object")
    return given
