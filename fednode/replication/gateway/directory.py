"""A gateway's directory: its settings, its own token and its TLS key."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

import msgspec

from fednode import ports
from fednode.errors import BadFile, InvalidInput, NotFound, NotWithReplicas
from fednode.file_writing import make_folder, write_file
from fednode.files import GATEWAY_CONFIG, StrPath, has_file
from fednode.peer.config import Config, OverloadConfig, WebConfig
from fednode.peer.directory import GITIGNORE, KEYS, PeerDirectory, advertised
from fednode.peer.https.web_access import WebAccess, web_access
from fednode.peer.keys import Seal, given_seal
from fednode.rpc.credentials import AccessToken, read_credential
from fednode.toml_files import read_toml
from fednode.trust.addresses import Address

OWN_TOKEN = "gateway.token"
# By the table of a peer's settings that asks for each.
NOT_SERVED = {
    "otlp": NotWithReplicas(
        "OTLP does not work with replicas, since one process would hold spans for all",
        remedy="Record the steps with the SDK or the JSON API, or export to an ordinary peer.",
    ),
    "webhooks": NotWithReplicas(
        "webhooks do not work with replicas, since one process would keep what has been sent",
        remedy="Ask the gateway for /v1/nodes?pending=waiting, or watch the console's inbox.",
    ),
    "oidc": NotWithReplicas(
        "OpenID sign-in does not work with replicas, since the gateway would vouch for people",
        remedy="Give each person a token, for `fednode console --token FILE`.",
    ),
}

# A peer's settings must name its two gRPC ports, of which a gateway opens neither.
_NO_PORTS: dict[str, Any] = {"listen": "unused.invalid:1", "api": "unused.invalid:2"}


class _Settings(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    log_format: str = "text"
    log_level: str = "info"
    web: WebConfig
    overload: OverloadConfig = OverloadConfig()


class GatewayDirectory(PeerDirectory):
    """It has only what a peer's web port needs, and keeps that as a peer does."""

    config_name = GATEWAY_CONFIG

    @classmethod
    def load(cls, path: StrPath) -> GatewayDirectory:
        folder = Path(path).absolute()
        if not has_file(folder, cls.config_name):
            raise NotFound(
                f"{path} is not a gateway's directory: it has no {cls.config_name}",
                remedy="Give -C a directory that `fednode gateway init` made.",
            )
        prefix = _token_of_replicas(folder / OWN_TOKEN).partition
        return cls(folder, _read_config(folder / cls.config_name, prefix))

    @classmethod
    def create(
        cls, path: StrPath, token: StrPath, listen: str | None, advertise: str | None
    ) -> GatewayDirectory:
        folder, own = Path(path).absolute(), _token_of_replicas(token)
        listen = str(Address.parse(listen or ports.free_addresses(1)[0]))
        web = {"listen": listen}
        if (public := advertised(listen, advertise)) != listen:
            web["url"] = f"https://{public}"
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InvalidInput(f"{folder} is not empty", remedy="Choose a new directory.")
        make_folder(folder / KEYS, 0o700)
        try:
            write_file(folder / GITIGNORE, b"*\n")
            write_file(folder / OWN_TOKEN, own.to_bytes(), private=True)
            lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in web.items())
            write_file(folder / cls.config_name, f"[web]\n{lines}".encode())
            made = cls.load(folder)
            made.web_access()
        except BaseException:
            for one in folder.iterdir():
                shutil.rmtree(one) if one.is_dir() else one.unlink()
            raise
        return made

    def token(self) -> AccessToken:
        return _token_of_replicas(self.path / OWN_TOKEN)

    def seal(self) -> Seal | None:
        """Its one key is always its first."""
        return given_seal()

    def web_access(self) -> WebAccess:
        """It makes the key and the certificate, if there are none."""
        return web_access(self, self.config.web.listen)

    def add(self, path: StrPath) -> WebAccess:
        """Leads a token file to this gateway, which keeps nothing of it."""
        token = _token_of_replicas(path)
        if token.partition != self.config.prefix:
            raise BadFile(
                f"{path} is for {token.partition}, and this gateway for {self.config.prefix}",
                remedy=f"Give -C a gateway of {token.partition}.",
            )
        access = self.web_access()
        changed = msgspec.structs.replace(token, **access._asdict())
        write_file(path, changed.to_bytes(), private=True)
        return access


def _token_of_replicas(path: StrPath) -> AccessToken:
    token = read_credential(path, AccessToken)
    if not token.replicas:
        raise BadFile(
            f"{path} is for a single peer, which needs no gateway",
            remedy=f"Use the web port of {token.partition}, or a token of a replicated partition.",
        )
    return token


def _read_config(path: Path, prefix: str) -> Config:
    document = read_toml(path, dict[str, Any])
    for table, error in NOT_SERVED.items():
        if table in document:
            raise error.at(f"{path}: [{table}]")
    try:
        settings = msgspec.convert(document, _Settings)
        if not settings.web.listen:
            raise InvalidInput("web.listen is not set", remedy="Set it to HOST:PORT.")
        if Address.parse(settings.web.listen).is_wildcard and not settings.web.url:
            raise InvalidInput(
                "web.listen means every interface, so clients cannot dial it",
                remedy="Set web.url to the https:// address at which they reach the gateway.",
            )
        return Config(prefix=prefix, **_NO_PORTS, **msgspec.structs.asdict(settings))
    except InvalidInput as error:
        raise BadFile(f"{path}: {error}", remedy=error.remedy) from None
    except msgspec.ValidationError as error:
        raise BadFile(f"{path}: {error}", remedy="Correct that part of the file.") from None
