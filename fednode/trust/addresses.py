"""The `host:port` addresses that a manifest and a peer's configuration hold."""

from __future__ import annotations

import ipaddress
import re
from typing import NamedTuple

from fednode.errors import InvalidInput

_LABEL = r"[A-Za-z0-9_][A-Za-z0-9_-]{0,62}"
# A last label of digits alone would be a mistyped IPv4 address.
_NAME = re.compile(rf"(?=.{{1,253}}\Z)(?:{_LABEL}\.)*(?![0-9]+\Z){_LABEL}")
_ADDRESS = re.compile(r"(?:\[([^\]]*:[^\]]*)\]|([^:\[\]]+)):([1-9][0-9]{0,4})")


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Address:
        match = _ADDRESS.fullmatch(text)
        if match is None or int(match[3]) > 65535 or not is_host(match[1] or match[2]):
            raise InvalidInput(
                f"{text!r:.100} is not an address",
                remedy="Give a host and a port from 1 to 65535, as in 127.0.0.1:7400, "
                "[::1]:7400 or peer.bank.example:7400.",
            )
        return cls(match[1] or match[2], int(match[3]))

    @property
    def is_wildcard(self) -> bool:
        """Listens on every interface, and so cannot be dialled."""
        number = _ip(self.host)
        return number is not None and number.is_unspecified

    @property
    def for_this_machine(self) -> Address:
        """Where a program beside the server dials it."""
        loopback = "::1" if ":" in self.host else "127.0.0.1"
        return self._replace(host=loopback) if self.is_wildcard else self

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_host(host: str) -> bool:
    return _ip(host) is not None or _NAME.fullmatch(host) is not None


def check_dialable(text: str) -> str:
    if Address.parse(text).is_wildcard:
        raise InvalidInput(
            f"{text} means every interface, so others cannot dial it",
            remedy="Give the host name or the IP address at which others reach this peer.",
        )
    return text


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        # A zone such as %eth0 means nothing on another machine.
        return None if "%" in host else ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    """A proxy would take such a host for itself, so it is reached with none."""
    number = _ip(host)
    number = getattr(number, "ipv4_mapped", None) or number
    name = host.lower().removesuffix(".")
    return number.is_loopback if number else name == "localhost" or name.endswith(".localhost")
