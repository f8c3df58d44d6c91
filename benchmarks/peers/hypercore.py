"""Hypercore's replication between two processes, over a loopback socket and with no swarm."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench
from benchmarks.peers.install import from_conda_forge, from_npm
from benchmarks.workload import NODE_BYTES, check

_SCRIPT = Path(__file__).with_name("replicate.js")
_PATIENCE_SECONDS = 600


def _installed() -> tuple[Path, Path]:
    # It crashes on load under Node 20.
    programs = from_conda_forge("nodejs=24")
    return programs / "node", from_npm("hypercore@11.39", programs)


def version() -> str:
    _, modules = _installed()
    return json.loads((modules / "hypercore" / "package.json").read_text())["version"]


def _script(*arguments: object) -> dict[str, Any]:
    node, modules = _installed()
    return {"args": [node, _SCRIPT, *map(str, arguments)], "env": {"NODE_PATH": str(modules)}}


def _run(*arguments: object) -> bytes:
    return subprocess.check_output(**_script(*arguments), timeout=_PATIENCE_SECONDS)


def replicate(bench: Bench) -> float:
    blocks = bench.small_nodes
    core = bench.shared("hypercore", lambda path: _run("fill", path, blocks, NODE_BYTES))
    with (
        bench.scratch() as folder,
        subprocess.Popen(**_script("serve", core), stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            port, key = server.stdout.readline().split()
            copy = json.loads(_run("copy", folder / "copy", port, key, blocks))
        finally:
            server.terminate()
    check("blocks and bytes", (copy["blocks"], copy["bytes"]), (blocks, blocks * NODE_BYTES))
    return blocks / copy["seconds"]
