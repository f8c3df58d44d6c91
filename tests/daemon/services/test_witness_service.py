"""A served peer as a C2SP witness, over real HTTP."""

import json
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

import fednode
from fednode import Proposal
from fednode.daemon.local import LocalFederation
from fednode.errors import BadFile
from fednode.peer.directory import init_directory
from fednode.tlog.checkpoint import Checkpoint, cosigned_at
from fednode.tlog.keys import VerifierKey
from fednode.tlog.note import Note
from fednode.tlog.signing import SigningKey, sign_note
from fednode.tlog.witness_protocol import MAX_REQUEST_BYTES, origin_hash, write_request
from fednode.trust.addresses import Address
from tests.support.peers import BANK, NOTARY, cli, eventually
from tests.support.ports import free_address
from tests.support.witnesses import OUTSIDER, follow, identity_of, rely_on

RACED = SigningKey("raced.example/log", bytes(32))
STEP = Proposal("tool", f"{BANK}/run", "pay")


def post(url, body):
    return httpx.post(f"{url}/add-checkpoint", content=body, trust_env=False, timeout=30)


def monitor(url, origin):
    return httpx.get(f"{url}/{origin_hash(origin)}/checkpoint", trust_env=False, timeout=30)


def first_head(root):
    return write_request(0, [], sign_note(Note(Checkpoint(RACED.name, 1, root).text), RACED))


@pytest.fixture
def notary(tmp_path):
    with LocalFederation(tmp_path / "notary", [NOTARY]) as peers:
        yield peers


@pytest.fixture
def bank(tmp_path):
    return init_directory(tmp_path / "bank", BANK).path


def test_the_recorded_session_gets_the_specified_answers(notary, shared):
    session = json.loads((shared / "vectors/tlog/witness-session.json").read_text())
    origin = session["origin"]
    url = follow(notary[NOTARY], free_address(), [(origin, session["log_vkey"])])
    key = VerifierKey.parse(identity_of(notary[NOTARY]).witness_key)
    notary.start()
    assert monitor(url, origin).status_code == 404
    last = None
    for step in session["steps"]:
        body = step["body"].encode()
        answer = post(url, body)
        assert answer.status_code == step["status"], step["step"]
        if step["status"] == 200:
            last = Note.parse(body.partition(b"\n\n")[2] + answer.content)
            assert cosigned_at(last, key)
        if step["status"] == 409:
            assert answer.text == f"{Checkpoint.parse(last.text).size}\n"
            assert answer.headers["content-type"] == "text/x.tlog.size"
    shown = Note.parse(monitor(url, origin).content)
    assert shown.text == last.text
    assert shown.signed_by(VerifierKey.parse(session["log_vkey"]))
    assert cosigned_at(shown, key)
    assert notary.stop() == [0]
    assert "Traceback" not in notary.log(NOTARY).read_text()


def test_one_rival_wins_a_race_beside_bad_clients_and_a_kill_forgets_nothing(notary):
    address = free_address()
    url = follow(notary[NOTARY], address, [(RACED.name, RACED.verifier)])
    notary.start()
    with ExitStack() as stack:
        mute, slow = (
            stack.enter_context(socket.create_connection(Address.parse(address), 30))
            for _ in range(2)
        )
        mute.sendall(b"POST /add-che")
        slow.sendall(b"POST /add-checkpoint HTTP/1.1\r\nHost: w\r\nContent-Length: 99\r\n\r\nold")
        roots = [bytes([number]) * 32 for number in range(12)]
        with ThreadPoolExecutor(len(roots)) as pool:
            statuses = list(pool.map(lambda root: post(url, first_head(root)).status_code, roots))
        assert sorted(statuses) == [200] + [409] * 11
        assert post(url, b"x" * (MAX_REQUEST_BYTES + 1)).status_code == 413
        assert post(url, b"\xff").status_code == 400
        assert slow.makefile("rb").read().startswith(b"HTTP/1.1 408")
        assert mute.recv(99) == b""
    notary.stop(kill=True)
    notary.start()
    winner = roots[statuses.index(200)]
    assert Checkpoint.parse(Note.parse(monitor(url, RACED.name).content).text).root == winner
    assert post(url, first_head(winner).replace(b"old 0", b"old 1")).status_code == 200
    assert post(url, first_head(b"z" * 32).replace(b"old 0", b"old 1")).status_code == 422


def test_a_busy_port_is_a_coded_error(bank):
    address = free_address()
    follow(bank, address, [])
    with socket.create_server(Address.parse(address)):
        refused = cli("serve", "-C", bank, expect=None)
    assert refused.code
    assert f"error[port-busy]: cannot listen on {address}" in refused.err


def test_a_federation_log_is_refused_at_the_start(bank):
    key = VerifierKey.parse(identity_of(bank).log_key)
    follow(bank, free_address(), [(key.name, key)])
    assert "own federation" in cli("serve", "-C", bank, expect=None).err


@pytest.mark.parametrize(
    ("address", "origin", "vkey", "cause"),
    [
        ("7480", "log", RACED.verifier, r"witness\.listen"),
        ("127.0.0.1:1", "", RACED.verifier, "not an origin"),
        ("127.0.0.1:1", "log", "log", r"name\+id\+key"),
        ("127.0.0.1:1", "log", SigningKey("w", bytes(32), 4).verifier, "type 4"),
    ],
)
def test_a_bad_setting_is_named(bank, address, origin, vkey, cause):
    follow(bank, address, [(origin, vkey)])
    with pytest.raises(BadFile, match=cause):
        identity_of(bank)


def check_bundle(peer, manifest):
    """A bundle verifies, and with a quorum of one that takes the outsider's cosignature."""
    node = peer.commit(STEP)
    anchor = peer.anchor()
    assert (anchor.cosignatures, anchor.quorum, anchor.witnessed) == (1, 1, True)
    bundle = manifest.with_name("run.bundle")
    peer.disclose(node, out=bundle)
    assert cli("verify", bundle, "--trust", manifest, "--json").json["verdict"] == "verified"
    return anchor


def test_one_peer_witnesses_another_federation_and_is_retried_while_down(notary, tmp_path):
    with LocalFederation(tmp_path / "bank", [BANK]) as banks:
        key = VerifierKey.parse(identity_of(banks[BANK]).log_key)
        url = follow(notary[NOTARY], free_address(), [(key.name, key)])
        manifest = rely_on(banks[BANK], identity_of(notary[NOTARY]).witness_key, url)
        banks.start(anchor_every=0.2)
        with fednode.connect(banks[BANK]) as peer:

            def problem():
                sinks = {sink["name"]: sink["problem"] for sink in peer.status()["sinks"]}
                return sinks[f"witness {OUTSIDER}"]

            peer.commit(STEP)
            assert "no answer" in problem()
            assert peer.status()["anchored_size"] == 0
            notary.start()
            eventually(lambda: peer.status()["witnessed_size"] and not problem())
            anchor = check_bundle(peer, manifest)
        assert Note.parse(monitor(url, key.name).content).text == Note.parse(anchor.note).text


@pytest.fixture
def aics():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    home = Path(os.environ.get("FEDNODE_TEST_WITNESS") or cache / "fednode/aics-witness")
    if not (home / "bin/aics-witness").exists():
        pytest.skip("needs aics-witness: run bash .ci/install-witness")
    return home / "bin/aics-witness"


def test_an_independent_witness_cosigns_our_anchors(aics, bank, tmp_path):
    address, key = free_address(), VerifierKey.parse(identity_of(bank).log_key)
    environment = os.environ | {"AICS_WITNESS_CONFIG": str(tmp_path / "witness.json")}

    def run(*arguments):
        return subprocess.check_output([aics, *arguments], env=environment, text=True, timeout=60)

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(Address.parse(address)) == 0

    printed = run("init", "--name", "aics.example/w", "--listen", address).split()
    vkey = next(word for word in printed if word.startswith("aics.example/w+"))
    run("add-log", "--origin", key.name, "--vkey", str(key))
    manifest = rely_on(bank, vkey, f"http://{address}")
    with subprocess.Popen([aics, "serve", "--listen", address], env=environment) as witness:
        try:
            eventually(listens)
            with fednode.open(bank) as peer:
                peer.commit(STEP)
                first = peer.anchor()
            # After an open, its size is learnt from a conflict and a proof is sent.
            with fednode.open(bank) as peer:
                second = check_bundle(peer, manifest)
        finally:
            witness.terminate()
    assert first.size < second.size
    assert cosigned_at(Note.parse(second.note), VerifierKey.parse(vkey))
