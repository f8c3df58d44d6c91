"""One hook's process. A host runs the tool if its hook crashes, so here every failure blocks."""

from __future__ import annotations

import _thread
import json
import os
import signal
import sys
import time
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

from fednode.integrations.hooks import hosts, written_json
from fednode.integrations.hooks.blocked import Blocked
from fednode.integrations.hooks.events import HostEvent, escaped
from fednode.integrations.hooks.options import TIMEOUT_SECONDS, HookOptions, parse

if TYPE_CHECKING:
    from fednode.integrations.hooks.api import SlowWay

MOST_INPUT_BYTES = 64 * 2**20
EXIT_BLOCKS, EXIT_WARNS = 2, 1
_WRITING_SECONDS = 2
_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGXCPU")


class HookExit:
    """The first answer ends the process, whichever thread or signal gives it."""

    def __init__(self) -> None:
        self.event_name = ""
        self.is_cursor = False
        self._given = _thread.allocate_lock()

    def admit(self, answer: str) -> NoReturn:
        self._given.acquire()
        self._leave(0, answer, "")

    def block(self, reason: str) -> None:
        if not self._given.acquire(blocking=False):
            return
        # Gemini CLI would obey text that is JSON, and Codex ignores a block that has no text.
        text = f"fednode: {reason}"
        if self.event_name in hosts.ENDING_EVENTS:
            self._leave(EXIT_WARNS, "", text)
        denial = {"continue": False} if self.event_name == "beforeSubmitPrompt" else {}
        denial_text = {"permission": "deny", "user_message": text, "agent_message": text}
        self._leave(EXIT_BLOCKS, json.dumps(denial | denial_text) if self.is_cursor else "", text)

    def block_after(self, seconds: float) -> None:
        """In a thread, since a signal's handler would wait for a call into C to return."""

        def watch() -> None:
            time.sleep(seconds)
            self.block(f"no decision came within {seconds:g} seconds. Check the peer.")

        _thread.start_new_thread(watch, ())

    def _leave(self, status: int, out: str, error: str) -> NoReturn:
        if_unwritten = status or EXIT_BLOCKS

        def give_up() -> None:
            """A write to a full pipe would last until the host's timeout, which runs the tool."""
            time.sleep(_WRITING_SECONDS)
            os._exit(if_unwritten)

        with suppress(RuntimeError):
            _thread.start_new_thread(give_up, ())
        for stream, text in ((sys.__stderr__, error), (sys.__stdout__, out)):
            if text and not _write(stream, text):
                status = if_unwritten
        os._exit(status)


def _write(stream: TextIO | None, text: str) -> bool:
    """A stream that was closed at the start is None, and its number may now be the peer's file."""
    with suppress(OSError):
        if stream is not None:
            return bool(os.write(stream.fileno(), f"{text}\n".encode(errors="backslashreplace")))
    return False


def run_hook(arguments: list[str], slow_way: SlowWay) -> NoReturn:
    verdict = HookExit()
    try:
        for name in (name for name in _SIGNALS if hasattr(signal, name)):
            signal.signal(
                getattr(signal, name), lambda *_, name=name: verdict.block(f"stopped by {name}.")
            )
        verdict.admit(_answer(arguments, slow_way, verdict))
    except Blocked as error:
        verdict.block(str(error))
    except BaseException as error:
        verdict.block(_described(error))
    # Another thread is giving the verdict.
    time.sleep(TIMEOUT_SECONDS)
    os._exit(EXIT_BLOCKS)


def _described(error: BaseException) -> str:
    if remedy := getattr(error, "remedy", None):
        return f"error[{getattr(error, 'code', '')}]: {error}. {remedy}"
    # Any other's text could quote a value, or the token's secret.
    detail = f": {error}" if isinstance(error, ImportError | OSError) else ""
    return f"the hook failed with {type(error).__name__}{detail}."


def _answer(arguments: list[str], slow_way: SlowWay, verdict: HookExit) -> str:
    try:
        options = parse(arguments)
    except Blocked:
        # The event says which exit status is safe.
        verdict.block_after(TIMEOUT_SECONDS)
        with suppress(Blocked):
            _read_input(verdict)
        raise
    verdict.is_cursor = options.host is hosts.CURSOR
    verdict.block_after(options.timeout + options.wait)
    event = HostEvent(options.host, _read_input(verdict))
    verdict.is_cursor = event.host is hosts.CURSOR
    if event.meaning is not None:
        record_event(options, event, slow_way)
    return hosts.admitting(event.host, event.meaning)


def _read_input(verdict: HookExit) -> dict[str, Any]:
    if os.isatty(0):
        raise Blocked("a coding agent runs this command. See `fednode hook install --help`.")
    data = sys.stdin.buffer.read(MOST_INPUT_BYTES + 1) if sys.stdin else b""
    if len(data) > MOST_INPUT_BYTES:
        raise Blocked(f"the input is larger than {MOST_INPUT_BYTES >> 20} MiB.")
    try:
        given = written_json.load(data)
    except ValueError as error:
        raise Blocked(f"the input is not valid JSON: {error}.") from None
    if not isinstance(given, dict):
        raise Blocked("the input is not a JSON object.")
    verdict.event_name = str(given.get("hook_event_name"))
    return given


def record_event(options: HookOptions, event: HostEvent, slow_way: SlowWay) -> None:
    # Loaded here, so that a failure to load them is answered as the event needs.
    from fednode.integrations.hooks.api import client_for
    from fednode.integrations.hooks.recording import record
    from fednode.integrations.hooks.session_run import SessionRun

    place = f"{event.host.name}/{escaped(event.session)}"
    with ExitStack() as closing:
        client = client_for(options.directory, options.token, slow_way, closing)
        lineage = f"{(options.lineage or client.lineage).rstrip('/')}/{place}"
        record(SessionRun(client, lineage, client.actor or event.host.name), event, options.wait)
