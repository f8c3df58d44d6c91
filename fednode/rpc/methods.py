"""Finds a method from its request's type, by the services' own descriptors."""

from __future__ import annotations

import re
from typing import NamedTuple

from google.protobuf.descriptor import Descriptor, MethodDescriptor
from google.protobuf.descriptor_pb2 import MethodOptions
from google.protobuf.message import Message

from fednode.graph.header import MAX_HEADER_BYTES
from fednode.graph.proposal import MAX_REQUEST_BYTES
from fednode.v1 import api_pb2, chunk_pb2, evaluator_pb2, node_pb2, peer_pb2

API = api_pb2.DESCRIPTOR.services_by_name["ApiService"]
AUDIT = api_pb2.DESCRIPTOR.services_by_name["AuditService"]
PEER = peer_pb2.DESCRIPTOR.services_by_name["PeerService"]
EVALUATOR = evaluator_pb2.DESCRIPTOR.services_by_name["EvaluatorService"]
CHUNK = chunk_pb2.DESCRIPTOR.services_by_name["ChunkService"]
HEALTH = "grpc.health.v1.Health"
# An evaluator may be anyone's program, and an exporter of traces knows no chunks.
TAKE_CHUNKS = (API, AUDIT, PEER)
CHUNKED_PATH = f"/{CHUNK.full_name}/Call"

MAX_MESSAGE_BYTES = MAX_REQUEST_BYTES + MAX_HEADER_BYTES

# Lets a peer that has no room for a request refuse it unread.
SIZE_HEADER = "fednode-bytes"
METHOD_HEADER = "fednode-method"
# Asks that an answer of more than one chunk be left out, and the trailer of this name set instead.
SMALL_ONLY = "fednode-small-only"
# Why a health check says NOT_SERVING.
AILMENT_TRAILER = "fednode-ailment"
CODE_TRAILER = "fednode-code"
CAUSE_TRAILER = "fednode-cause"
MESSAGE_TRAILER = "fednode-message-bin"
REMEDY_TRAILER = "fednode-remedy-bin"


class Method(NamedTuple):
    path: str
    # The name of the function that serves it.
    handler: str
    takes_chunks: bool
    answers_with_fields: bool
    only_reads: bool


def describe(method: MethodDescriptor) -> Method:
    handler = re.sub(r"(?<!^)(?=[A-Z])", "_", method.name).lower()
    service = method.containing_service
    path = f"/{service.full_name}/{method.name}"
    only_reads = method.GetOptions().idempotency_level == MethodOptions.NO_SIDE_EFFECTS
    return Method(
        path, handler, service in TAKE_CHUNKS, _holds_fields(method.output_type), only_reads
    )


def _holds_fields(shape: Descriptor, within: tuple[Descriptor, ...] = ()) -> bool:
    return shape is node_pb2.Field.DESCRIPTOR or any(
        _holds_fields(inner, (*within, shape))
        for field in shape.fields
        if (inner := field.message_type) is not None and inner not in within
    )


_BY_REQUEST = {
    method.input_type.full_name: describe(method)
    for service in (API, AUDIT, PEER, EVALUATOR)
    for method in service.methods
}


def method_for(request: Message) -> Method:
    return _BY_REQUEST[request.DESCRIPTOR.full_name]
