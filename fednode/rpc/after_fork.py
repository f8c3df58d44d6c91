"""Whether gRPC works in a process that was forked from one that had loaded it.

Its core starts anew in the child, unless GRPC_ENABLE_FORK_SUPPORT turns that off. The child would
then share its parent's poller, and take the parent's answers. It also skips part of the restart
if another library's call is inside it, which nothing reports. So a child tries it once.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress

from fednode.errors import Inherited, NoAnswer
from fednode.processes import GRPC, HERITAGE

PROBE_SECONDS = 10.0

_OFF = ("0", "f", "false", "n", "no")
_ON = ("1", "true", "yes")
_REMEDY = "Start workers with `spawn`, or fork before anything imports `grpc`."


def check_grpc_may_work() -> None:
    GRPC.check()
    if HERITAGE.has_grpc and os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "").lower() in _OFF:
        raise Inherited(
            "gRPC was loaded before this process was forked, and GRPC_ENABLE_FORK_SUPPORT is off",
            remedy=f"Unset that variable. {_REMEDY}",
        )


def grpc_pauses_before_forks() -> bool:
    """It then stops its threads before the gate shuts, and a call that needs one cannot leave."""
    return os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "").lower() in _ON


def prove_grpc_works(probe: Callable[[float], bool]) -> None:
    """`probe` makes a call with that deadline, and says whether it ended sooner."""
    if not HERITAGE.has_grpc or HERITAGE.grpc_works:
        return
    answers: list[bool] = []

    def ask() -> None:
        # Another thread's probe has given up.
        with suppress(Inherited):
            answers.append(probe(PROBE_SECONDS))

    trying = threading.Thread(target=ask, daemon=True)
    trying.start()
    trying.join(1.5 * PROBE_SECONDS)
    if not answers:
        GRPC.give_up()
        raise Inherited("gRPC has not survived the fork of this process", remedy=_REMEDY)
    if not answers[0]:
        raise NoAnswer(
            "the first call since this process was forked got no answer",
            remedy=f"If the peer is up, gRPC has not survived the fork. {_REMEDY}",
        )
    HERITAGE.grpc_works = True
