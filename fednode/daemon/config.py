"""fednode.toml: the settings that are one peer's own business."""

from __future__ import annotations

import json
import re
from typing import Any

import msgspec

from fednode.daemon import (
    operations_config,
    otlp_config,
    publishing_config,
    storage_config,
    timestamping_config,
    witness_service_config,
)
from fednode.daemon.environment import Setting, overrides
from fednode.daemon.operations_config import MetricsConfig, OverloadConfig
from fednode.daemon.otlp_config import OtlpConfig
from fednode.daemon.publishing_config import PublishConfig
from fednode.daemon.storage_config import StorageConfig
from fednode.daemon.timestamping_config import TimestampsConfig
from fednode.daemon.witness_service_config import WitnessConfig
from fednode.errors import BadFile, FednodeError, InvalidInput
from fednode.files import StrPath, read_toml
from fednode.graph.hashing import algorithm_named
from fednode.graph.names import check_partition
from fednode.trust.addresses import Address

MAX_SECONDS = 86_400.0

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
_STORE_URL = re.compile(r"[a-z][a-z0-9+.-]*://[ -~]*")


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
    storage: StorageConfig = StorageConfig()
    publish: PublishConfig = PublishConfig()
    timestamps: TimestampsConfig = TimestampsConfig()
    witness: WitnessConfig = WitnessConfig()
    otlp: OtlpConfig = OtlpConfig()
    metrics: MetricsConfig = MetricsConfig()
    overload: OverloadConfig = OverloadConfig()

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
            try:
                check(getattr(self, key))
            except FednodeError as error:
                raise error.at(key) from None
        for key in _DURATIONS:
            if not 0 < getattr(self, key) <= MAX_SECONDS:
                raise InvalidInput(f"{key} must be above 0 and at most {MAX_SECONDS:,.0f} seconds")
        for key, choices in _CHOICES.items():
            if getattr(self, key) not in choices:
                raise InvalidInput(f"{key} must be one of: {', '.join(choices)}")
        listen, api = Address.parse(self.listen), Address.parse(self.api)
        if listen.port == api.port and (listen == api or listen.is_wildcard or api.is_wildcard):
            raise InvalidInput(
                f"listen and api both use port {api.port}", remedy="Give each its own port."
            )

    @classmethod
    def read(cls, path: StrPath, *, environment: bool = True) -> Config:
        """With `environment`, FEDNODE_* variables override the file."""
        document = read_toml(path, dict[str, Any])
        given = overrides(cls) if environment else {}
        for setting, value in given.values():
            _check_variable(setting, value)
            document = setting.put(document, value)
        # Only these two can be valid alone and yet clash.
        addresses = [name for name in ("FEDNODE_LISTEN", "FEDNODE_API") if name in given]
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
        tables = (
            storage_config,
            publishing_config,
            timestamping_config,
            witness_service_config,
            otlp_config,
            operations_config,
        )
        return _TEMPLATE.format(**values) + "".join(table.TEMPLATE for table in tables)


def _check_variable(setting: Setting, value: object) -> None:
    try:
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


_TEMPLATE = """\
# The settings of one fednode peer, read when it starts. FEDNODE_<KEY> variables override them.

# The lineages that this peer owns, and the hash of its refs. Neither can change.
prefix = {prefix}
hash = {hash}

# Where it listens for other peers (mutual TLS), and for agents and auditors (TLS and a token).
# Others dial the addresses in the manifest. To move, edit identity.json too, and draft the
# manifest's next version from it.
listen = {listen}
api = {api}

# The store's URL. Empty means SQLite, in this directory.
store = {store}

# With PostgreSQL: seconds of this peer's silence after which a standby may take over.
takeover_after = {takeover_after}

# Seconds between anchors, while the log grows.
anchor_every = {anchor_every}

# Seconds between rounds of gossip.
gossip_every = {gossip_every}

# Seconds that a commit waits for the owner of a foreign parent.
parent_deadline = {parent_deadline}

# Seconds after which a queued step that no worker has claimed is overdue.
claim_within = {claim_within}

# The credential that `fednode evaluator serve` wrote, as a path from this directory.
# Empty means that rules are evaluated in the peer's own process.
evaluator = {evaluator}

# Seconds that one rule waits for that evaluator, before the step is refused.
evaluator_deadline = {evaluator_deadline}

# The log of `fednode serve`: text or json, from the level debug, info, warning or error.
log_format = {log_format}
log_level = {log_level}
"""
