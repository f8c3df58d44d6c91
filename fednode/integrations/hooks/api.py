"""A small client of the JSON API."""

from __future__ import annotations

import http.client
import json
import os
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any
from urllib.parse import urlencode, urlsplit

from fednode.integrations.hooks import written_json
from fednode.integrations.hooks.blocked import Blocked

Row = dict[str, Any]
# From a method, a target and a body to a status and a body.
Send = Callable[[str, str, bytes], tuple[int, bytes]]
# Reaches a directory, or a token's peer, as other commands do. It also gives the partition.
SlowWay = Callable[[str, str | None], AbstractContextManager[tuple[str, Send]]]

_MOST_TOKEN_BYTES = 2**20
_CONNECT_SECONDS = 5
_OVERLOAD_PAUSE = 0.1


class ErrorAnswer(Blocked):
    def __init__(self, body: Row) -> None:
        super().__init__(f"error[{body['code']}]: {body['message']}. {body['remedy']}")
        self.code, self.body = body["code"], body


class JsonClient:
    def __init__(self, send: Send, partition: str, token: Row) -> None:
        self._send, self.partition = send, partition
        self.lineage: str = token.get("lineage") or partition
        self.actor: str = token.get("actor", "")
        self.scope: str = token.get("scope", "owner")

    def get(self, path: str, **parameters: object) -> Row:
        given = {name: value for name, value in parameters.items() if value is not None}
        return self._ask("GET", f"{path}?{urlencode(given)}", b"")

    def post(self, path: str, **body: object) -> Row:
        given = {name: value for name, value in body.items() if value is not None}
        return self._ask("POST", path, written_json.dump(given).encode())

    def nodes(self, **filters: object) -> Iterator[Row]:
        after = None
        while True:
            page = self.get("/v1/nodes", after=after, **filters)
            yield from page["nodes"]
            if (after := page["next"]) is None:
                return

    def headers(self, **filters: object) -> Iterator[Row]:
        return self.nodes(headers_only="true", **filters)

    def _ask(self, method: str, target: str, body: bytes) -> Row:
        # The process's deadline ends this.
        while (answer := self._send(method, target, body))[0] == http.HTTPStatus.TOO_MANY_REQUESTS:
            time.sleep(_OVERLOAD_PAUSE)
        parsed: Row = written_json.load(answer[1])
        if answer[0] not in (http.HTTPStatus.OK, http.HTTPStatus.CREATED):
            raise ErrorAnswer(parsed)
        return parsed


def client_for(
    directory: str, token_file: str | None, slow_way: SlowWay, closing: ExitStack
) -> JsonClient:
    path = token_file or os.path.join(directory, "owner.token")
    try:
        token = _read_token(path)
    except Blocked:
        if token_file:
            raise
        token = {}
    if token.get("url"):
        try:
            return JsonClient(_connected(token, closing), token["partition"], token)
        except OSError as error:
            if token_file and token.get("replicas"):
                raise Blocked(
                    f"the gateway at {token['url']} cannot be reached: {error}. "
                    "Ask the user to start it with `fednode gateway serve`."
                ) from None
            if token_file:
                raise Blocked(
                    f"the peer at {token['url']} cannot be reached: {error}. "
                    "Ask the user to start it with `fednode serve`."
                ) from None
    elif token.get("replicas"):
        raise Blocked(
            f"{path} has no `url`, since replicas serve no JSON API. Run a gateway with `fednode "
            "gateway init` and `fednode gateway serve`, and then `fednode gateway add` that file."
        )
    partition, send = closing.enter_context(slow_way(directory, token_file))
    return JsonClient(send, partition, token)


def _read_token(path: str) -> Row:
    try:
        with open(path, "rb") as file:
            token = json.loads(file.read(_MOST_TOKEN_BYTES))
    except OSError as error:
        raise Blocked(f"cannot read {path}: {error.strerror}.") from None
    except ValueError:
        token = None
    if not (isinstance(token, dict) and token.get("type") == "fednode-token"):
        raise Blocked(f"{path} is not a file from `fednode token create`.")
    return token


def _connected(token: Row, closing: ExitStack) -> Send:
    """It trusts only the token's certificate, and reads no proxy from the environment."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=token["url_certificate"])
    connection = http.client.HTTPSConnection(
        urlsplit(token["url"]).netloc, timeout=_CONNECT_SECONDS, context=context
    )
    closing.callback(connection.close)
    connection.connect()
    connection.timeout = None
    connection.sock.settimeout(None)
    headers = {"Authorization": f"Bearer {token['secret']}", "Content-Type": "application/json"}

    def exchange(method: str, target: str, body: bytes) -> tuple[int, bytes]:
        connection.request(method, target, body or None, headers)
        response = connection.getresponse()
        return response.status, response.read()

    def send(method: str, target: str, body: bytes) -> tuple[int, bytes]:
        try:
            with suppress(OSError, http.client.HTTPException):
                return exchange(method, target, body)
            # The peer closes a connection that was idle. Every request is safe to send again.
            connection.close()
            return exchange(method, target, body)
        except (OSError, http.client.HTTPException) as error:
            raise Blocked(f"the peer at {token['url']} did not answer: {error}.") from None

    return send
