"""A real PostgreSQL server on loopback."""

import itertools
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.peers import eventually
from tests.support.ports import free_port

_AS_POSTGRES = ["setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups"]
_numbers = itertools.count()


class Server:
    def __init__(self, programs, folder):
        self._programs, self.folder, self._process = programs, folder, None
        # PostgreSQL will not run as root. Popen's `user=` forks, which can crash beside gRPC.
        self._user = _AS_POSTGRES if os.geteuid() == 0 else []
        if self._user:
            shutil.chown(folder, "postgres")
        self.port = free_port()

    def run(self, program, *arguments):
        command = [*self._user, self._programs / program, *map(str, arguments)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd="/")

    def start(self, log=subprocess.DEVNULL, **settings):
        settings |= {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
        }
        command = [*self._user, self._programs / "postgres", "-D", self.folder]
        command += (f"--{name}={value}" for name, value in settings.items())
        self._process = subprocess.Popen(command, stderr=log, cwd="/")
        ready = [self._programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(self.port)]
        eventually(lambda: subprocess.run(ready, check=False).returncode == 0)

    def crash(self):
        if self._process is not None and self._process.poll() is None:
            self.run("pg_ctl", "stop", "-D", self.folder, "-m", "immediate")
            self._process.wait()

    def stop(self):
        """Cleanly, so that the files are whole and no replay will mend them."""
        self.run("pg_ctl", "stop", "-D", self.folder, "-m", "fast")
        self._process.wait()

    def promote(self):
        self.run("pg_ctl", "promote", "-D", self.folder)

    def url(self, database="postgres"):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def new_store(self):
        """A schema of its own, which is quicker to make than a database."""
        name = f"store_{next(_numbers)}"
        execute(self.url(), f"CREATE SCHEMA {name}")
        return f"{self.url()}?options=-csearch_path%3D{name}"


def execute(url, sql, params=None):
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql, params)
        return cursor.fetchall() if cursor.description else None


@contextmanager
def new_server(replica_of=None, **settings):
    pytest.importorskip("psycopg_pool")
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    if found is None:
        pytest.skip("needs a PostgreSQL server: bash .ci/install-postgres")
    with tempfile.TemporaryDirectory(prefix="fednode-postgres-") as folder:
        server = Server(Path(found).resolve().parent, folder)
        if replica_of is None:
            server.run("initdb", "-D", folder, "-U", "postgres", "-A", "trust", "-E", "UTF8", "-N")
        else:
            server.run("pg_basebackup", "-D", folder, "-d", replica_of.url(), "-RN", "-c", "fast")
        try:
            server.start(**settings)
            yield server
        finally:
            server.crash()


@pytest.fixture(scope="session")
def postgres_server():
    with new_server(max_connections=300) as server:
        yield server


@pytest.fixture
def postgres(postgres_server):
    """The URL of an empty store."""
    return postgres_server.new_store()


@pytest.fixture(params=["sqlite", "postgresql"])
def store_url(request):
    return "" if request.param == "sqlite" else request.getfixturevalue("postgres")
