"""What a home and a replica sign and join, with nothing served."""

import pytest

from fednode import errors
from fednode.peer.admin.manifest import create_manifest
from fednode.peer.directory import ADMIN_KEY, FEDERATION, IDENTITY, PeerDirectory, init_directory
from fednode.replication.layout import lay_out
from fednode.replication.members import home as home_module
from fednode.replication.members.home import Home
from fednode.replication.members.replacing import draft_replacement, prepare_replica
from fednode.replication.members.replica_consent import join_as_replica, sign_as_replica
from fednode.tlog.checkpoint import Checkpoint
from fednode.trust.drafting import draft_version
from fednode.trust.federation import Federation
from tests.support.peers import BANK, NOTARY, VENDOR, cli


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(home_module, "_RETRY_SECONDS", 0)
    lay_out(tmp_path / "bank", BANK)
    return Home(tmp_path / "bank")


def draft_with(home, prefix):
    other = init_directory(home.path.parent / prefix, prefix)
    draft = home.path.parent / f"{prefix}.txt"
    create_manifest(draft, [home.path / IDENTITY, other.path / IDENTITY])
    return draft


def replacement(home, name):
    new, draft = home.path.parent / name, home.path.parent / f"{name}.txt"
    prepare_replica(new, home.path / FEDERATION, BANK, "")
    draft_replacement(home, "replica-1", new / "replica.json", draft, unanchored=[BANK])
    return draft


def sign(home, number, draft):
    replica = PeerDirectory.load(home.path / f"replica-{number}")
    return sign_as_replica(replica, draft, False, False)


def test_no_replica_is_given_the_admin_key_or_a_token(tmp_path):
    home = tmp_path / "bank"
    made = cli("replicas", "init", home, "--prefix", BANK, "--json").json
    cli("replicas", "new", home / "spare", "--from", home / FEDERATION, "--prefix", BANK)
    assert len(made["replicas"]) == 4
    assert [*home.rglob("admin.key"), *home.rglob("*.token")] == [
        home / ADMIN_KEY,
        home / "owner.token",
    ]


def test_a_home_signs_no_rival_of_a_draft_that_it_signed(home):
    assert home.sign(draft_with(home, VENDOR)).waiting_for == VENDOR
    rival = draft_with(home, NOTARY)
    with pytest.raises(errors.BadManifest, match="already signed another version 1"):
        home.sign(rival)
    assert home.sign(rival, replace_draft=True).signed == (BANK,)


def test_a_home_signs_no_draft_with_other_replicas(home, tmp_path):
    lay_out(tmp_path / "impostor", BANK)
    with pytest.raises(errors.BadManifest, match="misstates the owner and the replicas"):
        home.sign(draft_with(Home(tmp_path / "impostor"), VENDOR))


def test_a_home_joins_only_through_running_replicas(home):
    with pytest.raises(errors.ReplicasAway, match="only running replicas can join"):
        home.join(home.path / FEDERATION)


def test_a_replacement_needs_three_replicas_which_sign_no_rival(home):
    draft = replacement(home, "replica-5")
    waiting = [sign(home, number, draft).waiting_for for number in (2, 3, 4)]
    assert waiting == [
        f"2 more replicas of {BANK}, {BANK}",
        f"1 more replica of {BANK}, {BANK}",
        BANK,
    ]
    with pytest.raises(errors.BadManifest, match="already signed another version 2"):
        sign(home, 2, replacement(home, "replica-6"))


def test_a_replica_signs_no_head_that_its_log_lacks(home):
    draft, base = replacement(home, "replica-5"), Federation.read(home.path / FEDERATION)
    false = Checkpoint(base.entry(BANK).origin, 7, bytes(32))
    draft.write_bytes(draft_version(base, [home.identity], heads=[false]).to_bytes())
    with pytest.raises(errors.BadManifest, match="that this log does not contain"):
        sign(home, 2, draft)


def test_a_replacement_that_cannot_be_drafted_changes_nothing(home, tmp_path):
    manifest, new = home.path / FEDERATION, tmp_path / "replica-5"
    before = (home.path / IDENTITY).read_bytes()
    for folder, prefix, cause in (
        ("replica-2", BANK, "has had a replica named"),
        ("Replica 5", BANK, "is no replica's name"),
        ("replica-5", VENDOR, "lists no replicated partition"),
    ):
        with pytest.raises(errors.FednodeError, match=cause):
            prepare_replica(tmp_path / folder, manifest, prefix, "")
        assert not (tmp_path / folder).exists()
    prepare_replica(new, manifest, BANK, "")
    with pytest.raises(errors.BadManifest, match="does not list replica-5"):
        join_as_replica(PeerDirectory.load(new), manifest)
    for old, cause in (("replica-9", "has no replica"), ("replica-1", "only running replicas")):
        with pytest.raises(errors.FednodeError, match=cause):
            draft_replacement(home, old, new / "replica.json", tmp_path / "next.txt")
    assert (home.path / IDENTITY).read_bytes() == before
