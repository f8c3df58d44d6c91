"""The `[witness]` table of fednode.toml: the outside logs that this peer witnesses over HTTP."""

from __future__ import annotations

import msgspec

from fednode.errors import FednodeError, InvalidInput
from fednode.tlog.note import ED25519, VerifierKey
from fednode.trust.addresses import Address


class GuestLog(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    origin: str
    vkey: str

    def __post_init__(self) -> None:
        if not self.origin or not self.origin.isprintable():
            raise InvalidInput(
                f"witness.logs: {self.origin!r:.200} is not an origin",
                remedy="Give the first line of the log's checkpoints.",
            )
        remedy = (
            "Give the log's Ed25519 verifier key. A fednode peer's is log_key in identity.json."
        )
        try:
            key = VerifierKey.parse(self.vkey)
        except FednodeError as error:
            raise InvalidInput(f"witness.logs: {self.origin}: {error}", remedy=remedy) from None
        if key.type != ED25519:
            raise InvalidInput(
                f"witness.logs: {self.origin}: the key has type {key.type}, not {ED25519}",
                remedy=remedy,
            )


class WitnessConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    listen: str = ""
    logs: tuple[GuestLog, ...] = ()

    def __post_init__(self) -> None:
        if self.listen:
            try:
                Address.parse(self.listen)
            except FednodeError as error:
                raise error.at("witness.listen") from None

    def keys_by_origin(self) -> dict[str, list[VerifierKey]]:
        keys: dict[str, list[VerifierKey]] = {}
        for log in self.logs:
            keys.setdefault(log.origin, []).append(VerifierKey.parse(log.vkey))
        return keys


TEMPLATE = """
# Witness logs outside the federation, by the C2SP protocol over HTTP. Off without `listen`.
# Their owners need witness_key from identity.json. List an origin twice to give it two keys.
# [witness]
# listen = "127.0.0.1:7480"
# [[witness.logs]]
# origin = "shop.example/_log/1"
# vkey = "shop.example/_log/1+<id>+<key>"
"""
