"""Two peers share one PostgreSQL store, and only one of them ever writes or signs."""

import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

import fednode
from fednode.daemon.local import LocalFederation
from fednode.errors import DatabaseAway, InvalidInput, StorageFailure, StoreBusy
from fednode.peer.directory import init_directory
from fednode.store.blobs.folder import FolderObjects
from tests.faults.load import (
    LARGE,
    THRESHOLD,
    make_tokens,
    proposal,
    under_load,
    witness_saw_one_history,
)
from tests.support.audited import files_holding
from tests.support.peers import BANK, VENDOR, cli, configure, eventually
from tests.support.postgres import execute, new_server


@contextmanager
def running(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, *map(str, arguments)], text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def peer_on(url, folder, lease=10):
    configure(init_directory(folder, BANK).path, url)
    settings = folder / "fednode.toml"
    settings.write_text(settings.read_text().replace("after = 10.0", f"after = {lease}"))
    return folder


def test_a_standby_takes_over_under_load_and_loses_nothing(tmp_path, postgres):
    with LocalFederation(tmp_path, [BANK, VENDOR]) as peers:
        configure(peers[BANK], postgres)
        tokens = make_tokens(peers[BANK])
        spare = shutil.copytree(peers[BANK], tmp_path / "standby")
        peers.start(anchor_every=0.1)
        with running("-m", "fednode", "serve", "--standby", "-C", spare) as standby:
            assert "standing by" in standby.stderr.readline()
            with under_load(tokens) as told:
                told.grows(20)
                eventually(lambda: told.heads)
                peers.stop(BANK, kill=True)
                assert standby.stdout.readline().startswith("ready")
                told.grows(20)
            witness_saw_one_history(peers[VENDOR], tokens)
            told.check(spare)


PAUSED = """
import sys, fednode
from fednode.partition.auth.caller import THE_OWNER
peer = fednode.open(sys.argv[1])
step = fednode.Proposal("tool", "bank.example/load", "old")
print(peer.commit(step).ref, flush=True)
input()
signer = peer.endpoint._peer.coordinator.signer
for attempt in (signer.head, lambda: peer.commit(step), peer.anchor):
    try:
        print(attempt())
    except fednode.FednodeError as error:
        print(error.code)
"""


@pytest.mark.parametrize("successor", ["still running", "gone again"])
def test_a_paused_writer_that_wakes_can_neither_commit_nor_sign(tmp_path, postgres, successor):
    folder = peer_on(postgres, tmp_path / "old", lease=1)
    spare = shutil.copytree(folder, tmp_path / "new")
    with running("-c", PAUSED, folder) as old:
        first = old.stdout.readline().strip()
        old.send_signal(signal.SIGSTOP)
        with fednode.open(spare) as new:
            second = new.commit(proposal("new", 1)).ref
            if successor == "gone again":
                new.close()
            old.send_signal(signal.SIGCONT)
            assert old.communicate("\n")[0].split() == ["fenced"] * 3
    assert [row["ref"] for row in cli("query", "--json", "-C", spare).rows] == [first, second]


def test_a_fenced_peer_stops_serving(tmp_path, postgres):
    folder = peer_on(postgres, tmp_path / "old", lease=1)
    with running("-m", "fednode", "serve", "-C", folder) as old:
        assert old.stdout.readline().startswith("ready")
        spare = shutil.copytree(folder, tmp_path / "new")
        with pytest.raises(StoreBusy):
            fednode.open(spare)
        old.send_signal(signal.SIGSTOP)
        with fednode.open(spare):
            old.send_signal(signal.SIGCONT)
            assert "error[fenced]" in old.communicate(timeout=60)[1]
        assert old.returncode == 2


def test_a_standby_gets_the_manifest_that_was_joined_without_it(tmp_path, postgres):
    folder = peer_on(postgres, tmp_path / "old")
    spare, draft = shutil.copytree(folder, tmp_path / "new"), tmp_path / "federation.txt"
    other = init_directory(tmp_path / "vendor", VENDOR).path
    cli("federation", "create", draft, folder / "identity.json", other / "identity.json")
    for signer in (folder, other):
        cli("federation", "sign", draft, "-C", signer)
    with fednode.open(folder) as peer:
        peer.join(draft)
    with fednode.open(spare) as peer:
        assert [one["partition"] for one in peer.status()["peers"]] == [VENDOR]


def test_a_peer_rides_out_a_crash_of_its_database(tmp_path, caplog):
    caplog.set_level("INFO", "fednode.store")
    with (
        new_server(fsync="off", synchronous_commit="off") as server,
        fednode.open(peer_on(server.url(), tmp_path / "bank")) as peer,
    ):
        (weak,) = peer.status()["sinks"]
        assert "fsync is off" in weak["problem"]
        assert "synchronous_commit is off" in weak["problem"]
        kept = [peer.commit(proposal("before", 1))]
        server.crash()
        with pytest.raises(DatabaseAway):
            peer.commit(proposal("during", 1))
        server.start()
        kept.append(peer.commit(proposal("during", 1)))
        assert eventually(lambda: answer_of(peer)) == kept
    assert caplog.text.count("lost the connection") == caplog.text.count("connected again") == 1


def test_a_peer_that_lost_its_store_setting_starts_no_second_log(tmp_path, postgres, monkeypatch):
    init_directory(tmp_path, BANK)
    monkeypatch.setenv("FEDNODE_STORE", postgres)
    fednode.open(tmp_path).close()
    monkeypatch.delenv("FEDNODE_STORE")
    assert "is not the store" in cli("status", "-C", tmp_path, expect=2).err
    assert not (tmp_path / "store.sqlite").exists()


def test_a_failure_of_tls_names_its_settings(tmp_path, postgres):
    configure(init_directory(tmp_path, BANK).path, f"{postgres}&sslmode=require")
    assert "sslrootcert" in cli("status", "-C", tmp_path, expect=2).err


def test_a_missing_database_is_not_waited_for(tmp_path, postgres_server):
    folder = peer_on(postgres_server.url("mistyped"), tmp_path / "bank")
    assert "does not exist" in cli("serve", "--standby", "-C", folder, expect=2).err


def test_a_writer_that_is_stuck_in_a_transaction_loses_the_lock(tmp_path, postgres):
    folder = peer_on(postgres, tmp_path / "old", lease=0.2)

    def opens():
        with suppress(StoreBusy), fednode.open(spare):
            return True

    with fednode.open(folder) as old, pytest.raises((DatabaseAway, StorageFailure)):
        spare = shutil.copytree(folder, tmp_path / "new")
        old.endpoint._peer.coordinator.partition.store.write(lambda _: eventually(opens))
    assert opens()


@pytest.mark.parametrize("late", ["a large body", "a pack with one value erased"])
def test_what_a_fenced_peer_writes_late_is_still_erased(tmp_path, postgres, monkeypatch, late):
    shelf, put = tmp_path / "shelf", FolderObjects.put
    folder = init_directory(tmp_path / "old", BANK).path
    configure(folder, postgres, objects=str(shelf), cold=str(shelf), object_threshold=THRESHOLD)

    def after_a_takeover(self, name, data):
        if data:
            monkeypatch.setattr(FolderObjects, "put", put)
            execute(
                postgres,
                "SELECT pg_terminate_backend(pid) FROM pg_locks "
                "WHERE locktype = 'advisory' AND objid = current_schema()::regnamespace",
            )
            with fednode.open(spare) as new:
                new.erase(f"{BANK}/load", all_fields=True)
        put(self, name, data)

    with fednode.open(folder) as old:
        first, _ = old.commit_many([proposal("first", 100), proposal("second", 100)])
        old.compact("0s")
        spare = shutil.copytree(folder, tmp_path / "new")
        monkeypatch.setattr(FolderObjects, "put", after_a_takeover)
        with pytest.raises(fednode.FednodeError):
            if late == "a large body":
                old.commit(proposal("large", LARGE))
            else:
                old.erase(first.ref, all_fields=True)
    assert files_holding(shelf, [b"x" * 100])
    cli("erase", f"{BANK}/load", "--all-fields", "--yes", "-C", spare)
    assert files_holding(shelf, [b"x" * 100]) == []


def answer_of(peer):
    try:
        return list(peer.query())
    except DatabaseAway:
        return None


@pytest.mark.parametrize(
    "url", ["postgresql://u:hunter2@127.0.0.1:1/x", "postgresql://u:hunter2@["]
)
def test_no_error_quotes_the_password(tmp_path, url):
    pytest.importorskip("psycopg")
    with pytest.raises((DatabaseAway, InvalidInput)) as raised:
        fednode.open(peer_on(url, tmp_path / "bank"))
    assert "hunter2" not in raised.value.render()
