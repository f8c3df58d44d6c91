"""fednode.toml: the settings that are one peer's own business.

`Config` is the whole file, and each class above it is one table. Making any of them checks it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import combinations
from typing import Any
from urllib.parse import urlsplit

import msgspec

from fednode.errors import BadFile, FednodeError, InvalidInput
from fednode.files import StrPath
from fednode.graph.hashing import algorithm_named
from fednode.graph.names import check_partition
from fednode.peer.config_template import TEMPLATE, WEB_OFF, WEB_TABLE
from fednode.peer.config_variables import Setting, overrides
from fednode.peer.https.oidc_config import OidcConfig
from fednode.peer.webhook_config import WebhooksConfig
from fednode.store.blobs.locations import check_location
from fednode.tlog.keys import ED25519, VerifierKey
from fednode.toml_files import read_toml
from fednode.trust.addresses import Address, is_host, is_loopback

OTLP_KEY = "keys/otlp.key"
OTLP_CERTIFICATE = "otlp.crt"
WEB_KEY = "keys/web.key"
WEB_CERTIFICATE = "keys/web.crt"
# Every certificate that a peer makes for its hosts names these too.
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
MAX_SECONDS = 86_400.0

_MOST_AT_ONCE = 100_000
_LEAST_REQUEST_BYTES = 2**20
_LEAST_THRESHOLD = 1024
_LONGEST_HOLD = 86_400
_DURATIONS = (
    "anchor_every",
    "gossip_every",
    "parent_deadline",
    "claim_within",
    "evaluator_deadline",
    "takeover_after",
)
_CHOICES = {"log_format": ("text", "json"), "log_level": ("debug", "info", "warning", "error")}
# Valid settings, beside which one variable is tried alone.
_NEUTRAL = {"prefix": "a.example", "listen": "a.invalid:1", "api": "b.invalid:2"}
# Only these can be valid alone and yet clash.
_MAY_CLASH = ("FEDNODE_LISTEN", "FEDNODE_API", "FEDNODE_WEB_LISTEN")
_WEB_URL = re.compile(r"https://([^/]+?)(:[0-9]+)?/?")
_STORE_URL = re.compile(r"[a-z][a-z0-9+.-]*://[ -~]*")


def _check_hosts(key: str, hosts: tuple[str, ...]) -> None:
    for host in hosts:
        if not is_host(host):
            raise InvalidInput(f"{key}: {host!r:.100} is not a host name or an IP address")


class StorageConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Where bodies lie when they are not in the database."""

    objects: str = ""
    object_threshold: int = 256 * 1024
    cold: str = ""

    def __post_init__(self) -> None:
        for key in ("objects", "cold"):
            if location := getattr(self, key):
                _check(f"storage.{key}", _check_writable, location)
        if self.object_threshold < _LEAST_THRESHOLD:
            raise InvalidInput(f"storage.object_threshold is at least {_LEAST_THRESHOLD:,} bytes")


class PublishConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Where checkpoints and tiles go."""

    to: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for location in self.to:
            _check("publish.to", _check_writable, location)


class TimestampsConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The RFC 3161 authority that dates each anchor."""

    authority: str = ""

    def __post_init__(self) -> None:
        if self.authority and not _is_http_url(self.authority):
            # The value is not quoted, since it may hold a password.
            raise InvalidInput(
                "timestamps.authority is not an http or https URL",
                remedy="Give the address of an RFC 3161 authority, or leave it out.",
            )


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
    """The outside logs that this peer witnesses over HTTP."""

    listen: str = ""
    logs: tuple[GuestLog, ...] = ()

    def __post_init__(self) -> None:
        if self.listen:
            _check("witness.listen", Address.parse, self.listen)

    def keys_by_origin(self) -> dict[str, list[VerifierKey]]:
        keys: dict[str, list[VerifierKey]] = {}
        for log in self.logs:
            keys.setdefault(log.origin, []).append(VerifierKey.parse(log.vkey))
        return keys


class OtlpConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Receiving OpenTelemetry spans."""

    listen: str = ""
    hosts: tuple[str, ...] = ()
    hold_seconds: float = 600.0
    hold_spans: int = 50_000
    hold_bytes: int = 256 * 2**20

    def __post_init__(self) -> None:
        if self.listen:
            _check("otlp.listen", Address.parse, self.listen)
        _check_hosts("otlp.hosts", self.hosts)
        if not 0 < self.hold_seconds <= _LONGEST_HOLD:
            raise InvalidInput(f"otlp.hold_seconds must be above 0 and at most {_LONGEST_HOLD:,}")
        if min(self.hold_spans, self.hold_bytes) < 0:
            raise InvalidInput("otlp.hold_spans and otlp.hold_bytes cannot be negative")


class WebConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The HTTPS port, which serves the JSON API."""

    listen: str = ""
    url: str = ""
    hosts: tuple[str, ...] = ()
    certificate: str = ""
    key: str = ""

    def __post_init__(self) -> None:
        if self.listen:
            _check("web.listen", Address.parse, self.listen)
        if self.url:
            _address_in(self.url)
        _check_hosts("web.hosts", self.hosts)
        if not (self.certificate + self.key).isprintable():
            raise InvalidInput("web.certificate and web.key must be paths")

    @property
    def has_own_certificate(self) -> bool:
        return bool(self.certificate or self.key)

    @property
    def local_url(self) -> str:
        """On this machine. Empty if the certificate may not name that host."""
        address = Address.parse(self.listen).for_this_machine
        is_named = address.host in (*LOOPBACK_HOSTS, *self.hosts)
        return f"https://{address}" if is_named and not self.has_own_certificate else ""


class MetricsConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Where Prometheus metrics are served."""

    listen: str = ""

    def __post_init__(self) -> None:
        if self.listen:
            _check("metrics.listen", Address.parse, self.listen)


class OverloadConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How much the API port and the web port take on at once."""

    connections: int = 4096
    calls: int = 1024
    request_bytes: int = 256 * 2**20

    def __post_init__(self) -> None:
        for name, count in ("connections", self.connections), ("calls", self.calls):
            if not 1 <= count <= _MOST_AT_ONCE:
                raise InvalidInput(f"overload.{name} must be from 1 to {_MOST_AT_ONCE:,}")
        if self.request_bytes < _LEAST_REQUEST_BYTES:
            raise InvalidInput(f"overload.request_bytes is at least {_LEAST_REQUEST_BYTES:,}")


class ReplicaConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """With a name, the directory is one replica of its partition."""

    name: str = ""
    engine: str = ""
    program: str = "cometbft"

    def __post_init__(self) -> None:
        if self.name or self.engine:
            _check("replica.engine", Address.parse, self.engine)
        for key in ("name", "program"):
            if not getattr(self, key).isprintable():
                raise InvalidInput(f"replica.{key} is not printable")


class Config(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    prefix: str
    hash: str = "sha256"
    listen: str
    api: str
    store: str = ""
    takeover_after: float = 10.0
    anchor_every: float = 10.0
    gossip_every: float = 1.0
    parent_deadline: float = 5.0
    claim_within: float = 60.0
    evaluator: str = ""
    evaluator_deadline: float = 5.0
    log_format: str = "text"
    log_level: str = "info"
    web: WebConfig = WebConfig()
    oidc: OidcConfig = OidcConfig()
    storage: StorageConfig = StorageConfig()
    publish: PublishConfig = PublishConfig()
    timestamps: TimestampsConfig = TimestampsConfig()
    witness: WitnessConfig = WitnessConfig()
    otlp: OtlpConfig = OtlpConfig()
    metrics: MetricsConfig = MetricsConfig()
    overload: OverloadConfig = OverloadConfig()
    webhooks: WebhooksConfig = WebhooksConfig()
    replica: ReplicaConfig = ReplicaConfig()

    def __post_init__(self) -> None:
        checks = {
            "prefix": check_partition,
            "hash": algorithm_named,
            "listen": Address.parse,
            "api": Address.parse,
            "store": _check_store,
            "evaluator": _check_evaluator,
        }
        for key, check in checks.items():
            _check(key, check, getattr(self, key))
        self.webhooks.check_lineages(self.prefix)
        for key in _DURATIONS:
            if not 0 < getattr(self, key) <= MAX_SECONDS:
                raise InvalidInput(f"{key} must be above 0 and at most {MAX_SECONDS:,.0f} seconds")
        for key, choices in _CHOICES.items():
            if getattr(self, key) not in choices:
                raise InvalidInput(f"{key} must be one of: {', '.join(choices)}")
        ports = {"listen": self.listen, "api": self.api, "web.listen": self.web.listen}
        for first, second in combinations(filter(ports.get, ports), 2):
            one, other = Address.parse(ports[first]), Address.parse(ports[second])
            if one.port == other.port and (one == other or one.is_wildcard or other.is_wildcard):
                raise InvalidInput(
                    f"{first} and {second} both use port {one.port}",
                    remedy="Give each its own port.",
                )

    def web_url(self, advertised: str) -> str:
        """What token files name. `advertised` is the API's address in the manifest."""
        if self.web.url:
            return self.web.url.removesuffix("/")
        host, port = address = Address.parse(self.web.listen)
        is_beside_api = host == Address.parse(self.api).host and not is_loopback(host)
        if address.is_wildcard or is_beside_api:
            host = Address.parse(advertised).host
        return f"https://{Address(host, port)}"

    def web_hosts(self, advertised: str) -> list[str]:
        """Not where it listens: a standby listens elsewhere, and shows the same certificate."""
        return [*LOOPBACK_HOSTS, *self.web.hosts, _address_in(self.web_url(advertised)).host]

    @classmethod
    def read(cls, path: StrPath, *, environment: bool = True) -> Config:
        """With `environment`, FEDNODE_* variables override the file."""
        document = read_toml(path, dict[str, Any])
        given = overrides(cls) if environment else {}
        for setting, value in given.values():
            _check_variable(setting, value)
            document = setting.put(document, value)
        addresses = [name for name in _MAY_CLASH if name in given]
        source = f"{path}, with {' and '.join(addresses)}" if addresses else path
        try:
            return msgspec.convert(document, cls)
        except InvalidInput as error:
            raise BadFile(f"{source}: {error}", remedy=error.remedy) from None
        except msgspec.ValidationError as error:
            raise BadFile(f"{path}: {error}", remedy="Correct that part of the file.") from None

    def to_toml(self) -> str:
        # Checked values are printable, and for those JSON and TOML spell a string alike.
        values = {
            key: json.dumps(value, ensure_ascii=False)
            for key, value in msgspec.structs.asdict(self).items()
            if not isinstance(value, msgspec.Struct)
        }
        web = "".join(
            f"{key} = {json.dumps(value, ensure_ascii=False)}\n"
            for key, value in msgspec.structs.asdict(self.web).items()
            if value
        )
        return TEMPLATE.format(**values, web=WEB_TABLE + web if web else WEB_OFF)


def _check(key: str, check: Callable[[str], object], value: str) -> None:
    try:
        check(value)
    except FednodeError as error:
        raise error.at(key) from None


def _address_in(url: str) -> Address:
    with suppress(InvalidInput):
        if parts := _WEB_URL.fullmatch(url):
            address = Address.parse(parts[1] + (parts[2] or ":443"))
            if not address.is_wildcard:
                return address
    # The value is not quoted, since it may hold a password.
    raise InvalidInput(
        "web.url is not https://HOST or https://HOST:PORT",
        remedy="Give the address at which agents reach web.listen, with no path.",
    )


def _check_writable(location: str) -> None:
    check_location(location, writing=True)


def _check_variable(setting: Setting, value: object) -> None:
    try:
        if setting.table == "webhooks":
            # A receiver's lineage would not lie under the neutral prefix.
            msgspec.convert({setting.key: value}, WebhooksConfig)
        else:
            msgspec.convert(setting.put(_NEUTRAL, value), Config)
    except (InvalidInput, msgspec.ValidationError, ValueError) as error:
        # A secret may have been put in the wrong variable, so a message that quotes is dropped.
        quotes = any(mark in str(error) for mark in "'\"")
        reason = f"this is not a valid {setting.name}" if quotes else error
        remedy = getattr(error, "remedy", InvalidInput.remedy)
        raise InvalidInput(
            f"{setting.variable}: {reason}",
            remedy="Correct that variable, or unset it."
            if remedy == InvalidInput.remedy
            else remedy,
        ) from None


def _is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return (
        has_address and parts.scheme in ("http", "https") and url.isprintable() and " " not in url
    )


def _check_store(url: str) -> None:
    if url and not _STORE_URL.fullmatch(url):
        # The value is not quoted, since it may hold a password.
        raise InvalidInput(
            "this is not a URL", remedy="Leave it empty for SQLite in the peer's directory."
        )
    authority, _, rest = url.partition("://")[2].partition("/")
    stray = authority.partition("?")[0].count("@") > 1 or "@" in rest.partition("?")[0]
    if url.startswith("postgres") and stray:
        # Part of the password would be taken for a host or a database, and named in errors.
        raise InvalidInput(
            "this URL has a stray @ or /", remedy="In a password, write @ as %40 and / as %2F."
        )


def _check_evaluator(path: str) -> None:
    if not path.isprintable():
        raise InvalidInput(
            f"{path!r:.200} is not a path",
            remedy="Name the file that `fednode evaluator serve` wrote, or leave it empty.",
        )
