"""Runs seeds again: `python -m tests.simulation.replay SEED [LAST_SEED]`."""

import argparse
import logging

from tests.simulation.scenario import simulate


def summary(seed):
    run = simulate(seed)
    messages, trace = run.net.counts["messages"], run.net.trace.hexdigest()[:16]
    return f"seed {seed}: {run.plot}, ends {run.outcome}; {messages} messages, trace {trace}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("last", type=int, nargs="?", default=0)
    parser.add_argument("--log", action="store_true", help="show what the peers log")
    options = parser.parse_args()
    logging.basicConfig(level=logging.DEBUG if options.log else logging.CRITICAL)
    for seed in range(options.seed, max(options.seed, options.last) + 1):
        print(summary(seed))
