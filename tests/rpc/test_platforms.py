"""Clients work without what only POSIX has, and no proxy takes a call to loopback."""

import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from fednode.errors import NoAnswer
from fednode.rpc.http import request
from fednode.store.blobs.web import HttpObjects
from fednode.trust.addresses import is_loopback
from tests.support.peers import BANK
from tests.support.s3 import KEY, SECRET, set_aws
from tests.support.sites import lineage, served  # noqa: F401

# ruff: noqa: F811

AS_ON_WINDOWS = """
# These choose by the platform's name, which cannot be changed.
import asyncio, getpass, os, select, shutil, signal, socket, subprocess, sys, tempfile, trio
for name in "fcntl grp posix pty pwd resource termios tty".split():
    sys.modules[name] = None
for module, names in {
    os: "fork register_at_fork getuid geteuid getgid pread pwrite chown fchown fchmod killpg "
    "statvfs sysconf uname mkfifo fdatasync getpgid O_DIRECTORY O_NOFOLLOW O_CLOEXEC O_NONBLOCK",
    signal: "SIGHUP SIGKILL SIGPIPE SIGALRM SIGUSR1 SIGQUIT alarm setitimer pthread_kill",
    socket: "AF_UNIX",
    select: "poll epoll",
}.items():
    for name in names.split():
        delattr(module, name)
def open_no_folder(path, *args, opener=os.open, **options):
    if os.path.isdir(path):
        raise PermissionError(13, "Permission denied")
    return opener(path, *args, **options)
os.open = open_no_folder
"""
PYTHON = """
import fednode
with fednode.connect("agent.token") as peer:
    assert peer.run(sys.argv[1], actor="agent").call("tool", "t", lambda: 1) == 1
with fednode.connect(sys.argv[3]) as owner:
    owner.anchor()
fednode.fetch(sys.argv[1], grants=["grant"], trust=sys.argv[2], out="out.fedproof")
print(fednode.verify("out.fedproof", trust=sys.argv[2]).verdict)
"""
COMMAND = "from fednode.cli.main import main; main()"
PROXIES = ("http_proxy", "https_proxy", "grpc_proxy", "all_proxy")


@pytest.fixture
def python(served, lineage, tmp_path):
    def run(code, *arguments):
        command = [sys.executable, "-c", code, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    served.bank.create_token("agent", actor="agent", out=tmp_path / "agent.token")
    served.bank.create_grant(lineage, out=tmp_path / "grant")
    return run


def test_a_client_and_an_auditor_need_no_posix(python, served, lineage):
    trust = served.peers.manifest
    done = python(AS_ON_WINDOWS + PYTHON, lineage, trust, served.peers[BANK])
    assert done.stdout == "verified\n", done.stderr
    for line in (
        f"fetch {lineage} --grant grant --trust {trust} --out again.fedproof",
        f"verify again.fedproof --trust {trust}",
        f"query --lineage {lineage} --token agent.token",
    ):
        done = python(AS_ON_WINDOWS + COMMAND, *line.split())
        assert done.returncode == 0, done.stderr


def test_a_peer_says_what_it_lacks(python, served):
    code = "import fednode; fednode.open(sys.argv[1])"
    assert "has no `flock`" in python(AS_ON_WINDOWS + code, served.peers[BANK]).stderr


class Answering(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_response(404)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_CONNECT = do_GET

    def log_message(self, *_):
        pass


def serving():
    with HTTPServer(("127.0.0.1", 0), Answering) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


origin = pytest.fixture(serving)


@pytest.fixture
def proxy(monkeypatch):
    for server in serving():
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        for name in PROXIES:
            monkeypatch.setenv(name, server.url)
            monkeypatch.setenv(name.upper(), server.url)
        yield server


def test_grpc_passes_the_proxy_by(python, served, lineage, proxy):
    done = python("import sys" + PYTHON, lineage, served.peers.manifest, served.peers[BANK])
    assert (done.stdout, proxy.asked) == ("verified\n", []), done.stderr


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_http_passes_the_proxy_by(origin, proxy, host):
    url = origin.url.replace("127.0.0.1", host)
    assert request(f"{url}/a", None, 30) == (404, b"")
    assert HttpObjects(url).get("b") is None
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(NoAnswer):
        request(f"https://{host}:{silent.getsockname()[1]}", None, 0.1)
    assert (origin.asked, proxy.asked) == (["/a", "/b"], [])


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_s3_passes_the_proxy_by(origin, proxy, monkeypatch, host):
    pytest.importorskip("obstore")
    from fednode.store.blobs.locations import objects_at

    endpoint = origin.url.replace("127.0.0.1", host)
    set_aws(monkeypatch, endpoint, AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET)
    assert objects_at("s3://bucket").get("a") is None
    assert (origin.asked, proxy.asked) == (["/bucket/a"], [])


def test_which_hosts_are_loopback():
    assert all(
        map(is_loopback, ["127.8.0.1", "::1", "::ffff:127.0.0.1", "LocalHost.", "a.localhost"])
    )
    assert not any(map(is_loopback, ["", "192.0.2.1", "localhost.example", "127.0.0.1.example"]))
