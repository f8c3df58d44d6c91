"""The `[timestamps]` table of fednode.toml."""

from urllib.parse import urlsplit

import msgspec

from fednode.errors import InvalidInput


class TimestampsConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    authority: str = ""

    def __post_init__(self) -> None:
        if self.authority and not _is_http_url(self.authority):
            # The value is not quoted, since it may hold a password.
            raise InvalidInput(
                "timestamps.authority is not an http or https URL",
                remedy="Give the address of an RFC 3161 authority, or leave it out.",
            )


def _is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return (
        has_address and parts.scheme in ("http", "https") and url.isprintable() and " " not in url
    )


TEMPLATE = """
# An RFC 3161 authority that dates each new anchor. It is sent only a hash.
# This needs the extra fednode[timestamps].
# [timestamps]
# authority = "https://tsa.example/timestamp"
"""
