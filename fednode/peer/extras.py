"""The extras that a peer's settings call for."""

from __future__ import annotations

from importlib import import_module

from fednode.errors import MissingExtra
from fednode.files import CONFIG
from fednode.peer.directory import PeerDirectory


def require_extras(directory: PeerDirectory) -> None:
    """At the start, and not at the first large body or when a standby takes over."""
    config = directory.config
    needs = (
        ("storage", _any_in_s3(config.storage.objects, config.storage.cold), "s3", "obstore"),
        ("publish", _any_in_s3(*config.publish.to), "s3", "obstore"),
        ("timestamps", config.timestamps.authority, "timestamps", "pyhanko_certvalidator"),
        ("otlp", config.otlp.listen, "otlp", "opentelemetry.proto"),
        ("witness", config.witness.listen, "witness", "hypercorn"),
        ("witness", config.witness.listen, "witness", "starlette"),
    )
    for table, is_needed, extra, module in needs:
        if not is_needed:
            continue
        try:
            import_module(module)
        except ImportError:
            raise MissingExtra(
                f"{directory.path / CONFIG}: [{table}] needs the extra fednode[{extra}], "
                "which is not installed",
                remedy=f"In a clone of fednode, run: pip install '.[{extra}]'",
            ) from None


def _any_in_s3(*locations: str) -> bool:
    return any(location.startswith("s3://") for location in locations)
