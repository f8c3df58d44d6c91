"""A log and its only witness, which is outside. Both are real; a test can alter what passes."""

import shutil
from contextlib import closing, contextmanager

import pytest

from fednode import Proposal
from fednode.errors import Frozen, NoAnswer, Unconfirmed, WitnessesAbsent
from fednode.federation.witness.guest_logs import GuestLogs
from fednode.federation.witness.watcher import checkpoint_of
from fednode.peer.admin.manifest import create_manifest, sign_manifest
from fednode.peer.directory import IDENTITY, init_directory
from fednode.peer.directory_lock import EMBEDDED
from fednode.peer.embedded import Embedded
from fednode.peer.open import OpenPeer
from fednode.sdk.peer import Peer
from fednode.tlog.keys import VerifierKey
from fednode.tlog.note import Note
from fednode.tlog.witness_protocol import Refusal, origin_hash, write_request
from tests.support.peers import BANK, NOTARY, cli
from tests.support.witnesses import OUTSIDER, identity_of, rely_on

STEP = Proposal("tool", f"{BANK}/run", "pay")


class Pair:
    def __init__(self, root, notary):
        self.notary = notary
        self.path = init_directory(root / "bank", BANK).path
        key = VerifierKey.parse(identity_of(self.path).log_key)
        self.origin = key.name
        self.guests = GuestLogs(notary.coordinator, {key.name: [key]})
        rely_on(self.path, notary.directory.identity().witness_key, "http://127.0.0.1:1")
        self.submit = self.guests.add_checkpoint
        self.monitor = self.guests.checkpoint

    @contextmanager
    def opened(self, path=None):
        with closing(OpenPeer(path or self.path, EMBEDDED)) as opened:
            opened.coordinator.world.transport.http = self.http
            self.coordinator = opened.coordinator
            yield Peer(Embedded(opened))

    def http(self, url, body, _seconds):
        try:
            return 200, self.monitor(url.split("/")[-2]) if body is None else self.submit(body)
        except Refusal as refusal:
            return refusal.status, refusal.body

    def grow(self):
        with self.opened() as peer:
            peer.commit(STEP)
            assert peer.anchor().witnessed

    def backup(self):
        """Like a disk's snapshot, it cannot tell that it is a copy."""
        unaware = shutil.ignore_patterns("store.place")
        return shutil.copytree(self.path, self.path.with_name("backup"), ignore=unaware)

    def held(self):
        return self.guests.checkpoint(origin_hash(self.origin))


@pytest.fixture
def pair(tmp_path):
    with closing(OpenPeer(init_directory(tmp_path / "notary", NOTARY).path, EMBEDDED)) as notary:
        yield Pair(tmp_path, notary)


def refusing(status, reason=""):
    def refuse(_):
        raise Refusal(status, reason)

    return refuse


def problem(peer):
    (sink,) = peer.status()["sinks"]
    assert sink["name"] == f"witness {OUTSIDER}"
    return sink["problem"]


@pytest.mark.parametrize("has_anchor", [False, True])
def test_an_old_copy_freezes_on_the_signed_head(pair, has_anchor):
    if has_anchor:
        pair.grow()
    backup = pair.backup()
    pair.grow()
    with pair.opened(backup) as peer:
        before = peer.status()["anchored_size"]
        for act in (lambda: peer.commit(STEP), peer.anchor):
            with pytest.raises(Frozen):
                act()
        assert peer.status()["anchored_size"] == before


@pytest.mark.parametrize(
    ("has_anchor", "monitor"), [(False, "absent"), (True, "absent"), (True, "lagging")]
)
def test_an_old_copy_signs_nothing_on_a_bare_size(pair, has_anchor, monitor):
    if has_anchor:
        pair.grow()
    old = pair.held() if has_anchor else b""
    pair.monitor = refusing(404) if monitor == "absent" else lambda _: old
    backup = pair.backup()
    pair.grow()
    with pair.opened(backup) as peer:
        before = peer.status()["anchored_size"]
        # Enough to outgrow the size that the witness names.
        peer.commit_many([STEP] * 10)
        with pytest.raises(WitnessesAbsent):
            peer.anchor()
        assert "may be an old copy" in problem(peer)
        assert (peer.status()["frozen"], peer.status()["anchored_size"]) == (False, before)


@pytest.mark.parametrize("delivered", [False, True])
def test_an_anchor_whose_answer_was_lost_strands_nobody(pair, delivered):
    def lose(body):
        if delivered:
            pair.guests.add_checkpoint(body)
        raise NoAnswer("cut")

    pair.monitor = refusing(404)
    with pair.opened() as peer:
        peer.commit(STEP)
        pair.submit = lose
        assert not peer.anchor().witnessed
    pair.submit = pair.guests.add_checkpoint
    pair.grow()


def test_a_head_that_someone_else_submitted_strands_nobody(pair):
    with pair.opened() as peer:
        peer.commit(STEP)
        pair.submit(write_request(0, [], Note.parse(pair.coordinator.signer.head().note)))
    pair.grow()


def test_a_rival_history_freezes_the_running_copy(pair):
    backup = pair.backup()
    with pair.opened(backup) as peer:
        peer.commit_many([STEP] * 10)
        pair.grow()
        with pytest.raises(Frozen):
            peer.anchor()


def test_a_false_size_alerts_and_freezes_nothing(pair):
    with pair.opened() as peer:
        peer.commit(STEP)
        pair.submit = refusing(409, "999")
        assert not peer.anchor().witnessed
        assert "size 999" in problem(peer)
        peer.commit(STEP)
        pair.submit = pair.guests.add_checkpoint
        assert peer.anchor().witnessed
        assert problem(peer) == ""


def test_retries_are_bounded(pair):
    asked = []

    def waver(body):
        asked.append(body)
        raise Refusal(409, str(len(asked) % 2))

    with pair.opened() as peer:
        peer.commit(STEP)
        pair.submit = waver
        assert not peer.anchor().witnessed
    assert len(asked) == 4


@pytest.mark.parametrize("answer", [refusing(404), refusing(409), lambda _: b"", lambda _: b"ok\n"])
def test_only_a_cosignature_clears(pair, answer):
    pair.submit = answer
    with pair.opened() as peer:
        peer.commit(STEP)
        with pytest.raises(WitnessesAbsent):
            peer.anchor()
        assert OUTSIDER in problem(peer)


def test_a_frozen_witness_cosigns_nothing_and_still_shows_its_head(pair):
    pair.grow()
    held = pair.held()
    pair.notary.coordinator.signer.freeze("it is an old copy")
    with pytest.raises(Frozen):
        pair.submit(write_request(checkpoint_of(held).size, [], Note.parse(held)))
    assert pair.held() == held


def test_a_backup_of_a_witness_cosigns_nothing(pair, tmp_path):
    pair.grow()
    held, key = pair.held(), VerifierKey.parse(identity_of(pair.path).log_key)
    cli("backup", "--out", tmp_path / "copy", "-C", pair.notary.directory.path)
    with closing(OpenPeer(tmp_path / "copy", EMBEDDED)) as copy, pytest.raises(Unconfirmed):
        GuestLogs(copy.coordinator, {key.name: [key]}).add_checkpoint(
            write_request(checkpoint_of(held).size, [], Note.parse(held))
        )


def test_a_log_that_joins_the_federation_is_no_guest_and_keeps_its_history(pair, tmp_path):
    pair.grow()
    held, notary, manifest = pair.held(), pair.notary.directory, tmp_path / "joint.txt"
    twin = init_directory(tmp_path / "twin", BANK)
    create_manifest(manifest, [notary.path / IDENTITY, twin.path / IDENTITY])
    for directory in (notary, twin):
        sign_manifest(directory, manifest)
    pair.notary.join(manifest.read_bytes())
    with pytest.raises(Refusal) as refused:
        pair.submit(write_request(checkpoint_of(held).size, [], Note.parse(held)))
    assert refused.value.status == 404
    pair.notary.close()
    with closing(OpenPeer(notary.path, EMBEDDED)) as reopened:
        assert reopened.coordinator.watcher.of(pair.origin).cosigned == held


def test_a_recovery_ends_the_log_where_the_outside_witness_saw_it(pair):
    pair.grow()
    backup = pair.backup()
    pair.grow()
    with pair.opened(backup) as peer:
        monitor, pair.monitor = pair.monitor, refusing(404)
        head, gap, _ = peer.find_final_head()
        assert gap and head.size == checkpoint_of(pair.held()).size + 1
        pair.monitor = monitor
        assert peer.find_final_head()[:2] == (checkpoint_of(pair.held()), True)


@pytest.mark.parametrize("answer", [refusing(409, str(2**63 - 1)), refusing(409), lambda _: b""])
def test_an_answer_that_names_no_size_and_signs_nothing_is_silence(pair, answer):
    pair.grow()
    pair.submit = answer
    with pair.opened() as peer, pytest.raises(WitnessesAbsent):
        peer.find_final_head()


def test_a_bare_size_never_shows_that_there_is_no_gap(pair):
    pair.grow()
    pair.submit, pair.monitor = refusing(409, str(checkpoint_of(pair.held()).size)), refusing(404)
    with pair.opened() as peer:
        assert peer.find_final_head(unwitnessed=True).gap


def test_a_head_for_monitors_that_the_log_did_not_sign_hides_no_gap(pair):
    pair.grow()
    backup = pair.backup()
    pair.grow()
    held = Note.parse(pair.held())
    pair.monitor = lambda _: Note(held.text, held.lines[1:]).to_bytes()
    with pair.opened(backup) as peer:
        assert peer.find_final_head().gap


@pytest.mark.parametrize("is_cosigned", [False, True])
def test_a_head_that_is_relayed_with_no_proof_does_not_lock_its_owner_out(pair, is_cosigned):
    pair.grow()
    with pair.opened() as peer:
        peer.commit(STEP)
        if not is_cosigned:
            pair.submit = refusing(503)
            pair.coordinator.anchoring.anchor()
            peer.commit(STEP)
        head = Note.parse(pair.coordinator.signer.head().note)
        pair.submit = refusing(503)
    pair.submit = pair.guests.add_checkpoint
    with pytest.raises(Refusal):
        pair.submit(write_request(0, [], head))
    pair.grow()
