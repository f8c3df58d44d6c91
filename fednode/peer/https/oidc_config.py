"""The table [oidc] of fednode.toml: the identity provider, and whom it may sign in."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import urlsplit

import msgspec

from fednode.errors import FednodeError, InvalidInput
from fednode.graph.names import check_lineage, is_under
from fednode.partition.auth.caller import APPROVER, OPERATOR, READER, Caller
from fednode.text import choices
from fednode.trust.addresses import is_host, is_loopback

_SCOPES = (APPROVER, READER, OPERATOR)
_LONGEST_SESSION = 12 * 3600
_VISIBLE_ASCII = re.compile("[!-~]+")
_DISCOVERY = "/.well-known/openid-configuration"


class AllowEntry(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Gives its rights to whoever meets all of its conditions."""

    claim: str = ""
    value: str = ""
    email: str = ""
    email_domain: str = ""
    scope: str
    lineage: str = ""
    roles: tuple[str, ...] = ()


class OidcConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    issuer: str = ""
    client_id: str = ""
    client_secret_file: str = ""
    ca_file: str = ""
    request_scopes: tuple[str, ...] = ("profile", "email")
    session_seconds: int = 1800
    allow: tuple[AllowEntry, ...] = ()

    def __post_init__(self) -> None:
        if self.issuer and (
            not is_protected(self.issuer) or "?" in self.issuer or _DISCOVERY in self.issuer
        ):
            # The value is not quoted, since it may hold a password.
            raise InvalidInput(
                "oidc.issuer is not the https URL of an issuer",
                remedy=f"Give it without {_DISCOVERY} or a query. Only loopback may use http.",
            )
        for key in ("client_id", "client_secret_file", "ca_file"):
            if not getattr(self, key).isprintable():
                raise InvalidInput(f"oidc.{key} holds a character that cannot be printed")
        if not all(map(_VISIBLE_ASCII.fullmatch, self.request_scopes)):
            raise InvalidInput("oidc.request_scopes is a list of single words")
        if not 1 <= self.session_seconds <= _LONGEST_SESSION:
            raise InvalidInput(f"oidc.session_seconds must be from 1 to {_LONGEST_SESSION:,}")
        for number, entry in enumerate(self.allow, 1):
            try:
                _check_conditions(entry)
                _check_rights(entry, self.allow)
            except FednodeError as error:
                place = f"oidc.allow, entry {number}"
                raise InvalidInput(f"{place}: {error}", remedy=error.remedy) from None

    @property
    def discovery_url(self) -> str:
        return self.issuer.removesuffix("/") + _DISCOVERY


def is_protected(url: str) -> bool:
    """Whether nobody on the network could read or change what goes to it."""
    with suppress(ValueError):
        parts = urlsplit(url)
        host = parts.hostname or ""
        if _VISIBLE_ASCII.fullmatch(url) and is_host(host) and parts.port != 0:
            is_private = parts.scheme == "https" or (parts.scheme == "http" and is_loopback(host))
            return is_private and "@" not in parts.netloc and "#" not in url
    return False


def roles_throughout(lineage: str, entries: Iterable[AllowEntry]) -> tuple[str, ...]:
    """Those of the entries that cover all of the lineage. An empty one is the whole partition."""
    covering = (one for one in entries if not one.lineage or is_under(lineage, one.lineage))
    return tuple(sorted({role for entry in covering for role in entry.roles}))


def _check_conditions(entry: AllowEntry) -> None:
    if bool(entry.claim) != bool(entry.value):
        raise InvalidInput("claim and value go together", remedy="Give both, or neither.")
    if not (entry.claim or entry.email or entry.email_domain):
        raise InvalidInput(
            "it does not say who may sign in",
            remedy="Give claim and value, or email, or email_domain.",
        )
    if entry.claim == "email":
        raise InvalidInput(
            "anyone may claim an address",
            remedy="Use the key email, which matches only an address that is verified.",
        )
    if entry.email and not re.fullmatch(r"[^@\s*,]+@[^@\s*,]+", entry.email):
        raise InvalidInput("email is not one address", remedy="For a domain, use email_domain.")
    if entry.email_domain and not is_host(entry.email_domain):
        raise InvalidInput(
            "email_domain is not one domain", remedy="Give what follows the @, as in bank.example."
        )


def _check_rights(entry: AllowEntry, entries: Iterable[AllowEntry]) -> None:
    if entry.scope not in _SCOPES:
        raise InvalidInput(
            f"{entry.scope!r:.40} is not a person's scope", remedy=choices(entry.scope, _SCOPES)
        )
    if entry.lineage:
        check_lineage(entry.lineage)
    # One person may match every entry.
    roles = roles_throughout(entry.lineage, entries) if entry.scope == APPROVER else entry.roles
    Caller(entry.scope, roles=roles).check_roles()
