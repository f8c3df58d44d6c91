"""The proxy over HTTP, before a server that is scripted down to its events."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from fednode.errors import InvalidInput
from fednode.integrations.proxy.http.listener import Entrance
from fednode.trust.addresses import Address
from tests.integrations.proxy.scripted_server import Scripted
from tests.integrations.proxy.support import (
    MODERN,
    call,
    cancellation,
    new_run,
    outcome_of,
    over_http,
    request,
    steps_in,
    text_of,
    waiting_in,
)
from tests.support.peers import BANK


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if body.get("method") != "tools/list":
            self.server.received.append((body, self.headers))
        tool, answers = body.get("params", {}).get("name"), Scripted().answers_to(body)
        is_private = tool == "private" and "authorization" not in self.headers
        if is_private or self.headers["authorization"] == "Bearer expired":
            self.reply(401, "text/plain", "Sign in.", {"WWW-Authenticate": "Bearer"})
        elif tool == "moved":
            self.reply(307, "text/plain", "", {"Location": "/elsewhere"})
        elif tool == "silent":
            self.reply(200, "text/event-stream", ": nothing\n\n")
        elif tool in ("later", "slow"):
            self.server.kept = f"id: 2\r\ndata: {json.dumps(answers[0])}\r\n\r\n"
            self.reply(200, "text/event-stream", "id: 1\rretry: 5\rdata:\r\r")
            if tool == "slow":
                self.server.release.acquire(timeout=60)
                self.wfile.write(self.server.kept.encode())
        elif tool != "drop":
            self.reply(
                200 if answers else 202, "application/json", "".join(map(json.dumps, answers))
            )

    def do_GET(self):
        self.reply(
            200, "text/event-stream", "event: endpoint\ndata: /direct\n\n" + self.server.kept
        )

    def do_DELETE(self):
        self.reply(200, "text/plain", "")

    def reply(self, status, media, text, more=()):
        self.send_response(status)
        for header in {"Content-Type": media, "Set-Cookie": "user=ann", **dict(more)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as started:
        started.received, started.release = [], threading.Semaphore(0)
        started.url = f"http://127.0.0.1:{started.server_port}/rpc"
        threading.Thread(target=started.serve_forever, args=[0.05]).start()
        yield started
        started.shutdown()


@pytest.fixture(scope="module")
def url(server, token):
    with over_http(server.url, "--token", token, "--allow-host", "gate.example") as address:
        yield address


@pytest.fixture(scope="module")
def http():
    with httpx.Client(timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture
def run(http, server):
    server.received.clear()
    http.cookies.clear()
    http.headers = {"Fednode-Lineage": (lineage := new_run())}
    return lineage


def message_in(response):
    return json.loads(response.text.rpartition("data: ")[2])


def test_a_call_is_in_the_headers_run_or_else_the_tokens(url, http, run, server, bank):
    headers = {"Mcp-Method": "tools/call", "Mcp-Name": "=?base64?ZWNobw==?=", "X-Trace": "1"}
    headers |= {"Mcp-Param-Region": "eu", "Mcp-Param-Unjudged": "1"}
    assert text_of(http.post(url, json=call("echo", region="eu"), headers=headers).json()) == "done"
    assert outcome_of(bank, run).fields["structuredContent"] == {"region": "eu"}
    got = {name.lower() for name in server.received[0][1]}
    assert {"mcp-param-region", "x-trace"} <= got
    assert not {"mcp-param-unjudged", "fednode-lineage", "cookie"} & got

    http.headers = {}
    http.post(url, json=call("echo"))
    assert outcome_of(bank, f"{BANK}/agent/mcp").name == "echo"
    outside = http.post(url, json=call("echo"), headers={"Fednode-Lineage": f"{BANK}/other"})
    assert "error[forbidden]" in text_of(outside.json())


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "rebound.example"}, 403),
        ({"Origin": "http://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Mcp-Method": "ping"}, 400),
        ({"Mcp-Name": "forbidden"}, 400),
        ({"Mcp_Name": "forbidden"}, 400),
        ([("Mcp-Name", "echo"), ("Mcp-Name", "forbidden")], 400),
        ({"Mcp-Param-Region": "us"}, 400),
        ({"MCP-Protocol-Version": "2025-11-25"}, 400),
        ({"Fednode-Lineage": "not a run"}, 400),
    ],
    ids=str,
)
def test_a_request_with_wrong_headers_goes_nowhere(url, http, run, server, bank, headers, status):
    response = http.post(url, json=call("echo", MODERN, region="eu"), headers=headers)
    assert response.status_code == status and "error" in response.json()
    assert server.received == steps_in(bank, run) == []


def test_only_loopback_and_named_hosts_are_served(url, http, run):
    named = {"Host": "gate.example", "Origin": "http://localhost:3000"}
    assert http.post(url, json=request("ping"), headers=named).json()["result"] == {}
    with pytest.raises(InvalidInput, match="the proxy's token"):
        Entrance(Address("gate.example", 1), (), run, False).listen()


@pytest.mark.parametrize(("tool", "status"), [("drop", 502), ("moved", 502), ("silent", 200)])
def test_a_call_that_gets_no_answer_has_failed(url, http, run, bank, tool, status):
    response = http.post(url, json=call(tool))
    assert response.status_code == status and "location" not in response.headers
    assert "may have taken effect" in text_of(message_in(response))
    assert outcome_of(bank, run).record["status"] == "failed"


def test_a_client_can_sign_in_and_send_the_same_request_again(url, http, run, bank):
    http.headers["Mcp-Session-Id"], asked = "s", call("private")
    response = http.post(url, json=asked)
    assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    assert (
        text_of(http.post(url, json=asked, headers={"Authorization": "Bearer x"}).json()) == "done"
    )
    assert [one.outcome["status"] for one in steps_in(bank, run)] == ["failed", "ok"]


def test_a_demand_to_sign_in_for_the_list_reaches_the_client_before_any_step(url, http, run, bank):
    response = http.post(url, json=call("echo"), headers={"Authorization": "Bearer expired"})
    assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    assert steps_in(bank, run) == []


@pytest.mark.parametrize("session", [{"Mcp-Session-Id": "s"}, {}])
def test_a_result_on_a_resumed_stream_is_recorded_first(url, http, run, bank, session):
    http.headers.update(session)
    assert http.post(url, json=call("later")).text == "id: 1\nretry: 5\ndata: \n\n"
    assert steps_in(bank, run)[-1].outcome is None
    resumed = {"Last-Event-ID": "1"}
    assert "done" not in http.get(url, headers=resumed | {"Fednode-Lineage": new_run()}).text
    for _ in range(2):
        response = http.get(url, headers=resumed)
        assert text_of(message_in(response)) == "done" and "/direct" not in response.text
        assert outcome_of(bank, run).record["status"] == "ok"


def test_the_end_of_a_session_ends_its_calls(url, http, run, bank):
    http.headers["Mcp-Session-Id"] = "s"
    http.post(url, json=call("later"))
    http.delete(url)
    assert outcome_of(bank, run, wait=True).fields["error_type"] == "ClientGone"


def test_to_hang_up_cancels_a_call_only_in_the_newer_era(url, http, run, server, bank):
    with http.stream("POST", url, json=call("slow")) as response:
        next(response.iter_bytes())
    http.post(url, json=request("ping"))
    server.release.release()
    assert outcome_of(bank, run, wait=True).record["status"] == "ok"
    with http.stream("POST", url, json=call("slow", MODERN)) as response:
        next(response.iter_bytes())
    assert outcome_of(bank, run, wait=True).fields["error_type"] == "ClientGone"
    server.release.release()


def test_a_wait_for_approval_ends_with_it_or_with_a_cancellation(url, http, run, server, bank):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(http.post, url, json=(first := call("pay", amount=5000)))
        refusal = waiting_in(bank, run)
        http.post(url, json=cancellation(first))
        assert "cancelled" in text_of(waiting.result().json())
        waiting = pool.submit(http.post, url, json=call("pay", amount=5000))
        bank.approve(refusal, actor="cfo")
        assert text_of(waiting.result().json()) == "done"
    assert [body["method"] for body, _ in server.received].count("tools/call") == 1
