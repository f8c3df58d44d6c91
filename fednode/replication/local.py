"""Replicated partitions on this machine, as real processes: for the demo, examples and tests."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from fednode.daemon.local import LocalFederation, LocalServers
from fednode.files import StrPath
from fednode.peer.directory import FEDERATION, IDENTITY, PeerDirectory
from fednode.replication.layout import install_unserved, lay_out
from fednode.replication.members.home import Home
from fednode.trust.federation import Federation


class LocalReplicas(LocalServers):
    """One partition that stands alone. Each replica goes by its name."""

    def __init__(self, home: StrPath, prefix: str, count: int = 4) -> None:
        super().__init__(home, [one.config.replica.name for one in lay_out(home, prefix, count)])
        self.home = self.root

    def log(self, name: str) -> Path:
        return self.home / f"{name}.log"


class ReplicatedFederation(LocalFederation):
    """Ordinary peers, and the partitions in `replicated`, with how many replicas each has.

    A replica goes by a name such as `bank.example:replica-1`, and all of a partition's by its
    prefix. Indexing by that prefix gives its home.
    """

    def __init__(
        self, root: StrPath, prefixes: Sequence[str], replicated: Mapping[str, int]
    ) -> None:
        self._replicated, self._homes = replicated, list[Home]()
        self.replicas: dict[str, list[str]] = {}
        super().__init__(root, [one for one in prefixes if one not in replicated])
        federation = Federation.read(self.manifest)
        for home in self._homes:
            home.install(federation)
            for name in self.replicas[home.prefix]:
                install_unserved(PeerDirectory.load(self[name]), federation)
                self.names.append(name)

    def __getitem__(self, name: str) -> Path:
        prefix, _, replica = name.partition(":")
        return super().__getitem__(prefix) / replica

    def start(self, *names: str, anchor_every: float | None = None) -> None:
        super().start(*self._servers(names), anchor_every=anchor_every)

    def stop(self, *names: str, kill: bool = False) -> list[int]:
        return super().stop(*self._servers(names), kill=kill)

    def _servers(self, names: Sequence[str]) -> list[str]:
        return [one for name in names for one in self.replicas.get(name, [name])]

    def _draft(self, identities: list[Path]) -> None:
        for prefix, count in self._replicated.items():
            made = lay_out(self[prefix], prefix, count)
            self.replicas[prefix] = [f"{prefix}:{one.config.replica.name}" for one in made]
            self._homes.append(Home(self[prefix]))
        super()._draft([*identities, *(home.path / IDENTITY for home in self._homes)])
        for home in self._homes:
            home.sign_on(Federation.read(home.path / FEDERATION), self.manifest)
