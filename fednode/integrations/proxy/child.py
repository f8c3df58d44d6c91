"""The server's process, which gets nothing of fednode's and does not outlive the proxy."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import trio

from fednode.errors import InvalidInput

_PR_SET_PDEATHSIG = 1
_EXIT_SECONDS, _TERM_SECONDS = 0.2, 1.0


class Child:
    """Start it in the main thread, before any other thread runs."""

    def __init__(self, command: Sequence[str]) -> None:
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith("FEDNODE_")
        }
        # For a proxy that is killed outright.
        tie = None
        if sys.platform == "linux":
            tie = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)
        (its_input, self.input), (self.output, its_output) = os.pipe(), os.pipe()
        try:
            self._process = subprocess.Popen(
                command,
                stdin=its_input,
                stdout=its_output,
                env=environment,
                # A launcher such as npx has children of its own.
                process_group=0,
                preexec_fn=tie,  # noqa: PLW1509
            )
        except OSError as error:
            raise InvalidInput(
                f"cannot start {command[0]!r}: {error.strerror}",
                remedy="After `--`, give the command that starts the MCP server.",
            ) from None
        finally:
            os.close(its_input)
            os.close(its_output)

    async def exited(self) -> None:
        await trio.to_thread.run_sync(self._process.wait, abandon_on_cancel=True)

    async def end(self) -> int:
        """Gives its exit status, or 0 if it had to be ended."""
        with trio.move_on_after(_EXIT_SECONDS):
            await self.exited()
        status = self._process.returncode or 0
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGTERM)
            with trio.move_on_after(_TERM_SECONDS):
                await self.exited()
            os.killpg(self._process.pid, signal.SIGKILL)
        return status if status >= 0 else 128 - status
