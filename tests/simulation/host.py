"""One simulated machine: the shipped peer on a database in memory, which outlives its crashes."""

import sqlite3
from pathlib import Path
from random import Random

from fednode.federation.coordinator import Coordinator
from fednode.federation.environment import World
from fednode.federation.service import PeerService
from fednode.graph.hashing import algorithm_named
from fednode.partition.auth.caller import THE_OWNER
from fednode.partition.partition import Partition
from fednode.store.sql.sqlite import Sqlite
from fednode.store.sql.sqlite_session import SqliteSession
from fednode.store.store import Store
from fednode.store.tables.log import TreeHashes
from fednode.trust.federation import Federation
from fednode.v1 import api_pb2 as api


class Crash(BaseException):
    """Unwinds a process that has died, past every handler that it has."""


class Disk(SqliteSession):
    """The database, and the one session on it, for one life of a process."""

    def __init__(self, image=None):
        super().__init__(Path(":memory:"))
        self.dead = False
        # How many more commits succeed before the power fails.
        self.commits_left = None
        if image:
            self._connection.deserialize(image)

    def writer(self):
        return self

    reader = writer
    is_shared = False
    name = "the simulated disk"
    files = Sqlite.files
    _writer = None

    def run(self, sql, params=()):
        if sql == "COMMIT" and self.commits_left is not None:
            self.dead |= self.commits_left == 0
            self.commits_left -= 1
        if self.dead and sql == "COMMIT":
            raise Crash
        super().run(sql, params)

    def image(self):
        if self._connection.in_transaction:
            raise sqlite3.ProgrammingError("a copy was taken inside a transaction")
        return self._connection.serialize()


class Host:
    """It is its own peer's transport, fan-out, key ring and clock."""

    def __init__(self, network, party, federation, image=None):
        self.network, self.party, self.prefix = network, party, party.prefix
        self.federation = federation
        self.skew = 0
        self.start(image)

    def start(self, image):
        self.disk = disk = Disk(image)
        network, rng = self.network, Random(self.network.rng.getrandbits(64))
        store = Store(disk, self.prefix, "sha256")
        partition = Partition(
            self.prefix, algorithm_named("sha256"), store, self.federation, self.now, rng.randbytes
        )
        life = Life(self, disk)
        self.coordinator = Coordinator(
            partition, World(life, life.fan_out, self, self.now, rng), self.install
        )
        self.service = PeerService(self.coordinator)
        network.started(self)

    def crash(self):
        self.disk.dead = True

    def restart(self, image=None):
        self.crash()
        self.start(image or self.disk.image())

    @property
    def is_up(self):
        return not self.disk.dead

    @property
    def entry(self):
        return self.coordinator.partition.entry

    def now(self):
        return self.network.time + self.skew

    def install(self, manifest):
        self.federation = Federation.parse(manifest)
        self.coordinator.join(self.federation)

    def log_signer(self, _entry):
        return self.party.log

    def witness_signer(self, _entry):
        return self.party.witness

    def commit(self, parents=(), share_with=()):
        proposal = api.Proposal(
            kind="tool",
            lineage=f"{self.prefix}/run",
            name="work",
            parents=[api.ProposedParent(name=ref) for ref in parents],
            share_with=share_with,
        )
        self.coordinator.commit([proposal], THE_OWNER)
        store = self.coordinator.partition.store
        with store.reading() as tables:
            return tables.nodes.at(store.size - 1).header.ref

    def ids(self):
        return tuple(TreeHashes(self.disk, algorithm_named("sha256")).ids(0, 2**62))

    def answer(self, caller, handler, request):
        return getattr(self.service, handler)(caller, request)


class Life:
    """What one run of a process does to the outside. After its crash, that is nothing."""

    def __init__(self, host, disk):
        self._host, self._disk, self._network = host, disk, host.network

    def call(self, peer, request, _reply, _seconds):
        self._check_alive()
        try:
            return self._network.call(self._host, peer.prefix, request)
        finally:
            self._check_alive()

    def fan_out(self, tasks, enough=None):
        """Tasks that the caller does not wait for run later, among everybody else's."""
        tasks = list(tasks)
        self._network.rng.shuffle(tasks)
        for task in tasks:
            if enough is not None and enough():
                self._network.later(lambda task=task: self._disk.dead or task())
            else:
                self._network.attempt(task)
                self._check_alive()

    def _check_alive(self):
        if self._disk.dead:
            raise Crash
