"""Publishing and exporting, with real peers and the real command line."""

import socket

import pytest

import fednode
from fednode.daemon.local import LocalFederation
from fednode.files import CONFIG
from fednode.graph.refs import Ref
from fednode.peer.directory import FEDERATION
from fednode.trust.federation import Federation
from tests.support.peers import BANK, VENDOR, cli, eventually
from tests.support.s3 import set_aws
from tests.support.tlog_files import accepts, read_policy, read_proof

STEP = fednode.Proposal("tool", f"{BANK}/run", "work")
LOG = f"{BANK}/_log/1"


def configure(directory, locations):
    config = directory / CONFIG
    text = config.read_text().replace("# [publish]", "[publish]")
    config.write_text(text.replace('# to = ["public"]', f"to = {locations!r}"))


def test_a_served_peer_publishes_past_a_sink_that_is_down(tmp_path):
    with LocalFederation(tmp_path, [BANK, VENDOR]) as peers:
        home, federation = peers[BANK], Federation.read(peers.manifest)
        configure(home, ["blocked", "public"])
        (home / "blocked").write_text("a file is in the way")

        def witnessed(sink):
            path = home / sink / LOG / "checkpoint"
            head = path.exists() and federation.check_head(path.read_bytes())
            return head.size if head and head.has_quorum else 0

        def problems():
            return {sink["name"] for sink in bank.status()["sinks"] if sink["problem"]}

        peers.start(anchor_every=3600)
        with fednode.connect(home) as bank:
            bank.commit(STEP)
            old = bank.anchor()
            eventually(lambda: witnessed("public") == old.size)
            eventually(lambda: problems() == {"publish blocked"})
            (home / "blocked").unlink()
            eventually(lambda: witnessed("blocked") == old.size and not problems())
            ref = bank.commit(STEP).ref
            cli("export", "proof", ref, "--out", tmp_path / "proof", "-C", home)
            bank.commit(STEP)
            size = bank.status()["size"]
        assert peers.stop(BANK) == [0]
    assert witnessed("public") == size + 1
    assert "Traceback" not in peers.log(BANK).read_text()

    proof = read_proof((tmp_path / "proof").read_bytes())
    proof.check_inclusion(Ref.parse(ref).id)
    policy = cli("export", "quorum", "--trust", peers.manifest, BANK).out
    assert f"group _witnesses 1 {VENDOR}\n" in policy
    assert accepts(read_policy(policy.encode()), proof.note)

    (tmp_path / "old").write_bytes(old.note)
    verify = ["anchor", "verify", home / "public" / LOG / "checkpoint", "--trust", peers.manifest]
    verify += ["--since", tmp_path / "old", "--tiles"]
    assert cli(*verify, home / "public").out.startswith("verified")
    cli(*verify, tmp_path / "absent", expect=2)
    cli(*verify, peers[VENDOR], expect=3)


def test_a_peer_that_is_not_served_publishes_by_command(bank, tmp_path):
    assert "no anchor" in cli("anchor", "publish", "--to", tmp_path, "-C", bank, expect=2).err
    assert not (bank / "store.sqlite").exists()
    configure(bank, ["public"])
    with fednode.open(bank) as peer:
        for _ in range(20):
            peer.commit(STEP)
        (tmp_path / "old").write_bytes(peer.anchor().note)
        # The directory is locked, and one location fails.
        to = ["--to", bank / CONFIG, "--to", "copy"]
        done = cli("anchor", "publish", *to, "-C", bank, "--json", cwd=tmp_path, expect=2)
        assert [row["location"] for row in done.rows] == ["copy"]
        assert (tmp_path / "copy" / LOG / "checkpoint").read_bytes() == peer.anchor().note
        peer.commit(STEP)
    new = tmp_path / "new"
    size = cli("anchor", "create", "--out", new, "-C", bank, "--json").json["size"]
    assert (bank / "public" / LOG / "checkpoint").read_bytes() == new.read_bytes()
    tile = bank / "public" / LOG / f"tile/0/000.p/{size}"
    tile.write_bytes(bytes(32) + tile.read_bytes()[32:])
    since = ["--since", tmp_path / "old", "--tiles", bank / "public"]
    cli("anchor", "verify", new, "--trust", bank / FEDERATION, *since, expect=1)
    absent = f"{BANK}@sha256:{'0' * 64}"
    assert "not-found" in cli("export", "proof", absent, "--out", new, "-C", bank, expect=2).err


def test_a_sink_that_hangs_holds_up_neither_commits_nor_the_stop(tmp_path, monkeypatch):
    pytest.importorskip("obstore")
    with socket.create_server(("127.0.0.1", 0)) as mute, LocalFederation(tmp_path, [BANK]) as peers:
        endpoint = f"http://127.0.0.1:{mute.getsockname()[1]}"
        set_aws(monkeypatch, endpoint, AWS_ACCESS_KEY_ID="key", AWS_SECRET_ACCESS_KEY="secret")
        configure(peers[BANK], ["s3://audit", "public"])
        peers.start(anchor_every=3600)
        mute.settimeout(60)
        with fednode.connect(peers[BANK]) as bank:
            bank.commit(STEP)
            bank.anchor()
            with mute.accept()[0]:
                bank.commit(STEP)
                note = bank.anchor().note
                assert peers.stop() == [0]
    assert (peers[BANK] / "public" / LOG / "checkpoint").read_bytes() == note
