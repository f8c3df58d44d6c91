"""The CometBFT process beside a replica: started, woken when packets wait, and started again."""

from __future__ import annotations

import http.client
import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from fednode.errors import BadFile
from fednode.replication.ordering import engine_files
from fednode.replication.ordering.abci import AbciServer
from fednode.replication.ordering.chain import Chain

_PAUSE_SECONDS = 1.0
_RING_SECONDS = 0.5
_STOP_SECONDS = 5.0
_log = logging.getLogger(__name__)


def find_program(name: str, base: Path) -> str:
    """A path from the replica's directory, or a name beside this Python or on PATH."""
    places = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if found := shutil.which(base / name if os.sep in name else name, path=places):
        return found
    raise BadFile(
        f"the consensus engine {name} is not installed",
        remedy="Run `make engine` in fednode's clone, or give its path as replica.program.",
    )


class Engine:
    def __init__(
        self, program: str, home: Path, chain: Chain, configure: Callable[[Path], None]
    ) -> None:
        """`configure` writes its files before each start, and is given its private folder."""
        self._command = [program, "start", "--home", str(home)]
        self._chain, self._configure = chain, configure
        self._private = Path(tempfile.mkdtemp(prefix="fednode-engine-"))
        self._abci = AbciServer(self._private / engine_files.ABCI_SOCKET, chain.answer)
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._stopping, self._woken = threading.Event(), threading.Event()
        # Its last words, while it is not running.
        self.problem = ""
        self._threads = [
            threading.Thread(target=work, name="fednode-engine", daemon=True)
            for work in (self._supervise, self._ring)
        ]
        for thread in self._threads:
            thread.start()

    def wake(self) -> None:
        if not self._chain.alarm:
            self._woken.set()

    def close(self) -> None:
        with self._lock:
            self._stopping.set()
        self._woken.set()
        if (process := self._process) is not None:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()
        for thread in self._threads:
            thread.join()
        self._abci.close()
        shutil.rmtree(self._private, ignore_errors=True)

    def _supervise(self) -> None:
        while not self._stopping.is_set():
            try:
                problem = self._run()
            except Exception as error:
                problem = str(error)
            if not self._stopping.is_set():
                self.problem = problem
                _log.error("the consensus engine stopped, and is started again: %s", problem)
                self._stopping.wait(_PAUSE_SECONDS)

    def _run(self) -> str:
        self._configure(self._private)
        (self._private / engine_files.RPC_SOCKET).unlink(missing_ok=True)
        with self._lock:
            if self._stopping.is_set():
                return ""
            # In its own session, so that Ctrl-C reaches only the replica. It takes any CMT*
            # variable over its settings, so it is given none.
            self._process = process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={name: value for name, value in os.environ.items() if name.startswith("GO")},
                start_new_session=True,
            )
        said = ""
        with process:
            for raw in process.stdout or ():
                line = raw.decode(errors="replace").strip()[:500]
                _log.debug("engine: %s", line)
                if line and not said.startswith("panic"):
                    said = line
        return f"exit code {process.returncode}: {said}"

    def _ring(self) -> None:
        """An idle engine waits for a transaction in its mempool. No block ever holds this one."""
        with closing(_Rpc(self._private / engine_files.RPC_SOCKET)) as rpc:
            while not self._stopping.is_set():
                self._woken.wait(_RING_SECONDS)
                self._woken.clear()
                with self._chain.changed:
                    if not self._chain.has_work():
                        continue
                    self._chain.alarm = alarm = os.urandom(16)
                try:
                    rpc.request("GET", f"/broadcast_tx_async?tx=0x{alarm.hex()}")
                    rpc.getresponse().read()
                    self.problem = ""
                except (OSError, http.client.HTTPException):
                    rpc.close()


class _Rpc(http.client.HTTPConnection):
    def __init__(self, path: Path) -> None:
        super().__init__("engine")
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(_STOP_SECONDS)
        self.sock.connect(str(self._path))
