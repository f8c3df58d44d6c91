"""A coding agent's hook, which is a new process for each event, beside a bare Python."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import time

from benchmarks.bench import Bench, make_store
from benchmarks.workload import BANK, check, fields

BARE = "import json, ssl"
_CALLS = 100
_INPUT = fields()


def median_seconds(bench: Bench) -> list[float]:
    """Of the bare Python, and of the hook before a call and after it. The three take turns."""
    calls = bench.scaled(_CALLS, unit=1)
    times: dict[str, list[float]] = {"": [], "PreToolUse": [], "PostToolUse": []}
    with bench.scratch() as folder, (store := make_store(folder)).served() as peer:
        hook = ["-m", "fednode", "hook", "claude-code", "-C", str(store.directory)]
        for number in range(calls):
            for event, taken in times.items():
                command = [sys.executable, *(hook if event else ["-c", BARE])]
                started = time.perf_counter()
                subprocess.run(
                    command, input=_event(event, number), stdout=subprocess.DEVNULL, check=True
                )
                taken.append(time.perf_counter() - started)
        steps = peer.query(f"{BANK}/claude-code", kind="tool")
        check("calls with an outcome", sum(step.outcome is not None for step in steps), calls)
    return [statistics.median(taken) for taken in times.values()]


def _event(name: str, number: int) -> bytes:
    call = {"tool_name": "Bash", "tool_input": _INPUT, "tool_use_id": f"call-{number}"}
    event = {"hook_event_name": name, "session_id": "bench", "tool_response": "README.md"}
    return json.dumps(event | call).encode()
