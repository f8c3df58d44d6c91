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


class LocalFederation:
    """Each peer gets new keys and free loopback ports. Leaving the block stops those that run."""

    def __init__(
        self, root: StrPath, prefixes: Sequence[str], hashes: Mapping[str, str] | None = None
    ) -> None:
        if variables := overrides(Config):
            raise InvalidInput(f"{min(variables)} would apply to every peer", remedy="Unset it.")
        self.root = Path(root)
        self.manifest = self.root / "federation.txt"
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._prefixes = list(prefixes)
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
        create_manifest(self.manifest, [directory.path / IDENTITY for directory in made])
        for directory in made:
            sign_manifest(directory, self.manifest)
        for directory in made:
            directory.install(check_join(directory, read_bytes(self.manifest)))

    def __getitem__(self, prefix: str) -> Path:
        """That peer's directory."""
        return self.root / prefix.replace("/", "-")

    def log(self, prefix: str) -> Path:
        return self[prefix] / "serve.log"

    def start(self, *prefixes: str, anchor_every: float | None = None) -> None:
        """Serves these peers, or all, and returns once they listen."""
        options = [] if anchor_every is None else ["--anchor-every", str(anchor_every)]
        for prefix in prefixes or self._prefixes:
            command = [sys.executable, "-m", "fednode", "serve", "-C", str(self[prefix]), *options]
            with self.log(prefix).open("ab") as log:
                self.processes[prefix] = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
                )
        for prefix in prefixes or self._prefixes:
            output = self.processes[prefix].stdout
            spoke = output is not None and select.select([output], [], [], _PATIENCE_SECONDS)[0]
            if not (output and spoke and output.readline().startswith(b"ready")):
                raise Unreachable(f"{prefix} did not start: {read_text(self.log(prefix))[-2000:]}")

    def stop(self, *prefixes: str, kill: bool = False) -> list[int]:
        """Stops these peers, or all, and returns their exit codes."""
        stopping = [self.processes.pop(prefix) for prefix in prefixes or list(self.processes)]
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
