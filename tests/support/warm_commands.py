"""Runs `fednode` in a process forked from one that has already done the imports."""

import atexit
import gc
import importlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_PRELOADED = (
    "fednode.cli.main",
    "fednode.sdk.peer",
    "fednode.rpc.client",
    "fednode.peer.embedded",
    "fednode.daemon.serve",
    "fednode.proof.verifier",
    "fednode.admission.engines.cel.engine",
    "typer._adapters",
)
# These take effect at a start or an import, and so not after a fork.
_READ_EARLY = re.compile("PYTHON|GRPC_(?!VERBOSITY)|LANG$|LC_|TZ|LD_|SSL_|OPENSSL_")
_MESSAGE_BYTES = 2**17
_AT_IMPORT = dict(os.environ)
_starting = threading.Lock()


def run(arguments, stdin, timeout, **popen):
    """As `subprocess.run` with captured output."""
    command = [sys.executable, "-m", "fednode", *arguments]
    if (request := _request(arguments, **popen)) is None:
        return subprocess.run(command, input=stdin, capture_output=True, timeout=timeout, **popen)
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(3)]
        files[0].write(stdin or b"")
        files[0].seek(0)
        process = WarmProcess(command, request, files)
        try:
            code = process.wait(timeout)
        except BaseException:
            process.kill()
            raise
        out, err = (one.seek(0) or one.read() for one in files[1:])
    return subprocess.CompletedProcess(command, code, out, err)


def start(command, *, stdin, stdout, stderr):
    """In place of `subprocess.Popen`, as `LocalFederation` calls it."""
    if command[1:3] != ["-m", "fednode"] or (request := _request(command[3:])) is None:
        return subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=stderr)
    reading, writing = os.pipe()
    with open(os.devnull, "rb") as nothing, open(writing, "wb") as output:
        process = WarmProcess(command, request, [nothing, output, stderr])
    process.stdout = open(reading, "rb")  # noqa: SIM115
    return process


class WarmProcess:
    """The parts of `Popen` that tests use. It is not our child, so its parent sends its status."""

    def __init__(self, command, request, files):
        self.args, self.returncode, self.stdout = command, None, None
        self._news, its = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with its, _starting:
            socket.send_fds(_parent(), [request], [one.fileno() for one in (*files, its)])
        self.pid = int(self._news.recv(32))

    def wait(self, timeout=None):
        if self.returncode is None:
            self._news.settimeout(timeout)
            try:
                self.returncode = int(self._news.recv(32))
            except (TimeoutError, BlockingIOError):
                raise subprocess.TimeoutExpired(self.args, timeout) from None
            self._news.close()
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def communicate(self, timeout=None):
        self.wait(timeout)
        with self.stdout:
            return self.stdout.read(), None

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _request(arguments, cwd=None, env=None, **others):
    """None if the command needs a process of its own from the start."""
    environment = dict(env or os.environ)
    mask = int(Path("/proc/self/status").read_text().partition("Umask:")[2].split()[0], 8)
    request = json.dumps([arguments, environment, cwd or Path.cwd(), mask], default=str).encode()
    is_warm = (
        not others
        and _early(environment) == _early(_AT_IMPORT)
        and len(request) < _MESSAGE_BYTES
        and arguments[:1] != ["hook"]
        and not os.environ.get("FEDNODE_COLD_COMMANDS")
    )
    return request if is_warm else None


def _early(environment):
    return {name: str(one) for name, one in environment.items() if _READ_EARLY.match(name)}


@cache
def _parent():
    ours, its = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with its:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(its.fileno())],
            pass_fds=[its.fileno()],
            cwd=ROOT,
            env={"GRPC_VERBOSITY": "NONE", **_AT_IMPORT},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
    atexit.register(lambda: process.kill() or process.wait())
    return ours


def _become_command(requests):
    """Returns only in a child, which is then set up as the command's process."""
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, descriptors, *_ = socket.recv_fds(requests, _MESSAGE_BYTES, 4)
        if not request:
            os._exit(0)
        if not os.fork():
            break
        for one in descriptors:
            os.close(one)
    requests.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        try:
            os.write(descriptors[3], b"%d" % pid)
            os.write(descriptors[3], b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)
    for number, one in enumerate(descriptors):
        if number < 3:
            os.dup2(one, number)
        os.close(one)
    arguments, environment, folder, mask = json.loads(request)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    os.umask(mask)
    sys.argv[1:], tempfile.tempdir = arguments, None


if __name__ == "__main__":
    _become_command(socket.socket(fileno=int(sys.argv[1])))
    importlib.import_module("fednode.__main__").main()
