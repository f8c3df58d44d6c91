"""Overload, stalled clients and draining, at a served peer with small bounds."""

import socket
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest

import fednode
from fednode.peer.directory import init_directory
from tests.support.operations import scrape, served
from tests.support.peers import BANK, eventually
from tests.support.ports import free_address
from tests.support.stalls import NEVER_STALLED
from tests.support.web_callers import WebCaller, answer_on, step_body

RUN = f"{BANK}/run"
MIB = 2**20
CONNECTIONS, CALLS = 24, 8
SMALL_BOUNDS = """
from fednode.rpc import lanes, methods
lanes._ANSWER_BYTES, methods.MAX_MESSAGE_BYTES = 2**20, 16 * 2**20
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    bank, metrics = init_directory(tmp_path_factory.mktemp("bounds"), BANK).path, free_address()
    bounds = {"overload_connections": CONNECTIONS, "overload_calls": CALLS}
    with served(bank, SMALL_BOUNDS, metrics_listen=metrics, **bounds):
        yield SimpleNamespace(caller=WebCaller(bank / "owner.token"), metrics=metrics)
    assert "ERROR" not in (bank / "serve.log").read_text()


def is_closed(connection):
    """Reads all that has come."""
    connection.setblocking(False)
    try:
        while connection.recv(MIB):
            pass
    except ConnectionError:
        pass
    except OSError:
        return False
    return True


def test_chunks_are_refused_as_they_pass_the_limit(site):
    chunk = b"%x\r\n%s\r\n" % (MIB, bytes(MIB))
    with site.caller.begin(
        "POST", "/v1/steps", "Transfer-Encoding: chunked", body=chunk * 17
    ) as connection:
        assert answer_on(connection).error == (413, "limit-exceeded")


@pytest.mark.parametrize("stage", ["before the handshake", "idle", "in the headers"])
def test_connections_that_say_nothing_give_way(site, stage):
    with ExitStack() as stack:
        begin = site.caller.dial if stage == "before the handshake" else site.caller.connect
        silent = [stack.enter_context(begin()) for _ in range(CONNECTIONS)]
        for connection in silent * (stage == "in the headers"):
            connection.sendall(b"POST /v1/st")
        assert site.caller.step(RUN).status == 201
        eventually(lambda: any(map(is_closed, silent)))


def test_senders_that_stall_give_way(site):
    with ExitStack() as stack:
        for _ in range(CALLS):
            stack.enter_context(site.caller.begin("POST", "/v1/steps", "Content-Length: 9"))
        eventually(lambda: ("fednode_calls_total", "stalled", "Commit") in scrape(site.metrics))
        eventually(lambda: site.caller.step(RUN).status == 201)


def test_a_reader_that_stalls_is_ended_and_its_answer_is_freed(site):
    ref = site.caller.step(RUN, fields={"text": "x" * 8 * MIB}).json["ref"]
    plain = socket.socket()
    plain.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    plain.connect(site.caller.address)
    with site.caller.tls.wrap_socket(plain, server_hostname="localhost") as stalled:
        stalled.sendall(site.caller.head("GET", f"/v1/nodes/{ref}"))
        received = len(stalled.recv(1))
        # There is no room for this answer until the other has gone.
        assert site.caller.ask("GET", "/v1/nodes?limit=1").status == 200
        with suppress(OSError):
            while data := stalled.recv(MIB):
                received += len(data)
    assert received < 8 * MIB


def test_the_ports_share_their_bounds_and_a_stop_answers_what_was_begun(tmp_path):
    bank, metrics = init_directory(tmp_path, BANK).path, free_address()
    patient = "from fednode.daemon import listeners; listeners.DRAIN_SECONDS = 600"
    prelude = "\n".join([NEVER_STALLED, SMALL_BOUNDS, patient])
    settings = {"metrics_listen": metrics, "overload_calls": 2}
    with served(bank, prelude, **settings) as process, ExitStack() as stack:
        owner = stack.enter_context(fednode.connect(bank, retry_for=0))
        caller, body = WebCaller(bank / "owner.token"), step_body(RUN, "begun")
        large = caller.step(RUN, fields={"text": "x" * 8 * MIB}).json["ref"]
        owner.set_policy('[[rule]]\nname = "a"\nrequire = \'node.name != "wire" || approved\'')
        refusal = caller.step(RUN, "wire").json["ref"]
        waiting = stack.enter_context(caller.begin("GET", f"/v1/approvals/{refusal}?wait=30"))
        eventually(lambda: ("fednode_calls_total", "ok", "ReadStanding") in scrape(metrics))

        # A slow reader fills the room for answers. An outcome reads its step, and does not wait.
        reader = stack.enter_context(caller.begin("GET", f"/v1/nodes/{large}"))
        reader.recv(1)
        assert caller.ask("POST", "/v1/outcomes", b'{"step": "%s"}' % large.encode()).status == 201
        reader.close()

        stack.enter_context(caller.connect())
        size = (f"Content-Length: {len(body)}", "Expect: 100-continue")
        begun = [stack.enter_context(caller.begin("POST", "/v1/steps", *size)) for _ in range(2)]
        assert all(one.recv(MIB).startswith(b"HTTP/1.1 100") for one in begun)
        answer = caller.step(RUN)
        assert (answer.error, answer.headers["Retry-After"]) == ((429, "overloaded"), "1")
        with pytest.raises(fednode.errors.Overloaded):
            owner.commit(fednode.Proposal("tool", RUN, "look"))

        process.terminate()
        assert answer_on(waiting).error == (503, "draining")
        refs = []
        for connection in begun:
            connection.sendall(body)
            refs.append(answer_on(connection).json["ref"])
        assert process.wait(60) == 0
    with fednode.open(bank) as stopped:
        assert [stopped.get(ref).name for ref in refs] == ["begun", "begun"]
