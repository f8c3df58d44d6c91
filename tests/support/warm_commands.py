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
from contextlib import ExitStack
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_PRELOADED = (
    "fednode.cli.main",
    "fednode.sdk.peer",
    "fednode.rpc.client",
    "fednode.peer.embedded",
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
    environment = dict(popen.get("env") or os.environ)
    folder = str(popen.get("cwd") or Path.cwd())
    mask = int(Path("/proc/self/status").read_text().partition("Umask:")[2].split()[0], 8)
    request = json.dumps([arguments, environment, folder, mask], default=str).encode()
    is_warm = (
        popen.keys() <= {"cwd", "env"}
        and _early(environment) == _early(_AT_IMPORT)
        and len(request) < _MESSAGE_BYTES
        and arguments[:1] != ["hook"]
        and not os.environ.get("FEDNODE_COLD_COMMANDS")
    )
    if not is_warm:
        return subprocess.run(command, input=stdin, capture_output=True, timeout=timeout, **popen)
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(3)]
        files[0].write(stdin or b"")
        files[0].seek(0)
        ours, its = map(stack.enter_context, socket.socketpair(type=socket.SOCK_SEQPACKET))
        with _starting:
            socket.send_fds(_parent(), [request], [one.fileno() for one in (*files, its)])
        its.close()
        ours.settimeout(timeout)
        pid = int(ours.recv(32))
        try:
            code = int(ours.recv(32))
        except BaseException:
            os.kill(pid, signal.SIGKILL)
            raise
        out, err = (one.seek(0) or one.read() for one in files[1:])
    return subprocess.CompletedProcess(command, code, out, err)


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
