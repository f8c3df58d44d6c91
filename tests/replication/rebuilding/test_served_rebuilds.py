"""Replicas that fall behind, lose their disks or diverge. Each test goes on from the last."""

import json
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest
from pydantic import SecretStr

import fednode
from fednode.peer.directory import FEDERATION
from fednode.replication.execution.blocks import SHARED_SECRET
from fednode.replication.local import ReplicatedFederation
from fednode.replication.ordering.engine_files import ENGINE, LAST_VOTE
from fednode.replication.rebuilding.state import AS_STORED, RESHAPED
from fednode.v1 import api_pb2 as api
from tests.support.audited import files_holding
from tests.support.peers import BANK, VENDOR, eventually
from tests.support.replica_states import PATIENCE, agreed_state, lose, problems_in
from tests.support.replicas import need_engine, wire

LIAR, SECOND, THIRD, FOURTH = (f"{BANK}:replica-{number}" for number in range(1, 5))
# It attests the true snapshot, and sends another.
SERVE_FALSELY = """
import runpy
from fednode.replication.rebuilding.snapshots import Snapshots
true = Snapshots.chunk_at
Snapshots.chunk_at = lambda *asked: true(*asked).replace(b"owner", b"agent")
runpy.run_module("fednode", run_name="__main__")
"""
POLICY = """\
[[total]]
name = "paid"
when = 'node.name == "wire"'
add = 'fields.amount'
per = "actor"
window = "day"

[[total]]
name = "calls"
per = "run"
window = "minute"

[[rule]]
name = "large-wires-need-a-person"
when = 'node.name == "wire"'
require = 'fields.amount <= 1000 || approved'
approval_expires = "1s"
"""
ACCOUNT, NAME = "DE89370400440532013000", "Augusta Ada King-Noel"


class WithLiar(ReplicatedFederation):
    def command(self, name):
        usual = super().command(name)
        return [sys.executable, "-c", SERVE_FALSELY, *usual[3:]] if name == LIAR else usual

    def _draft(self, identities):
        super()._draft(identities)
        self.first_manifest = (self[BANK] / FEDERATION).read_bytes()


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    need_engine()
    with WithLiar(tmp_path_factory.mktemp("rebuilds"), [BANK, VENDOR], {BANK: 4}) as servers:
        servers.start()
        yield servers


@pytest.fixture(scope="module")
def bank(servers):
    with fednode.connect(servers[BANK], retry_for=PATIENCE) as bank:
        yield bank


@pytest.fixture(autouse=True)
def all_running(servers):
    """Whichever tests ran before on this worker."""
    if stopped := [name for name in servers.replicas[BANK] if name not in servers.processes]:
        servers.start(*stopped)
        settled(servers)


def settled(servers):
    folders = [servers[name] for name in servers.replicas[BANK] if name in servers.processes]
    state = agreed_state(folders)
    assert [problem for folder in folders for problem in problems_in(folder)] == []
    return state


def said(servers, name, words):
    return servers.log(name).read_text().count(words)


def chat(bank, turns):
    history = [{"role": "system", "content": "Be brief. " * 300}]
    for turn in range(turns.stop):
        history.append({"role": "user", "content": f"{NAME} asks, for time {turn}"})
        if turn in turns:
            bank.commit(fednode.Proposal("tool", f"{BANK}/chat", "say", fields={"said": history}))


def work(bank, folder, number):
    run = bank.run(f"{BANK}/work/{number}", actor="agent")
    run.call("tool", "read", lambda: {"name": NAME}, labels=["pii", "untrusted", "eu"])
    login = {"user": "ada", "pin": SecretStr("0000"), "more": [{"key": SecretStr("k")}]}
    run.commit("tool", "unlock", {"login": login})
    run.commit("tool", "wire", {"amount": 7, "account": ACCOUNT})
    run.mutate(f"limit-{number}", number)
    with pytest.raises(fednode.Refused) as raised:
        run.commit("tool", "wire", {"amount": 5000})
    bank.approve(raised.value.refusal, actor="boss")
    bank.commit_many(
        fednode.Proposal("tool", f"{BANK}/jobs/{number}/{job}", "job", queued=True)
        for job in range(40)
    )
    with bank.claim_next(f"{BANK}/jobs") as claim:
        claim.label("scraped", "unread")
    # It has no outcome, so only `meta` has its labels.
    unfinished = run.commit("tool", "browse")
    labelled = api.LabelResultRequest(step=unfinished.ref, labels=["web", "untrusted"])
    bank.endpoint.call(labelled, api.LabelResultResponse)
    bank.revoke_token(bank.create_token("agent", "agent", out=folder / f"{number}.token"))
    bank.create_grant(run.lineage, out=folder / f"{number}.grant")


def test_replicas_have_one_state_though_one_was_down_and_caught_up(servers, bank, tmp_path):
    bank.set_policy(POLICY)
    chat(bank, range(3))
    work(bank, tmp_path, 1)
    with fednode.connect(servers[VENDOR]) as vendor:
        order = vendor.run(f"{VENDOR}/run").delegate("help", to=BANK, fields={"name": NAME, "n": 1})
    with bank.accept(order.ref) as job:
        job.reply(done=True)
    settled(servers)
    servers.stop(SECOND, kill=True)
    chat(bank, range(3, 5))
    work(bank, tmp_path, 2)
    servers.start(SECOND)
    chat(bank, range(5, 7))
    eventually(lambda: len(list(bank.waiting())) == 2, PATIENCE, "the approvals' expiry")
    settled(servers)

    bank.erase(job.lineage, ["name"])
    bank.erase(f"{BANK}/work/1", ["account", "amount"], with_copies=True)
    bank.commit(wire("work/3", 9))
    places = {"trust": servers[BANK] / FEDERATION, "out": tmp_path / "fetched"}
    fednode.fetch(f"{BANK}/work/2", grants=[tmp_path / "2.grant"], **places)
    bank.status(), bank.totals(), bank.count_refusals(), bank.tokens(), list(bank.runs())
    filled = {table for table, _ in settled(servers)}
    # Replicas take no spans, and only a reply to the bank's own delegation is filed.
    assert {*AS_STORED, *RESHAPED} - filled == {"held_spans", "arrivals", "replies"}
    assert said(servers, SECOND, "snapshot") == 0


def test_one_that_was_down_across_an_erasure_is_rebuilt_without_the_value(servers, bank):
    value = "GB29NWBK60161331926819"
    node = bank.commit(wire("erased", account=value, history=f"{value} " * 200, kept="yes"))
    settled(servers)
    servers.stop(THIRD, kill=True)
    assert files_holding(servers[THIRD], [value.encode()])
    erase = "erase", node.ref, "--field", "account", "--field", "history", "-C", servers[BANK]
    left = bank.erase(node, ["account", "history"])
    assert not left.complete
    assert [(one.where, one.partition) for one in left.remaining] == [("replica", THIRD)]
    told = cli(*erase)
    assert (told.returncode, f"  {THIRD}: the files" in told.stdout) == (3, True)
    servers.start(THIRD)
    eventually(lambda: said(servers, THIRD, "is rebuilt"), PATIENCE)
    eventually(lambda: bank.erase(node, ["account", "history"]).complete, PATIENCE)
    assert not holders(servers, value)
    told = cli(*erase, "--json")
    assert (told.returncode, json.loads(told.stdout)["complete"]) == (0, True)


def cli(*words):
    command = [sys.executable, "-m", "fednode", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def holders(servers, value):
    try:
        return files_holding(servers[BANK], [value.encode()])
    except FileNotFoundError:
        return holders(servers, value)


def test_a_lost_disk_is_rebuilt_under_load_and_then_makes_a_quorum(servers, bank):
    acknowledged, done = [], threading.Event()

    def commit():
        while not done.wait(0.02):
            acknowledged.append(bank.commit(wire("load")).ref)

    servers.stop(FOURTH, kill=True)
    lose(servers[FOURTH], "store.sqlite*", "engine", "packets")
    (servers[FOURTH] / FEDERATION).write_bytes(servers.first_manifest)
    load = threading.Thread(target=commit)
    load.start()
    try:
        servers.start(FOURTH)
        eventually(lambda: said(servers, FOURTH, "is rebuilt"), PATIENCE)
    finally:
        done.set()
        load.join()
    settled(servers)
    assert (servers[FOURTH] / FEDERATION).read_bytes() == (servers[LIAR] / FEDERATION).read_bytes()
    servers.stop(SECOND)
    chat(bank, range(7, 8))
    assert acknowledged
    assert [node.ref for node in bank.query(f"{BANK}/load")] == acknowledged


def test_one_that_lost_only_its_engine_votes_again_with_no_snapshot(servers, bank):
    servers.stop(SECOND)
    lose(servers[SECOND], "engine")
    servers.start(SECOND)
    last_vote = servers[SECOND] / ENGINE / LAST_VOTE

    def may_vote():
        vote = json.loads(last_vote.read_text())
        heights = [one["height"] for one in bank.status()["replicas"]]
        return vote["round"] < 2**31 - 1 or min(heights) >= int(vote["height"])

    # With no commit, which would take the others past the heights at which it may have voted.
    eventually(lambda: last_vote.exists() and may_vote(), PATIENCE)
    settled(servers)
    servers.stop(THIRD)
    bank.commit(wire("engine"))
    assert said(servers, SECOND, "snapshot") == 0


def test_a_diverged_store_heals(servers, bank):
    servers.stop(THIRD)
    with closing(sqlite3.connect(servers[THIRD] / "store.sqlite")) as store, store:
        store.execute("UPDATE meta SET value = 'other salts' WHERE name = ?", (SHARED_SECRET,))
    servers.start(THIRD)
    bank.commit(wire("diverged"))
    settled(servers)
    assert said(servers, THIRD, "another log") >= 1
