"""A directory that was copied, or restored from an old copy."""

import pytest

import fednode
from fednode.errors import Disputed, Frozen, WitnessesAbsent
from tests.support.peers import BANK, NOTARY, VENDOR, cli, eventually


def step(name, **options):
    return fednode.Proposal("tool", f"{BANK}/run", name, **options)


def test_a_peer_restored_from_an_old_copy_freezes_and_signs_nothing(peers, tmp_path):
    kept = peers.work("early")
    old = peers.copy_bank("old")
    peers.work("lost", 3)
    seen = peers.bank_as_seen_by(VENDOR)["size"]
    peers.restore_bank(old)

    with fednode.connect(peers[BANK]) as bank:
        for attempt in (
            lambda: bank.commit(step("again")),
            lambda: bank.anchor(unwitnessed=True),
            lambda: bank.set_policy("rule = []"),
        ):
            with pytest.raises(Frozen, match="not part of this log"):
                attempt()
        assert bank.get(kept) == kept
    assert "FROZEN" in cli("status", "-C", peers[BANK], expect=1).out
    assert peers.stop(BANK) == [0]
    assert peers.bank_as_seen_by(VENDOR)["size"] == seen

    # It stays frozen with no witness in reach, and embedded too.
    peers.stop()
    with fednode.open(peers[BANK]) as bank, pytest.raises(Frozen):
        bank.commit(step("again"))


def test_an_embedded_old_copy_asks_its_witnesses_before_its_first_commit(peers):
    old = peers.copy_bank("old")
    peers.work("lost")
    with fednode.open(old) as copy, pytest.raises(Frozen):
        copy.commit(step("again"))


def test_with_no_witness_in_reach_commits_go_on_and_nothing_is_signed(peers):
    peers.stop()
    with fednode.open(peers[BANK]) as bank:
        bank.commit(step("alone"))
        with pytest.raises(WitnessesAbsent):
            bank.anchor()


@pytest.mark.parametrize(("here", "there"), [(2, 2), (1, 5), (5, 1), (3, 12)])
def test_two_copies_that_both_commit_are_caught_within_ten_rounds(peers, tmp_path, here, there):
    peers.work("shared")
    twin = peers.copy_bank("twin")
    with fednode.open(twin) as copy:
        # Both have heard their witnesses before either signs.
        copy.commit_many([step("there") for _ in range(there)])
        shared = peers.work("here", here)
        with pytest.raises(Frozen):
            copy.anchor()
        coordinator = copy.endpoint._peer.coordinator
        for _ in range(10):
            for other in coordinator.others:
                coordinator.gossip.exchange(other)

    for prefix in (VENDOR, NOTARY):
        eventually(lambda prefix=prefix: peers.bank_as_seen_by(prefix)["state"] == "forked")
    eventually(lambda: peers.status(BANK)["frozen"])
    with fednode.connect(peers[VENDOR]) as vendor, pytest.raises(Disputed):
        vendor.commit(fednode.Proposal("tool", f"{VENDOR}/run", "x", [shared.ref]))

    proof = tmp_path / "fork.fedproof"
    cli("fork", "export", BANK, "--out", proof, "-C", peers[NOTARY])
    peers.stop()
    report = cli("verify", proof, "--trust", peers.manifest, "--json", expect=1).json
    assert [finding["code"] for finding in report["findings"]] == ["fork"]
    status = cli("status", "-C", peers[VENDOR], "--json", expect=1).json
    assert status["peers"][0]["state"] == "forked"
    assert status["problems"][0].startswith(f"{BANK} has forked")
