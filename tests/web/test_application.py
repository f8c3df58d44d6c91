"""The web port of one served peer, called as ordinary clients do and as careless ones do."""

import json
import shutil
import subprocess
from types import SimpleNamespace

import pytest

import fednode
from fednode.peer.directory import init_directory
from fednode.rpc.methods import MAX_MESSAGE_BYTES
from tests.support.operations import scrape, served
from tests.support.peers import BANK, eventually
from tests.support.ports import free_address
from tests.support.web_callers import WebCaller, answer_on, step_body

RUN = f"{BANK}/run"
MIB = 2**20
POLICY = '[[rule]]\nname = "ask"\nwhen = \'node.name == "wire"\'\nrequire = "approved"\n'
NODE = """
const token = JSON.parse(require("fs").readFileSync(process.argv[1]));
const options = {ca: token.url_certificate, headers: {authorization: `Bearer ${token.secret}`}};
require("https").get(`${token.url}/v1/nodes?limit=1`, options, (got) => got.pipe(process.stdout));
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, metrics = tmp_path_factory.mktemp("web"), free_address()
    bank, token = init_directory(folder / "bank", BANK).path, folder / "agent.token"
    with fednode.open(bank) as unserved:
        unserved.set_policy(POLICY)
        unserved.create_token("agent", "agent", lineage=RUN, out=token)
    with served(bank, metrics_listen=metrics, log_level="debug") as process:
        with fednode.connect(bank) as owner:
            yield SimpleNamespace(
                bank=bank, token=token, owner=owner, agent=WebCaller(token), metrics=metrics
            )
        process.terminate()
        assert process.wait(60) == 0
    assert "Traceback" not in (log := (bank / "serve.log").read_text())
    assert "failed with" not in log


def run(program, *arguments):
    if not (found := shutil.which(program)):
        pytest.skip(f"needs {program}")
    return subprocess.run([found, *arguments], capture_output=True, check=True).stdout


def calls(site, method, code):
    return scrape(site.metrics).get(("fednode_calls_total", code, method), 0)


def test_every_token_file_reaches_the_peer_by_each_name_of_loopback(site, tmp_path):
    site.owner.create_token("agent", "served", out=tmp_path / "token")
    for file in (site.token, tmp_path / "token", site.bank / "owner.token"):
        assert site.owner.get(WebCaller(file).step(RUN).json["ref"]).name == "look"
    for host in ("localhost", "::1"):
        site.agent.connect(host).close()


def test_curl_trusts_the_certificate(site, tmp_path):
    keys, root = site.agent.keys, tmp_path / "root.pem"
    root.write_text(keys["url_certificate"])
    options = ("-q", "--noproxy", "*", "--cacert", root, "--oauth2-bearer", keys["secret"])
    answer = run("curl", *options, "-d", step_body(RUN), f"{keys['url']}/v1/steps")
    assert site.owner.get(json.loads(answer)["ref"]).actor == "agent"


def test_node_trusts_the_certificate(site):
    assert "nodes" in json.loads(run("node", "-e", NODE, site.token))


def test_only_the_document_takes_no_token(site):
    assert "/v1/steps" in site.agent.ask("GET", "/v1/openapi.json", secret="").json["paths"]
    for secret in ("", "wrong", "é"):
        for target in ("/v1/nodes", "/v1/openapi.json/", "/"):
            answer = site.agent.ask("GET", target, secret=secret)
            assert answer.error == (401, "unauthenticated")
            assert answer.headers["WWW-Authenticate"] == "Bearer"


def test_a_token_keeps_its_scope_and_lineage(site, tmp_path):
    site.owner.create_token("reader", "reader", out=tmp_path / "token")
    assert WebCaller(tmp_path / "token").step(RUN).error == (403, "forbidden")
    assert site.agent.step(f"{BANK}/other").error == (403, "forbidden")


def test_a_stranger_is_answered_before_sending_a_body_and_also_after(site):
    with site.agent.begin("POST", "/v1/steps", "Content-Length: 100", secret="wrong") as waiting:
        assert answer_on(waiting).error == (401, "unauthenticated")
    answer = site.agent.ask("POST", "/v1/steps", bytes(8 * MIB), secret="wrong")
    assert (answer.status, answer.headers["Connection"]) == (401, "close")


def test_a_body_that_is_too_large_is_refused_without_its_end(site):
    stated = f"Content-Length: {MAX_MESSAGE_BYTES + 1}"
    with site.agent.begin("POST", "/v1/steps", stated) as connection:
        assert answer_on(connection).error == (413, "limit-exceeded")


@pytest.mark.parametrize("size", [0, 300_000])
def test_a_body_may_come_in_chunks_and_a_connection_serves_many(site, size):
    body = step_body(RUN, fields={"text": "x" * size})
    chunks = b"".join(b"%x\r\n%s\r\n" % (len(one), one) for one in (body[:9], body[9:], b""))
    request = site.agent.head("POST", "/v1/steps", "Transfer-Encoding: chunked") + chunks
    with site.agent.connect() as connection:
        for _ in range(2):
            connection.sendall(request)
            ref = answer_on(connection).json["ref"]
            assert len(site.agent.ask("GET", f"/v1/nodes/{ref}").json["fields"]["text"]) == size


@pytest.mark.parametrize(
    ("sent", "error"),
    [
        (b"\x00 not HTTP\r\n\r\n", (400, "invalid-input")),
        (b"GET /\xff HTTP/1.1\r\nHost: a\r\n\r\n", (400, "invalid-input")),
        (b"GET / HTTP/1.1\r\nHost: a\r\nA: " + b"a" * 200_000, (431, "limit-exceeded")),
        (b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: gzip\r\n\r\n", (400, "invalid-input")),
        (b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: -1\r\n\r\n", (400, "invalid-input")),
    ],
    ids=["garbage", "target", "headers", "encoding", "length"],
)
def test_what_is_not_http_gets_an_error_in_json(site, sent, error):
    with site.agent.connect() as connection:
        connection.sendall(sent)
        assert answer_on(connection).error == error


def test_a_body_that_breaks_off_stores_nothing(site):
    body = step_body(f"{RUN}/broken")
    chunk = b"%x\r\n%s\r\n" % (len(body), body)
    before = calls(site, "Commit", "cancelled")
    with site.agent.begin(
        "POST", "/v1/steps", "Transfer-Encoding: chunked", body=chunk + b"no size\r\n"
    ) as connection:
        assert answer_on(connection).error == (400, "invalid-input")
    site.agent.begin("POST", "/v1/steps", f"Content-Length: {len(body) + 1}", body=body).close()
    eventually(lambda: calls(site, "Commit", "cancelled") > before)
    assert list(site.owner.query(lineage=f"{RUN}/broken")) == []


@pytest.mark.parametrize("protocol", ["h2c", "websocket"])
def test_no_other_protocol_is_spoken(site, protocol):
    upgrade = ("Connection: Upgrade", f"Upgrade: {protocol}")
    assert site.agent.ask("GET", "/v1/nodes", b"", *upgrade).status == 200


def test_a_wrong_path_or_method_says_so(site):
    assert site.agent.ask("GET", "/v2").error == (404, "not-found")
    answer = site.agent.ask("PUT", "/v1/steps")
    assert (answer.error, answer.headers["Allow"]) == ((405, "invalid-input"), "POST")


def test_calls_are_counted_and_no_secret_or_value_is_logged(site):
    before = scrape(site.metrics)
    assert site.agent.step(RUN, fields={"account": "DE89-3704"}).status == 201
    assert site.agent.ask("POST", "/v1/steps", b'{"DE89-3704"').status == 400
    assert site.agent.ask("GET", "/v1/nodes?name=DE89-3704&limit=1").status == 200
    after = scrape(site.metrics)
    for code, method in (("ok", "Commit"), ("invalid-input", "Commit"), ("ok", "Query")):
        key = ("fednode_calls_total", code, method)
        assert after[key] == before.get(key, 0) + 1
    log = (site.bank / "serve.log").read_text()
    assert "Commit: ok" in log
    assert "DE89-3704" not in log
    assert site.agent.keys["secret"] not in log


def test_a_wait_ends_with_its_answer_its_token_or_its_client(site, tmp_path):
    def waiting(caller, run):
        refusal = caller.step(f"{RUN}/{run}", "wire").json["ref"]
        before = calls(site, "ReadStanding", "ok")
        connection = caller.begin("GET", f"/v1/approvals/{refusal}?wait=30")
        eventually(lambda: calls(site, "ReadStanding", "ok") > before)
        return refusal, connection

    token_id = site.owner.create_token("agent", "agent", out=tmp_path / "token")
    refusal, approved = waiting(site.agent, "approved")
    _, revoked = waiting(WebCaller(tmp_path / "token"), "revoked")
    waiting(site.agent, "left")[1].close()
    site.owner.approve(refusal, actor="cfo")
    site.owner.revoke_token(token_id)
    with approved, revoked:
        assert answer_on(approved).json["approvers"] == ["cfo"]
        assert answer_on(revoked).error == (401, "unauthenticated")
    # Had it run its course, it would have been `ok`.
    eventually(lambda: calls(site, "Wait", "overloaded"))
