"""`health` fails when a commit would, with or without one being tried, and recovers by itself."""

import resource
import shutil
import signal
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

import fednode
from fednode import errors
from fednode.peer.directory import init_directory
from fednode.peer.directory_lock import COMMAND
from fednode.peer.open import OpenPeer
from fednode.peer.write_probe import WriteProbe
from fednode.rpc.client import Connection
from fednode.rpc.credentials import AccessToken, read_credential
from tests.support.operations import scrape, served
from tests.support.peers import BANK, cli, configure, eventually
from tests.support.ports import free_address
from tests.support.postgres import execute, new_server

OFTEN = "from fednode.peer import write_probe as probe; probe.PERIOD_SECONDS = 0.1\n"
NEVER = "from fednode.peer import write_probe as probe; probe.PERIOD_SECONDS = 3600\n"
STEP = fednode.Proposal("tool", f"{BANK}/run", "work", fields={"data": bytes(20_000)})


@pytest.fixture
def bank(tmp_path):
    return init_directory(tmp_path / "bank", BANK).path


@contextmanager
def watching(path):
    """As a stranger, with no token."""
    token = read_credential(path / "owner.token", AccessToken)
    with closing(Connection(BANK, token.address, token.certificate.encode())) as connection:
        yield lambda: connection.ailment(60)


def fails_with(path, words):
    with watching(path) as ailment:
        eventually(lambda: words in ailment())
    assert words in cli("health", "-C", path, expect=1).out


def recovers(path):
    with watching(path) as ailment, fednode.connect(path, retry_for=60) as peer:
        eventually(lambda: not ailment())
        peer.commit(STEP)


def limit_files(process, size):
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_an_idle_peer_finds_that_its_store_takes_no_write(bank):
    address = free_address()
    with served(bank, OFTEN, metrics_listen=address) as process:
        limit_files(process, 4096)
        fails_with(bank, "takes no write")
        assert f"PROBLEM: {BANK} cannot commit" in cli("status", "-C", bank, expect=1).out
        metrics = scrape(address)
        assert metrics["fednode_healthy"] == 0
        assert metrics["fednode_background_errors_total", "storage-failure", "write probe"] > 1
        limit_files(process, resource.RLIM_INFINITY)
        recovers(bank)
        assert scrape(address)["fednode_healthy"] == 1
    assert (bank / "serve.log").read_text().count("write probe failed") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_failed_commit_fails_health_at_once(bank):
    with served(bank, NEVER) as process, fednode.connect(bank) as peer, watching(bank) as ailment:
        limit_files(process, 4096)
        with pytest.raises(errors.StorageFailure):
            peer.commit(STEP)
        assert "takes no write" in ailment()


def fill_and_free(bank, disk):
    """In a mount namespace of its own, where `disk` is small."""
    bank, ballast = Path(bank), Path(disk, "ballast")
    configure(bank, f"sqlite://{disk}/store.db")
    with served(bank, OFTEN), fednode.connect(bank) as peer:
        kept = [peer.commit(STEP).ref]
        ballast.write_bytes(bytes(shutil.disk_usage(disk).free - 2**20))
        fails_with(bank, "takes no write")
        with pytest.raises(errors.StorageFailure, match="full"):
            for _ in range(1000):
                kept.append(peer.commit(STEP).ref)
        assert "cannot commit" in cli("status", "-C", bank, expect=1).out
        assert [node.ref for node in peer.query(kind="tool")] == kept
        ballast.unlink()
        recovers(bank)
        assert [node.ref for node in peer.query(kind="tool")][:-1] == kept
    cli("fsck", "-C", bank)


def test_a_store_whose_disk_fills(bank, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = 'mount -t tmpfs -o size=16m tmpfs "$0" && exec "$@"'
    inside = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, disk]
    if not shutil.which("unshare") or subprocess.run([*inside, "true"], check=False).returncode:
        pytest.skip("needs a mount namespace")
    code = "import sys, tests.daemon.test_health as it; it.fill_and_free(*sys.argv[1:])"
    root = Path(__file__).parents[2]
    subprocess.run([*inside, sys.executable, "-c", code, bank, disk], cwd=root, check=True)


def test_an_idle_peer_seldom_syncs_and_its_commits_always_do(bank):
    with closing(OpenPeer(bank, COMMAND)) as peer:
        probe, store, levels, sent = WriteProbe(peer), peer.coordinator.partition.store, [], []
        store.write(
            lambda tables: tables.session._session._connection.set_trace_callback(sent.append)
        )
        for _ in range(30):
            probe.run()
        level = "FULL"
        for sql in sent:
            level = sql.split()[-1] if sql.startswith("PRAGMA synchronous") else level
            levels += [level] * sql.startswith("INSERT INTO meta")
        assert levels == ["NORMAL"] * 29 + ["FULL"]
        with pytest.raises(ZeroDivisionError):
            store._writer.exclusively(lambda tables: tables.session.rehearse(lambda: 1 / 0))
        assert store.write(lambda tables: tables.session.one("PRAGMA synchronous")) == (2,)


def test_a_database_that_is_away_or_holds_the_writer_up(bank):
    psycopg = pytest.importorskip("psycopg")
    with new_server() as server:
        configure(bank, server.url())
        with served(bank, f"{OFTEN}probe._STUCK_SECONDS = 1"):
            with psycopg.connect(server.url()) as rival:
                rival.execute("LOCK TABLE meta IN EXCLUSIVE MODE")
                with watching(bank) as ailment:
                    eventually(lambda: "stuck" in ailment())
            recovers(bank)
            server.crash()
            fails_with(bank, "database is away")
            server.start()
            recovers(bank)


def test_a_fenced_peer(bank, postgres):
    configure(bank, postgres)
    # It would otherwise exit within a second.
    stay = "from fednode.daemon import standby; standby._CHECK_SECONDS = 3600"
    with served(bank, OFTEN + stay) as process:
        process.send_signal(signal.SIGSTOP)
        execute(postgres, "UPDATE meta SET value = (value::int + 1)::text WHERE name = 'opened'")
        execute(
            postgres,
            "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory' "
            "AND pid IN (SELECT pid FROM pg_stat_activity WHERE application_name = 'fednode')",
        )
        process.send_signal(signal.SIGCONT)
        fails_with(bank, "no longer its database's writer")


def test_checks_cause_no_write_and_probes_add_no_entry(bank):
    def files():
        return {path.name: path.read_bytes() for path in bank.glob("**/*-wal")}

    with served(bank, OFTEN), fednode.connect(bank) as peer:
        size, before = peer.status()["size"], files()
        eventually(lambda: files() != before)
        assert peer.status()["size"] == size
    with served(bank, f"{NEVER}probe.WriteProbe.run = str"), watching(bank) as ailment:
        before = files()
        assert {ailment() for _ in range(200)} == {""}
        assert before and files() == before
