"""A log whose only witness is litewitness, which has `add-checkpoint` and nothing else."""

import shutil
from contextlib import closing

import httpx
import pytest

import fednode
from fednode import Proposal
from fednode.errors import WitnessesAbsent
from fednode.peer.directory import init_directory
from fednode.peer.directory_lock import EMBEDDED
from fednode.peer.embedded import Embedded
from fednode.peer.open import OpenPeer
from fednode.sdk.peer import Peer
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.note import Note
from fednode.tlog.witness_protocol import origin_hash, write_request
from fednode.trust.manifest import OutsideWitness
from tests.support.litewitness import litewitness, ml_dsa_key, ml_dsa_line
from tests.support.peers import BANK, cli
from tests.support.witnesses import OUTSIDER, identity_of, rely_on

STEP = Proposal("tool", f"{BANK}/run", "pay")


@pytest.fixture
def witness():
    with litewitness() as started:
        yield started


@pytest.fixture
def bank(tmp_path, witness):
    path = init_directory(tmp_path / "bank", BANK).path
    witness.follow(identity_of(path).log_key)
    rely_on(path, str(witness.key), witness.url)
    return path


def grow(path):
    with fednode.open(path) as peer:
        peer.commit(STEP)
        anchor = peer.anchor()
    assert anchor.witnessed
    return anchor


def relay(path, witness, old):
    """Commits, and passes on the head of an exchange, as any member could."""
    with closing(OpenPeer(path, EMBEDDED)) as opened:
        Peer(Embedded(opened)).commit(STEP)
        head = opened.coordinator.signer.head()
        proof = opened.coordinator.signer.prove([old], head.size)[0].hashes
    request = write_request(old, proof, Note.parse(head.note))
    httpx.post(f"{witness.url}/add-checkpoint", content=request, trust_env=False).raise_for_status()


def recover(path, witness):
    draft = path.with_name("recovery.txt")
    ended = cli("recover", "--out", draft, "-C", path, "--json").json
    witness.follow(identity_of(path).log_key)
    for action in "sign", "join":
        assert cli("federation", action, draft, "-C", path).code == 0
    with fednode.open(path) as peer:
        assert peer.anchor().witnessed
    return ended["final_size"], ended["gap"]


def test_it_cosigns_across_starts_and_a_bundle_verifies(bank, witness, tmp_path):
    assert grow(bank).size < grow(bank).size
    monitored = f"{witness.url}/{origin_hash(f'{BANK}/_log/1')}/checkpoint"
    assert httpx.get(monitored, trust_env=False).status_code == 404
    with fednode.open(bank) as peer:
        peer.disclose(f"{BANK}/run", out=tmp_path / "run.fedproof")
    report = fednode.verify(tmp_path / "run.fedproof", trust=bank / "federation.txt")
    assert report.verdict == "verified" and list(report.anchors[0].cosigned) == [OUTSIDER]


def test_a_head_that_someone_else_submitted_strands_nobody(bank, witness):
    relay(bank, witness, grow(bank).size)
    grow(bank)


@pytest.mark.parametrize("anchors", [0, 2])
@pytest.mark.parametrize("relayed", [False, True])
def test_a_whole_store_recovers_with_no_gap(bank, witness, anchors, relayed):
    size = max((grow(bank).size for _ in range(anchors)), default=0)
    if relayed:
        relay(bank, witness, size)
    assert recover(bank, witness) == (size + relayed, False)


@pytest.mark.parametrize("commits", [0, 10])
def test_an_old_copy_signs_nothing_and_recovers_with_a_gap(bank, witness, commits):
    grow(bank)
    copy = shutil.copytree(bank, bank.with_name("copy"))
    if commits:
        # Enough to outgrow the size that the witness will name.
        with fednode.open(copy) as peer:
            peer.commit_many([STEP] * commits)
    cosigned = grow(bank).size
    if commits:
        with fednode.open(copy) as peer, pytest.raises(WitnessesAbsent):
            peer.anchor()
    size, gap = recover(copy, witness)
    assert gap and size > cosigned


def test_other_cosignatures_do_not_overfill_its_requests(bank, witness):
    """It reads 10 KiB, and four ML-DSA lines have more."""
    note = Note.parse(grow(bank).note)
    size = Checkpoint.parse(note.text).size
    full = note.with_lines(ml_dsa_line(f"w{number}", note.text) for number in range(4))
    url = f"{witness.url}/add-checkpoint"
    assert httpx.post(url, content=write_request(size, [], full), trust_env=False).is_error
    with closing(OpenPeer(bank, EMBEDDED)) as opened:
        listed = OutsideWitness(OUTSIDER, witness.key, witness.url)
        assert opened.coordinator.anchoring.outside._offer(listed, size, full)[0] == 200


def test_an_ml_dsa_witness_counts(witness, tmp_path):
    """litewitness judges each request, and torchwood's ML-DSA cosigner signs what it accepts."""
    path, key = init_directory(tmp_path / "bank", BANK).path, ml_dsa_key("pq.example/w")
    witness.follow(identity_of(path).log_key)
    manifest = rely_on(path, str(key), witness.url)

    def http(url, body, _seconds):
        answer = httpx.post(url, content=body, trust_env=False)
        if answer.status_code != 200:
            return answer.status_code, answer.content
        return 200, ml_dsa_line(key.name, body.split(b"\n\n")[1] + b"\n").to_bytes()

    for _ in range(2):
        with closing(OpenPeer(path, EMBEDDED)) as opened:
            opened.coordinator.world.transport.http = http
            peer = Peer(Embedded(opened))
            peer.commit(STEP)
            assert peer.anchor().witnessed
            peer.disclose(f"{BANK}/run", out=tmp_path / "run.fedproof")
    report = fednode.verify(tmp_path / "run.fedproof", trust=manifest, strict=True)
    assert report.verdict == "verified" and report.as_of is not None
