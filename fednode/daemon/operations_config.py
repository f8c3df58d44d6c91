"""The `[metrics]` and `[overload]` tables of fednode.toml."""

from __future__ import annotations

import msgspec

from fednode.errors import FednodeError, InvalidInput
from fednode.trust.addresses import Address

_MOST_AT_ONCE = 100_000
_LEAST_REQUEST_BYTES = 2**20


class MetricsConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    listen: str = ""

    def __post_init__(self) -> None:
        if self.listen:
            try:
                Address.parse(self.listen)
            except FednodeError as error:
                raise error.at("metrics.listen") from None


class OverloadConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    connections: int = 4096
    calls: int = 1024
    request_bytes: int = 256 * 2**20

    def __post_init__(self) -> None:
        for name, count in ("connections", self.connections), ("calls", self.calls):
            if not 1 <= count <= _MOST_AT_ONCE:
                raise InvalidInput(f"overload.{name} must be from 1 to {_MOST_AT_ONCE:,}")
        if self.request_bytes < _LEAST_REQUEST_BYTES:
            raise InvalidInput(f"overload.request_bytes is at least {_LEAST_REQUEST_BYTES:,}")


TEMPLATE = """
# Serve Prometheus metrics at /metrics, over plain HTTP with no token. Off without `listen`.
# [metrics]
# listen = "127.0.0.1:9464"

# What the API port holds at once, before it answers `overloaded`.
# [overload]
# connections = 4096
# calls = 1024
# request_bytes = 268435456
"""
