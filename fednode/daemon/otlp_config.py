"""The `[otlp]` table of fednode.toml: receiving OpenTelemetry spans."""

from __future__ import annotations

import msgspec

from fednode.errors import FednodeError, InvalidInput
from fednode.trust.addresses import Address, is_host

OTLP_KEY = "keys/otlp.key"
OTLP_CERTIFICATE = "otlp.crt"

_LONGEST_HOLD = 86_400


class OtlpConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    listen: str = ""
    hosts: tuple[str, ...] = ()
    hold_seconds: float = 600.0
    hold_spans: int = 50_000
    hold_bytes: int = 256 * 2**20

    def __post_init__(self) -> None:
        if self.listen:
            try:
                Address.parse(self.listen)
            except FednodeError as error:
                raise error.at("otlp.listen") from None
        for host in self.hosts:
            if not is_host(host):
                raise InvalidInput(f"otlp.hosts: {host!r:.100} is not a host name or an IP address")
        if not 0 < self.hold_seconds <= _LONGEST_HOLD:
            raise InvalidInput(f"otlp.hold_seconds must be above 0 and at most {_LONGEST_HOLD:,}")
        if min(self.hold_spans, self.hold_bytes) < 0:
            raise InvalidInput("otlp.hold_spans and otlp.hold_bytes cannot be negative")


TEMPLATE = """
# Receive OpenTelemetry spans over gRPC, with TLS and an agent's token. Off without `listen`.
# Exporters trust otlp.crt, which `serve` writes here. This needs the extra fednode[otlp].
# [otlp]
# listen = "127.0.0.1:4317"
# hold_seconds = 600
"""
