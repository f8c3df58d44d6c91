"""Loopback ports to store now and bind later.

The system gives each outgoing connection a port from one range, and no server can bind that port
meanwhile. These lie outside the range, and are random so that peers made apart seldom share one.
"""

from __future__ import annotations

import random
import socket
from contextlib import suppress
from itertools import islice
from pathlib import Path

from fednode.errors import PortBusy

_LOOPBACK = "127.0.0.1"
_LINUX_RANGE = Path("/proc/sys/net/ipv4/ip_local_port_range")
# Most well-known servers listen below the first. Other systems' ranges start above the last.
_USUAL = range(10_000, 32_768)
_UNPRIVILEGED = range(1024, 65_536)


def free_addresses(count: int) -> list[str]:
    """All different."""
    outgoing = _outgoing_ports()
    # A machine may have been set to use all of the usual ports, or every port.
    for among, avoided in ((_USUAL, outgoing), (_UNPRIVILEGED, outgoing), (_USUAL, range(0))):
        ports = [port for port in among if port not in avoided]
        random.Random().shuffle(ports)
        if len(free := list(islice(filter(_is_free, ports), count))) == count:
            return [f"{_LOOPBACK}:{port}" for port in free]
    raise PortBusy(f"no port on {_LOOPBACK} is free", remedy="Name the addresses to listen on.")


def _outgoing_ports() -> range:
    with suppress(OSError, ValueError):
        low, high = map(int, _LINUX_RANGE.read_text().split())
        return range(low, high + 1)
    return range(49_152, 65_536)


def _is_free(port: int) -> bool:
    with suppress(OSError), socket.socket() as probe:
        probe.bind((_LOOPBACK, port))
        return True
    return False
