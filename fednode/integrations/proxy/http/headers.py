"""Which headers cross the proxy, and the checks on those that say what the body says."""

from __future__ import annotations

import base64
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any
from urllib.parse import urlsplit

from fednode.integrations.proxy import messages
from fednode.integrations.proxy.calls import SUBJECTS
from fednode.integrations.proxy.messages import HEADER_MISMATCH, Message, Rejected, object_in
from fednode.trust.addresses import is_loopback

SESSION, RUN, LAST_EVENT = "mcp-session-id", "fednode-lineage", "last-event-id"
METHOD, NAME, VERSION, PARAM = "mcp-method", "mcp-name", "mcp-protocol-version", "mcp-param-"

_SINGLE = ("host", "origin", "authorization", "content-type", RUN, LAST_EVENT, "mcp-")
# A `location` would lead the client round the proxy, and an `alt-svc` too.
_NOT_PASSED = (
    *("connection", "keep-alive", "proxy-", "te", "trailer", "transfer-encoding", "upgrade"),
    *("host", "expect", "accept-encoding", "http2-settings", "fednode-", "x-http-method-override"),
    *("content-length", "content-type", "content-encoding", "date", "server", "location"),
    "alt-svc",
)

Headers = dict[str, str]


def read(raw: Iterable[tuple[bytes, bytes]]) -> Headers:
    headers: Headers = {}
    for key, data in raw:
        name, value = key.decode("latin-1").lower(), data.decode("latin-1")
        # Some servers read `mcp_name` as `mcp-name`.
        if "_" in name and name.replace("_", "-").startswith("mcp-") and not name.startswith(PARAM):
            raise Rejected(f"the header {name:.60} could be taken for another", HEADER_MISMATCH)
        if name in headers and _is_among(name, _SINGLE):
            raise Rejected(f"the header {name:.60} appears twice", HEADER_MISMATCH)
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


def passed(headers: Iterable[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    return [
        (name.encode("latin-1"), value.encode("latin-1", "replace"))
        for name, value in headers
        if not _is_among(name.lower(), _NOT_PASSED)
    ]


def is_from_allowed_host(headers: Headers, allowed: Collection[str]) -> bool:
    """A web page can reach a loopback port, under its own origin or by rebinding its name."""
    urls = [f"//{headers.get('host', '')}", *([headers["origin"]] if "origin" in headers else [])]
    try:
        hosts = [urlsplit(url).hostname or "" for url in urls]
    except ValueError:
        return False
    return all(is_loopback(host) or host in allowed for host in hosts)


def media_type(value: str | None) -> str:
    return (value or "").partition(";")[0].strip().lower()


def check_routing(headers: Headers, body: Message | list[Message]) -> None:
    """A gateway behind the proxy may route by these, and never read the body."""
    for message in messages.parts_of(body):
        method, params = message.get("method"), object_in(message, "params")
        said = {METHOD: method}
        if method in SUBJECTS:
            said[NAME] = params.get(SUBJECTS[method])
        if messages.is_modern(message):
            said[VERSION] = messages.meta_of(message)[messages.VERSION_KEY]
        for name, value in said.items():
            if name in headers and _decoded(headers[name]) != value:
                raise Rejected(f"the header {name} disagrees with the body", HEADER_MISMATCH)


def check_params(headers: Headers, request: Message, schema: dict[str, Any]) -> None:
    """Removes the `Mcp-Param-` headers that mirror no argument, since no rule would see them."""
    arguments = object_in(object_in(request, "params"), "arguments")
    mirrored = list(_mirrored(schema, arguments))
    for name in [name for name in headers if name.startswith(PARAM)]:
        values = [value for its_name, value in mirrored if its_name == name]
        if not all(_says(_decoded(headers[name]), value) for value in values):
            raise Rejected(f"the header {name:.60} disagrees with the body", HEADER_MISMATCH)
        if not values:
            del headers[name]


def for_own_request(headers: Headers, method: str) -> Headers:
    own = {
        name: value
        for name, value in headers.items()
        if not _is_among(name, (NAME, PARAM, LAST_EVENT))
    }
    own["accept"] = "application/json, text/event-stream"
    return own | ({METHOD: method} if METHOD in own else {})


def _is_among(name: str, names: Iterable[str]) -> bool:
    """One that ends in a hyphen stands for all that start so."""
    return any(name.startswith(one) if one.endswith("-") else name == one for one in names)


def _mirrored(schema: dict[str, Any], arguments: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    properties = object_in(schema, "properties")
    for name in properties:
        inner = object_in(properties, name)
        if isinstance(header := inner.get("x-mcp-header"), str):
            yield PARAM + header.lower(), arguments.get(name)
        yield from _mirrored(inner, object_in(arguments, name))


def _says(text: str | None, value: object) -> bool:
    if isinstance(value, bool):
        return text == str(value).lower()
    if isinstance(value, int | float | Decimal) and text is not None:
        with suppress(ArithmeticError):
            return "_" not in text and Decimal(text) == Decimal(str(value))
    return text is not None and text == value


def _decoded(value: str) -> str | None:
    if not (value.startswith("=?base64?") and value.endswith("?=")):
        return value
    try:
        return base64.b64decode(value[len("=?base64?") : -2], validate=True).decode()
    except ValueError:
        return None
