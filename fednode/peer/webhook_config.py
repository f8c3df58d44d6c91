"""The table `[webhooks]` of fednode.toml. No error quotes a URL, which may hold a secret."""

from __future__ import annotations

import re
from urllib.parse import urlsplit

import msgspec

from fednode.errors import InvalidInput
from fednode.graph.names import check_lineage, is_under
from fednode.trust.addresses import is_host, is_loopback

WAITING, APPROVED, DENIED = "step.waiting", "step.approved", "step.denied"
FORKED, FROZEN = "log.forked", "peer.frozen"
QUORUM_LOST, QUORUM_REGAINED = "quorum.lost", "quorum.regained"
EVENTS = (WAITING, APPROVED, DENIED, FORKED, FROZEN, QUORUM_LOST, QUORUM_REGAINED)
STANDARD, SLACK, MATTERMOST = FORMATS = ("standard", "slack", "mattermost")

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*")
_LONGEST_QUORUM_WAIT = 86_400


class ReceiverConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    url: str = ""
    url_file: str = ""
    url_variable: str = ""
    secret_file: str = ""
    secret_variable: str = ""
    format: str = STANDARD
    events: tuple[str, ...] = EVENTS
    lineage: str = ""
    ca_file: str = ""

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise InvalidInput("webhooks.to: a name is 1 to 64 letters, digits, - and _")
        try:
            self._check()
        except InvalidInput as error:
            raise error.at(f"webhooks.to: {self.name}") from None

    def _check(self) -> None:
        if sum(map(bool, (self.url, self.url_file, self.url_variable))) != 1:
            raise InvalidInput("give exactly one of url, url_file and url_variable")
        if self.url:
            check_url(self.url)
        if self.secret_file and self.secret_variable:
            raise InvalidInput("give secret_file or secret_variable, and not both")
        for key in ("url_variable", "secret_variable"):
            if (name := getattr(self, key)) and not _VARIABLE.fullmatch(name):
                raise InvalidInput(f"{key} is the name of a variable, in capitals, not its value")
        for key in ("url_file", "secret_file", "ca_file"):
            path = getattr(self, key)
            if not path.isprintable() or "://" in path or path.startswith("whsec_"):
                raise InvalidInput(f"{key} is the path of a file, not what it holds")
        if self.format not in FORMATS:
            raise InvalidInput(f"format must be one of: {', '.join(FORMATS)}")
        if not self.events or not set(self.events) <= set(EVENTS):
            raise InvalidInput(f"events must list some of: {', '.join(EVENTS)}")
        if self.lineage:
            check_lineage(self.lineage)


class WebhooksConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Who is told of steps that wait, and of incidents."""

    to: tuple[ReceiverConfig, ...] = ()
    quorum_after: float = 30.0

    def __post_init__(self) -> None:
        if len({one.name.lower() for one in self.to}) < len(self.to):
            raise InvalidInput("webhooks.to: two receivers have the same name")
        if not 0 < self.quorum_after <= _LONGEST_QUORUM_WAIT:
            raise InvalidInput(
                f"webhooks.quorum_after must be above 0 and at most {_LONGEST_QUORUM_WAIT:,}"
            )

    def check_lineages(self, prefix: str) -> None:
        for one in self.to:
            if one.lineage and not is_under(one.lineage, prefix):
                raise InvalidInput(
                    f"webhooks.to: {one.name}: no run of this peer lies under {one.lineage}",
                    remedy=f"Give a lineage that starts with {prefix}/.",
                )


def check_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "") if parts.port != 0 else ""
    except ValueError:
        host = ""
    if not is_host(host) or not url.isprintable() or " " in url:
        raise InvalidInput("the URL is not valid", remedy="Give one URL, as https://HOST/PATH.")
    if parts.scheme != "https" and not (parts.scheme == "http" and is_loopback(host)):
        raise InvalidInput(
            "the URL must start with https://, unless its host is loopback",
            remedy="Use HTTPS. For a private certificate authority, set ca_file.",
        )
    return url
