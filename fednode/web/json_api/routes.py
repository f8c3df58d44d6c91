"""From a request's bytes to its answer's."""

from __future__ import annotations

import json
import logging
import traceback
from urllib.parse import parse_qsl

from fednode.errors import FednodeError, InvalidInput, NotFound
from fednode.files import within_memory
from fednode.graph.fields.exact_json import ascii_json, read_json
from fednode.graph.fields.values import without_repeated_keys
from fednode.graph.limits.json_values import check_file_values
from fednode.sdk.peer import Peer
from fednode.web.json_api import openapi
from fednode.web.json_api.failures import body_for, status_for
from fednode.web.json_api.operations import OPERATIONS, Operation
from fednode.web.json_api.outcome_fields import read_outcome
from fednode.web.json_api.requests import Given, NewOutcome, checked

_log = logging.getLogger(__name__)


def answer(peer: Peer, method: str, target: str, body: bytes) -> tuple[int, bytes]:
    """`target` is the raw path with its query. An error becomes an answer."""
    try:
        with within_memory("the request"):
            return _answer(peer, method, target, body)
    except FednodeError as error:
        return failure(error)
    except Exception as error:
        # Its message may quote a value, which no erasure could take out of a log file.
        place = "".join(traceback.format_tb(error.__traceback__))
        _log.error("a JSON request failed with %s:\n%s", type(error).__name__, place)
        return failure(FednodeError("the peer failed inside", remedy="Read the peer's log."))


def failure(error: FednodeError) -> tuple[int, bytes]:
    return status_for(error), json.dumps(body_for(error)).encode()


def method_at(target: str) -> str | None:
    """The one method that a path takes, for the `Allow` of a 405."""
    path = target.partition("?")[0]
    return "GET" if path == openapi.PATH else (found := _operation_at(path)) and found.method


def _answer(peer: Peer, method: str, target: str, body: bytes) -> tuple[int, bytes]:
    path, _, query = target.partition("?")
    if (allowed := method_at(path)) is None:
        raise NotFound(
            f"there is no operation at {path!r:.200}", remedy=f"GET {openapi.PATH} lists them."
        )
    if method != allowed:
        wrong = InvalidInput(f"that path takes no {method!r:.20}", remedy=f"Use {allowed}.")
        return 405, failure(wrong)[1]
    operation = _operation_at(path)
    if operation is None or method == "POST":
        checked(_parameters(query), Given, from_text=True)
    if operation is None:
        return 200, ascii_json(openapi.document()).encode()
    if method == "GET":
        if name := operation.parameter:
            given = path.removeprefix(operation.path.partition("{")[0])
            query = f"{name}={given.replace('+', '%2B').replace('&', '%26')}&{query}"
        done = operation.work(peer, checked(_parameters(query), operation.takes, from_text=True))
    elif operation.takes is NewOutcome:
        done = operation.work(peer, *read_outcome(body))
    else:
        check_file_values(body.decode("latin-1"), "a request")
        done = operation.work(peer, checked(read_json(body), operation.takes))
    return operation.status, ascii_json(done).encode()


def _operation_at(path: str) -> Operation | None:
    """A ref may hold slashes, encoded or not."""
    for operation in OPERATIONS:
        start, has_parameter, _ = operation.path.partition("{")
        if (path.startswith(start) and path != start) if has_parameter else path == start:
            return operation
    return None


def _parameters(query: str) -> dict[str, str]:
    try:
        return without_repeated_keys(parse_qsl(query, keep_blank_values=True, errors="strict"))
    except UnicodeError:
        raise InvalidInput("the address is not percent-encoded UTF-8") from None
    except ValueError as error:
        raise InvalidInput(f"in the address, {error}") from None
