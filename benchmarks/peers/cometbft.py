"""Four CometBFT nodes on loopback, with its own example key-value application inside each.

They have the replicas' genesis, and their consensus and p2p settings. Each caller keeps a
connection to one node, takes that node's word, and waits for its own transaction's block.
"""

from __future__ import annotations

import base64
import json
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench
from benchmarks.commits import WARM_UP
from benchmarks.replicated import NODES_A_THREAD, REPLICAS, SINGLE_NODES, engine
from benchmarks.workload import THREADS, WrongResult, check, in_threads, text, timed
from fednode import ports
from fednode.replication.ordering import engine_files
from fednode.replication.ordering.rosters import engine_id
from fednode.tlog.signing import SigningKey

_PATIENCE_SECONDS = 120

Pairs = dict[str, str]


def version() -> str:
    """Its module's, which Go writes into it. `cometbft version` can name an earlier release."""
    found = re.search(rb"\nmod\t\S+/cometbft\tv(\S+)", Path(engine()).read_bytes())
    return found[1].decode() if found else "of an unknown version"


def one_caller(bench: Bench) -> float:
    each = bench.scaled(SINGLE_NODES, unit=10)
    return _seconds(bench, 1, each) / each


def from_threads(bench: Bench) -> float:
    each = bench.scaled(NODES_A_THREAD, unit=5)
    return each * THREADS / _seconds(bench, THREADS, each)


def _seconds(bench: Bench, callers: int, each: int) -> float:
    shares = [_pairs(each) for _ in range(callers)]
    with bench.scratch() as folder, _served(folder) as nodes:
        _put((nodes[0], _pairs(WARM_UP)))
        spread = [(nodes[at % REPLICAS], share) for at, share in enumerate(shares)]
        seconds, _ = timed(in_threads, _put, spread)
        for node in nodes:
            _check_stored(node, {key: value for share in shares for key, value in share.items()})
    return seconds


def _pairs(count: int) -> Pairs:
    return {text(16): text() for _ in range(count)}


def _put(share: tuple[str, Pairs]) -> None:
    node, pairs = share
    with _connected(node) as call:
        for key, value in pairs.items():
            transaction = base64.b64encode(f"{key}={value}".encode()).decode()
            said = call("broadcast_tx_commit", tx=transaction)
            check("the codes", (said["check_tx"]["code"], said["tx_result"]["code"]), (0, 0))


def _check_stored(node: str, pairs: Pairs) -> None:
    def holds_all() -> bool:
        size = json.loads(call("abci_info")["response"]["data"])["size"]
        return bool(size == WARM_UP + len(pairs))

    def value_of(key: str) -> str:
        found = call("abci_query", data=key.encode().hex())["response"]["value"]
        return base64.b64decode(found or "").decode()

    with _connected(node) as call:
        _wait("every transaction", holds_all)
        # The size grows just before the last block's values are stored.
        _wait("every value", lambda: all(value_of(key) == value for key, value in pairs.items()))


@contextmanager
def _connected(node: str) -> Iterator[Callable[..., Any]]:
    def call(method: str, **parameters: str) -> Any:
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": parameters}
        connection.request("POST", "/", json.dumps(request).encode())
        answer = json.load(connection.getresponse())
        check(f"the error of {method}", answer.get("error"), None)
        return answer["result"]

    with closing(HTTPConnection(node, timeout=_PATIENCE_SECONDS)) as connection:
        yield call


def _wait(what: str, holds: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not holds():
        if time.monotonic() > deadline:
            raise WrongResult(f"CometBFT did not come to have {what}")
        time.sleep(0.1)


def _is_ready(node: str) -> bool:
    with suppress(ConnectionError), _connected(node) as call:
        is_linked = int(call("net_info")["n_peers"]) == REPLICAS - 1
        return is_linked and not call("status")["sync_info"]["catching_up"]
    return False


@contextmanager
def _served(folder: Path) -> Iterator[list[str]]:
    """Gives the address of each node's RPC."""
    keys = [SigningKey("engine", os.urandom(32)) for _ in range(REPLICAS)]
    roster, free = tuple(key.verifier.public for key in keys), ports.free_addresses(2 * REPLICAS)
    nodes, listens = free[:REPLICAS], free[REPLICAS:]
    named = [f"{engine_id(key)}@{listen}" for key, listen in zip(roster, listens, strict=True)]
    with ExitStack() as running:
        for at, key in enumerate(keys):
            home = folder / str(at)
            settings = engine_files.settings_for(home, home / "key.json", listens[at])
            settings[""] |= {"proxy_app": "persistent_kvstore", "filter_peers": False}
            settings["p2p"]["persistent_peers"] = ",".join(named[:at] + named[at + 1 :])
            # Its transactions travel through the mempool, and need no second check there.
            settings["mempool"] = {"recheck": False}
            settings["rpc"] = {
                "laddr": f"tcp://{nodes[at]}",
                "max_subscription_clients": 10 * THREADS,
                "max_subscriptions_per_client": 10 * THREADS,
                "timeout_broadcast_tx_commit": f"{_PATIENCE_SECONDS}s",
            }
            engine_files.write_settings(home, settings, roster)
            (home / "key.json").write_bytes(engine_files.key_file_of(key))
            engine_files.forbid_votes_through(home, 0)
            command = [engine(), "start", "--home", str(home)]
            process = subprocess.Popen(command, env={}, stdout=subprocess.DEVNULL)
            running.enter_context(process)
            running.callback(process.kill)
        _wait("four linked nodes", lambda: all(map(_is_ready, nodes)))
        yield nodes
