"""An object's state is all that it holds, from any module, except plumbing."""

import argparse
import array
import asyncio
import http.server
import logging
import os
import re
import socket
import sqlite3
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from google.protobuf.wrappers_pb2 import StringValue

import fednode
from fednode.graph.fields.object_state import state_of
from tests.support.governed import policy, refusal  # noqa: F401

httpx, requests, openai = map(pytest.importorskip, ("httpx", "requests", "openai"))


class Account:
    def __init__(self, held):
        self.held = held

    @fednode.governed
    def wire(self, amount):
        return "sent"


class Handle:
    __module__ = "corebank"

    def __init__(self, iban):
        self.iban = iban

    def send(self): ...


class Worker(threading.Thread):
    def __init__(self, iban):
        self.iban = iban


KEPT = {iban: Handle(iban) for iban in "AB"}


def row(value, column="iban"):
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    found = connection.execute(f"select ? {column}", (value,)).fetchone()
    connection.close()
    return found


def session(**held):
    made = requests.Session()
    for name, values in held.items():
        getattr(made, name).update(values)
    return made


HOLDERS = {
    "another module": Handle,
    "row": row,
    "column": lambda iban: row(1, iban),
    "method": lambda iban: Handle(iban).send,
    "namespace": lambda iban: argparse.Namespace(iban=iban),
    "subclass of plumbing": Worker,
    "weak reference": lambda iban: weakref.ref(KEPT[iban]),
    "weak proxy": lambda iban: weakref.proxy(KEPT[iban]),
    "array": lambda iban: array.array("b", iban.encode()),
    "pattern": re.compile,
    "protobuf": lambda iban: StringValue(value=iban),
    "httpx url": lambda iban: httpx.Client(base_url=f"http://127.0.0.1/{iban}", verify=False),
    "httpx header": lambda iban: httpx.Client(headers={"account": iban}, verify=False),
    "httpx cookie": lambda iban: httpx.Client(cookies={"account": iban}, verify=False),
    "requests header": lambda iban: session(headers={"account": iban}),
    "requests cookie": lambda iban: session(cookies={"account": iban}),
    "openai key": lambda iban: openai.OpenAI(api_key=iban, base_url="http://127.0.0.1"),
}


@pytest.mark.parametrize("how", HOLDERS)
def test_an_approval_admits_no_object_that_holds_another_account(bank, run, how):
    with run:
        bank.approve(refusal(Account(HOLDERS[how]("A")).wire, 5000), actor="ada")
        refusal(Account(HOLDERS[how]("B")).wire, 5000)
        assert Account(HOLDERS[how]("A")).wire(5000) == "sent"


class Answering(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", "12")
        self.send_header("Set-Cookie", f"balancer={os.urandom(8).hex()}")
        self.end_headers()
        self.wfile.write(b'{"data": []}')


def realistic(url):
    web = session(headers={"account": "A"})
    web.trust_env = False
    model = openai.OpenAI(
        api_key="key", base_url=url, http_client=openai.DefaultHttpxClient(trust_env=False)
    )
    clients = [httpx.Client(base_url=url, trust_env=False), web, model]
    return Account([*clients, logging.getLogger("bank"), ThreadPoolExecutor(), Path("ledger")])


def test_clients_are_the_same_once_used_and_in_a_new_process(bank, run):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Answering) as server, run:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        account = realistic(url := f"http://127.0.0.1:{server.server_port}")
        bank.approve(refusal(account.wire, 5000), actor="ada")
        client, web, model, _, pool, path = account.held
        client.get("/"), web.get(url), model.models.list(), pool.submit(str, path).result()
        server.shutdown()
        assert account.wire(5000) == "sent"
    program = f"import {__name__} as t; print(t.state_of(t.realistic({url!r})).unkeyed)"
    root = Path(__file__).parents[3]
    anew = subprocess.check_output([sys.executable, "-c", program], cwd=root, text=True)
    assert anew.strip() == state_of(account).unkeyed
    for one in (client, web, model):
        one.close()


def test_plumbing_counts_by_its_class(bank, run, tmp_path):
    def state(name):
        loop = asyncio.new_event_loop()
        with socket.socket() as one, (tmp_path / name).open("w") as file:
            held = [loop, one, file, threading.Thread(), threading.Event(), logging.getLogger(name)]
            found = state_of(Account([*held, bank, bank.run(f"{run.lineage}-{name}")]))
        loop.close()
        return found

    assert state("a") == state("b") is not None
