"""A whole federation on this machine, as real processes: for the demo, examples and tests."""

from __future__ import annotations

import select
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from fednode import ports
from fednode.errors import InvalidInput, Unreachable
from fednode.files import StrPath, read_bytes, read_text
from fednode.peer.admin.manifest import check_join, create_manifest, sign_manifest
from fednode.peer.config import Config
from fednode.peer.config_variables import overrides
from fednode.peer.directory import IDENTITY, init_directory

_PATIENCE_SECONDS = 60


class LocalServers:
    """Runs `fednode serve` in directories under `root`. Leaving the block stops those that run."""

    def __init__(self, root: StrPath, names: Sequence[str]) -> None:
        if variables := overrides(Config):
            raise InvalidInput(f"{min(variables)} would apply to every peer", remedy="Unset it.")
        self.root, self.names = Path(root), list(names)
        self.processes: dict[str, subprocess.Popen[bytes]] = {}

    def __getitem__(self, name: str) -> Path:
        """That server's directory."""
        return self.root / name.replace("/", "-")

    def log(self, name: str) -> Path:
        return self[name] / "serve.log"

    def command(self, name: str) -> list[str]:
        return [sys.executable, "-m", "fednode", "serve", "-C", str(self[name])]

    def start(self, *names: str, anchor_every: float | None = None) -> None:
        """Serves these, or all, and returns once they listen."""
        options = [] if anchor_every is None else ["--anchor-every", str(anchor_every)]
        for name in names or self.names:
            command = [*self.command(name), *options]
            with self.log(name).open("ab") as log:
                self.processes[name] = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
                )
        for name in names or self.names:
            output = self.processes[name].stdout
            spoke = output is not None and select.select([output], [], [], _PATIENCE_SECONDS)[0]
            if not (output and spoke and output.readline().startswith(b"ready")):
                raise Unreachable(f"{name} did not start: {read_text(self.log(name))[-2000:]}")

    def stop(self, *names: str, kill: bool = False) -> list[int]:
        """Stops these, or all, and returns their exit codes."""
        stopping = [self.processes.pop(name) for name in names or list(self.processes)]
        for process in stopping:
            if kill:
                process.kill()
            else:
                process.terminate()
        for process in stopping:
            try:
                process.communicate(timeout=_PATIENCE_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.communicate()
        return [process.returncode for process in stopping]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.stop()


class LocalFederation(LocalServers):
    """Each peer gets new keys and free loopback ports, and goes by its prefix."""

    def __init__(
        self, root: StrPath, prefixes: Sequence[str], hashes: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(root, prefixes)
        self.manifest = self.root / "federation.txt"
        addresses = ports.free_addresses(3 * len(prefixes))
        made = [
            init_directory(
                self[prefix],
                prefix,
                listen=addresses.pop(),
                api=addresses.pop(),
                web=addresses.pop(),
                algorithm=(hashes or {}).get(prefix, "sha256"),
            )
            for prefix in prefixes
        ]
        self._draft([directory.path / IDENTITY for directory in made])
        for directory in made:
            sign_manifest(directory, self.manifest)
        for directory in made:
            directory.install(check_join(directory, read_bytes(self.manifest)))

    def _draft(self, identities: list[Path]) -> None:
        create_manifest(self.manifest, identities)
