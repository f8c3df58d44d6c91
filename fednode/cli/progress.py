"""Progress for long work. It shows only on a terminal, and only once the work has proved long."""

from __future__ import annotations

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 0.7


@contextmanager
def progress(what: str) -> Iterator[Callable[[str], None]]:
    """Gives a function that replaces the text."""
    done, text = threading.Event(), deque([what], maxlen=1)
    spinner = threading.Thread(target=_spin, args=(text, done), daemon=True)
    if sys.stderr.isatty():
        spinner.start()
    try:
        yield text.append
    finally:
        done.set()
        if spinner.is_alive():
            spinner.join()


def _spin(text: deque[str], done: threading.Event) -> None:
    started = time.monotonic()
    if done.wait(_QUIET_SECONDS):
        return
    # Only now, since loading it takes as long as many commands do.
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner

    console, spinner = Console(stderr=True), Spinner("line")

    def frame() -> Spinner:
        spinner.update(text=f"{text[0]} ({time.monotonic() - started:.0f} s)")
        return spinner

    # Redirecting would send the command's output to the terminal, even if it is piped.
    with Live(
        console=console,
        get_renderable=frame,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ):
        # A signal or a limit can end the process at once, and the cursor would stay hidden.
        console.show_cursor()
        done.wait()
