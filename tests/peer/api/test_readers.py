"""A reader's token reads what an agent's does, and changes nothing."""

import sqlite3
from contextlib import closing

import pytest

import fednode
from fednode import Proposal, errors
from fednode.daemon.local import LocalFederation
from fednode.graph import kinds
from fednode.partition.auth.caller import Caller
from fednode.v1 import api_pb2 as api
from tests.support.peers import BANK, VENDOR, cli
from tests.support.sites import NEVER

OWN, OTHER = f"{BANK}/pay", f"{BANK}/payroll"
POLICY = """[[rule]]
name = "approved-wires"
when = 'node.name == "wire"'
require = 'approved'
"""


@pytest.fixture(scope="module")
def peers(tmp_path_factory):
    with LocalFederation(tmp_path_factory.mktemp("readers"), [BANK, VENDOR]) as peers:
        with fednode.open(peers[BANK]) as bank:
            bank.set_policy(POLICY)
            bank.run(OTHER, actor="agent").mutate("limit", 7)
            for lineage in (OWN, OTHER):
                bank.commit_many([Proposal("tool", lineage, "wire", fields={"amount": 5})])
                bank.commit(Proposal("tool", lineage, "job", queued=True))
            for scope in ("agent", "reader"):
                bank.create_token(scope, scope, lineage=OWN, out=peers.root / scope)
            bank.create_token("reader", "reader", out=peers.root / "whole")
        peers.start(anchor_every=NEVER)
        yield peers


def everything_read(peer):
    (refusal,) = peer.waiting()
    nodes = [*peer.query(), *peer.query(pending="queued"), next(peer.follow()), refusal]
    nodes.append(peer.get(peer.expand(refusal.header.ref.id.hex()[:12])))
    return [node.to_json() for node in nodes], peer.state("limit").value, peer.status()["size"]


def test_a_reader_reads_what_an_agent_of_its_lineage_does(peers):
    with (
        fednode.connect(peers.root / "reader") as reader,
        fednode.connect(peers.root / "agent") as agent,
        fednode.connect(peers.root / "whole") as whole,
    ):
        rows, limit, _ = read = everything_read(reader)
        assert read == everything_read(agent)
        assert ({row["lineage"] for row in rows}, limit) == ({OWN}, 7)
        with pytest.raises(errors.NotFound):
            reader.get(next(whole.query(OTHER)))
        for read_other in (reader.query, reader.follow, reader.waiting):
            with pytest.raises(errors.Forbidden):
                read_other(OTHER)
    assert cli("query", "--name", "job", "--token", peers.root / "reader").out.count("\n") == 1


def test_a_reader_changes_nothing(peers):
    def stored():
        with closing(sqlite3.connect(f"file:{peers[BANK]}/store.sqlite?mode=ro", uri=True)) as db:
            tables = "nodes", "tokens", "grants", "foreign_nodes", "marks"
            rows = [db.execute(f"SELECT * FROM {table}").fetchall() for table in tables]
            sql = "SELECT * FROM meta WHERE name LIKE 'secret%' OR name LIKE 'result labels%'"
            return rows, db.execute(sql).fetchall()

    with fednode.connect(peers[VENDOR]) as vendor:
        order = vendor.run(f"{VENDOR}/run").delegate("help", to=BANK)
    before = stored()
    with fednode.connect(peers.root / "whole") as reader:
        (refusal,), (job,) = reader.waiting(OWN), reader.query(OWN, pending="queued")
        digests = api.DigestSecretsRequest(lineage=OWN, kind="tool", name="a", hashes=[b"guess"])
        labels = api.LabelResultRequest(step=job.ref, labels=["pii"])
        attempts = [
            lambda: reader.commit(Proposal("tool", OWN, "a", [order.ref])),
            lambda: reader.run(OWN).commit("tool", "a"),
            lambda: reader.approve(refusal),
            lambda: reader.claim(job),
            lambda: reader.accept(order.ref).request,
            lambda: reader.endpoint.call(digests, api.DigestSecretsResponse),
            lambda: reader.endpoint.call(labels, api.LabelResultResponse),
            reader.anchor,
            lambda: reader.disclose(OWN, out=peers.root / "bundle"),
            lambda: reader.create_token("reader", "more", out=peers.root / "more"),
        ]
        for attempt in attempts:
            with pytest.raises(errors.Forbidden, match="reader"):
                attempt()
        for kind in kinds.ALL:
            request = api.CommitRequest(proposals=[api.Proposal(kind=kind, lineage=OWN, name="a")])
            with pytest.raises(errors.Forbidden, match="can only read"):
                reader.endpoint.call(request, api.CommitResponse)
        for fetch in (reader.get, lambda ref: reader.query(ancestors_of=ref)):
            with pytest.raises(errors.NotFound):
                fetch(order.ref)
    assert stored() == before


def test_a_readers_status_calls_no_other_peer(tmp_path, monkeypatch):
    probes = []
    monkeypatch.setattr("fednode.federation.status._probe", probes.append)
    with fednode.open(LocalFederation(tmp_path, [BANK])[BANK]) as bank:
        for scope, expected in (("reader", 0), ("agent", 1)):
            assert bank.endpoint._api.status(Caller(scope), api.StatusRequest()).partition == BANK
            assert len(probes) == expected
