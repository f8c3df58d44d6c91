"""What a port asks of a service that takes OpenTelemetry's exports."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message

from fednode.rpc.methods import Service


class ExportService(Service, ABC):
    descriptor: ClassVar[ServiceDescriptor]

    @abstractmethod
    def identify(self, secret: str) -> object:
        """Raises unless this token may export."""

    @abstractmethod
    def export(self, caller: Any, request: Message | dict[str, Any]) -> Message:
        """A dict is the request in OTLP's JSON, whose ids protobuf's own parser would misread."""
