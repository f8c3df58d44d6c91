"""The server's tools, as it lists them now and as the client was shown them."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import trio

from fednode.errors import FednodeError
from fednode.graph.fields.json_forms import to_text
from fednode.integrations.proxy.gate import Gate, Recording
from fednode.integrations.proxy.messages import METHOD_NOT_FOUND, Message, TurnedAway, object_in

# Asks the server for a page of its tools, as the client at hand would. None if it gave no answer.
AskPage = Callable[[str | None], Awaitable[Message | None]]

# In place of a digest.
UNLISTED, CHANGED = "unlisted", "changed"

# A server may change a tool and say nothing.
_FRESH_SECONDS = 60.0
_LIST_SECONDS, _PAUSE_SECONDS = 10.0, 1.0
_MOST_PAGES = 1000


class ToolList:
    def __init__(self, gate: Gate, run: str) -> None:
        self._gate, self._run = gate, run
        self._turn = trio.Lock()
        self._tools: list[Any] = []
        self._schemas: dict[str, dict[str, Any]] = {}
        self._digests: dict[str, str] = {}
        self._recorded: dict[str, str] | None = None
        self._shown: dict[str, str] = {}
        self._fresh_until = -math.inf
        self._changes = 0
        # The client's own listing: the cursor that continues it, and its tools so far.
        self._paging: tuple[object, list[Any]] | None = None
        self._ask: AskPage | None = None
        self._is_due = False

    async def look_up(self, name: str, ask: AskPage) -> tuple[str, dict[str, Any]]:
        """A tool's digest and the schema of its arguments, once the list is on record."""
        self._ask = ask
        if self._is_stale() or self._recorded != self._digests:
            await self._update(ask)
        digest = self._digests.get(name, UNLISTED)
        # A server could show the model one description, and the proxy another.
        if digest != UNLISTED and self._shown.get(name, digest) != digest:
            digest = CHANGED
        return digest, self._schemas.get(name, {})

    def show(self, request: Message, response: Message, ask: AskPage) -> Recording | None:
        """Takes note of a page that the client is about to get."""
        result, cursor = object_in(response, "result"), object_in(request, "params").get("cursor")
        if not isinstance(page := result.get("tools"), list):
            return None
        self._ask = ask
        self._shown |= _digests(page)
        paging, self._paging = (None, []) if cursor is None else self._paging, None
        if paging is None or paging[0] != cursor:
            self._fresh_until = -math.inf
        elif result.get("nextCursor"):
            self._paging, self._fresh_until = (result["nextCursor"], paging[1] + page), -math.inf
        else:
            self._take(paging[1] + page, is_fresh=True)
            if self._recorded != self._digests:
                self._gate.errands.start_soon(self._record_in_passing, recording := Recording())
                return recording
        return None

    def changed(self) -> None:
        self._changes += 1
        self._fresh_until, self._paging = -math.inf, None
        if self._ask is not None and not self._is_due:
            self._is_due = True
            self._gate.errands.start_soon(self._list_again)

    def close(self) -> None:
        self._ask = None

    def _is_stale(self) -> bool:
        return trio.current_time() >= self._fresh_until

    async def _list_again(self) -> None:
        # Most clients list again at once, and one listing may bring the next notification.
        await trio.sleep(_PAUSE_SECONDS)
        self._is_due = False
        if self._ask is not None:
            with suppress(FednodeError, TurnedAway):
                await self._update(self._ask)

    async def _record_in_passing(self, recording: Recording) -> None:
        """The client gets the list even if the peer is away. The next call then records it."""
        with suppress(FednodeError):
            await self._record()
        recording.is_durable = True
        recording.over.set()

    async def _update(self, ask: AskPage) -> None:
        async with self._turn:
            if self._is_stale():
                changes, tools = self._changes, None
                with trio.move_on_after(_LIST_SECONDS):
                    tools = await _all_pages(ask)
                if tools is None:
                    # The schemas stay, since they say what is secret and how it is spelt.
                    self._tools, self._digests = [], {}
                    return
                self._take(tools, is_fresh=changes == self._changes)
            await self._record()

    async def _record(self) -> None:
        if self._recorded != (digests := self._digests):
            await self._gate.record_tools(self._run, self._tools, digests)
            self._recorded = digests

    def _take(self, tools: list[Any], *, is_fresh: bool) -> None:
        self._tools, self._digests = tools, _digests(tools)
        self._schemas = {one["name"]: object_in(one, "inputSchema") for one in _named(tools)}
        self._fresh_until = trio.current_time() + _FRESH_SECONDS if is_fresh else -math.inf


async def _all_pages(ask: AskPage) -> list[Any] | None:
    tools, cursor = [], None
    for _ in range(_MOST_PAGES):
        response = await ask(cursor) or {}
        if object_in(response, "error").get("code") == METHOD_NOT_FOUND:
            return []
        if not isinstance(page := object_in(response, "result").get("tools"), list):
            return None
        tools += page
        if not (cursor := response["result"].get("nextCursor")):
            return tools
    return None


def _named(tools: list[Any]) -> list[dict[str, Any]]:
    return [one for one in tools if isinstance(one, dict) and isinstance(one.get("name"), str)]


def _digests(tools: list[Any]) -> dict[str, str]:
    """Of each whole definition. That of a name which is listed twice covers both."""
    hashes: dict[str, Any] = {}
    for tool in _named(tools):
        text = to_text(tool, "", sort_keys=True).encode(errors="surrogatepass")
        hashes.setdefault(tool["name"], hashlib.sha256()).update(text)
    return {name: f"sha256:{one.hexdigest()}" for name, one in hashes.items()}
