"""One client's traffic, whatever carries it: what may go to the server, and what may come back."""

from __future__ import annotations

import logging
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import trio

from fednode.errors import FednodeError, InDoubt, InvalidInput
from fednode.integrations.proxy import messages
from fednode.integrations.proxy.calls import (
    DEFINITION,
    SUBJECTS,
    GovernedCall,
    check_spelling,
    ending_of,
    failed,
)
from fednode.integrations.proxy.gate import Gate, Recording, words_for
from fednode.integrations.proxy.messages import Id, Message, Rejected, TurnedAway, object_in
from fednode.integrations.proxy.open_calls import Admitted, OpenCalls
from fednode.integrations.proxy.tool_list import ToolList

# Sends a request of the proxy's own to the server. None if no answer came.
Ask = Callable[[Message], Awaitable[Message | None]]

_MOST_REMEMBERED = 1000
_UNSURE = "It may have taken effect."
_UNRECORDED = (
    "The call ran, but its result is withheld, since fednode could not record it. "
    "Do not repeat it before you have checked its effect."
)

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Request:
    message: Message
    ask: Ask
    # Set if it must be judged before it is sent.
    call: GovernedCall | None = None
    admitted: Admitted | None = None
    is_sent: bool = False
    patience: trio.CancelScope = field(default_factory=trio.CancelScope)
    over: trio.Event = field(default_factory=trio.Event)


class Delivery(NamedTuple):
    """A message for the client, which may have to wait for an outcome."""

    message: Message
    after: Recording | None = None

    async def when_recorded(self) -> Message | None:
        if self.after is None or await self.after.succeeded():
            return self.message
        if "method" in self.message:
            return None
        id = self.message["id"]
        return messages.error_for(id, messages.INTERNAL_ERROR, _UNRECORDED, InDoubt.code)


@dataclass
class Requests:
    """Those that share one range of ids: a session's, or with no session, one HTTP request's."""

    waiting: dict[Id, Request] = field(default_factory=dict)
    # Their answers may yet come, and must not be taken for those of a later request.
    given_up: dict[Id, None] = field(default_factory=dict)
    # A resumed stream may bring an answer again. Each is known by its hash.
    answered: dict[Id, tuple[int, Recording | None]] = field(default_factory=dict)


class Relay:
    def __init__(self, gate: Gate, run: str) -> None:
        self._gate, self._run = gate, run
        self._tools, self._open = ToolList(gate, run), OpenCalls(gate, run)
        self._unanswered: dict[Request, Requests] = {}

    def accept(self, body: Message | list[Message], table: Requests, ask: Ask) -> list[Request]:
        """Raises `Rejected`. Otherwise send the body on, after `judge` if a request has a call."""
        parts = messages.parts_of(body)
        requests = [Request(one, ask) for one in parts if messages.is_request(one)]
        ids = [one.message["id"] for one in requests]
        if len({*ids}) < len(ids) or any(id in table.waiting or id in table.given_up for id in ids):
            raise Rejected("this id belongs to a request that the server has not answered")
        for request in requests:
            if self._is_governed(request.message):
                if isinstance(body, list):
                    raise Rejected(f"send {request.message['method']} alone, not in a batch")
                request.call = GovernedCall.of(request.message)
        for id, request in zip(ids, requests, strict=True):
            table.waiting[id], self._unanswered[request] = request, table
            table.answered.pop(id, None)
            request.is_sent = request.call is None
            if request.is_sent and request.message["method"] == messages.TASK_RESULT:
                request.admitted = self._open.task(request.message["params"]["taskId"])
        for one in parts:
            if one.get("method") == messages.CANCELLED:
                self._cancel(object_in(one, "params").get("requestId"), table)
        return requests

    async def judge(
        self, request: Request, check: Callable[[dict[str, Any]], None] | None = None
    ) -> Message | None:
        """Sets `is_sent` if the request must now be sent. Otherwise gives any answer for it.

        `check` sees a tool's schema, and may raise `Rejected`.
        """
        message, answer = request.message, None
        try:
            # Or a step could be admitted, and nobody learn of it.
            with trio.CancelScope(shield=True):
                admitted = await self._admit(request, check)
        except TurnedAway:
            self._forget(request)
            raise
        except Rejected as rejected:
            if rejected.code == messages.HEADER_MISMATCH:
                self._forget(request)
                raise
            text = f"The call did not run. error[{InvalidInput.code}]: {rejected}"
            answer = messages.failure_for(message, text, InvalidInput.code)
        except FednodeError as error:
            if error.code != "refused":
                _log.warning("a call could not be judged: error[%s]. %s", error.code, error.remedy)
            answer = messages.failure_for(message, words_for(error), error.code)
        else:
            if not request.over.is_set():
                request.admitted, request.is_sent = admitted, True
            elif admitted is not None:
                unsent = failed("Cancelled", "the call was not sent to the server", "interrupted")
                self._open.end(admitted, unsent)
            return None
        return answer if self._forget(request) else None

    def from_server(self, message: Message, table: Requests) -> Delivery | None:
        """None for an answer that nobody waits for, which no outcome would hold."""
        if (method := message.get("method")) is not None:
            if method == "notifications/tools/list_changed":
                self._tools.changed()
            elif method.startswith("notifications/tasks"):
                return Delivery(message, self._open.told_of(object_in(message, "params")))
            return Delivery(message)
        if not messages.is_id(id := message.get("id")):
            return Delivery(message) if "error" in message else None
        if (request := table.waiting.get(id)) is None or not request.is_sent:
            table.given_up.pop(id, None)
            known, recording = table.answered.get(id) or (None, None)
            return Delivery(message, recording) if known == hash(repr(message)) else None
        self._forget(request)
        recording = self._record(request, message)
        remember(table.answered, id, (hash(repr(message)), recording))
        return Delivery(message, recording)

    def give_up(self, request: Request, kind: str, why: str) -> Delivery | None:
        """Ends a request whose answer will not come. Gives an error, for a client that waits."""
        if (table := self._unanswered.get(request)) is None:
            return None
        self._forget(request)
        request.patience.cancel()
        id, recording = request.message["id"], None
        if request.is_sent:
            remember(table.given_up, id, None)
            # A fetch that is given up leaves its task running.
            if request.call is not None and request.admitted is not None:
                why = f"{why} {_UNSURE}"
                recording = self._open.end(request.admitted, failed(kind, why))
        return Delivery(messages.error_for(id, messages.INTERNAL_ERROR, why), recording)

    def stop_waiting(self) -> None:
        """For a client that has sent its last message. No approval will be waited for."""
        for request in self._unanswered:
            request.patience.cancel()

    def close(self, kind: str, why: str) -> list[Delivery]:
        self._tools.close()
        self._open.close()
        ended = [self.give_up(request, kind, why) for request in list(self._unanswered)]
        return [one for one in ended if one is not None]

    @property
    def is_busy(self) -> bool:
        return bool(self._unanswered)

    def _is_governed(self, request: Message) -> bool:
        method = request["method"]
        # Only in the newer era does a task's status hold its result.
        if method == messages.TASK_RESULT or (
            method == messages.GET_TASK and messages.is_modern(request)
        ):
            return self._open.task(object_in(request, "params").get("taskId")) is None
        return method in SUBJECTS and method != messages.GET_TASK

    async def _admit(
        self, request: Request, check: Callable[[dict[str, Any]], None] | None
    ) -> Admitted | None:
        call = request.call or GovernedCall.of(request.message)
        own, schema = dict[str, str](), dict[str, Any]()
        if call.method == messages.CALL_TOOL:
            ask = partial(_ask_page, request)
            own[DEFINITION], schema = await self._tools.look_up(call.subject, ask)
        check_spelling(call.arguments, schema)
        if check is not None:
            check(schema)
        if request.over.is_set():
            return None
        if admitted := self._open.continued_by(call):
            return admitted
        fields = call.fields(schema) | own
        return Admitted(await self._gate.admit(self._run, call.name, fields, request.patience))

    def _record(self, request: Request, response: Message) -> Recording | None:
        method, result = request.message["method"], object_in(response, "result")
        if request.admitted is None:
            if method == messages.LIST_TOOLS:
                return self._tools.show(request.message, response, partial(_ask_page, request))
            return self._open.told_of(result) if method.startswith("tasks/") else None
        if method == messages.GET_TASK and result:
            response = result if result.keys() & {"result", "error"} else response
        elif request.call is not None and method != messages.TASK_RESULT:
            return self._open.answered(request.admitted, request.call, response)
        return self._open.end(request.admitted, ending_of(response))

    def _cancel(self, id: Any, table: Requests) -> None:
        if not messages.is_id(id):
            return
        # With no session, several clients may use one id. Then none is known to be meant.
        unsent = [one for one in self._unanswered if not one.is_sent and one.message["id"] == id]
        if request := table.waiting.get(id) or (unsent[0] if len(unsent) == 1 else None):
            self.give_up(request, "Cancelled", "The client cancelled the call.")

    def _forget(self, request: Request) -> bool:
        if (table := self._unanswered.pop(request, None)) is not None:
            del table.waiting[request.message["id"]]
            request.over.set()
        return table is not None


async def _ask_page(model: Request, cursor: str | None) -> Message | None:
    """In the era, and with the capabilities, of a request that the client made."""
    params: dict[str, Any] = {} if cursor is None else {"cursor": cursor}
    if messages.is_modern(model.message):
        meta = messages.meta_of(model.message).items()
        params["_meta"] = {
            key: one for key, one in meta if key.startswith(messages.PROTOCOL_PREFIX)
        }
    id = f"fednode-{secrets.token_hex(8)}"
    return await model.ask(
        {"jsonrpc": "2.0", "id": id, "method": messages.LIST_TOOLS, "params": params}
    )


def remember(known: dict[Id, Any], id: Id, value: object) -> None:
    known[id] = value
    if len(known) > _MOST_REMEMBERED:
        del known[next(iter(known))]
