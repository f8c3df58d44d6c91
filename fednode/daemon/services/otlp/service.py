"""OTLP's trace and logs services, which gRPC and HTTP both call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces

from fednode.daemon.services.otlp.holding import Holding
from fednode.errors import InvalidInput, LimitExceeded
from fednode.graph import kinds
from fednode.integrations.otlp.spans import records_in, spans_in
from fednode.partition.auth.caller import Caller
from fednode.rpc.declarations import CallScope
from fednode.rpc.methods import ExportService

T = TypeVar("T")

# Of spans or of log records, in one request.
MAX_EXPORTED = 50_000

_MOST_REASONS = 5
_MOST_REASON_BYTES = 500


@dataclass
class _HoldingService(ExportService):
    callers_have = CallScope.ANY_TOKEN

    holding: Holding

    def identify(self, secret: str) -> Caller:
        caller = self.holding.partition.access.caller(secret)
        self.check_scope(caller, CallScope.WRITING_TOKEN)
        return caller

    def check_scope(self, caller: Caller, needs: CallScope) -> None:
        if needs is CallScope.WRITING_TOKEN:
            caller.check_kind(kinds.TOOL)
        else:
            super().check_scope(caller, needs)

    def _receive(
        self,
        caller: Caller,
        request: Message | dict[str, Any],
        key: str,
        read: Callable[[object], Iterator[T | InvalidInput]],
        take: Callable[[Sequence[T], str, str], list[str]],
    ) -> tuple[int, str]:
        """How many were rejected, and why. `key` is the request's one field."""
        given = request if isinstance(request, dict) else MessageToDict(request)
        if given and key not in given:
            # The protocol has unknown fields passed over, but allows a warning.
            return 0, f"nothing was read, since the request has no {key}"
        found = list(islice(read({key: given.get(key) or []}), MAX_EXPORTED + 1))
        if len(found) > MAX_EXPORTED:
            raise LimitExceeded(f"one request holds at most {MAX_EXPORTED:,} spans or log records")
        lineage = caller.lineage or f"{self.holding.partition.prefix}/otlp"
        sound = [one for one in found if not isinstance(one, InvalidInput)]
        rejected = [str(one) for one in found if isinstance(one, InvalidInput)]
        rejected += take(sound, lineage, caller.actor)
        told = (one.encode(errors="replace") for one in rejected[:_MOST_REASONS])
        reasons = b"; ".join(one[:_MOST_REASON_BYTES] for one in told)
        return len(rejected), reasons.decode(errors="ignore")


class TraceService(_HoldingService):
    descriptor = traces.DESCRIPTOR.services_by_name["TraceService"]

    def export(
        self, caller: Caller, request: Message | dict[str, Any]
    ) -> traces.ExportTraceServiceResponse:
        count, why = self._receive(caller, request, "resourceSpans", spans_in, self.holding.take)
        partial = traces.ExportTracePartialSuccess(rejected_spans=count, error_message=why)
        return traces.ExportTraceServiceResponse(partial_success=partial if why else None)


class LogsService(_HoldingService):
    descriptor = logs.DESCRIPTOR.services_by_name["LogsService"]

    def export(
        self, caller: Caller, request: Message | dict[str, Any]
    ) -> logs.ExportLogsServiceResponse:
        take = self.holding.take_records
        count, why = self._receive(caller, request, "resourceLogs", records_in, take)
        partial = logs.ExportLogsPartialSuccess(rejected_log_records=count, error_message=why)
        return logs.ExportLogsServiceResponse(partial_success=partial if why else None)


def services_by_signal(holding: Holding) -> dict[str, ExportService]:
    return {"traces": TraceService(holding), "logs": LogsService(holding)}
