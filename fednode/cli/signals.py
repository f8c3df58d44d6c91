"""For a command that must tidy up when a supervisor or a closing terminal ends it."""

from __future__ import annotations

import signal
import sys


def unwind_on_signals() -> None:
    for ending in (signal.SIGTERM, signal.SIGHUP):
        # `nohup` has asked that one be ignored.
        if signal.getsignal(ending) is signal.SIG_DFL:
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
