"""Each change of membership, made with the commands while real peers run."""

import signal
import socket

import pytest

import fednode
from fednode import Proposal
from fednode.errors import (
    BadManifest,
    DirectoryBusy,
    InvalidInput,
    NotOwned,
    RetiredKey,
)
from fednode.peer.directory import init_directory
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.keys import VerifierKey
from fednode.tlog.note import Note
from fednode.tlog.signing import sign_note
from fednode.trust.drafting import Draft
from fednode.trust.federation import Federation
from fednode.v1 import peer_pb2 as rpc
from tests.support.members import RUN, Members, command
from tests.support.peers import BANK, NOTARY, VENDOR, eventually
from tests.support.ports import free_address, free_port

NEW, EU = "new.example", f"{BANK}/eu"


@pytest.fixture
def members(tmp_path):
    with Members(tmp_path, [BANK, VENDOR, NOTARY]) as members:
        yield members


@pytest.fixture
def running(members):
    members.serve(*members.listed)
    members.work()
    return members


def rotate(members, prefix, role, at):
    files = members[prefix] / "keys"
    old = (files / f"{role}.key").read_bytes()
    assert command("key", "rotate", role, "-C", members[prefix])["new"]
    members.step()
    assert (files / f"{role}.key").read_bytes() == old
    members.change(prefix, at=at)
    eventually(lambda: not list(files.glob("*.next")))
    assert all(old not in file.read_bytes() for file in files.iterdir())
    members.work()


def test_a_run_spans_every_change_and_verifies_from_version_1(running):
    members, processes = running, dict(running.processes)
    rotate(members, BANK, "log", at=NOTARY)
    rotate(members, VENDOR, "log", at=VENDOR)
    rotate(members, NOTARY, "witness", at=BANK)
    rotate(members, BANK, "admin", at=VENDOR)
    for prefix, at in ((BANK, BANK), (VENDOR, NOTARY)):
        retired = members.tls_of(prefix)
        rotate(members, prefix, "tls", at=at)
        members.check_certificate_refused(retired, NOTARY)

    listen, api = free_address(), free_address()
    command("federation", "move", "--listen", listen, "--api", api, "-C", members[VENDOR])
    members.change(VENDOR)
    config = members.directory(VENDOR).config
    assert (config.listen, config.api) == (listen, api)
    members.work()

    unused = VerifierKey("future.example", 6, bytes(1312))
    members.change(options=["--outside-witness", f"future.example={unused}"])
    members.work()

    init_directory(members[NEW], NEW)
    members.serve(NEW)
    summary = members.draft(*members.listed, NEW)
    members.listed.append(NEW)
    assert summary["tolerated_liars"] == dict.fromkeys(members.listed, 0)
    members.sign(*members.listed)
    command("federation", "join", members.next, "-C", members[NEW])
    members.join(BANK)
    assert members.work().anchors[0].witness_count == 3

    members.listed.remove(NOTARY)
    members.change(options=["--remove", NOTARY])
    members.check_certificate_refused(members.tls_of(NOTARY), BANK)
    members.work()

    ref = command("federation", "handover", EU, "-C", members[BANK])["ref"]
    init_directory(members[EU], EU, admin_key=members[BANK] / "keys/admin.key")
    members.draft(EU, options=["--handover", f"{EU}={ref}"])
    # The bank's two partitions are one voter of three.
    assert members.sign(BANK, EU)["votes_short"] == 1
    members.sign(NEW)
    command("federation", "join", members.next, "-C", members[EU])
    members.join(BANK)
    members.serve(EU)
    members.listed.append(EU)
    members.work()

    assert all(one.poll() is None for one in processes.values())
    for bundle in members.bundles:
        report = fednode.verify(bundle, trust=members[BANK] / "federation.txt", expect=RUN)
        assert report.verdict == "verified", (bundle, report.findings)


def test_old_parents_are_backed_again_after_a_rotation_and_kept_until_then(running):
    def gaps():
        bundle = running.root / "after.fedproof"
        assert not running.ask(BANK, "disclose", RUN, out=bundle).lacking
        report = fednode.verify(bundle, trust=running[BANK] / "federation.txt", expect=RUN)
        assert report.verdict == "verified", report.findings
        return {one.code for one in report.not_checked} & {"replaced-signers", "unwitnessed-parent"}

    eventually(lambda: not gaps())
    # So the anchor behind the first parent is not the head that the manifest will record.
    running.work()
    command("key", "rotate", "log", "-C", running[VENDOR])
    running.draft(VENDOR)
    running.sign(*running.listed)
    running.stop(VENDOR, kill=True)
    command("federation", "join", running.next, "-C", running[BANK])
    assert "replaced-signers" in gaps()
    running.serve(VENDOR)
    eventually(lambda: not gaps())


def test_a_stolen_log_key_counts_only_up_to_its_recorded_head(running):
    stolen = running.directory(VENDOR).log_signer(Federation.read(running.manifest).entry(VENDOR))
    good = running.ask(VENDOR, "anchor")
    command("key", "rotate", "log", "-C", running[VENDOR])
    running.draft(VENDOR)
    # The owner itself signs past that head, while the draft goes round.
    running.work()
    running.sign(*running.listed)
    running.join(BANK)
    pin = running.directory(BANK).federation()
    assert pin.check_head(good.note).has_quorum
    false = sign_note(Note(Checkpoint(stolen.verifier.name, good.size + 1, bytes(32)).text), stolen)
    with pytest.raises(RetiredKey):
        pin.check_head(false.to_bytes())
    rumour = rpc.GossipRequest(rumours=[rpc.Rumour(anchor=false.to_bytes())])
    for callee in (BANK, VENDOR):
        running.call(running.tls_of(NOTARY), callee, rumour, rpc.GossipResponse)
    running.work()
    assert {peer["state"] for peer in running.ask(BANK, "status")["peers"]} == {"ok"}


def test_a_peer_that_a_thief_has_frozen_recovers_under_a_new_key(running):
    stolen = running.directory(VENDOR).log_signer(Federation.read(running.manifest).entry(VENDOR))
    size = running.ask(VENDOR, "anchor").size
    false = sign_note(Note(Checkpoint(stolen.verifier.name, size, bytes(32)).text), stolen)
    rumour = rpc.GossipRequest(rumours=[rpc.Rumour(anchor=false.to_bytes())])
    running.call(running.tls_of(NOTARY), VENDOR, rumour, rpc.GossipResponse)
    eventually(lambda: running.ask(VENDOR, "status")["frozen"])
    command("key", "rotate", "log", "-C", running[VENDOR])
    assert not command("recover", "--out", running.next, "-C", running[VENDOR])["gap"]
    running.sign(*running.listed)
    running.join(BANK)
    running.ask(VENDOR, "set_policy", "rule = []")
    running.ask(VENDOR, "confirm")
    running.work()
    entry = running.directory(BANK).federation().entry(VENDOR)
    assert entry.generation == 2
    assert entry.log_key.public != stolen.verifier.public


def test_a_removal_waits_until_the_parents_taken_from_that_member_are_anchored(running):
    node = running.step()
    running.listed.remove(VENDOR)
    running.draft(options=["--remove", VENDOR])
    with pytest.raises(RetiredKey, match=f"took parents from {VENDOR}"):
        running.sign(BANK)
    eventually(lambda: running.ask(VENDOR, "anchor").witnessed)
    # That anchor lies past the head that this draft records.
    with pytest.raises(RetiredKey):
        running.sign(BANK)
    running.change(options=["--remove", VENDOR])
    eventually(lambda: running.ask(BANK, "anchor").witnessed)
    bundle = running.root / "after.fedproof"
    running.ask(BANK, "disclose", RUN, out=bundle)
    report = fednode.verify(bundle, trust=running.manifest, expect=[RUN, node.ref])
    assert report.verdict == "verified", report.findings


def test_a_member_that_is_gone_is_removed_by_abandoning_its_last_parents(running):
    node = running.step()
    running.stop(VENDOR, kill=True)
    running.listed.remove(VENDOR)
    running.draft(options=["--remove", VENDOR])
    with pytest.raises(RetiredKey) as raised:
        running.sign(BANK)
    assert "--abandon-parents" in raised.value.remedy
    command("federation", "sign", running.next, "--abandon-parents", "-C", running[BANK])
    assert running.sign(NOTARY)["complete"]
    running.join(BANK)
    eventually(lambda: running.ask(BANK, "anchor").witnessed)
    bundle = running.root / "after.fedproof"
    lacking = running.ask(BANK, "disclose", RUN, out=bundle).lacking
    assert any(f"The parent {VENDOR}@" in line and "left out" in line for line in lacking)
    whole = fednode.verify(bundle, trust=running.manifest, expect=RUN)
    assert (whole.verdict, whole.runs) == ("verified", [RUN])
    assert fednode.verify(bundle, trust=running.manifest, expect=node.ref).verdict == "insufficient"


def test_abandoning_parents_overrules_no_other_check(running):
    node = running.step()
    running.stop(VENDOR, kill=True)
    init_directory(running[EU], EU, admin_key=running[BANK] / "keys/admin.key")
    running.draft(EU, options=["--remove", VENDOR, "--handover", f"{EU}={node.ref}"])
    with pytest.raises(BadManifest, match="not the node by which this log handed over"):
        command("federation", "sign", running.next, "--abandon-parents", "-C", running[BANK])


def test_an_old_forged_or_rival_manifest_is_refused_by_join_and_by_gossip(running):
    def signed(version, name, *signers):
        witness = VerifierKey(name, 4, name.encode().ljust(32))
        assert (
            running.draft(options=["--outside-witness", f"{name}={witness}"])["version"] == version
        )
        draft = Draft.parse(running.next.read_bytes())
        for prefix in signers:
            draft = draft.signed(running.directory(prefix).admin_signers()[-1])
        return draft

    rival = signed(2, "rival", VENDOR, NOTARY)
    running.next.write_bytes(signed(2, "true", BANK, VENDOR).to_bytes())
    running.join(BANK)
    joined = (running[BANK] / "federation.txt").read_bytes()
    minority, elsewhere = signed(3, "minority", NOTARY), signed(3, "other", VENDOR, NOTARY)
    forged = Draft.after(
        minority.base, Note(minority.note.text).with_lines(elsewhere.note.lines), minority.change
    )
    refused = {
        "is old": Draft.parse(running.manifest.read_bytes()),
        "rival": rival,
        "lacks the signatures": minority,
        "does not match": forged,
    }
    for cause, draft in refused.items():
        running.next.write_bytes(draft.to_bytes())
        with pytest.raises(BadManifest, match=cause):
            running.ask(BANK, "join", running.next)
        rumour = rpc.GossipRequest(rumours=[rpc.Rumour(manifest=draft.note.to_bytes())])
        running.call(running.tls_of(NOTARY), BANK, rumour, rpc.GossipResponse)
        assert (running[BANK] / "federation.txt").read_bytes() == joined
    rumour = rpc.GossipRequest(rumours=[rpc.Rumour(manifest=elsewhere.note.to_bytes())])
    running.call(running.tls_of(NOTARY), BANK, rumour, rpc.GossipResponse)
    assert running.has_joined(BANK, 3)


def test_announced_changes_survive_a_restart_and_another_version(members):
    before = members.directory(BANK).config
    for role in ("log", "witness", "admin", "tls"):
        command("key", "rotate", role, "-C", members[BANK])
        announced = members.directory(BANK).identity()
        assert not command("key", "rotate", role, "-C", members[BANK])["new"]
        assert members.directory(BANK).identity() == announced
    port = before.api.rpartition(":")[2]
    moves = ["--listen", free_address(), "--api", f"127.0.0.2:{port}"]
    command("federation", "move", *moves, "-C", members[BANK])
    members.serve(*members.listed)
    members.work()
    members.change(options=["--outside-witness", f"w={VerifierKey('w', 4, bytes(32))}"], at=VENDOR)
    assert members.directory(BANK).config.api == before.api
    members.change(BANK)
    assert members.directory(BANK).config.api == f"127.0.0.2:{port}"
    members.work()
    members.stop(BANK, kill=True)
    members.serve(BANK)
    members.work()


def test_peers_that_were_slow_when_a_change_cut_them_off_still_learn_of_it(members):
    command("key", "rotate", "tls", "-C", members[BANK])
    command("federation", "move", "--listen", free_address(), "-C", members[BANK])
    members.draft(BANK)
    members.sign(*members.listed)
    members.serve(*members.listed)
    slow = [members.processes[one] for one in (VENDOR, NOTARY)]
    try:
        for process in slow:
            process.send_signal(signal.SIGSTOP)
        command("federation", "join", members.next, "-C", members[BANK])
    finally:
        for process in slow:
            process.send_signal(signal.SIGCONT)
    eventually(lambda: all(members.has_joined(one, 2) for one in members.listed))


def test_a_busy_port_for_peers_does_not_keep_agents_from_the_new_address(members):
    port = free_port()
    moves = ["--listen", f"127.0.0.1:{port}", "--api", free_address()]
    command("federation", "move", *moves, "-C", members[BANK])
    members.draft(BANK)
    members.sign(*members.listed)
    members.serve(BANK)
    with socket.create_server(("127.0.0.1", port)):
        command("federation", "join", members.next, "-C", members[BANK])
        assert members.has_joined(BANK, 2)
    eventually(lambda: "listening works again" in members.log(BANK).read_text())
    socket.create_connection(("127.0.0.1", port)).close()


def test_a_handover_needs_an_empty_prefix_and_is_final(members):
    with fednode.open(members[BANK]) as bank:
        used = bank.commit(Proposal("tool", f"{BANK}/us/run", "tick"))
        bank.commit(Proposal("tool", f"{BANK}/europe", "tick"))
        with pytest.raises(InvalidInput, match=f"contains {BANK}/us/run"):
            bank.hand_over(f"{BANK}/us")
        for prefix in (BANK, f"{VENDOR}/eu"):
            with pytest.raises(NotOwned):
                bank.hand_over(prefix)
        node, other = bank.hand_over(EU), bank.hand_over(f"{BANK}/asia")
        assert (node.kind, node.name, bank.hand_over(EU).ref) == ("handover", EU, node.ref)
    with fednode.open(members[BANK]) as bank:
        for lineage in (EU, f"{EU}/run"):
            with pytest.raises(NotOwned, match="handed over"):
                bank.commit(Proposal("tool", lineage, "tick"))
        bank.commit(Proposal("tool", f"{BANK}/europe", "tock"))
    init_directory(members[EU], EU, admin_key=members[BANK] / "keys/admin.key")
    for wrong in (used, other):
        members.draft(EU, options=["--handover", f"{EU}={wrong.ref}"])
        with pytest.raises(BadManifest, match="not the node by which"):
            members.sign(BANK)
        with pytest.raises(BadManifest, match="cannot check that"):
            members.sign(EU)
    members.draft(EU, options=["--handover", f"{EU}={node.ref}"])
    with fednode.open(members[BANK]), pytest.raises(DirectoryBusy, match="must be checked"):
        members.sign(BANK)
    assert members.sign(BANK)["signed"] == [BANK]


def test_an_admin_key_rotates_beside_an_embedded_program(members):
    command("key", "rotate", "admin", "-C", members[BANK])
    with fednode.open(members[BANK]) as bank:
        assert len(members.draft(BANK)["kept"]) == 3
        assert members.sign(BANK, VENDOR)["complete"]
        assert bank.join(members.next) == 2
    directory = members.directory(BANK)
    assert [key.verifier for key in directory.admin_signers()] == [
        directory.federation().current.members[BANK].admin_key
    ]


def test_a_draft_that_lacks_an_anchor_says_what_to_run_and_a_false_one_is_not_signed(members):
    directory = members.directory(BANK)
    entry = directory.federation().entry(BANK)
    false = sign_note(
        Note(Checkpoint(entry.origin, 5, bytes(32)).text), directory.log_signer(entry)
    )
    (members.root / "anchor").write_bytes(false.to_bytes())
    command("key", "rotate", "log", "-C", members[BANK])
    with pytest.raises(BadManifest, match="no anchor was given") as raised:
        members.draft(BANK)
    assert "fednode anchor create" in raised.value.remedy
    members.draft(BANK, options=["--head", members.root / "anchor"])
    with pytest.raises(BadManifest, match="does not contain"):
        members.sign(BANK)


@pytest.mark.parametrize(
    "arguments",
    [
        ["key", "rotate", "house"],
        ["key", "rotate", "log", "--admin-key", "file"],
        ["federation", "move"],
        ["federation", "move", "--listen", "0.0.0.0:7400"],
        ["federation", "move", "--listen", "nowhere"],
        ["federation", "move", "--listen", "127.0.0.1:7400", "--api", "127.0.0.1:7400"],
    ],
)
def test_a_refused_change_leaves_the_directory_as_it_was(tmp_path, arguments):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    init_directory(tmp_path, BANK)
    before = files()
    with pytest.raises(InvalidInput):
        command(*arguments, "-C", tmp_path)
    assert files() == before
