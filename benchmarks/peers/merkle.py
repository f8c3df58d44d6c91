"""pymerkle on SQLite, once its cache of subtrees is full."""

from __future__ import annotations

from pathlib import Path
from random import Random
from types import ModuleType

from benchmarks.audits import PROOFS
from benchmarks.bench import Bench
from benchmarks.peers.install import from_pypi, python_version
from benchmarks.workload import check, text, timed

# It caches no subtree of fewer leaves, so a proof in each such block warms all that can be.
_CACHED_LEAVES = 128


def _library() -> ModuleType:
    return from_pypi("pymerkle", "pymerkle==7.0.0", "cachetools==7.2.1")


def version() -> str:
    _library()
    return python_version("pymerkle")


def prove(bench: Bench) -> float:
    pymerkle, size = _library(), bench.small_nodes

    def fill(path: Path) -> None:
        with pymerkle.SqliteTree(str(path)) as tree:
            tree.append_entries([text().encode() for _ in range(size)])

    indexes = Random().choices(range(1, size + 1), k=PROOFS)
    with pymerkle.SqliteTree(str(bench.shared("pymerkle.db", fill))) as tree:
        check("leaves", tree.get_size(), size)
        for index in range(1, size + 1, _CACHED_LEAVES):
            tree.prove_inclusion(index)
        seconds, proofs = timed(lambda: [tree.prove_inclusion(index) for index in indexes])
        root = tree.get_state()
        for index, proof in zip(indexes, proofs, strict=True):
            pymerkle.verify_inclusion(tree.get_leaf(index), root, proof, index, size)
    return PROOFS / seconds
