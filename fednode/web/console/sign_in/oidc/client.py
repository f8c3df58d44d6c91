"""The console's registration at a provider, read and checked when the peer starts."""

from __future__ import annotations

import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from fednode.errors import BadFile, FednodeError, InvalidInput
from fednode.files import CONFIG, read_text
from fednode.graph.names import is_under
from fednode.peer.config import Config
from fednode.peer.https.oidc_config import AllowEntry, OidcConfig

_SECRET_VARIABLE = "FEDNODE_OIDC_CLIENT_SECRET"
_MOST_SECRET_BYTES = 4096


@dataclass(frozen=True)
class OidcClient:
    settings: OidcConfig
    secret: str = field(repr=False)
    # None trusts the public authorities.
    tls: ssl.SSLContext | None = None

    @classmethod
    def read(cls, config: Config, folder: Path) -> OidcClient | None:
        """None if single sign-on is off."""
        if (settings := config.oidc) == OidcConfig():
            return None
        try:
            needed = {"oidc.issuer": settings.issuer, "oidc.client_id": settings.client_id}
            for key, value in (needed | {"web.listen": config.web.listen}).items():
                if not value:
                    raise InvalidInput(
                        f"single sign-on needs {key}", remedy="Give it, or remove all of [oidc]."
                    )
            allow = tuple(_within(config.prefix, entry) for entry in settings.allow)
            tls = _trusting(folder / settings.ca_file) if settings.ca_file else None
            return cls(replace(settings, allow=allow), _secret(settings, folder), tls)
        except FednodeError as error:
            raise BadFile(f"{folder / CONFIG}: [oidc]: {error}", remedy=error.remedy) from None


def _within(prefix: str, entry: AllowEntry) -> AllowEntry:
    if entry.lineage and not is_under(entry.lineage, prefix):
        raise InvalidInput(
            f"the lineage {entry.lineage} is not under {prefix}",
            remedy=f"Give it in full, as in {prefix}/payments.",
        )
    return replace(entry, lineage="") if entry.lineage == prefix else entry


def _secret(settings: OidcConfig, folder: Path) -> str:
    secret = os.environ.get(_SECRET_VARIABLE, "").strip()
    if not secret and settings.client_secret_file:
        try:
            secret = read_text(folder / settings.client_secret_file, _MOST_SECRET_BYTES).strip()
        except FednodeError:
            # The path is not quoted, since the secret itself may have been put there.
            raise BadFile(
                "client_secret_file names no file of UTF-8 text that the peer can read",
                remedy="Give the path, from the peer's directory, of a file with only the secret.",
            ) from None
    if not secret or not secret.isprintable():
        raise InvalidInput(
            "the client's secret is missing, or is not one line",
            remedy=f"Put it in the file that client_secret_file names, or in {_SECRET_VARIABLE}.",
        )
    return secret


def _trusting(path: Path) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=path)
    except OSError as error:
        raise BadFile(
            f"ca_file: cannot read certificates from {path}: {error.strerror}",
            remedy="Give the certificate of the provider's authority, as PEM.",
        ) from None
