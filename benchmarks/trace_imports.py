"""Importing a file of traces, and one of the same shape that is ten times as large."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import probes
from benchmarks.bench import Bench, make_store
from benchmarks.workload import BANK

# Each gives a span's trace and parent, by its number, and has its size at full scale.
SHAPES: dict[str, tuple[Callable[[int], tuple[int, int]], int]] = {
    "one trace": (lambda number: (1, min(number - 1, 1)), 50_000),
    "traces of 2 spans": (lambda n: ((n + 1) // 2, 0 if n % 2 else n - 1), 40_000),
    "a chain": (lambda number: (1, number - 1), 50_000),
}


def at_two_sizes(bench: Bench) -> Iterator[tuple[str, int, dict[str, float], dict[str, float]]]:
    """For each shape: the larger number of spans, and the seconds and peak bytes of each size."""
    for shape, (place, full) in SHAPES.items():
        spans = bench.scaled(full)
        yield shape, spans, _imported(bench, place, spans // 10), _imported(bench, place, spans)


def _imported(
    bench: Bench, place: Callable[[int], tuple[int, int]], spans: int
) -> dict[str, float]:
    with bench.scratch() as folder:
        write_spans(file := folder / "spans.jsonl", place, spans)
        directory = make_store(folder / "peers").directory
        return dict(probes.in_new_process(probes.import_traces, directory, file, BANK, spans))


def write_spans(file: Path, place: Callable[[int], tuple[int, int]], spans: int) -> None:
    with file.open("w") as out:
        for number in range(1, spans + 1):
            trace, parent = place(number)
            attributes = {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": "lookup",
                "gen_ai.tool.call.arguments": json.dumps({"order": number}),
                "gen_ai.tool.call.result": f"Order {number} has been shipped. " * 5,
            }
            span = {
                "traceId": f"{trace:032x}",
                "spanId": f"{number:016x}",
                "parentSpanId": f"{parent:016x}",
                "name": "execute_tool lookup",
                "startTimeUnixNano": 10**18 + number * 10**6,
                "endTimeUnixNano": 10**18 + (number + 1) * 10**6,
                "attributes": [
                    {"key": key, "value": {"stringValue": text}} for key, text in attributes.items()
                ],
            }
            print(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}), file=out)
