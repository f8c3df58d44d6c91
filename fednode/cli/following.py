"""What `query --follow` needs besides the query: a peer that is served, and a way to end."""

from __future__ import annotations

import os
import select
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from fednode.errors import Closed, NoAnswer, Unreachable

if TYPE_CHECKING:
    from fednode.sdk.peer import Peer


@contextmanager
def following(directory: Path, token: Path | None) -> Iterator[Peer]:
    """Leaves quietly at Ctrl-C, and once nobody reads the output."""
    unread = threading.Event()
    try:
        with _served(directory, token) as peer:
            _close_when_unread(peer, unread)
            yield peer
    except (KeyboardInterrupt, BrokenPipeError):
        # Python's own flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Closed:
        if not unread.is_set():
            raise


def _served(directory: Path, token: Path | None) -> Peer:
    """Never opens the directory, whose lock would keep `serve` from starting."""
    from fednode.sdk.client.following import wait_for_growth
    from fednode.sdk.peer import connect

    try:
        peer = connect(token or directory)
        wait_for_growth(peer.endpoint, 0, 0)
    except Unreachable as error:
        if token is not None or type(error) not in (Unreachable, NoAnswer):
            raise
        raise Unreachable(
            f"--follow needs a running peer, and {error}",
            remedy=f"Start `fednode serve -C {directory}`, or leave out --follow.",
        ) from None
    return peer


def _close_when_unread(peer: Peer, unread: threading.Event) -> None:
    """Otherwise `--follow | head -1` would last until the next node that matches."""
    output = sys.stdout.fileno()

    def watch() -> None:
        errors = select.poll()
        errors.register(output, select.POLLERR)
        errors.poll()
        unread.set()
        peer.close()

    if hasattr(select, "poll") and stat.S_ISFIFO(os.fstat(output).st_mode):
        threading.Thread(target=watch, name="fednode-output", daemon=True).start()
