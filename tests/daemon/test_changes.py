"""Each change of membership, made with the commands while real peers run."""

import io
import json
import socket
from contextlib import closing, redirect_stdout

import pytest

import fednode
from fednode import Proposal
from fednode.cli.main import app
from fednode.daemon.directory import PeerDirectory, init_directory
from fednode.daemon.local import LocalFederation
from fednode.errors import (
    BadManifest,
    DirectoryBusy,
    InvalidInput,
    NotOwned,
    RetiredKey,
    UnpinnedCertificate,
)
from fednode.rpc.transport import GrpcTransport
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.note import Note, VerifierKey
from fednode.trust.certificate import pem_to_der
from fednode.trust.federation import Draft, Federation
from fednode.v1 import peer_pb2 as rpc
from tests.support.peers import BANK, NOTARY, VENDOR, eventually

NEW, EU, RUN = "new.example", f"{BANK}/eu", f"{BANK}/run"


def command(*arguments):
    with redirect_stdout(io.StringIO()) as out:
        app([*map(str, arguments), "--json"], standalone_mode=False)
    return json.loads(out.getvalue())


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Members(LocalFederation):
    def __init__(self, root, prefixes):
        super().__init__(root, prefixes)
        self.listed = list(prefixes)
        self.next = self.root / "next.txt"
        self.bundles = []

    def serve(self, *prefixes):
        for prefix in prefixes:
            config = self[prefix] / "fednode.toml"
            config.write_text(config.read_text().replace("every = 1.0", "every = 0.1"))
        self.start(*prefixes, anchor_every=3600)

    def directory(self, prefix):
        return PeerDirectory.load(self[prefix])

    def ask(self, prefix, method, *arguments, **options):
        with fednode.connect(self[prefix]) as peer:
            return getattr(peer, method)(*arguments, **options)

    def draft(self, *identities, options=()):
        files = [self[prefix] / "identity.json" for prefix in identities]
        old = self[BANK] / "federation.txt"
        return command(
            "federation", "create", self.next, *files, "--from", old, *options, "-C", self[BANK]
        )

    def sign(self, *prefixes):
        return [command("federation", "sign", self.next, "-C", self[one]) for one in prefixes][-1]

    def join(self, prefix):
        """The others must learn it by themselves."""
        version = command("federation", "join", self.next, "-C", self[prefix])["version"]
        for one in self.listed:
            eventually(lambda one=one: self.has_joined(one, version))

    def has_joined(self, prefix, version):
        """Its owner.token is the last thing to follow a manifest."""
        federation = self.directory(prefix).federation()
        entry = federation.entry(prefix)
        token = json.loads((self[prefix] / "owner.token").read_text())
        pinned = (token["address"], pem_to_der(token["certificate"].encode()))
        return (
            federation.version == version
            and pinned == (entry.api_address, entry.certificate)
            and self.ask(prefix, "status")["manifest_version"] == version
        )

    def change(self, *identities, options=(), at=BANK):
        self.draft(*identities, options=options)
        self.sign(*self.listed)
        self.join(at)

    def step(self):
        """One more step of the bank's run, on a parent from the vendor."""
        offer = Proposal("tool", f"{VENDOR}/run", "offer", share_with=[BANK])
        parents = [self.ask(VENDOR, "commit", offer)]
        return self.ask(BANK, "commit", Proposal("tool", RUN, "use", parents=parents))

    def work(self):
        """Leaves every log with a cosigned anchor, and the run so far in a bundle."""
        node = self.step()
        for prefix in self.listed:
            self.ask(prefix, "commit", Proposal("tool", f"{prefix}/other", "tick"))
            eventually(lambda prefix=prefix: self.ask(prefix, "anchor").witnessed)
        self.bundles.append(self.root / f"{len(self.bundles)}.fedproof")
        self.ask(BANK, "disclose", RUN, out=self.bundles[-1])
        report = fednode.verify(self.bundles[-1], trust=self.manifest, expect=[RUN, node.ref])
        assert (report.verdict, report.runs) == ("verified", [RUN]), report.findings
        return report

    def call(self, identity, callee, request, reply):
        with closing(GrpcTransport(lambda: identity)) as line:
            return line.call(self.directory(callee).federation().entry(callee), request, reply, 30)

    def tls_of(self, prefix):
        directory = self.directory(prefix)
        return directory.tls_key_pem(), directory.tls_certificate_pem()

    def check_certificate_refused(self, identity, callee):
        with pytest.raises(UnpinnedCertificate):
            self.call(identity, callee, rpc.LastSeenRequest(), rpc.LastSeenResponse)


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

    unknown = VerifierKey("future.example", 0x7F, bytes(48))
    members.change(options=["--outside-witness", f"future.example={unknown}"])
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
    false = Note(Checkpoint(stolen.verifier.name, good.size + 1, bytes(32)).text).sign(stolen)
    with pytest.raises(RetiredKey):
        pin.check_head(false.to_bytes())
    rumour = rpc.GossipRequest(rumours=[rpc.Rumour(anchor=false.to_bytes())])
    for callee in (BANK, VENDOR):
        running.call(running.tls_of(NOTARY), callee, rumour, rpc.GossipResponse)
    running.work()
    assert {peer["state"] for peer in running.ask(BANK, "status")["peers"]} == {"ok"}


def test_an_old_forged_or_rival_manifest_is_refused_by_join_and_by_gossip(running):
    def signed(version, name, *signers):
        witness = VerifierKey(name, 0x7F, name.encode())
        assert (
            running.draft(options=["--outside-witness", f"{name}={witness}"])["version"] == version
        )
        draft = Draft.parse(running.next.read_bytes())
        for prefix in signers:
            draft = draft.signed(running.directory(prefix).admin_signer())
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
    members.change(options=["--outside-witness", f"w={VerifierKey('w', 0x7F, b'w')}"], at=VENDOR)
    assert members.directory(BANK).config.api == before.api
    members.change(BANK)
    assert members.directory(BANK).config.api == f"127.0.0.2:{port}"
    members.work()
    members.stop(BANK, kill=True)
    members.serve(BANK)
    members.work()


def test_a_handover_needs_an_empty_prefix_and_is_final(members):
    with fednode.open(members[BANK]) as bank:
        used = bank.commit(Proposal("tool", f"{BANK}/us/run", "tick"))
        bank.commit(Proposal("tool", f"{BANK}/europe", "tick"))
        with pytest.raises(InvalidInput, match=f"holds {BANK}/us/run"):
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
    false = Note(Checkpoint(entry.origin, 5, bytes(32)).text).sign(directory.log_signer(entry))
    (members.root / "anchor").write_bytes(false.to_bytes())
    command("key", "rotate", "log", "-C", members[BANK])
    with pytest.raises(BadManifest, match="no anchor was given") as raised:
        members.draft(BANK)
    assert "fednode anchor create" in raised.value.remedy
    members.draft(BANK, options=["--head", members.root / "anchor"])
    with pytest.raises(BadManifest, match="does not hold"):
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
