"""OTLP's trace service. This is the one module that needs the extra."""

from __future__ import annotations

from dataclasses import dataclass

from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp

from fednode.daemon.services.otlp.holding import Holding
from fednode.errors import LimitExceeded
from fednode.graph import kinds
from fednode.integrations.otlp.importing import MAX_SPANS
from fednode.integrations.otlp.spans import Span, spans_in
from fednode.partition.auth.caller import Caller
from fednode.rpc.declarations import CallScope
from fednode.rpc.methods import Service

DESCRIPTOR = otlp.DESCRIPTOR.services_by_name["TraceService"]

_MOST_REASONS = 5


@dataclass
class TraceService(Service):
    callers_have = CallScope.ANY_TOKEN

    holding: Holding

    def check_scope(self, caller: Caller, needs: CallScope) -> None:
        if needs is CallScope.WRITING_TOKEN:
            caller.check_kind(kinds.TOOL)
        else:
            super().check_scope(caller, needs)

    def export(
        self, caller: Caller, request: otlp.ExportTraceServiceRequest
    ) -> otlp.ExportTraceServiceResponse:
        scopes = (scope for resource in request.resource_spans for scope in resource.scope_spans)
        if sum(len(scope.spans) for scope in scopes) > MAX_SPANS:
            raise LimitExceeded(f"one request holds at most {MAX_SPANS:,} spans")
        lineage = caller.lineage or f"{self.holding.coordinator.partition.prefix}/otlp"
        read = list(spans_in({"resourceSpans": []} | MessageToDict(request)))
        rejected = [str(one) for one in read if not isinstance(one, Span)]
        spans = [one for one in read if isinstance(one, Span)]
        rejected += self.holding.take(spans, lineage, caller.actor)
        response = otlp.ExportTraceServiceResponse()
        if rejected:
            response.partial_success.rejected_spans = len(rejected)
            response.partial_success.error_message = "; ".join(rejected[:_MOST_REASONS])
        return response
