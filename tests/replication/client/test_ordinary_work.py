"""The SDK and the commands on four real replicas. The last test compares their logs."""

import asyncio
import json
import multiprocessing
import signal
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import msgspec
import pytest
from pydantic import SecretStr

import fednode
from fednode import errors, ports
from fednode.integrations.proxy.peer_access import PeerAccess
from fednode.rpc.credentials import AccessToken, read_credential
from fednode.v1 import api_pb2 as api
from tests.support.peers import BANK, cli, eventually
from tests.support.replicas import POLICY, replicas_in, wire

RULES = f"""{POLICY}
[[rule]]
name = "briefly"
when = 'node.name == "brief"'
require = 'approved'
approval_expires = "1s"

[[total]]
name = "paid"
when = 'node.name == "pay"'
add = 'fields.amount'

[[rule]]
name = "budget"
when = 'node.name == "pay"'
require = 'totals.paid <= 10'
"""
PATIENCE = 120


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    with replicas_in(tmp_path_factory.mktemp("work")) as made:
        (made.metrics,) = ports.free_addresses(1)
        with (made.home / "replica-1" / "fednode.toml").open("a") as settings:
            settings.write(f'[metrics]\nlisten = "{made.metrics}"\n')
        made.start()
        yield made


@pytest.fixture(scope="module")
def bank(replicas):
    with fednode.connect(replicas.home, retry_for=PATIENCE) as connected:
        connected.set_policy(RULES)
        yield connected


def step(name, run, **fields):
    return fednode.Proposal(kind="tool", lineage=f"{BANK}/{run}", name=name, fields=fields)


def verified(replicas, file):
    report = fednode.verify(file, trust=replicas.home / "federation.txt")
    assert report.verdict == "verified", report.findings
    return report


@contextmanager
def hanging(replicas, name):
    replicas.processes[name].send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        replicas.processes[name].send_signal(signal.SIGCONT)


def in_run(bank, run, name, calls, **fields):
    def tool(**given):
        calls.append(given)
        return len(calls)

    with bank.run(f"{BANK}/{run}") as begun:
        return begun.call("tool", name, tool, fields=fields)


def test_a_resumed_run_repeats_no_call(bank):
    calls = []
    assert [in_run(bank, "resumed", "look", calls, q=1) for _ in range(2)] == [1, 1]
    assert calls == [{"q": 1}]


def test_a_refused_step_runs_once_it_is_approved(bank):
    calls = []
    with pytest.raises(fednode.Refused) as refused:
        in_run(bank, "large", "wire", calls, amount=5000)
    assert calls == []
    bank.approve(refused.value, actor="cfo")
    assert in_run(bank, "large", "wire", calls, amount=5000) == 1


def test_an_approval_expires(bank):
    with pytest.raises(fednode.Refused) as refused:
        in_run(bank, "brief", "brief", [])
    bank.approve(refused.value, actor="cfo")
    eventually(lambda: list(bank.query(f"{BANK}/brief", pending="waiting")))
    with pytest.raises(fednode.Refused):
        in_run(bank, "brief", "brief", [])


def test_a_total_holds_against_threads(bank):
    def pay(number):
        return bank.commit_many([step("pay", f"pay/{number}", amount=3)])[0]

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(pay, range(6)))
    assert sorted(one.kind for one in results) == ["refusal"] * 3 + ["tool"] * 3
    assert [one.sum for one in bank.totals("paid")] == [9]


def test_a_secret_is_recorded_as_a_digest_that_is_the_same_each_time(bank):
    def digest(pin):
        return bank.commit(step("unlock", "secret", pin=SecretStr(pin))).fields["pin"]

    assert digest("open-sesame") == digest("open-sesame") != digest("another")
    assert "open-sesame" not in str(digest("open-sesame"))


def test_a_trace_is_imported_once(bank, replicas, tmp_path):
    span = {"traceId": "a" * 32, "spanId": "b" * 16, "name": "execute_tool look"}
    span |= {"startTimeUnixNano": "1700000000000000000", "endTimeUnixNano": "1700000001000000000"}
    span["attributes"] = [
        {"key": "gen_ai.operation.name", "value": {"stringValue": "execute_tool"}},
        {"key": "gen_ai.tool.name", "value": {"stringValue": "look"}},
    ]
    (tmp_path / "t").write_text(
        json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]})
    )
    for _ in range(2):
        cli("import", tmp_path / "t", "--lineage", f"{BANK}/traces", "-C", replicas.home)
    assert [node.name for node in bank.query(f"{BANK}/traces", kind="tool")] == ["look"]


@pytest.mark.parametrize("by_token", [True, False])
def test_the_proxy_reaches_the_replicas(bank, replicas, by_token):
    access = PeerAccess(replicas.home, replicas.home / "owner.token" if by_token else None)
    with closing(access):
        node = access.use(lambda peer: peer.commit(wire("proxied")))
    assert bank.get(node.ref).ref == node.ref


def test_a_packet_that_is_sent_again_is_carried_out_once(bank):
    quorum, before = bank.endpoint._connection.quorum, len(bank.grants())
    request = api.CreateGrantRequest(lineage=f"{BANK}/twice")
    packet = quorum.sign("CreateGrant", request.SerializeToString())
    assert list(quorum.write(packet, PATIENCE)) == list(quorum.write(packet, PATIENCE))
    assert len(bank.grants()) == before + 1


def test_a_token_is_held_to_its_scope_until_it_is_revoked(bank, tmp_path):
    id = bank.create_token("agent", "teller", lineage=f"{BANK}/teller", out=tmp_path / "a.token")
    with fednode.connect(tmp_path / "a.token", retry_for=PATIENCE) as agent:
        assert agent.commit(wire("teller")).actor == "teller"
        for forbidden in (lambda: agent.commit(wire("other")), agent.anchor, agent.tokens):
            with pytest.raises(errors.Forbidden):
                forbidden()
        with pytest.raises(errors.Forbidden):
            agent.disclose(f"{BANK}/teller", out=tmp_path / "b")
        cli("token", "revoke", id, "--token", bank_token(bank, tmp_path))
        assert [one["state"] for one in bank.tokens() if one["id"] == id] == ["revoked"]
        with pytest.raises(errors.Unauthenticated):
            agent.commit(wire("teller"))


def bank_token(bank, folder):
    bank.create_token("operator", "boss", out=folder / "boss.token")
    return folder / "boss.token"


def test_a_long_query_and_a_long_bundle_come_whole(bank, replicas, tmp_path):
    texts = [f"{number} {'long ' * 60_000}" for number in range(12)]
    bank.commit_many([step("read", "long", text=text) for text in texts])
    assert [node.fields["text"] for node in bank.query(f"{BANK}/long")] == texts
    bank.disclose(f"{BANK}/long", out=tmp_path / "b", reveal_all=True)
    shown = verified(replicas, tmp_path / "b").nodes
    assert [node.fields["text"] for node in shown if node.name == "read"] == texts


def test_an_erased_value_and_its_copies_are_in_no_file(bank, replicas, tmp_path):
    value = "DE89370400440532013000"
    first = bank.commit(wire("erased", account=value))
    bank.commit(step("note", "erased", text=f"paid to {value}"))
    bank.erase(first, ["account"], with_copies=True)
    bank.disclose(f"{BANK}/erased", out=tmp_path / "b", reveal_all=True)
    assert value.encode() not in (tmp_path / "b").read_bytes()

    def holders():
        files = (one for one in replicas.home.rglob("*") if one.is_file())
        try:
            return [one for one in files if value.encode() in one.read_bytes()]
        except FileNotFoundError as gone:
            return [gone]

    eventually(lambda: not holders())


def test_bundles_and_anchors_verify_while_commits_go_on(bank, replicas, tmp_path):
    value, stop = "GB29NWBK60161331926819", threading.Event()

    def commit():
        while not stop.is_set():
            bank.commit(wire("busy", account=value))

    last, began = bank.commit(wire("busy", account=value)), int(time.time())
    with ThreadPoolExecutor(1) as pool:
        committing = pool.submit(commit)
        try:
            anchor = bank.anchor()
            (tmp_path / "a").write_bytes(anchor.note)
            choice = {"reveal_all": True, "withhold": ["account"], "since": tmp_path / "a"}
            bank.disclose(f"{BANK}/busy", out=tmp_path / "b", **choice)
            bank.disclose(BANK, out=tmp_path / "runs", show="runs")
            bank.disclose(BANK, out=tmp_path / "period", show="runs", after=began)
        finally:
            stop.set()
    committing.result()
    assert anchor.size > last.index
    assert last.ref in [node.ref for node in verified(replicas, tmp_path / "b").nodes]
    assert value.encode() not in (tmp_path / "b").read_bytes()
    assert f"{BANK}/busy" in verified(replicas, tmp_path / "runs").listed
    assert f"{BANK}/busy" in verified(replicas, tmp_path / "period").listed


def test_a_fetch_passes_over_a_dead_replica_and_is_logged(bank, replicas, tmp_path):
    node = bank.commit(wire("granted", 7))
    bank.create_grant(f"{BANK}/granted", out=tmp_path / "grant", reveal=["amount"])
    grant = json.loads((tmp_path / "grant").read_text())
    (grant["replicas"][0]["address"],) = ports.free_addresses(1)
    (tmp_path / "grant").write_text(json.dumps(grant))
    trust = replicas.home / "federation.txt"
    got = fednode.fetch(node.ref, grants=[tmp_path / "grant"], trust=trust, out=tmp_path / "b")
    assert (got.report.verdict, got.gaps) == ("verified", [])
    stop = threading.Event()

    def commit():
        while not stop.is_set():
            bank.commit(wire("granted"))

    with ThreadPoolExecutor(1) as pool:
        node = bank.commit(wire("granted", 8))
        pool.submit(commit)
        try:
            places = {"grants": [tmp_path / "grant"], "trust": trust, "out": tmp_path / "b"}
            got = fednode.fetch(f"{BANK}/granted", **places)
        finally:
            stop.set()
    assert (got.report.verdict, got.gaps) == ("verified", [])
    assert node.ref in [one.ref for one in got.report.nodes]
    assert {one["client"].split()[-1] for one in bank.access_log()} == {*replicas.names[1:]}


def test_async_forms_and_following(bank):
    node = asyncio.run(bank.acommit(wire("followed", 1)))
    following = bank.follow(f"{BANK}/followed")
    assert next(following).ref == node.ref
    with ThreadPoolExecutor(1) as pool:
        awaited = pool.submit(next, following)
        node = bank.commit(wire("followed", 2))
        assert awaited.result(PATIENCE).ref == node.ref


def test_a_replica_that_hangs_stops_neither_calls_nor_a_fork(bank, replicas):
    with hanging(replicas, "replica-4"):
        assert bank.get(bank.commit(wire("hung")).ref).name == "wire"
        child = multiprocessing.get_context("fork").Process(
            target=bank.commit, args=[wire("child")]
        )
        child.start()
        child.join(PATIENCE)
    assert (child.exitcode, len(list(bank.query(f"{BANK}/child")))) == (0, 1)


def health_of(place):
    return cli("health", "--timeout", 60, "-C", place, expect=None).out


def test_status_health_and_metrics_show_each_replica(bank, replicas):
    bank.commit(wire("counted"))
    for place in (replicas.home, replicas.home / "replica-2"):
        eventually(
            lambda place=place: (
                cli("status", "-C", place, expect=None).out.count(": ok, height") == 4
            )
        )
        eventually(lambda place=place: health_of(place) == "healthy\n")
    with urllib.request.urlopen(f"http://{replicas.metrics}/metrics") as answer:
        text = answer.read().decode()
    assert text.count("fednode_replica_height{") == 4
    assert "fednode_commits_total 0.0" not in text
    assert "fednode_commit_seconds_count 0.0" not in text


def test_a_refreshed_token_lists_the_present_replicas(bank, replicas, tmp_path):
    token = read_credential(replicas.home / "owner.token", AccessToken)
    (nowhere,) = ports.free_addresses(1)
    retired = msgspec.structs.replace(token.replicas[0], name="retired", address=nowhere)
    old = {"replicas": (retired, *token.replicas[1:]), "manifest_version": 0}
    (tmp_path / "t").write_bytes(msgspec.structs.replace(token, **old).to_bytes())
    assert json.loads(cli("token", "refresh", tmp_path / "t", "--json").out)["changed"]
    assert read_credential(tmp_path / "t", AccessToken) == token


@pytest.mark.parametrize("place", ["", "replica-1"])
def test_what_cannot_work_says_so(bank, replicas, tmp_path, place):
    with pytest.raises(errors.NotWithReplicas):
        fednode.open(replicas.home / place)
    for command in (
        ("compact", "--older-than", "1d"),
        ("recover", "--out", tmp_path / "r"),
        ("backup", "--out", tmp_path / "b"),
        ("migrate", "--to", f"sqlite://{tmp_path}/s"),
        ("key", "rotate", "log"),
        ("serve", "--standby"),
    ):
        failed = cli(*command, "-C", replicas.home / place, expect=None)
        assert "not-with-replicas" in failed.err, command
    assert not list(tmp_path.iterdir())


def test_all_logs_are_equal_and_two_replicas_commit_nothing(bank, replicas, tmp_path):
    cli("anchor", "create", "--out", tmp_path / "a", "-C", replicas.home)
    eventually(lambda: len({one["size"] for one in bank.status()["replicas"]}) == 1)
    replicas.stop("replica-3", "replica-4")
    with fednode.connect(replicas.home, retry_for=0) as few:
        with pytest.raises(errors.ReplicasAway, match="3 of the 4 replicas") as away:
            few.commit(wire("late"))
        status = few.status()
    assert away.value.retryable
    assert [one["state"] for one in status["replicas"]] == ["ok"] * 2 + ["unreachable"] * 2
    assert status["problems"][0].startswith("nothing can be committed")
    assert "may still be stored" in str(away.value)
    assert "3 replicas are needed" in cli("health", "-C", replicas.home, expect=1).out
    eventually(lambda: "no quorum, only 2 of the 3" in health_of(replicas.home / "replica-1"))
    checks = {cli("fsck", "-C", replicas.home / name).out for name in replicas.names}
    assert len(checks) == 1
    assert checks.pop().startswith("clean")
