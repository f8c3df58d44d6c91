"""The services' methods: found from a request's type, and called only as they are declared."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from functools import cache
from typing import Any, ClassVar, NamedTuple

from google.protobuf.descriptor import Descriptor, MethodDescriptor, ServiceDescriptor
from google.protobuf.descriptor_pb2 import MethodOptions
from google.protobuf.message import Message

from fednode.errors import Forbidden
from fednode.graph.header import MAX_HEADER_BYTES
from fednode.graph.proposal import MAX_REQUEST_BYTES
from fednode.rpc.declarations import DECLARED, UNDECLARED, CallScope, Declaration
from fednode.v1 import api_pb2, chunk_pb2, evaluator_pb2, node_pb2, peer_pb2

API = api_pb2.DESCRIPTOR.services_by_name["ApiService"]
AUDIT = api_pb2.DESCRIPTOR.services_by_name["AuditService"]
PEER = peer_pb2.DESCRIPTOR.services_by_name["PeerService"]
EVALUATOR = evaluator_pb2.DESCRIPTOR.services_by_name["EvaluatorService"]
CHUNK = chunk_pb2.DESCRIPTOR.services_by_name["ChunkService"]
STREAM = "fednode.v1.StreamService"
HEALTH = "grpc.health.v1.Health"
# An evaluator may be anyone's program, and an exporter of traces knows no chunks.
TAKE_CHUNKS = (API, AUDIT, PEER)
CHUNKED_PATH = f"/{CHUNK.full_name}/Call"
STREAM_PATH = f"/{STREAM}/Commit"

MAX_MESSAGE_BYTES = MAX_REQUEST_BYTES + MAX_HEADER_BYTES
# A message on a stream cannot state its size, and so cannot be refused unread.
MOST_STREAMED_BYTES = 64 * 1024

# Lets a peer that has no room for a request refuse it unread.
SIZE_HEADER = "fednode-bytes"
METHOD_HEADER = "fednode-method"
# Asks that an answer of more than one chunk be left out, and the trailer of this name set instead.
SMALL_ONLY = "fednode-small-only"
# Why a health check says NOT_SERVING.
AILMENT_TRAILER = "fednode-ailment"
CODE_TRAILER = "fednode-code"
CAUSE_TRAILER = "fednode-cause"
ITEM_TRAILER = "fednode-item"
ITEM_LEAD_TRAILER = "fednode-item-lead"
MESSAGE_TRAILER = "fednode-message-bin"
REMEDY_TRAILER = "fednode-remedy-bin"


class Method(NamedTuple):
    path: str
    # The name of the function that serves it.
    handler: str
    takes_chunks: bool
    answers_with_fields: bool
    only_reads: bool
    declared: Declaration

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class Service:
    """The handlers of one service. A served and an embedded peer both reach them by `dispatch`."""

    # What every caller has whom this service's port has identified.
    callers_have: ClassVar[CallScope]

    def dispatch(self, method: Method, caller: object, request: Message) -> Any:
        if method.declared.needs is None:
            raise Forbidden(
                f"{method.path} declares no scope, so nobody may call it",
                remedy="Declare it in fednode/rpc/declarations.py.",
            )
        self.check_scope(caller, method.declared.needs)
        return getattr(self, method.handler)(caller, request)

    def check_scope(self, caller: Any, needs: CallScope) -> None:
        if needs is not self.callers_have:
            raise Forbidden(f"this service has no caller with the scope {needs.name.lower()}")


class ExportService(Service, ABC):
    """Takes what OpenTelemetry's exporters send, over gRPC or HTTP."""

    descriptor: ClassVar[ServiceDescriptor]

    @abstractmethod
    def identify(self, secret: str) -> object:
        """Raises unless this token may export."""

    @abstractmethod
    def export(self, caller: Any, request: Message | dict[str, Any]) -> Message:
        """A dict is the request in OTLP's JSON, whose ids protobuf's own parser would misread."""


def describe(method: MethodDescriptor) -> Method:
    handler = re.sub(r"(?<!^)(?=[A-Z])", "_", method.name).lower()
    service = method.containing_service
    path = f"/{service.full_name}/{method.name}"
    only_reads = method.GetOptions().idempotency_level == MethodOptions.NO_SIDE_EFFECTS
    declared = DECLARED.get(service.full_name, {}).get(method.name, UNDECLARED)
    has_fields = _holds_fields(method.output_type)
    return Method(path, handler, service in TAKE_CHUNKS, has_fields, only_reads, declared)


def _holds_fields(shape: Descriptor, within: tuple[Descriptor, ...] = ()) -> bool:
    return shape is node_pb2.Field.DESCRIPTOR or any(
        _holds_fields(inner, (*within, shape))
        for field in shape.fields
        if (inner := field.message_type) is not None and inner not in within
    )


def method_for(request: Message) -> Method:
    return _method_taking(request.DESCRIPTOR)


@cache
def _method_taking(shape: Descriptor) -> Method:
    services = shape.file.services_by_name.values()
    return describe(next(m for one in services for m in one.methods if m.input_type is shape))
