"""Runs fednode beside its peers, and prints the ratios as Markdown.

A missed target is a result, and the exit code is 0. It is 1 if something could not be measured.
"""

from __future__ import annotations

import argparse
import math
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from benchmarks import tables
from benchmarks.bench import Bench, say
from benchmarks.facts import FACTS, Fact
from benchmarks.growth import Grown, at_ten_times
from benchmarks.peers.install import HOME, Unavailable
from benchmarks.rows import ROWS, Compared, compare
from benchmarks.shapes import SHAPES

# It stands for every shape.
HISTORY = "history"
NAMES = [*ROWS, *FACTS, *SHAPES]


def run(names: Sequence[str], bench: Bench) -> int:
    compared: list[Compared] = []
    facts: list[Fact] = []
    grown: list[Grown] = []
    problems: list[str] = []
    print(tables.hardware(bench))
    for name in names:
        say(name)
        started = time.monotonic()
        try:
            if name in FACTS:
                facts += FACTS[name](bench)
            elif name in SHAPES:
                grown.append(at_ten_times(SHAPES[name], bench))
            else:
                compared.append(compare(ROWS[name], bench))
                if reason := compared[-1].unavailable:
                    problems.append(f"`{name}` was not compared: {reason}")
        except Unavailable as error:
            problems.append(f"`{name}` was not measured: {error}")
        except Exception as error:
            # The other rows took minutes, and still stand.
            traceback.print_exc()
            problems.append(f"`{name}` failed: {error}")
        say(f"  {time.monotonic() - started:.0f} s")
    if compared:
        print(f"\n{tables.comparisons(compared, bench)}")
    if facts:
        print(f"\n{tables.facts(facts)}")
    if grown:
        print(f"\n{tables.growth(grown)}")
    for problem in problems:
        print(f"\n{problem}")
    return 1 if problems else 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    choices = [*NAMES, HISTORY]
    parser.add_argument(
        "--only", nargs="+", choices=choices, default=NAMES, metavar="ROW", help=", ".join(choices)
    )
    parser.add_argument("--repeats", type=int, default=5, metavar="N", help="default: 5")
    parser.add_argument(
        "--scale", type=float, default=1, metavar="F", help="multiplies every size, as in 0.02"
    )
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="keeps the console's store there, and reuses it"
    )
    options = parser.parse_args()
    if options.repeats < 1 or not 0 < options.scale < math.inf:
        parser.error("it takes at least 1 repeat, and a scale above 0")
    HOME.mkdir(parents=True, exist_ok=True)
    # Not the system's temporary folder, which may be in memory and sync for free.
    with tempfile.TemporaryDirectory(prefix="run-", dir=HOME) as root:
        kept = options.keep and options.keep.resolve()
        bench = Bench(Path(root), options.scale, options.repeats, kept)
        chosen = {*options.only, *(SHAPES if HISTORY in options.only else ())}
        return run([name for name in NAMES if name in chosen], bench)


if __name__ == "__main__":
    sys.exit(main())
