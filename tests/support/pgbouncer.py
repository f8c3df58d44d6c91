"""A real PgBouncer on loopback, in front of a test's PostgreSQL server."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.peers import eventually
from tests.support.ports import free_port
from tests.support.postgres import _AS_POSTGRES, execute

UNPACKED = Path(__file__).parents[2] / "build/pgbouncer"


class Pooler:
    def __init__(self, port):
        self.port = port

    def url(self, database, user):
        return f"postgresql://{user}@127.0.0.1:{self.port}/{database}"

    def command(self, text):
        execute(self.url("pgbouncer", "postgres"), text)

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@contextmanager
def pgbouncer(server, user, **settings):
    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path=UNPACKED / "usr/sbin")
    if program is None:
        pytest.skip("needs PgBouncer: bash .ci/install-pgbouncer")
    pooler = Pooler(free_port())
    with tempfile.TemporaryDirectory(prefix="fednode-pgbouncer-") as name:
        # It will not run as root, and another user may be unable to read the checkout.
        folder, as_user = Path(name), _AS_POSTGRES if os.geteuid() == 0 else []
        folder.chmod(0o755)
        for file in (program, *UNPACKED.glob("usr/lib/*/*.so.*")):
            shutil.copy(file, folder)
        (folder / "users").write_text(f'"{user}" ""\n"postgres" ""\n')
        settings |= {
            "listen_addr": "127.0.0.1",
            "listen_port": pooler.port,
            "unix_socket_dir": "",
            "auth_type": "trust",
            "auth_file": "users",
            "admin_users": "postgres",
        }
        lines = ["[databases]", f"* = host=127.0.0.1 port={server.port}", "[pgbouncer]"]
        lines += (f"{key} = {value}" for key, value in settings.items())
        (folder / "pgbouncer.ini").write_text("\n".join([*lines, ""]))
        process = subprocess.Popen(
            [*as_user, folder / "pgbouncer", "--quiet", "pgbouncer.ini"],
            cwd=folder,
            env={"PATH": os.environ["PATH"], "LD_LIBRARY_PATH": name},
        )
        try:
            eventually(lambda: process.poll() is not None or pooler.is_listening())
            assert process.poll() is None
            yield pooler
        finally:
            process.kill()
            process.wait()
