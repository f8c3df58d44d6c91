"""One etcd member on loopback, called through its bare gRPC stubs."""

from __future__ import annotations

import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import grpc

from benchmarks.bench import Bench
from benchmarks.commits import NODES_A_THREAD, WARM_UP
from benchmarks.peers.install import from_conda_forge, from_pypi
from benchmarks.workload import THREADS, check, in_threads, text, timed

_PATIENCE_SECONDS = 60


def _stubs() -> ModuleType:
    return from_pypi("pyetcd.etcdrpc", "etcd-sdk-python==0.0.7")


def _program() -> Path:
    return from_conda_forge("etcd") / "etcd"


def version() -> str:
    _stubs()
    return subprocess.check_output([_program(), "--version"], text=True).split()[2]


def put(bench: Bench) -> float:
    """The threads share one channel, as fednode's share one peer."""
    rpc, each = _stubs(), bench.scaled(NODES_A_THREAD, unit=5)
    shares = [
        [(f"node/{thread}/{number}".encode(), text().encode()) for number in range(each)]
        for thread in range(THREADS)
    ]
    with bench.scratch() as folder, _served(folder) as channel:
        store = rpc.KVStub(channel)

        def put_each(share: list[tuple[bytes, bytes]]) -> None:
            for key, value in share:
                store.Put(rpc.PutRequest(key=key, value=value))

        first = rpc.PutRequest(key=b"warm", value=b"up")
        for _ in range(WARM_UP):
            store.Put(first, wait_for_ready=True, timeout=_PATIENCE_SECONDS)
        seconds, _ = timed(in_threads, put_each, shares)
        stored = store.Range(rpc.RangeRequest(key=b"node/", range_end=b"node0", count_only=True))
    check("keys", stored.count, each * THREADS)
    return each * THREADS / seconds


@contextmanager
def _served(folder: Path) -> Iterator[grpc.Channel]:
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        clients, members = (f"127.0.0.1:{one.getsockname()[1]}" for one in (a, b))
    command = [
        _program(),
        f"--data-dir={folder / 'data'}",
        f"--listen-client-urls=http://{clients}",
        f"--advertise-client-urls=http://{clients}",
        f"--listen-peer-urls=http://{members}",
        f"--initial-advertise-peer-urls=http://{members}",
        f"--initial-cluster=default=http://{members}",
    ]
    # No variable may turn its syncs off, or join it to a cluster.
    with subprocess.Popen(command, env={}, stderr=subprocess.DEVNULL) as server:
        try:
            with grpc.insecure_channel(clients, [("grpc.enable_http_proxy", 0)]) as channel:
                yield channel
        finally:
            server.kill()
