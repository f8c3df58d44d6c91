"""The protocol's own clients, servers and conformance suite, with the proxy between them."""

import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anyio
import httpx
import pytest
from mcp import Client, StdioServerParameters
from mcp.types import ElicitResult

import fednode
from tests import test_docs
from tests.integrations.proxy.support import (
    HERE,
    PROXY,
    OverStdio,
    call,
    new_run,
    over_http,
    steps_in,
    text_of,
    waiting_in,
)
from tests.support.peers import BANK, eventually
from tests.support.ports import free_port

OFFICIAL = [sys.executable, str(HERE / "official_server.py")]
NODE = ["node", "--import", str(HERE / "node/prepare.js")]


@pytest.fixture(scope="module")
def programs():
    if not (folder := HERE / "node/node_modules/.bin").is_dir():
        pytest.skip("needs npm's MCP packages: bash .ci/install-npm-mcp")
    return folder


@contextmanager
def listening(command, port):
    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    environment = os.environ | {"PORT": str(port)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            eventually(is_up)
            yield f"http://127.0.0.1:{port}/mcp"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def official_url():
    port = free_port()
    with listening([*OFFICIAL, str(port)], port) as url:
        yield url


@pytest.fixture(scope="module")
def everything_url(programs):
    with listening(
        [*NODE, programs / "mcp-server-everything", "streamableHttp"], free_port()
    ) as url:
        yield url


@contextmanager
def proxied(transport, request, token, run, url_fixture, command):
    """A URL, or the command of a proxy."""
    options = ["--token", str(token), "--lineage", run]
    if transport == "stdio":
        yield [*PROXY, *options, "--", *map(str, command)]
    else:
        with over_http(request.getfixturevalue(url_fixture), *options) as url:
            yield [url]


def for_python(target):
    if len(target) == 1:
        return target[0]
    return StdioServerParameters(command=target[0], args=target[1:], env=dict(os.environ))


# The TypeScript client covers the older era over standard input and output.
@pytest.mark.parametrize(
    ("transport", "mode"), [("stdio", "2026-07-28"), ("http", "2026-07-28"), ("http", "legacy")]
)
def test_the_python_client_is_approved_once_and_asked_once(request, token, bank, transport, mode):
    run, progress = new_run(), []

    async def answer(_context, _params):
        return ElicitResult(action="accept", content={"sure": True})

    async def note(done, *_):
        progress.append(done)

    async def work(server):
        async with Client(server, mode=mode, elicitation_callback=answer) as client:
            paid = await client.call_tool("pay", {"amount": 5000}, progress_callback=note)
            assert paid.content[0].text == "paid 5000: True"
            assert (await client.call_tool("forbidden")).is_error
            assert (await client.read_resource("file:///notes")).contents[0].text == "noted"

    with (
        proxied(transport, request, token, run, "official_url", OFFICIAL) as target,
        ThreadPoolExecutor() as pool,
    ):
        pool.submit(lambda: bank.approve(waiting_in(bank, run), actor="cfo"))
        anyio.run(work, for_python(target))
        if transport == "http":
            elsewhere = {"headers": {"Fednode-Lineage": new_run()}, "trust_env": False}
            answer = httpx.post(*target, json=call("pay", amount=1), timeout=60, **elsewhere)
            assert "no header names another run" in text_of(answer.json())
    steps = steps_in(bank, run)
    assert [(one.name, one.outcome["status"]) for one in steps] == [
        ("pay", "ok"),
        ("resources/read", "ok"),
    ]
    assert progress == [1] and steps[0].fields["_mcp_definition"].startswith("sha256:")
    assert [one.sum for one in bank.totals("payments") if one.holder == run] == [1]


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_the_typescript_client_uses_everything(request, programs, token, bank, transport):
    run, command = new_run(), [programs / "mcp-server-everything"]
    with proxied(transport, request, token, run, "everything_url", command) as target:
        printed = subprocess.check_output(["node", HERE / "node/client.js", *target], timeout=120)
    got = {name: json.dumps(value) for name, value in json.loads(printed).items()}
    assert "is 3" in got["sum"] and "sampled" in got["sampled"] and "Ann" in got["elicited"]
    assert "Never." in got["refused"] and "tea" in got["task"] and got["progress"].startswith("[1")
    steps = steps_in(bank, run)
    assert [one.outcome["status"] for one in steps] == ["ok"] * 6
    (research,) = (one for one in steps if one.name == "simulate-research-query")
    recorded = bank.get(research.outcome["ref"]).fields["content"]
    assert recorded == json.loads(printed)["task"]["content"]


def test_the_conformance_suite_gives_the_same_results(programs, token, tmp_path):
    def results(url):
        command = [*NODE, programs / "conformance", "server", "--url", url, "--suite", "all"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        return dict(re.findall(r"^[✓✗] (\S+): (\d+ passed, \d+ failed)", done.stdout, re.MULTILINE))

    with (
        listening([*NODE, HERE / "node/conforming.js"], free_port()) as server,
        over_http(server, "--token", token, "--lineage", new_run()) as proxy,
        ThreadPoolExecutor() as pool,
    ):
        direct, through = pool.map(results, [server, proxy])
    assert len(direct) >= 32 and all(one.endswith(" 0 failed") for one in direct.values())
    assert through == direct


def test_the_how_to_lets_only_reviewed_tools_run(programs, tmp_path, monkeypatch):
    monkeypatch.setitem(
        test_docs.ENVIRONMENT, "PATH", f"{programs}:{test_docs.ENVIRONMENT['PATH']}"
    )
    page = test_docs.page("how-to/agents/mcp-proxy", "", "Allow only the tools that you reviewed")
    printed = test_docs.follow(page, tmp_path)
    answers = {one["id"]: one for one in map(json.loads, printed.splitlines())}
    assert text_of(answers[1]) == "Buy tea.\n" and "since it was reviewed" in text_of(answers[2])
    assert (tmp_path / "docs/todo.txt").read_text() == "Buy tea.\n"
    # Another server's tool of a reviewed name.
    with OverStdio(tmp_path / "log", "-C", tmp_path / "bank", "--server", "files") as other:
        assert "since it was reviewed" in text_of(other.ask(call("read_text_file")))
    with fednode.open(tmp_path / "bank") as peer:
        peer.disclose(f"{BANK}/mcp", out=tmp_path / "run.fedproof", reveal_all=True)
    report = fednode.verify(tmp_path / "run.fedproof", trust=tmp_path / "bank/federation.txt")
    assert report.verdict == "verified"
