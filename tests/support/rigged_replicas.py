"""Four replicas that a test can split, kill and make lie, and what must hold of them afterwards."""

import itertools
import json
import shutil
import socket
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import fednode
from fednode.graph.header import Header
from fednode.peer.directory import PeerDirectory
from fednode.trust.addresses import Address
from tests.support.peers import BANK, eventually
from tests.support.replicas import POLICY, replicas_in, wire

HALVES = ("replica-1", "replica-2"), ("replica-3", "replica-4")
# Every wire of the load holds it.
ACCOUNT = "DE89370400440532013000"
PATIENCE = 180

_LAUNCHER = "import sys; sys.path.append(sys.argv.pop(1)); import tests.support.rigged_replica"


class Relay:
    """Passes TCP on to one loopback address, until it is cut."""

    def __init__(self, target):
        self.is_cut, self._links = False, []
        self._target, self._lock = Address.parse(target), threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        with self._lock:
            self.is_cut = True
            while self._links:
                _hang_up(self._links.pop())

    def close(self):
        _hang_up(self._listener)
        self.cut()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                with self._lock:
                    self._pass_on(near)

    def _pass_on(self, near):
        far = socket.socket()
        if self.is_cut or far.connect_ex((self._target.host, self._target.port)):
            near.close()
            far.close()
            return
        self._links += [near, far]
        for ends in ((near, far), (far, near)):
            ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_pump, args=ends, daemon=True).start()


def _pump(source, sink):
    with suppress(OSError):
        while data := source.recv(2**16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def _hang_up(link):
    with suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)
    link.close()


class RiggedPartition:
    """`rigged_replica` describes the faults. The replicas that are not rigged run as shipped."""

    def __init__(self, folder, rigged):
        self.folder, self.replicas = folder, replicas_in(folder)
        self.home, self.names = self.replicas.home, self.replicas.names
        self.entry = self.directory(self.names[0]).federation().entry(BANK)
        self.honest, self.acknowledged, self._relays = list(self.names), [], []
        self._runs = (f"run-{number}" for number in itertools.count())
        for name in rigged:
            self.rig(name).mkdir()
            (self.rig(name) / "routes.json").write_text("{}")
        plain, root = self.replicas.command, str(Path(__file__).parents[2])
        self.replicas.command = lambda name: (
            [sys.executable, "-c", _LAUNCHER, root, str(self.rig(name)), *plain(name)[3:]]
            if name in rigged
            else plain(name)
        )

    def relay_between_halves(self):
        listed = {one.name: one for one in self.entry.replicas}
        for near, far in itertools.permutations(HALVES):
            targets = [at for n in far for at in (listed[n].peer_address, listed[n].engine_address)]
            relays = {target: Relay(target) for target in targets}
            self._relays += relays.values()
            routes = {target: relay.address for target, relay in relays.items()}
            for name in near:
                (self.rig(name) / "routes.json").write_text(json.dumps(routes))

    @contextmanager
    def running(self, policy=POLICY):
        try:
            self.replicas.start()
            with fednode.connect(self.home, retry_for=PATIENCE) as self.bank:
                self.bank.set_policy(policy)
                yield self
        finally:
            self.replicas.stop(kill=True)
            for relay in self._relays:
                relay.close()

    def directory(self, name):
        return PeerDirectory.load(self.home / name)

    def rig(self, name):
        return self.folder / f"rig-of-{name}"

    @contextmanager
    def split(self):
        try:
            for relay in self._relays:
                relay.cut()
            yield
        finally:
            for relay in self._relays:
                relay.is_cut = False

    @contextmanager
    def faulty(self, name, *faults, proposing=()):
        """Gives a function that counts how often it has committed one of them."""
        rig = self.rig(name)
        (rig / "done").write_text("")
        shutil.rmtree(rig / "propose", ignore_errors=True)
        (rig / "propose").mkdir()
        for at, packet in enumerate(proposing):
            (rig / "propose" / str(at)).write_bytes(packet.raw)
        try:
            for fault in faults:
                (rig / fault).touch()
            yield lambda fault: (rig / "done").read_text().split().count(fault)
        finally:
            for fault in faults:
                (rig / fault).unlink()

    def commit(self, **fields):
        node = self.bank.commit(wire(next(self._runs), account=ACCOUNT, **fields))
        self.acknowledged.append(node.ref)
        return node

    def commit_until(self, condition):
        eventually(lambda: self.commit() and condition(), PATIENCE)

    def await_commits(self, count):
        wanted = len(self.acknowledged) + count
        eventually(lambda: len(self.acknowledged) >= wanted, PATIENCE, f"{count} more commits")

    @contextmanager
    def under_load(self, agents=3):
        ending = threading.Event()

        def work():
            while not ending.is_set():
                self.commit()

        with ThreadPoolExecutor(agents) as threads:
            working = [threads.submit(work) for _ in range(agents)]
            try:
                self.await_commits(agents)
                yield
            finally:
                ending.set()
            for one in working:
                one.result()

    def log_of(self, name):
        """From its own disk, and not by anyone's word."""
        url = f"file:{self.home / name / 'store.sqlite'}?mode=ro"
        with closing(sqlite3.connect(url, uri=True, timeout=PATIENCE)) as store:
            rows = store.execute("SELECT header FROM nodes ORDER BY position").fetchall()
        return [Header.load(raw) for (raw,) in rows]

    def refs_of(self, name):
        return [str(header.ref) for header in self.log_of(name)]

    def engine_state(self, name, file):
        return json.loads((self.home / name / "engine" / file).read_text())

    def check(self):
        """Returns a bundle of the latest wires."""
        newest = self.commit().ref

        def agreed():
            first, *others = map(self.refs_of, self.honest)
            return newest in first and all(log == first for log in others) and first

        log = eventually(agreed, PATIENCE, "one log on every honest replica")
        wires = {n.ref: n for n in self.bank.query(kind="tool", name="wire")}
        assert sorted(wires) == sorted(self.acknowledged)
        assert [ref for ref in log if ref in wires] == list(wires)
        assert all(node.fields["amount"] <= 1000 for node in wires.values())
        assert not self.bank.status()["frozen"]
        bundle = self.folder / "latest.fedproof"
        self.bank.disclose(*self.acknowledged[-20:], out=bundle, reveal_all=True)
        report = fednode.verify(bundle, trust=self.home / "federation.txt")
        assert report.verdict == "verified", report.findings
        assert {*self.acknowledged[-20:]} <= {node.ref for node in report.nodes}
        return bundle
