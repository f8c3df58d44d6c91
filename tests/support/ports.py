"""Loopback ports that stay free until a test binds them, however long that takes.

A port that the system picked and got back can go to anyone next. These lie outside those that it
picks from, and none is given out twice. A process claims a block by listening on its first port,
so workers and other checkouts keep apart.
"""

import socket
import threading
from contextlib import suppress
from pathlib import Path

_BLOCK = 100
_claims = []


def _picked_by_system():
    with suppress(FileNotFoundError):
        low, high = Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()
        return range(int(low), int(high) + 1)
    return range(49152, 65536)


def _ports():
    picked = _picked_by_system()
    # Last come those from which `fednode init` picks.
    for first in (*range(32_800, 65_500, _BLOCK), *range(2000, 32_700, _BLOCK)):
        if first in picked or first + _BLOCK in picked:
            continue
        with suppress(OSError):
            _claims.append(socket.create_server(("127.0.0.1", first)))
            yield from filter(_is_free, range(first + 1, first + _BLOCK))


def _is_free(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


_unused, _lock = _ports(), threading.Lock()


def free_port():
    with _lock:
        port = next(_unused, None)
    assert port, "no port is left outside the range that the system picks from"
    return port


def free_address():
    return f"127.0.0.1:{free_port()}"


def free_addresses(count):
    return [free_address() for _ in range(count)]
