"""Fuzzes the targets one after another, and exits 1 if any fails."""

import argparse
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from tests.fuzz.targets import TARGETS


def fuzz(name, seconds, folder):
    corpus, log = folder / name, folder / f"{name}.log"
    corpus.mkdir(parents=True, exist_ok=True)
    flags = {
        "max_total_time": seconds,
        "max_len": 2**16,
        # Seeds that run the same code still differ in what can be made of them.
        "keep_seed": 1,
        "timeout": 20,
        "rss_limit_mb": 1024,
        "print_final_stats": 1,
        "artifact_prefix": f"{folder / name}-",
    }
    command = [sys.executable, "-m", "tests.fuzz.worker", name, corpus]
    command += (f"-{flag}={value}" for flag, value in flags.items())
    with log.open("wb") as stream:
        code = subprocess.run(command, stdout=stream, stderr=stream).returncode
    runs = re.search(rb"number_of_executed_units: (\d+)", log.read_bytes())
    passed = code == 0 and runs is not None
    result = "ok" if passed else f"FAILED: see {log}"
    print(f"{name:<16}{int(runs[1]) if runs else 0:>12,} executions  {result}", flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(TARGETS)}; by default all")
    parser.add_argument("--seconds", type=int, default=30, help="for each target")
    parser.add_argument("--dir", type=Path, help="keeps corpora, logs and failing inputs")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)}")
    if options.seconds < 1:
        parser.error("--seconds is at least 1")
    if find_spec("atheris") is None:
        parser.error("atheris is missing: pip install atheris")
    folder = options.dir or Path(tempfile.mkdtemp(prefix="fednode-fuzz-"))
    passed = [fuzz(name, options.seconds, folder) for name in options.targets or TARGETS]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
