"""The access log is shared: a row goes through a block, and so outlasts its replica's disk."""

import json
import time

import pytest

from fednode.errors import LimitExceeded, ReplicasAway
from fednode.peer.api.evidence import Auditor
from fednode.replication import own_requests
from fednode.replication.execution.accesses import ACCESS
from fednode.replication.federating.audit import ReplicaAuditService
from fednode.replication.rebuilding.rebuild import install
from fednode.v1 import api_pb2 as api
from tests.replication.rebuilding.test_snapshots import fetched_from
from tests.support.peers import BANK

ASKED = '{"targets": [], "count": 0, "show": ""}'


@pytest.fixture
def replicas(unserved):
    pair = [unserved.open(0), unserved.open(1)]
    granting = unserved.packet(api.CreateGrantRequest(lineage=f"{BANK}/run"))
    unserved.carry_out(pair, granting)
    for replica in pair:
        replica.siblings.offer = lambda _packet: None
    return pair


def grant_in(replica):
    with replica.store.reading() as tables:
        return tables.nodes.at(tables.session.all("SELECT max(position) FROM grants")[0][0])


def rows_in(replica):
    pages = replica.api.read_access_log(None, api.ReadAccessLogRequest())
    return [row for page in pages for row in page.accesses]


def ask_badly(replica, targets):
    service = ReplicaAuditService(replica.coordinator, 0, replica.own, replica.executor.results)
    request = api.FetchRequest(ask=api.Ask(targets=targets, show="nonsense"))
    return list(service.fetch(Auditor(grant_in(replica), "auditor"), request))


def test_a_row_has_its_replica_and_its_blocks_time_and_outlasts_a_rebuild(unserved, replicas):
    asked, other = replicas
    later, began = 60 * 10**6, time.time_ns() // 1000
    asked.siblings.offer = lambda packet: unserved.carry_out(replicas, packet, later=later)
    with pytest.raises(LimitExceeded):
        ask_badly(asked, ["\U0001f600" * 2000] * 200)
    (row,) = rows_in(other)
    assert (row.client, row.error) == (f"auditor at {asked.name}", LimitExceeded.code)
    assert row.time >= began + later
    assert len(row.asked) <= 16 * 2**10
    assert json.loads(row.asked)["count"] == 200
    rebuilt = unserved.open(2)
    install(rebuilt, fetched_from(other))
    assert rows_in(rebuilt) == rows_in(asked) == [row]


def test_nothing_is_answered_until_its_row_has_been_carried_out(replicas, monkeypatch):
    monkeypatch.setattr(own_requests, "_PATIENCE_SECONDS", 0.01)
    with pytest.raises(ReplicasAway, match="logging"):
        ask_badly(replicas[0], [BANK])
    assert rows_in(replicas[0]) == []


def test_no_row_of_a_liar_spoils_the_log(unserved, replicas):
    liar, honest = replicas
    ref = str(grant_in(liar).header.ref)
    lies = [
        {"grant": ref[:-8] + "0" * 8},
        {"asked": "{"},
        {"asked": ASKED.replace("{", '{"client": "another", ')},
        {"asked": ASKED + " " * 2**14},
        {"client": "one at replica-2\n"},
        {"error": "e" * 201},
        {"nodes": 2**63},
        {"client": "true"},
    ]
    rows = (api.Access(**{"grant": ref, "asked": ASKED} | lie) for lie in lies)
    unserved.carry_out([honest], *(liar.own.send(ACCESS, one.SerializeToString()) for one in rows))
    assert [row.client for row in rows_in(honest)] == [f"true at {liar.name}"]
