"""The results as Markdown."""

from __future__ import annotations

import os
import platform
import re
import sqlite3
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.facts import Fact
from benchmarks.growth import BOUND, Grown
from benchmarks.rows import Compared
from benchmarks.workload import text, timed

_SYNCS_TIMED = 500


def hardware(bench: Bench) -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    scale = "" if bench.scale == 1 else f" Sizes are scaled by {bench.scale:g}."
    return (
        f"{len(os.sched_getaffinity(0))} cores of {models[0] if models else platform.machine()}, "
        f"{memory / 2**30:.0f} GiB of memory, and a disk that appends and syncs "
        f"{_syncs_a_second(bench):,.0f} times a second. Python {platform.python_version()}, "
        f"SQLite {sqlite3.sqlite_version}. Medians of {bench.repeats}, "
        f"with the lowest and highest ratio in brackets.{scale}"
    )


def _syncs_a_second(bench: Bench) -> float:
    with bench.scratch() as folder, (folder / "appended").open("wb", buffering=0) as file:

        def append() -> None:
            for _ in range(_SYNCS_TIMED):
                file.write(text().encode())
                os.fdatasync(file.fileno())

        return _SYNCS_TIMED / timed(append)[0]


def comparisons(results: Iterable[Compared], bench: Bench) -> str:
    columns = ["Operation", "fednode", "Compared with", "Its rate", "Durable", "Signed"]
    return _table([*columns, "Ratio", "Target", "Result"], (_cells(one, bench) for one in results))


def facts(found: Iterable[Fact]) -> str:
    rows = ([one.title, one.figure, one.target, _result(one.met)] for one in found)
    return _table(["Measure", "fednode", "Target", "Result"], rows)


def growth(found: Iterable[Grown]) -> str:
    columns = ["Operation", "History", "At 1x", "At 10x", "Ratio", f"At most {BOUND:g}"]
    rows = (
        [
            one.shape.title,
            f"{one.size:,} {one.shape.unit}",
            _figure(one.small, is_rate=False),
            _figure(one.large, is_rate=False),
            _ratio(one.ratios),
            _result(statistics.median(one.ratios) <= BOUND),
        ]
        for one in found
    )
    return _table(columns, rows)


def _ratio(ratios: Sequence[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def _cells(compared: Compared, bench: Bench) -> list[str]:
    row, beside = compared.row, compared.row.beside
    names = {
        "small": f"{bench.small_nodes:,}",
        "large": f"{bench.large_nodes:,}",
        "version": compared.version or "(not installed)",
    }
    theirs, ratio, result = "none", "none", "**not compared**"
    if not compared.unavailable:
        theirs, result = _figure(compared.theirs, row.is_rate), _result(compared.met)
        ratio = _ratio(compared.ratios)
    if row.target is None:
        target, result = "none", "measured"
    else:
        target = f"{'at least' if row.is_rate else 'at most'} {row.target:g}"
    return [
        row.title.format(**names),
        _figure(compared.ours, row.is_rate),
        beside.name.format(**names),
        theirs,
        beside.syncs,
        beside.signs,
        ratio,
        target,
        result,
    ]


def _figure(figures: Sequence[float], is_rate: bool) -> str:
    median = statistics.median(figures)
    return f"{median:,.0f}/s" if is_rate else f"{median * 1000:.2f} ms"


def _result(met: bool | None) -> str:
    return {True: "met", False: "**missed**", None: ""}[met]


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(cells)} |" for cells in (columns, *rows))
    return "\n".join([head, "|---" * len(columns) + "|", *body])
