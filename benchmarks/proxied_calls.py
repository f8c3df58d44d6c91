"""The seconds that `fednode proxy` adds to a tool call, and the most that it may add."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import fednode
from benchmarks import workload
from benchmarks.bench import Bench, make_store
from benchmarks.commits import WARM_UP
from benchmarks.workload import check, new_lineage, steps, timed

_CALLS = 300
_ALLOWANCE_SECONDS = 0.002
# It answers at once, and its result is as large as the arguments.
_SERVER = """
import json, sys
for line in sys.stdin:
    asked = json.loads(line)
    arguments = asked["params"].get("arguments")
    result = {"content": [], "structuredContent": arguments}
    if asked["method"] == "tools/list":
        result = {"tools": [{"name": "work", "inputSchema": {"type": "object"}}]}
    print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": result}), flush=True)
"""


def added(bench: Bench) -> float:
    calls, lineage = WARM_UP + bench.scaled(_CALLS, unit=10), new_lineage()
    server = [sys.executable, "-c", _SERVER]
    with bench.scratch() as folder, (store := make_store(folder)).served() as peer:
        options = ["-C", str(store.directory), "--lineage", lineage, "--"]
        with (
            _calling(server) as direct,
            _calling([sys.executable, "-m", "fednode", "proxy", *options, *server]) as proxied,
        ):
            times = [proxied(number) - direct(number) for number in range(calls)]
        stored = [one.outcome for one in peer.query(lineage, kind="tool", name="work")]
        check("calls with an outcome", sum(map(bool, stored)), calls)
    return statistics.fmean(times[WARM_UP:])


def allowed(bench: Bench) -> float:
    calls, lineage = WARM_UP + bench.scaled(_CALLS, unit=10), new_lineage()
    with bench.scratch() as folder, make_store(folder).served() as peer:
        proposals = [fednode.Proposal(**step) for step in steps(lineage, 2 * calls)]
        times = [timed(peer.commit, proposal)[0] for proposal in proposals]
        workload.check_stored(peer, lineage, 2 * calls)
    return 2 * statistics.fmean(times[2 * WARM_UP :]) + _ALLOWANCE_SECONDS


@contextmanager
def _calling(command: list[str]) -> Iterator[Callable[[int], float]]:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if process.stdin is None or process.stdout is None:
            raise OSError("no pipe")
        send, flush, receive = process.stdin.write, process.stdin.flush, process.stdout.readline

        def call(number: int) -> float:
            params = {"name": "work", "arguments": workload.fields()}
            request = {"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params}
            send(json.dumps(request).encode() + b"\n")
            seconds, answer = timed(lambda: flush() or receive())
            check(
                "the result", json.loads(answer)["result"]["structuredContent"], params["arguments"]
            )
            return seconds

        yield call
