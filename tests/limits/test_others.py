"""Limits that other pages state: of baggage, key files and calls to an evaluator."""

import os
import socket
from pathlib import Path

import pytest

from fednode.file_writing import write_file
from fednode.integrations.carriers import to_baggage
from fednode.peer.evaluator.client import RemoteEvaluator
from fednode.peer.keys import PASSPHRASE, KeyFile
from fednode.rpc.credentials import EvaluatorCredential
from fednode.v1 import evaluator_pb2 as pb
from tests.limits.capped import MIB
from tests.support.peers import BANK

REF = f"{BANK}@sha256:{'0' * 64}"


def with_entries(count):
    to_baggage(REF, ",".join(f"k{number}=v" for number in range(count - 1)))


def with_bytes(size):
    to_baggage(REF, "k=".ljust(size - len(to_baggage(REF)) - 1, "v"))


@pytest.mark.parametrize(("add", "limit"), [(with_entries, 64), (with_bytes, 8192)])
def test_baggage(capped, add, limit):
    capped(add, limit, code=0)
    for size in limit + 1, limit * 100:
        assert "error[limit-exceeded]: baggage may have 64 entries and 8,192" in capped(add, size)


def unlock_with_cost(cost):
    text = f"fednode encrypted key v1\nscrypt {cost} {'0' * 32}\n{'A' * 80}\n"
    write_file("a.key", text.encode(), private=True)
    os.environ[PASSPHRASE] = "a passphrase"
    KeyFile.read("a.key").key()


def test_the_cost_of_a_key_file(capped):
    assert "error[bad-file]: a.key is damaged" in capped(unlock_with_cost, 21)
    assert "the passphrase does not open" in capped(unlock_with_cost, 17)


def ask_evaluator(size):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        credential = EvaluatorCredential(
            address=f"127.0.0.1:{silent.getsockname()[1]}",
            certificate=Path("bank/keys/tls.crt").read_text(),
            secret="a" * 43,
        )
        write_file("evaluator.token", credential.to_bytes(), private=True)
        request = pb.CompileRequest(source=bytes(size))
        RemoteEvaluator("evaluator.token", 1).call(request, pb.CompileResponse)


def test_a_call_to_an_evaluator(capped):
    printed = capped(ask_evaluator, 144 * MIB)
    assert "error[limit-exceeded]: a call carries at most 150,994,944 bytes" in printed
