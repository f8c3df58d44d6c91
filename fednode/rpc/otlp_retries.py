"""Which failures an OpenTelemetry exporter is told to retry.

It reads only the gRPC status, and drops its spans unless OTLP lists that one as retryable.
INTERNAL and FAILED_PRECONDITION are not listed, and RESOURCE_EXHAUSTED is only with a RetryInfo.
UNAVAILABLE always is.
"""

from __future__ import annotations

from fednode.errors import FednodeError, Forbidden, InvalidInput, Unauthenticated

_EXPORT = "Export"


def must_retry(method: str, error: FednodeError) -> bool:
    """Whatever is not the sender's own mistake may be mended before it gives up."""
    return method == _EXPORT and not isinstance(error, InvalidInput | Unauthenticated | Forbidden)
