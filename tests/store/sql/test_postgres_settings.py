"""A peer with an ordinary role, on servers that log, time out or pool."""

import itertools
import re
import secrets
import shutil
from contextlib import closing, suppress
from pathlib import Path

import pytest

import fednode
from fednode.errors import StorageFailure, StoreBusy
from fednode.peer.directory import init_directory
from fednode.store.sql.database import SqlTable
from fednode.store.sql.urls import database_at
from tests.support.peers import BANK, cli, configure, eventually
from tests.support.pgbouncer import pgbouncer
from tests.support.postgres import execute, new_server

RUN = f"{BANK}/run"
UNPACKED = Path(__file__).parents[3] / "build/pgaudit/usr/lib/postgresql"
_numbers = itertools.count()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    log = tmp_path_factory.mktemp("postgres") / "log"
    with log.open("wb") as stream, new_server(log=stream, fsync="off") as made:
        version = Path(made.folder, "PG_VERSION").read_text().strip()
        modules, pgaudit = ["auto_explain"], UNPACKED / version / "lib/pgaudit.so"
        if pgaudit.exists():
            modules.append(shutil.copy(pgaudit, made.folder))
        made.stop()
        made.start(stream, fsync="off", shared_preload_libraries=",".join(modules))
        made.log = log
        yield made


class Site:
    def __init__(self, server, folder):
        self.server, self.folder, self.role = server, folder, f"peer_{next(_numbers)}"
        self.as_superuser(f"CREATE ROLE {self.role} LOGIN")
        self.as_superuser(f"CREATE DATABASE {self.role} OWNER {self.role}")
        self.url = server.url(self.role).replace("postgres@", f"{self.role}@")
        self.value = secrets.token_hex(8)

    def as_superuser(self, sql):
        return execute(self.server.url(), sql)

    def has(self, setting):
        return bool(self.as_superuser(f"SELECT 1 FROM pg_settings WHERE name = '{setting}'"))

    def set(self, settings):
        for setting in settings.split(", "):
            self.as_superuser(f"ALTER ROLE {self.role} SET {setting}")

    def follow(self, remedy):
        self.as_superuser(re.search("`(.*)`", remedy)[1])

    def directory(self, url=None):
        if not (path := self.folder / "bank").exists():
            configure(init_directory(path, BANK).path, url or self.url)
        return path

    def open(self, url=None):
        return fednode.open(self.directory(url))

    def commit(self, peer):
        return peer.commit(fednode.Proposal("tool", RUN, "wire", fields={"ssn": self.value}))

    def is_logged(self, value=None):
        data, log = (value or self.value).encode(), self.server.log.read_bytes()
        as_plan = "".join(map(str, data)).encode()
        return data in log or data.hex().encode() in log or as_plan in b"".join(log.split())

    def would_log(self):
        """Whether another client of this role has its parameters logged."""
        value = secrets.token_hex(8)
        execute(self.url, "CREATE TABLE IF NOT EXISTS other (value bytea)")
        execute(self.url, "INSERT INTO other VALUES (%b)", (value.encode(),))
        with suppress(Exception):
            execute(self.url, "SELECT %b, 1 / (random() * 0)::int", (value.encode(),))
        return self.is_logged(value)


@pytest.fixture
def site(server, tmp_path):
    return Site(server, tmp_path)


LEAKS = [
    "log_statement = 'mod'",
    "log_statement = 'all'",
    "log_min_duration_statement = 0",
    "log_min_duration_sample = 0",
    "log_transaction_sample_rate = 1",
    "auto_explain.log_min_duration = 0, auto_explain.log_verbose = on",
    "pgaudit.log = 'write', pgaudit.log_parameter = on",
]


@pytest.mark.parametrize("settings", LEAKS)
def test_a_log_of_values_is_refused_with_a_remedy_that_works(site, settings):
    if "pgaudit" in settings and not site.has("pgaudit.log"):
        pytest.skip("needs pgaudit: bash .ci/install-pgaudit")
    site.set(settings)
    assert site.would_log()
    with pytest.raises(StorageFailure, match="to its log") as refused:
        site.open()
    site.follow(refused.value.remedy)
    with site.open() as peer:
        peer.erase(site.commit(peer), ["ssn"])
    assert not site.is_logged()


@pytest.mark.parametrize("right", ["ALTER ROLE {} SUPERUSER", "GRANT SET ON PARAMETER {1} TO {0}"])
def test_a_role_that_may_keeps_its_values_out_by_itself(site, right):
    site.set("log_statement = 'all'")
    site.as_superuser(right.format(site.role, "log_parameter_max_length"))
    with site.open() as peer:
        site.commit(peer)
    assert site.would_log() and not site.is_logged()


@pytest.mark.parametrize(
    "settings", ["log_parameter_max_length_on_error = -1", "debug_print_plan = on"]
)
def test_what_any_role_may_turn_off_is_turned_off(site, settings):
    site.set(settings)
    with closing(database_at(site.url, site.folder).writer()) as session:
        session.create_table(SqlTable("bodies", "position {int} PRIMARY KEY, body {blob} NOT NULL"))
        session.run("INSERT INTO bodies VALUES (?, ?)", (1, site.value.encode()))
        with pytest.raises(StorageFailure, match="duplicate"):
            session.run("INSERT INTO bodies VALUES (?, ?)", (1, site.value.encode()))
    assert site.would_log() and not site.is_logged()


def test_logs_that_hold_no_value_are_let_be(site):
    site.set("log_statement = 'ddl', log_duration = on, auto_explain.log_min_duration = 0")
    if site.has("auto_explain.log_parameter_max_length"):
        site.set("auto_explain.log_parameter_max_length = 0")
    with site.open() as peer:
        peer.erase(site.commit(peer), ["ssn"])
    assert not site.is_logged()


def test_logging_that_is_turned_on_later_stops_commits_until_it_is_mended(site, caplog):
    def reload(change, expected):
        site.as_superuser(f"ALTER SYSTEM {change}")
        site.as_superuser("SELECT pg_reload_conf()")
        eventually(lambda: site.as_superuser("SHOW log_statement") == [(expected,)])

    with site.open() as peer:
        try:
            reload("SET log_statement = 'ddl'", "ddl")
            site.commit(peer)
            assert "lost the connection" not in caplog.text
            reload("SET log_statement = 'all'", "all")
            for _ in range(2):
                with pytest.raises(StorageFailure, match="log_statement is all"):
                    site.commit(peer)
            site.follow(caplog.text)
            site.commit(peer)
        finally:
            reload("RESET log_statement", "none")
        assert len(list(peer.query(RUN))) == 2
    assert not site.is_logged()


def test_a_roles_timeouts_and_defaults_defeat_no_work(site):
    limits = ["statement", "lock", "idle_in_transaction_session", "idle_session"]
    if site.has("transaction_timeout"):
        limits.append("transaction")
    site.set(", ".join(f"{name}_timeout = 1000" for name in limits))
    site.set("default_transaction_isolation = serializable, default_transaction_read_only = on")
    database = database_at(site.url, site.folder)
    with (
        closing(database),
        closing(database.snapshot()) as snapshot,
        closing(database.writer()) as writer,
    ):
        for session in (database.reader(), writer, snapshot):
            session.run("SELECT pg_sleep(1.1)")
        assert snapshot.one("SHOW lock_timeout") == ("0",)
        assert writer.one("SHOW transaction_isolation") == ("read committed",)
    with site.open() as peer:
        assert peer.erase(site.commit(peer), ["ssn"]).complete
    cli("fsck", "-C", site.directory())
    cli("backup", "--out", site.folder / "copy", "-C", site.directory())


def test_a_database_that_was_made_read_only_is_not_written(site):
    site.as_superuser(f"ALTER DATABASE {site.role} SET default_transaction_read_only = on")
    with pytest.raises(StorageFailure, match="is read-only") as refused:
        site.open()
    site.follow(refused.value.remedy)
    with site.open() as peer:
        site.commit(peer)


def test_a_pooler_in_session_mode_keeps_one_writer(site):
    with pgbouncer(site.server, site.role, pool_mode="session") as pooler:
        url = pooler.url(site.role, site.role)
        with site.open(url) as peer:
            peer.erase(site.commit(peer), ["ssn"])
            with pytest.raises(StoreBusy):
                database_at(url, site.folder).writer()
        cli("fsck", "-C", site.directory())
        with site.open() as peer:
            site.commit(peer)


@pytest.mark.parametrize("rotates", [0, 1])
@pytest.mark.parametrize("idle", [0, 2, 3])
def test_a_pooler_in_transaction_mode_is_refused(site, rotates, idle):
    settings = {"pool_mode": "transaction", "server_round_robin": rotates}
    with pgbouncer(site.server, site.role, **settings) as pooler:
        url = pooler.url(site.role, site.role)
        for session in [database_at(url, site.folder).snapshot() for _ in range(idle)]:
            session.roll_back()
            session.close()
        with pytest.raises(StorageFailure, match="pooler") as refused:
            site.open(url)
        assert "pool_mode = session" in refused.value.remedy
        assert site.as_superuser("SELECT 1 FROM pg_locks WHERE locktype = 'advisory'") == []


def test_a_pooler_that_changes_its_mode_stops_the_writer(site):
    with pgbouncer(site.server, site.role, pool_mode="session") as pooler:
        url = pooler.url(site.role, site.role)
        with closing(database_at(url, site.folder).writer()) as writer:
            pooler.command("SET pool_mode = 'transaction'")
            writer.begin()
            writer.roll_back()
            # It is lent the session that holds the lock.
            with closing(database_at(url, site.folder).snapshot()) as other:
                assert other.one(
                    "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
                )
                with pytest.raises(StorageFailure, match="no longer has its own session"):
                    writer.begin()
            with pytest.raises(StorageFailure, match="pooler"):
                writer.begin()
