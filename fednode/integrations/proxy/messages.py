"""JSON-RPC messages, read so that the proxy and the server cannot take one in two ways."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable
from typing import Any, TypeGuard

from fednode.errors import FednodeError, InvalidInput
from fednode.graph.fields.exact_json import read_json, write_json
from fednode.integrations.carriers import ERROR_KEY

Message = dict[str, Any]
Id = str | int

MOST_BYTES, MOST_NESTING = 128 * 2**20, 150

CALL_TOOL, READ_RESOURCE, GET_PROMPT = "tools/call", "resources/read", "prompts/get"
TASK_RESULT, GET_TASK = "tasks/result", "tasks/get"
LIST_TOOLS, CANCELLED = "tools/list", "notifications/cancelled"
WATCHED = frozenset(
    {CALL_TOOL, READ_RESOURCE, GET_PROMPT, TASK_RESULT, GET_TASK, LIST_TOOLS, CANCELLED}
)

PARSE_ERROR, INVALID_REQUEST, METHOD_NOT_FOUND = -32700, -32600, -32601
INVALID_PARAMS, INTERNAL_ERROR, HEADER_MISMATCH = -32602, -32603, -32020

# Since revision 2026-07-28, each request's `_meta` has what `initialize` used to settle.
PROTOCOL_PREFIX = "io.modelcontextprotocol/"
VERSION_KEY = f"{PROTOCOL_PREFIX}protocolVersion"

_ENVELOPE_KEYS = ("jsonrpc", "id", "method", "params", "result", "error")
_PARAMS_KEYS = ("name", "arguments", "uri", "_meta", "task", "taskId", "requestId", "cursor")
_RESULT_KEYS = ("content", "structuredContent", "contents", "messages", "isError", "tools")
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


class Rejected(Exception):
    """Nothing of the client's message is passed on."""

    def __init__(self, why: str, code: int = INVALID_REQUEST) -> None:
        super().__init__(why)
        self.code = code

    def answer_to(self, body: object = None) -> Message | list[Message]:
        text = f"error[{InvalidInput.code}]: {self}"
        asked = [one["id"] for one in parts_of(body) if is_request(one) and is_id(one["id"])]
        if not asked:
            return error_for(None, self.code, text, InvalidInput.code)
        errors = [error_for(id, self.code, text, InvalidInput.code) for id in asked]
        return errors if isinstance(body, list) else errors[0]


class TurnedAway(Exception):
    """The server wants a sign-in or a new session, which only the client can see to."""

    def __init__(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        super().__init__(status)
        self.status, self.headers = status, headers


def read_from_client(data: bytes) -> Message | list[Message]:
    try:
        body = _read(data)
    except FednodeError as error:
        raise Rejected(str(error), PARSE_ERROR) from None
    for message in body if body and isinstance(body, list) else [body]:
        if "method" in (checked := _checked_envelope(message)):
            _check_request(checked)
    return body


def read_from_server(data: bytes) -> Message | list[Message] | None:
    """An answer that cannot be read becomes an error, so that its call ends."""
    try:
        body = _read(data)
        for message in body if isinstance(body, list) else [body]:
            if isinstance(result := _checked_envelope(message).get("result"), dict):
                check_case(result, _RESULT_KEYS)
    except (FednodeError, Rejected):
        guess = guessed(data)
        if isinstance(guess, dict) and "method" not in guess and is_id(guess.get("id")):
            return error_for(guess["id"], INTERNAL_ERROR, "The server's answer cannot be read.")
        return None
    return body


def written(body: object) -> bytes:
    """As `write_json`, but in C unless there is a decimal or a lone surrogate."""
    try:
        return _encode(body).encode()
    except (TypeError, ValueError, RecursionError):
        return write_json(body)


def guessed(data: bytes) -> object:
    """What a lax parser makes of it. Good only for finding the id that an error should go to."""
    try:
        return json.loads(data.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None


def parts_of(body: object) -> list[Message]:
    return [one for one in (body if isinstance(body, list) else [body]) if isinstance(one, dict)]


def is_request(message: Message) -> bool:
    return "method" in message and "id" in message


def is_id(value: object) -> TypeGuard[Id]:
    return type(value) in (str, int)


def object_in(holder: Message, key: str) -> dict[str, Any]:
    return value if isinstance(value := holder.get(key), dict) else {}


def meta_of(request: Message) -> dict[str, Any]:
    return object_in(object_in(request, "params"), "_meta")


def is_modern(request: Message) -> bool:
    return VERSION_KEY in meta_of(request)


def error_for(id: Id | None, code: int, text: str, ours: str = "") -> Message:
    data = {"data": {ERROR_KEY: ours}} if ours else {}
    return {"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": text, **data}}


def failure_for(request: Message, text: str, ours: str) -> Message:
    """A model reads a tool's result, where a protocol error may never reach it."""
    if request["method"] != CALL_TOOL or object_in(request, "params").get("task") is not None:
        return error_for(request["id"], INVALID_REQUEST, text, ours)
    result = {"content": [{"type": "text", "text": text}], "isError": True}
    result["_meta"] = {ERROR_KEY: ours}
    if is_modern(request):
        result["resultType"] = "complete"
    return {"jsonrpc": "2.0", "id": request["id"], "result": result}


def folded(key: str) -> str:
    """Go matches keys whatever their case, and C ends one at a NUL."""
    return key.partition("\0")[0].replace("\u0130", "i").upper().casefold()


def check_case(keys: Iterable[str], known: Collection[str]) -> None:
    if others := [key for key in keys if key not in known]:
        spellings = {folded(key): key for key in known}
        for key in others:
            if meant := spellings.get(folded(key)):
                raise Rejected(f"{key!r:.60} could be taken for {meant!r:.60}")


def _read(data: bytes) -> Message | list[Message]:
    body: Message | list[Message] = read_json(data)
    # Only deep nesting can be read and yet not written again.
    if data.count(b"[") + data.count(b"{") > MOST_NESTING:
        levels: list[Any] = [[body]]
        for _ in range(MOST_NESTING):
            inner = (one.values() if isinstance(one, dict) else one for one in levels)
            levels = [item for one in inner for item in one if isinstance(item, dict | list)]
        if levels:
            raise InvalidInput(f"a message nests at most {MOST_NESTING} deep")
    return body


def _checked_envelope(message: object) -> Message:
    if not isinstance(message, dict):
        raise Rejected("a message is a JSON object")
    check_case(message, _ENVELOPE_KEYS)
    if sum(key in message for key in ("method", "result", "error")) != 1:
        raise Rejected("a message has one of `method`, `result` and `error`")
    if not isinstance(message.get("method", ""), str):
        raise Rejected("a method is text")
    return message


def _check_request(message: Message) -> None:
    method = message["method"]
    if not method.isprintable() or method != method.strip():
        raise Rejected("a method has no space around it, and no control character")
    check_case([method], WATCHED)
    if "id" in message and not is_id(message["id"]):
        raise Rejected("an id is text or a whole number")
    if method in WATCHED:
        if not isinstance(message.get("params"), dict | None):
            raise Rejected(f"the params of {method} are an object", INVALID_PARAMS)
        check_case(object_in(message, "params"), _PARAMS_KEYS)
        if ("id" in message) == (method == CANCELLED):
            raise Rejected(f"{method} {'has no' if 'id' in message else 'needs an'} id")
