"""The ports that `init`, the demo and an evaluator store for later."""

import runpy
import socket

import pytest

from fednode import ports
from fednode.trust.addresses import Address


@pytest.fixture
def picker(tmp_path):
    """The module afresh, since every other test is given its ports."""
    module = runpy.run_path(ports.__file__)["free_addresses"]

    def pick(count, outgoing, usual=ports._USUAL):
        (file := tmp_path / "range").write_text(outgoing)
        module.__globals__.update(_LINUX_RANGE=file, _USUAL=usual)
        return [Address.parse(one).port for one in module(count)]

    return pick


@pytest.mark.parametrize(
    ("outgoing", "allowed"),
    [
        ("32768\t60999\n", range(10_000, 32_768)),
        ("15000\t65000\n", range(10_000, 15_000)),
        ("2000\t65535\n", range(1024, 2000)),
        ("1024\t65535\n", range(10_000, 32_768)),
        ("", range(10_000, 32_768)),
    ],
)
def test_ports_are_random_and_not_those_of_outgoing_connections(picker, outgoing, allowed):
    first, second = picker(6, outgoing), picker(6, outgoing)
    assert len(set(first)) == 6
    assert first != second
    assert all(port in allowed for port in first + second)


def test_a_port_in_use_is_passed_over(picker):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert picker(1, "1 1", range(port, port + 1)) != [port]
