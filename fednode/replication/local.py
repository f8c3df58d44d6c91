"""A replicated partition on this machine, as real processes: for the demo, examples and tests."""

from __future__ import annotations

import select
import subprocess
import sys
from pathlib import Path
from typing import Self

from fednode.errors import Unreachable
from fednode.files import StrPath, read_text
from fednode.replication.layout import lay_out

_PATIENCE_SECONDS = 60


class LocalReplicas:
    """Leaving the block stops those that run."""

    def __init__(self, home: StrPath, prefix: str, count: int = 4) -> None:
        self.home = Path(home)
        self.names = [one.config.replica.name for one in lay_out(home, prefix, count)]
        self.processes: dict[str, subprocess.Popen[bytes]] = {}

    def log(self, name: str) -> Path:
        return self.home / f"{name}.log"

    def command(self, name: str) -> list[str]:
        return [sys.executable, "-m", "fednode", "serve", "-C", str(self.home / name)]

    def start(self, *names: str) -> None:
        """Serves these replicas, or all, and returns once they listen."""
        for name in names or self.names:
            with self.log(name).open("ab") as log:
                self.processes[name] = subprocess.Popen(
                    self.command(name), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
                )
        for name in names or self.names:
            output = self.processes[name].stdout
            spoke = output is not None and select.select([output], [], [], _PATIENCE_SECONDS)[0]
            if not (output and spoke and output.readline().startswith(b"ready")):
                raise Unreachable(f"{name} did not start: {read_text(self.log(name))[-2000:]}")

    def stop(self, *names: str, kill: bool = False) -> None:
        stopping = [self.processes.pop(name) for name in names or list(self.processes)]
        for process in stopping:
            process.kill() if kill else process.terminate()
        for process in stopping:
            try:
                process.communicate(timeout=_PATIENCE_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.communicate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.stop()
