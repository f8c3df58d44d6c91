"""The CometBFT process beside a replica: started, connected, woken, and started again."""

from __future__ import annotations

import http.client
import json
import logging
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from fednode.errors import BadFile
from fednode.file_writing import make_folder
from fednode.replication.ordering import engine_files
from fednode.replication.ordering.abci import AbciServer
from fednode.replication.ordering.chain import ALARM, Chain
from fednode.replication.ordering.rosters import Roster, engine_id
from fednode.tlog.signing import SigningKey
from fednode.trust.manifest import Replica

_PAUSE_SECONDS = 1.0
_RING_SECONDS = 0.5
_DIAL_SECONDS = 1.0
_STOP_SECONDS = 5.0
# After a panic in consensus, as on a full disk, it says this and runs on, but never votes again.
_HALTED = re.compile(r"E\[[^\]]*\] CONSENSUS FAILURE")
# It takes any CMT* variable over its settings, so it is given only these.
_PASSED_ON = ("GOGC", "GOMAXPROCS", "GOMEMLIMIT")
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


@dataclass(frozen=True)
class EnginePlan:
    program: str
    home: Path
    listen: str
    key: SigningKey
    first_roster: Roster
    # As the manifest lists them now.
    others: Callable[[], Sequence[Replica]]


class Engine:
    def __init__(self, plan: EnginePlan, chain: Chain) -> None:
        self._plan, self._chain = plan, chain
        # New, so that the engine of a killed replica cannot reach this one.
        shutil.rmtree(folder := plan.home / engine_files.SOCKETS, ignore_errors=True)
        make_folder(folder, 0o700)
        # Both are named by descriptors that the engine inherits. So a socket's path is short
        # enough in any directory, and the key, which may be sealed on disk, is in no file.
        self._descriptors = os.open(folder, os.O_RDONLY), os.memfd_create("engine key")
        self._sockets, self._key_file = (Path(f"/proc/self/fd/{one}") for one in self._descriptors)
        self._key_file.write_bytes(engine_files.key_file_of(plan.key))
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._stopping, self._woken = threading.Event(), threading.Event()
        # Its last words, while it is not running.
        self.problem = ""
        self._threads = [
            threading.Thread(target=work, name="fednode-engine", daemon=True)
            for work in (self._supervise, self._ring, self._dial)
        ]
        for thread in self._threads:
            thread.start()

    def wake(self) -> None:
        if not self._chain.is_ringing():
            self._woken.set()

    def close(self) -> None:
        with self._lock:
            if self._stopping.is_set():
                return
            self._stopping.set()
        self._woken.set()
        if (process := self._process) is not None:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()
        for thread in self._threads:
            thread.join()
        for descriptor in self._descriptors:
            os.close(descriptor)
        shutil.rmtree(self._plan.home / engine_files.SOCKETS, ignore_errors=True)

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
        plan = self._plan
        settings = engine_files.settings_for(self._sockets, self._key_file, plan.listen)
        engine_files.write_settings(plan.home, settings, plan.first_roster)
        for name in (engine_files.ABCI_SOCKET, engine_files.RPC_SOCKET):
            (self._sockets / name).unlink(missing_ok=True)
        with ExitStack() as stack:
            abci = AbciServer(self._sockets / engine_files.ABCI_SOCKET, self._chain.answer)
            stack.callback(abci.close)
            with self._lock:
                if self._stopping.is_set():
                    return ""
                # In its own session, so that Ctrl-C reaches only the replica. If the replica is
                # killed, the engine reports the lost socket to this pipe, and that ends it.
                self._process = process = subprocess.Popen(
                    [plan.program, "start", "--home", str(plan.home)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env={name: os.environ[name] for name in _PASSED_ON if name in os.environ},
                    pass_fds=self._descriptors,
                    start_new_session=True,
                )
            with process:
                said = _last_words(process)
        return f"exit code {process.returncode}: {said}"

    def _ring(self) -> None:
        """Also when nothing woke it, since an engine that starts or catches up takes no alarm."""
        with closing(_Rpc(self._sockets)) as rpc:
            while not self._stopping.is_set():
                self._woken.wait(_RING_SECONDS)
                self._woken.clear()
                if self._chain.has_work():
                    rpc.ask("broadcast_tx_async", tx=f"0x{ALARM.hex()}")

    def _dial(self) -> None:
        """By itself it would try a lost peer ever more seldom, and give up after a day."""
        with closing(_Rpc(self._sockets)) as rpc:
            while not self._stopping.wait(_DIAL_SECONDS):
                if (network := rpc.ask("net_info")) is None:
                    continue
                self.problem = ""
                linked = {peer["node_info"]["id"] for peer in network["peers"] or ()}
                if missing := [
                    engine_files.peer_of(one)
                    for one in self._plan.others()
                    if engine_id(one.engine_key) not in linked
                ]:
                    rpc.ask("dial_peers", peers=json.dumps(missing))


def _last_words(process: subprocess.Popen[bytes]) -> str:
    said = ""
    for raw in process.stdout or ():
        line = raw.decode(errors="replace").strip()[:500]
        _log.debug("engine: %s", line)
        if _HALTED.match(line):
            process.kill()
            return line
        if line and not said.startswith("panic"):
            said = line
    return said


class _Rpc(http.client.HTTPConnection):
    def __init__(self, sockets: Path) -> None:
        super().__init__("engine")
        self._path = sockets / engine_files.RPC_SOCKET

    def ask(self, method: str, **arguments: str) -> Any:
        """None if the engine is away or refuses."""
        try:
            self.request("GET", f"/{method}?{urlencode(arguments)}")
            return json.loads(self.getresponse().read()).get("result")
        except (OSError, ValueError, http.client.HTTPException):
            self.close()
            return None

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(_STOP_SECONDS)
        self.sock.connect(str(self._path))
