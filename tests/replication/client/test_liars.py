"""A client among replicas of which one lies. A single real peer gives the honest answers."""

import io
import threading
import time
from functools import partial

import pytest
from google.protobuf.message_factory import GetMessageClass

import fednode
from fednode import errors
from fednode.daemon.local import LocalFederation
from fednode.peer.directory import PeerDirectory
from fednode.proof import bundle
from fednode.proof.forks import fork_proof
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
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.note import Note, SignatureLine
from fednode.tlog.signing import sign_note
from fednode.v1 import api_pb2 as api
from fednode.v1 import replica_pb2 as wire
from fednode.v1.bundle_pb2 import Record
from tests.support.members import Members, command
from tests.support.peers import BANK, eventually
from tests.support.replicas import wire as payment

NAMES = ["r0", "r1", "r2", "r3"]
LISTED = tuple(ReplicaAddress(name, f"127.0.0.1:{at + 1}", name) for at, name in enumerate(NAMES))
PLACE = {"partition": BANK, "address": "", "certificate": "", "secret": "s", "replicas": LISTED}
# The honest peer refuses these, so a lie about them starts from nothing.
MADE_UP = api.ExportForkRequest, api.VetRequest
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


def among(honest, lie, away=(), liars=("r0",)):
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
                is_made_up = name in liars and isinstance(request, MADE_UP)
                pages = [] if is_made_up else pages_from(honest, request)
                pages = lie(request, pages) if name in liars else pages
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


def marked(note):
    return Note.parse(note).with_lines([SignatureLine(VALUE, b"four", b"signature")]).to_bytes()


def first_head(records):
    return next(one.head for one in records if one.HasField("head"))


def with_a_line(records):
    records.append(Record(consistency={"note": marked(first_head(records).note)}))


def with_true_proofs(records):
    records.extend([Record(consistency={"note": first_head(records).note})] * 3)


def with_a_false_proof(records):
    records.append(Record(consistency={"note": VALUE.encode()}))


@pytest.mark.parametrize(
    "lie",
    [
        opens_all,
        *map(edited, (with_a_line, with_true_proofs, with_a_false_proof, list.pop)),
        lambda *_: [],
    ],
)
def test_a_liar_cannot_change_a_bundle(honest, lie, tmp_path):
    def of_bundles(request, pages):
        return lie(honest, request, pages) if isinstance(request, api.DiscloseRequest) else pages

    choice = {"reveal_all": True, "withhold": ["account"]}
    honest.disclose(f"{BANK}/r", out=tmp_path / "true", **choice)
    among(honest, of_bundles).disclose(f"{BANK}/r", out=tmp_path / "b", **choice)
    assert (tmp_path / "b").read_bytes() == (tmp_path / "true").read_bytes()


@pytest.fixture(scope="module")
def rotated(tmp_path_factory):
    """A peer, and a period that opens with a head of its retired key."""
    with Members(tmp_path_factory.mktemp("rotated"), [BANK]) as members:
        members.serve(BANK)
        members.ask(BANK, "commit", payment("early"))
        members.ask(BANK, "anchor")
        after = int(time.time()) + 1
        eventually(lambda: time.time() > after)
        members.ask(BANK, "commit", payment("inside"))
        command("key", "rotate", "log", "-C", members[BANK])
        members.change(BANK)
        with fednode.connect(members[BANK]) as peer:
            peer.commit(payment("late"))
            peer.anchor()
            yield peer, after


def in_the_retired_head(records):
    first_head(records).note = marked(first_head(records).note)


def in_the_later_head(records):
    later = next(one.consistency for one in records if one.HasField("consistency"))
    later.note = marked(later.note)


def with_a_prefix_twice(records):
    records.append(next(one for one in records if one.HasField("prefix")))


def with_no_prefix(records):
    records[:] = [one for one in records if not one.HasField("prefix")]


@pytest.mark.parametrize(
    "change", [in_the_retired_head, in_the_later_head, with_a_prefix_twice, with_no_prefix]
)
def test_a_liar_cannot_change_the_runs_of_a_period(rotated, change, tmp_path):
    peer, after = rotated

    def lie(request, pages):
        is_bundle = isinstance(request, api.DiscloseRequest)
        return edited(change)(peer, request, pages) if is_bundle else pages

    for name, asked in (("true", peer), ("b", among(peer, lie))):
        asked.disclose(BANK, out=tmp_path / name, show="runs", after=after)
    assert (tmp_path / "b").read_bytes() == (tmp_path / "true").read_bytes()


def about(sort, answer):
    return lambda request, pages: answer() if isinstance(request, sort) else pages


def test_a_fork_proof_is_taken_from_any_replica_if_it_convicts(honest, folder, tmp_path):
    directory = PeerDirectory.load(folder)
    entry = directory.federation().entry(BANK)
    heads = [Note(Checkpoint(entry.origin, 1, bytes([at]) * 32).text) for at in (1, 2)]
    one, other = (sign_note(head, directory.log_signer(entry)).to_bytes() for head in heads)

    def file_of(*notes):
        return b"".join(bundle.encode([Record(fork=fork_proof(*notes))]))

    def export(*notes):
        lie = about(api.ExportForkRequest, lambda: [api.ExportForkResponse(file=file_of(*notes))])
        among(honest, lie).export_fork(BANK, out=tmp_path / "proof")

    with pytest.raises(errors.NotFound):
        export(one, one)
    export(marked(one), other)
    assert (tmp_path / "proof").read_bytes() == file_of(one, other)
    assert fednode.verify(tmp_path / "proof", trust=folder / "federation.txt").convicted


def test_a_draft_is_vetted_by_a_quorum(honest):
    accepts = about(api.VetRequest, lambda: [api.VetResponse()])
    with pytest.raises(errors.FednodeError) as alone:
        honest.vet(b"no draft")
    for liars in (NAMES[:1], NAMES[:2]):
        with pytest.raises(type(alone.value)):
            among(honest, accepts, liars=liars).vet(b"no draft")
    with pytest.raises(errors.ReplicasAway):
        among(honest, accepts, away=NAMES[2:], liars=NAMES).vet(b"no draft")
    among(honest, accepts, liars=NAMES[:3]).vet(b"no draft")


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


@pytest.fixture(scope="module")
def bundles(honest, tmp_path_factory):
    out = tmp_path_factory.mktemp("bundles") / "b"

    def bundle_of(run, **choice):
        honest.disclose(f"{BANK}/{run}", out=out, **choice)
        return out.read_bytes()

    honest.commit(payment("other"))
    made = {"old": bundle_of("r")}
    honest.commit(payment("r", 2, account=VALUE))
    true = made["true"] = bundle_of("r")
    records = list(read_records(io.BytesIO(true)))
    in_the_retired_head(records)
    return made | {
        "other": bundle_of("other"),
        "open": bundle_of("r", reveal_all=True),
        "marked": b"".join(bundle.encode(records)),
        "altered": flipped(true),
        "cut": true[:-9],
        "large": b"".join(bundle.encode(records[:1] * 5000)),
    }


@pytest.fixture
def fetch_from(bundles, folder, tmp_path, monkeypatch):
    """Is given what each replica answers. They begin in that order."""

    def fetch(*answers):
        turns = [threading.Event() for _ in LISTED]

        def stream(remote, _request, _reply):
            at = [one.address for one in LISTED].index(remote._credential.address)
            assert not at or turns[at - 1].wait(60)
            turns[at].set()
            if not isinstance(answer := answers[at], str):
                raise answer("so it says")
            name = answer.removeprefix("behind ")
            yield api.FetchResponse(chunk=bundles[name], behind=name != answer)

        monkeypatch.setattr(Remote, "stream", stream)
        places = {"grants": ["g"], "trust": folder / "federation.txt", "out": tmp_path / "b"}
        got = fednode.fetch(f"{BANK}/r", limits={"bytes": "64K"}, **places)
        assert got.report.verdict == "verified"
        return (tmp_path / "b").read_bytes(), len(got.gaps)

    monkeypatch.setattr(
        "fednode.sdk.client.fetch.read_credential", lambda *_: Grant(**PLACE, lineage=BANK)
    )
    return fetch


@pytest.mark.parametrize(
    "lie",
    [
        *["old", "open", "marked", "other", "altered", "cut", "large"],
        "behind true",
        errors.Unauthenticated,
    ],
)
def test_a_liar_cannot_change_or_fail_a_fetch(bundles, fetch_from, lie):
    assert fetch_from(lie, "true", "true", "true") == (bundles["true"], 0)


@pytest.mark.parametrize("stale", ["old", errors.NotFound])
def test_a_liar_and_a_replica_that_lags_cannot_hide_the_newest_steps(bundles, fetch_from, stale):
    assert fetch_from(stale, stale, "true", "true") == (bundles["true"], 0)
    with pytest.raises(errors.ReplicasAway):
        fetch_from(stale, stale, "true", errors.NoAnswer)


def test_a_fetch_is_behind_or_refused_if_honest_replicas_say_so(bundles, fetch_from):
    assert fetch_from("old", *["behind old"] * 3) == (bundles["old"], 1)
    for error in (errors.Unauthenticated, errors.NotFound):
        with pytest.raises(error):
            fetch_from("true", error, error, error)
