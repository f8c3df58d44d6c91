"""witness-log, with no witness. By default it would neither sync nor keep payloads."""

from __future__ import annotations

from contextlib import closing
from types import ModuleType

from benchmarks.bench import Bench
from benchmarks.commits import SINGLE_NODES, WARM_UP
from benchmarks.peers.install import from_pypi, python_version
from benchmarks.workload import check, text, timed


def _library() -> ModuleType:
    return from_pypi("witness_log", "witness-log==0.6.1")


def version() -> str:
    _library()
    return python_version("witness-log")


def append(bench: Bench) -> float:
    payloads = [text().encode() for _ in range(bench.scaled(SINGLE_NODES))]
    with (
        bench.scratch() as folder,
        closing(_library().open(str(folder / "log.jsonl"), store_payloads=True)) as log,
    ):

        def append_each(todo: list[bytes]) -> list[int]:
            indexes = []
            for payload in todo:
                indexes.append(log.append_intent(payload))
                log.sync()
            return indexes

        append_each(payloads[:WARM_UP])
        seconds, indexes = timed(append_each, payloads)
        check("the payloads kept", [log.payload(index) for index in indexes], payloads)
    return len(payloads) / seconds
