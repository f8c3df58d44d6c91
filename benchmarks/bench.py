"""What the rows of one run share: its sizes, its folder and its large stores."""

from __future__ import annotations

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import fednode
from benchmarks import workload
from benchmarks.workload import BANK, RUN_NODES
from fednode.daemon.local import LocalFederation

# The lineage that a shared store is filled under. Rows that add to it write elsewhere.
FILLED = f"{BANK}/payments"


def say(message: str) -> None:
    """Standard output holds only the tables."""
    print(message, file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Store:
    """A federation of one, filled and anchored, and not open."""

    peers: LocalFederation
    nodes: int
    disk_bytes: int

    @property
    def directory(self) -> Path:
        return self.peers[BANK]

    @contextmanager
    def served(self) -> Iterator[fednode.Peer]:
        with self.peers:
            self.peers.start()
            with fednode.connect(self.directory) as peer:
                yield peer

    def disclose(self, out: Path) -> None:
        with fednode.open(self.directory) as peer:
            peer.disclose(FILLED, out=out, reveal_all=True)


def make_store(root: Path, nodes: int = 0, node_bytes: int = workload.NODE_BYTES) -> Store:
    peers = LocalFederation(root, [BANK])
    with fednode.open(peers[BANK]) as peer:
        workload.set_policy(peer)
        workload.commit_batches(peer, workload.steps(FILLED, nodes, node_bytes))
        peer.anchor()
    return Store(peers, nodes, bytes_under(peers[BANK]))


def bytes_under(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


class Bench:
    def __init__(self, root: Path, scale: float, repeats: int, kept: Path | None = None) -> None:
        self._root = root
        # Where the console's store lies, which may outlast the run.
        self.kept = kept or root
        self.scale = scale
        self.repeats = repeats

    def scaled(self, full: int, unit: int = RUN_NODES) -> int:
        """A whole number of units, and at least one."""
        return max(1, round(full * self.scale / unit)) * unit

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        folder = Path(tempfile.mkdtemp(dir=self._root))
        try:
            yield folder
        finally:
            shutil.rmtree(folder)

    def shared(self, name: str, build: Callable[[Path], object]) -> Path:
        """A path that is built on first use, and kept for the run."""
        path = self._root / name
        if not path.exists():
            say(f"  building {name}")
            build(path)
        return path

    @property
    def small_nodes(self) -> int:
        return self.scaled(100_000)

    @property
    def large_nodes(self) -> int:
        return 10 * self.small_nodes

    @cached_property
    def small(self) -> Store:
        return self._store("small", self.small_nodes)

    @cached_property
    def large(self) -> Store:
        return self._store("large", self.large_nodes)

    @property
    def bundle(self) -> Path:
        return self.shared("small.fedproof", self.small.disclose)

    def _store(self, name: str, nodes: int) -> Store:
        say(f"  building a store of {nodes:,} nodes")
        return make_store(self._root / name, nodes)
