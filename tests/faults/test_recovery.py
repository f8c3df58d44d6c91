"""`fednode recover`, and what it does to old refs, old bundles and completeness."""

import pytest

import fednode
from fednode.errors import AcrossGap, Disputed, Frozen
from fednode.federation.witness.watcher import checkpoint_of
from fednode.peer.admin.manifest import sign_manifest
from fednode.peer.admin.recovery import draft_recovery
from fednode.peer.directory import PeerDirectory
from tests.support.peers import BANK, NOTARY, VENDOR, cli, eventually
from tests.support.sites import NEVER

RUN = f"{BANK}/run"


def codes(report):
    return {finding.code for finding in report.findings}


def recover(peers, draft):
    made = cli("recover", "--out", draft, "-C", peers[BANK], "--json").json
    peers.sign_and_join(draft)
    return made


def test_a_recovery_that_lost_entries_says_so_and_keeps_the_rest(peers, tmp_path):
    before, after, draft = (tmp_path / name for name in ("before", "after", "next.txt"))
    kept = peers.work("early")
    old = peers.copy_bank("old")
    lost = peers.work("lost", 3)
    with fednode.connect(peers[BANK]) as bank:
        bank.disclose(RUN, out=before)
    peers.restore_bank(old)
    eventually(lambda: peers.status(BANK)["frozen"])

    assert recover(peers, draft) | {"file": ""} == {
        "file": "",
        "generation": 2,
        "final_size": 6,
        "gap": True,
    }
    with fednode.connect(peers[BANK]) as bank:
        assert not bank.status()["frozen"]
        with pytest.raises(fednode.Refused, match="set its policy again"):
            bank.commit(fednode.Proposal("tool", f"{BANK}/hasty", "new"))
        assert bank.disclose(f"{BANK}/hasty", out=after).lacking == []
        assert fednode.verify(after, trust=draft, expect=f"{BANK}/hasty").verdict == "verified"
        bank.set_policy("[[rule]]\nname = 'any'\nrequire = 'true'")
        bank.commit(fednode.Proposal("tool", f"{BANK}/fresh", "new", [kept.ref]))
        assert bank.disclose(f"{BANK}/fresh", out=after).lacking == []
        assert fednode.verify(after, trust=draft, expect=f"{BANK}/fresh").verdict == "verified"
        with pytest.raises(AcrossGap):
            bank.run(RUN).commit("tool", "resumed")
        cli("release", RUN, "-C", peers[BANK])
        resumed = bank.run(RUN).commit("tool", "resumed")
        assert bank.anchor().witnessed
        bank.disclose(RUN, out=after)

    for pin in (peers.manifest, draft):
        assert lost in fednode.verify(before, trust=pin, expect=RUN).nodes
        assert kept in fednode.verify(after, trust=pin, expect=resumed.ref).nodes
        whole = fednode.verify(after, trust=pin, expect=RUN)
        assert (whole.verdict, codes(whole)) == ("insufficient", {"generation-gap"})


def test_a_recovery_that_lost_nothing_leaves_runs_whole(peers, tmp_path):
    shared = fednode.Proposal("tool", RUN, "early", share_with=[VENDOR])
    with fednode.connect(peers[BANK]) as bank:
        early = bank.commit(shared)
        (tmp_path / "kept").write_bytes(bank.anchor().note)
        draft = tmp_path / "next.txt"
        assert not cli("recover", "--out", draft, "-C", peers[BANK], "--json").json["gap"]
        with pytest.raises(Frozen):
            bank.commit(shared)
        peers.sign_and_join(draft)
        peers.resume_bank()
        peers.work("later")
        bank.disclose(RUN, out=tmp_path / "run", since=tmp_path / "kept")
    report = fednode.verify(
        tmp_path / "run", trust=peers.manifest, expect=RUN, since=tmp_path / "kept"
    )
    assert (report.verdict, report.anchors[0].generation) == ("verified", 2)
    with fednode.connect(peers[VENDOR]) as vendor:
        assert vendor.commit(fednode.Proposal("tool", f"{VENDOR}/run", "x", [early.ref]))


def test_witnesses_refuse_a_final_head_that_sheds_what_they_cosigned(peers, tmp_path):
    peers.work("early")
    old = peers.copy_bank("old")
    with fednode.connect(peers[BANK]) as bank:
        short = checkpoint_of(bank.anchor().note)
    peers.work("awkward", 3)
    peers.restore_bank(old)
    draft = tmp_path / "next.txt"
    draft_recovery(PeerDirectory.load(peers[BANK]), short, draft)
    refused = cli("federation", "sign", draft, "-C", peers[VENDOR], expect=2)
    assert "does not cover" in refused.err

    # Even if a majority signs it without looking, the witnesses cosign nothing of the new log.
    for prefix in (BANK, VENDOR):
        sign_manifest(PeerDirectory.load(peers[prefix]), draft)
    for prefix in (VENDOR, NOTARY, BANK):
        cli("federation", "join", draft, "-C", peers[prefix])
    with fednode.connect(peers[BANK]) as bank:
        peers.resume_bank()
        node = bank.commit(fednode.Proposal("tool", f"{BANK}/new", "x", share_with=[VENDOR]))
        assert bank.anchor().cosignatures == 0
    assert peers.bank_as_seen_by(NOTARY)["state"] == "unreconciled"
    with fednode.connect(peers[VENDOR]) as vendor, pytest.raises(Disputed):
        vendor.commit(fednode.Proposal("tool", f"{VENDOR}/run", "x", [node.ref]))


def test_since_and_max_age_from_the_command_line(peers, tmp_path):
    kept, plain, proven = (tmp_path / name for name in ("kept", "plain", "proven"))
    bank, trust = ("-C", peers[BANK]), ("--trust", peers.manifest)
    peers.work("early")
    cli("anchor", "create", "--out", kept, *bank)
    peers.work("later", 4)
    cli("disclose", RUN, "--out", plain, *bank)
    cli("verify", plain, "--since", kept, *trust, expect=3)
    cli("grant", "create", "--lineage", RUN, "--out", tmp_path / "grant", *bank)
    cli("fetch", RUN, "--grant", tmp_path / "grant", "--since", kept, "--out", proven, *trust)
    cli("verify", proven, "--since", kept, "--max-age", "1h", *trust)
    assert "too-old" in cli("verify", proven, "--max-age", "0s", *trust, expect=3).out
    cli("verify", proven, "--max-age", "soon", *trust, expect=2)


def test_a_recovery_past_a_silent_witness_is_mended_by_declaring_the_gap(peers, tmp_path):
    peers.work("early")
    old = peers.copy_bank("old")
    peers.stop(NOTARY)
    with fednode.connect(peers[BANK]) as bank:
        bank.commit(fednode.Proposal("tool", RUN, "lost"))
        assert bank.anchor().cosignatures == 1
    peers.stop(VENDOR)
    peers.restore_bank(old)
    peers.start(NOTARY, anchor_every=NEVER)
    hasty, mended = tmp_path / "hasty.txt", tmp_path / "mended.txt"
    assert VENDOR in cli("recover", "--out", hasty, "-C", peers[BANK], expect=2).err
    cli("recover", "--out", hasty, "--unwitnessed", "-C", peers[BANK])
    for prefix in (BANK, NOTARY):
        cli("federation", "sign", hasty, "-C", peers[prefix])
    cli("federation", "join", hasty, "-C", peers[BANK])
    peers.start(VENDOR, anchor_every=NEVER)
    eventually(lambda: peers.bank_as_seen_by(VENDOR)["state"] == "unreconciled")

    cli("recover", "--out", mended, "--declare-gap", "-C", peers[BANK])
    peers.sign_and_join(mended)
    peers.resume_bank()
    peers.work("later", lineage=f"{BANK}/new")
    assert peers.bank_as_seen_by(VENDOR)["state"] == "ok"
    with fednode.connect(peers[BANK]) as bank:
        bank.disclose(RUN, out=tmp_path / "run")
    assert codes(fednode.verify(tmp_path / "run", trust=mended, expect=RUN)) == {"generation-gap"}


def test_a_copy_from_before_a_recovery_freezes(peers, tmp_path):
    peers.work("early")
    old = peers.copy_bank("old")
    recover(peers, tmp_path / "next.txt")
    peers.restore_bank(old)
    assert "old one" in eventually(lambda: peers.status(BANK)["frozen_because"])
