"""Keeps a command that reads a bundle within its limits, even while a rule's engine runs."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fednode.cli.options import pairs
from fednode.cli.output import EXIT_FAILED, complain

if TYPE_CHECKING:
    from fednode.graph.limits.allowance import Allowance

Limit = Annotated[
    list[str] | None,
    typer.Option(
        "--limit",
        metavar="NAME=N",
        help="Raise a limit on what reading a bundle may cost: memory, bytes, values, seconds, "
        "wait or cores, as in memory=4G. Repeatable.",
    ),
]

_POLL_SECONDS = 0.02
# Lets the checks between evaluations come first, since they unwind and clean up.
_GRACE_SECONDS = 2
# Room for one record and for the values of one node, besides what is held.
_BYTES_A_VALUE = 256


def confined(command: Callable[..., None]) -> Callable[..., None]:
    """For a command with `_limit: Limit`. One whose `trust` is not given reads no bundle."""

    @wraps(command)
    def run(**options: Any) -> None:
        if "trust" in options and options["trust"] is None:
            command(**options)
            return
        from fednode.graph.limits.allowance import limited

        done = threading.Event()
        with limited(pairs("--limit", options["_limit"])) as allowance:
            threading.Thread(target=_watch, args=(allowance, done), daemon=True).start()
            try:
                command(**options)
            finally:
                done.set()

    return run


def _watch(allowance: Allowance, done: threading.Event) -> None:
    """An engine cannot be interrupted, but lets other threads run. So this ends the process."""
    from fednode.graph.limits.machine_memory import peak_bytes

    limits, started, least = allowance.limits, time.process_time(), peak_bytes()
    room = _BYTES_A_VALUE * max(limits.values, type(limits).values)
    while not done.wait(_POLL_SECONDS):
        limits = allowance.earned
        spent = time.process_time() - started + allowance.spent_elsewhere
        if spent > allowance.seconds + _GRACE_SECONDS:
            error = allowance.out_of_time()
        elif peak_bytes() - least > limits.memory + room:
            error = limits.passed("memory", "the bundle's rules or fields need more memory")
        else:
            continue
        complain(error)
        sys.stderr.flush()
        os._exit(EXIT_FAILED)
