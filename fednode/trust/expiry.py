"""When the manifest's TLS certificates end. TLS refuses one that has, although it is pinned."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import TYPE_CHECKING

from fednode.graph.times import SECOND

if TYPE_CHECKING:
    from fednode.trust.federation import Federation

# A new certificate needs a manifest that the other members sign, which takes time.
NOTICE = timedelta(days=30)


def certificate_ends(federation: Federation) -> dict[str, datetime]:
    """By partition. One that does not parse has no end, and fails in TLS with its own error."""
    ends = {server.name: _end_of(server.certificate) for server in federation.servers}
    return {name: end for name in sorted(ends) if (end := ends[name]) is not None}


def expiry_warnings(federation: Federation, now: int) -> list[str]:
    today = datetime.fromtimestamp(now / SECOND, UTC)
    ends = certificate_ends(federation).items()
    return [warning for prefix, end in ends if (warning := warning_of(prefix, end, today))]


def expired(owner: str, der: bytes, now: int) -> str:
    """Says so if it has."""
    end, today = _end_of(der), datetime.fromtimestamp(now / SECOND, UTC)
    return warning_of(owner, end, today) if end is not None and end < today else ""


def warning_of(owner: str, end: datetime, now: datetime) -> str:
    """Empty until the notice begins."""
    if end - now >= NOTICE:
        return ""
    return (
        f"the TLS certificate of {owner} {'expired' if end < now else 'expires'} at "
        f"{end:%Y-%m-%d %H:%M} UTC: its operator must rotate it"
    )


@lru_cache(maxsize=4096)
def _end_of(der: bytes) -> datetime | None:
    from cryptography import x509

    try:
        return x509.load_der_x509_certificate(der).not_valid_after_utc
    except (ValueError, x509.InvalidVersion):
        return None
