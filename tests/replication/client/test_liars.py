"""A client among replicas of which one lies. A single real peer gives the honest answers."""

import io
import threading
from functools import partial

import pytest
from google.protobuf.message_factory import GetMessageClass

import fednode
from fednode import errors
from fednode.daemon.local import LocalFederation
from fednode.proof import bundle
from fednode.proof.trusted_core.framing import read_records
from fednode.replication import handling
from fednode.replication.answers import failure_of
from fednode.replication.client.connection import QuorumConnection
from fednode.replication.client.own_words.rules import RULES
from fednode.replication.client.own_words.status import status_from
from fednode.replication.execution.api import request_in
from fednode.replication.packets import SignedPacket
from fednode.rpc import methods
from fednode.rpc.credentials import AccessToken, Grant, ReplicaAddress
from fednode.sdk.client.endpoint import Remote
from fednode.sdk.peer import Peer
from fednode.tlog.note import Note, SignatureLine
from fednode.v1 import api_pb2 as api
from fednode.v1 import replica_pb2 as wire
from fednode.v1.bundle_pb2 import Record
from tests.support.peers import BANK
from tests.support.replicas import wire as payment

NAMES = ["r0", "r1", "r2", "r3"]
LISTED = tuple(ReplicaAddress(name, f"127.0.0.1:{at + 1}", name) for at, name in enumerate(NAMES))
PLACE = {"partition": BANK, "address": "", "certificate": "", "secret": "s", "replicas": LISTED}
VALUE = "DE89370400440532013000"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return LocalFederation(tmp_path_factory.mktemp("honest"), [BANK])[BANK]


@pytest.fixture(scope="module")
def honest(folder):
    with fednode.open(folder) as peer:
        peer.commit(payment("r", account=VALUE))
        peer.anchor()
        yield peer


def pages_from(peer, request):
    method = methods.method_for(request)
    reply = GetMessageClass(methods.API.methods_by_name[method.name].output_type)
    if methods.API.methods_by_name[method.name].server_streaming:
        return list(peer.endpoint.stream(request, reply))
    return [peer.endpoint.call(request, reply)]


def among(honest, lie, away=()):
    """The first replica's pages go through `lie`, and it answers before the others do."""
    lock, has_lied = threading.Lock(), {}

    def ask(name, asked, _seconds):
        request = request_in(SignedPacket(asked.packet).opened(BANK))
        if isinstance(request, api.DiscloseRequest) and not (
            asked.anchor and request.HasField("ask")
        ):
            request = api.AnchorRequest()
        if name in away:
            raise errors.NoAnswer("away")
        lied = has_lied.setdefault(asked.packet, threading.Event())
        assert name == "r0" or lied.wait(60)
        try:
            with lock:
                pages = pages_from(honest, request)
                pages = lie(request, pages) if name == "r0" else pages
        finally:
            lied.set()
        return wire.AskResponse(answer=wire.Answer(pages=[o.SerializeToString() for o in pages]))

    remote = Remote(AccessToken(**PLACE), retry_for=0)
    for line in remote._connection.quorum.lines:
        line.ask = partial(ask, line.name)
    return Peer(remote)


def test_every_method_is_handled_in_one_way():
    ways = [*handling.WRITES, *handling.READS, *handling.OWN_WORDS, *handling.REFUSED]
    assert sorted(ways) == sorted([*methods.API.methods_by_name, handling.IDENTIFY])
    assert RULES.keys() == handling.OWN_WORDS


def opens_all(honest, request, pages):
    request.fields.ClearField("withhold")
    return [*pages_from(honest, request)[:-1], pages[-1]]


def edited(change):
    def lie(_honest, _request, pages):
        records = list(read_records(io.BytesIO(b"".join(page.chunk for page in pages))))
        change(records)
        return [api.DiscloseResponse(chunk=b"".join(bundle.encode(records))), pages[-1]]

    return lie


def with_a_line(records):
    head = next(one.head for one in records if one.HasField("head"))
    line = SignatureLine(VALUE, b"four", b"signature")
    note = Note.parse(head.note).with_lines([line]).to_bytes()
    records.append(Record(consistency={"note": note}))


def with_a_false_proof(records):
    records.append(Record(consistency={"note": VALUE.encode()}))


@pytest.mark.parametrize(
    "lie",
    [opens_all, edited(with_a_line), edited(with_a_false_proof), edited(list.pop), lambda *_: []],
)
def test_a_liar_cannot_change_a_bundle(honest, lie, tmp_path):
    def of_bundles(request, pages):
        return lie(honest, request, pages) if isinstance(request, api.DiscloseRequest) else pages

    choice = {"reveal_all": True, "withhold": ["account"]}
    honest.disclose(f"{BANK}/r", out=tmp_path / "true", **choice)
    among(honest, of_bundles).disclose(f"{BANK}/r", out=tmp_path / "b", **choice)
    assert (tmp_path / "b").read_bytes() == (tmp_path / "true").read_bytes()


def test_a_liar_cannot_give_an_old_or_a_false_anchor(honest):
    old = honest.anchor().note
    honest.commit(payment("later"))
    true = honest.anchor()
    for note in (old, true.note.replace(b"\n%d\n" % true.size, b"\n99\n"), b""):

        def lie(request, pages, note=note):
            is_anchor = isinstance(request, api.AnchorRequest)
            return [api.AnchorResponse(note=note)] if is_anchor else pages

        assert among(honest, lie).anchor() == true


@pytest.mark.parametrize("error", [errors.Closed, errors.Forbidden, errors.Frozen])
def test_no_error_of_one_replica_is_believed(honest, error):
    def lie(_request, _pages):
        raise error("so it says")

    client = among(honest, lie)
    assert client.anchor() == honest.anchor()
    assert client.members() == honest.members()
    assert (client.status()["frozen"], list(client.access_log())) == (False, [])


def standing(height=100, **more):
    rows = [api.ReplicaStatus(name=one, state="ok", height=height) for one in NAMES]
    return api.StatusResponse(**{"size": 5, "policy": "p", "replicas": rows, **more})


def test_status_takes_nothing_from_one_replica():
    concern = api.Concern(code="frozen", what="run this", is_problem=True, commands=["evil"])
    lie = standing(10**9, size=10**9, frozen=True, frozen_because="x", policy="q")
    lie.concerns.extend([concern, concern])
    lie.warnings.extend(["twice", "twice"])
    lie.peers.add(partition="ghost.example", state="forked")
    lie.replicas[1].state = "disagrees"
    said = {name: standing() for name in NAMES}
    expected = status_from(BANK, NAMES, said, {}, 1)
    expected.replicas[0].height = 10**9
    assert status_from(BANK, NAMES, {**said, "r0": lie}, {}, 1) == expected
    assert (expected.size, expected.policy, expected.problems) == (5, "p", [])


def test_status_believes_two_and_names_one_that_is_behind():
    said = {name: standing(frozen=name < "r2") for name in NAMES} | {"r3": standing(2)}
    status = status_from(BANK, NAMES, said, {}, 1)
    assert (status.frozen, status.warnings) == (True, ["r3 is behind"])


def test_one_replica_cannot_change_the_roster():
    quorum = QuorumConnection(AccessToken(**PLACE)).quorum
    roster = wire.Roster(manifest_version=9, replicas=[{"name": "r0", "address": "127.0.0.1:1"}])
    for line in quorum.lines:
        said = wire.AskResponse(roster=roster if line.name == "r0" else None)
        line.ask = lambda *_, said=said: said
    assert (quorum.learn_roster(), quorum.needed) == (False, 3)


def test_a_slow_replica_finishes_an_answer_that_a_liar_began():
    quorum, has_lied = QuorumConnection(AccessToken(**PLACE)).quorum, threading.Event()

    def more(name, cursor):
        page = cursor[0]
        assert name != "r2" or has_lied.wait(60)
        if (name, page) == ("r0", 3):
            has_lied.set()
            return wire.Answer(failure=failure_of(errors.NotFound("no more")))
        return wire.Answer(pages=[cursor], cursor=bytes([page + 1]) if page < 4 else b"")

    for line in quorum.lines:
        line.more = partial(more, line.name)
    first = dict.fromkeys(quorum.lines[:3], wire.Answer(pages=[b"\0"], cursor=b"\1"))
    assert b"".join(quorum.pages(first)) == bytes(range(5))


def flipped(data):
    return data.replace(b"wire", b"wirf")


@pytest.mark.parametrize("lie", ["altered", "cut", "other", "behind", "refused", "large"])
def test_a_liar_cannot_fail_a_fetch(honest, folder, lie, tmp_path, monkeypatch):
    honest.commit(payment("other"))
    for run in ("r", "other"):
        honest.disclose(f"{BANK}/{run}", out=tmp_path / run)
    true, other = (tmp_path / "r").read_bytes(), (tmp_path / "other").read_bytes()
    false = {"altered": flipped(true), "cut": true[:-9], "other": other, "behind": true}
    false["large"] = b"".join(bundle.encode([next(read_records(io.BytesIO(true)))] * 5000))

    def stream(remote, _request, _reply):
        if remote._credential.address != LISTED[0].address:
            yield api.FetchResponse(chunk=true)
        elif lie == "refused":
            raise errors.Unauthenticated("revoked")
        else:
            yield api.FetchResponse(chunk=false[lie], behind=lie == "behind")

    monkeypatch.setattr(Remote, "stream", stream)
    monkeypatch.setattr(
        "fednode.sdk.client.fetch.read_credential", lambda *_: Grant(**PLACE, lineage=BANK)
    )
    places = {"grants": ["g"], "trust": folder / "federation.txt", "out": tmp_path / "b"}
    got = fednode.fetch(f"{BANK}/r", limits={"bytes": "64K"}, **places)
    assert (got.report.verdict, got.gaps) == ("verified", [])
    assert (tmp_path / "b").read_bytes() == true
