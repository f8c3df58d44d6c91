"""An outcome's effect has happened, so a value that cannot be stored is kept as its text."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from fednode.errors import InvalidInput, LimitExceeded
from fednode.graph.commitments import MAX_FIELDS
from fednode.graph.fields.exact_json import read_json
from fednode.graph.fields.values import (
    RESERVED_PREFIX,
    Unencodable,
    check_new_fields,
    encode_fields,
    hide_figures,
)
from fednode.graph.limits.json_values import has_too_many_values
from fednode.graph.names import check_name
from fednode.graph.proposal import with_raw_bytes
from fednode.v1 import node_pb2 as pb
from fednode.web.json_api.requests import NewOutcome, checked

# In place of the fields, if their names cannot be stored.
_WHOLE = "result"
_TOO_LARGE = Unencodable("<a value too large to store>")
_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[][{},:]', re.DOTALL)
_BLANKS = b" \t\r\n"
_BOM = b"\xef\xbb\xbf"
_MOST_TOKENS = 20_000_000


def read_outcome(body: bytes) -> tuple[NewOutcome, list[pb.Field]]:
    """Only its fields are forgiven anything."""
    try:
        request = checked(_parsed(body), NewOutcome)
        return request, _storable(with_raw_bytes(request.fields or {}, request.encodings or {}))
    except InvalidInput:
        members = _members(body.removeprefix(_BOM).strip(_BLANKS))
        raw = next((value for key, value in members or () if key == b'"fields"'), b"")
        if (fields := _members(raw)) is None:
            raise
    rest = (key + b":" + (b"{}" if value is raw else value) for key, value in members or ())
    request = checked(_parsed(b"{" + b",".join(rest) + b"}"), NewOutcome)
    if (named := _named(fields)) is None:
        return request, _fitted([_field(_WHOLE, raw, is_bytes=False)])
    as_bytes = request.encodings or {}
    encoded = [_field(name, named[name], is_bytes=name in as_bytes) for name in sorted(named)]
    return request, _fitted(encoded)


def _parsed(data: bytes) -> Any:
    if has_too_many_values([data]):
        raise LimitExceeded("the request holds too many JSON values and keys")
    return read_json(data)


def _storable(values: dict[str, Any]) -> list[pb.Field]:
    if any(name.startswith(RESERVED_PREFIX) for name in values):
        raise InvalidInput("a field has a reserved name")
    fields = encode_fields(values)
    hide_figures(fields)
    check_new_fields(fields)
    return fields


def _members(text: bytes) -> list[tuple[bytes, bytes]] | None:
    """An object's keys and values, unparsed, however deep they go. None if it is no object."""
    if not (text.startswith(b"{") and text.endswith(b"}")):
        return None
    try:
        return [*_split(text)]
    except ValueError:
        return None


def _split(text: bytes) -> Iterator[tuple[bytes, bytes]]:
    depth, start, key = 0, 1, None
    for _, token in zip(range(_MOST_TOKENS), _TOKEN.finditer(text), strict=False):
        mark = text[token.start()]
        if depth == 1 and mark in b":,}":
            part, start = text[start : token.start()].strip(_BLANKS), token.end()
            if not part or (key is None) != (mark == ord(":")):
                raise ValueError
            if key is not None:
                yield key, part
            key = part if key is None else None
        depth += (mark in b"[{") - (mark in b"]}")
        if depth == 0:
            if start == len(text):
                return
            break
    raise ValueError


def _named(members: list[tuple[bytes, bytes]]) -> dict[str, bytes] | None:
    if len(members) > MAX_FIELDS:
        return None
    try:
        named = {check_name("a name", _parsed(key)): value for key, value in members}
    except InvalidInput:
        return None
    is_reserved = any(name.startswith(RESERVED_PREFIX) for name in named)
    return None if is_reserved or len(named) < len(members) else named


def _field(name: str, raw: bytes, *, is_bytes: bool) -> pb.Field:
    with suppress(InvalidInput):
        values = {name: _parsed(raw)}
        return _storable(with_raw_bytes(values, {name: "base64"}) if is_bytes else values)[0]
    with suppress(LimitExceeded):
        return _storable({name: Unencodable(raw.decode(errors="backslashreplace"))})[0]
    return _storable({name: _TOO_LARGE})[0]


def _fitted(fields: list[pb.Field]) -> list[pb.Field]:
    """The largest give way until the rest fit."""
    for field in sorted(fields, key=lambda one: -len(one.value)):
        with suppress(LimitExceeded):
            check_new_fields(fields)
            break
        field.CopyFrom(_storable({field.name: _TOO_LARGE})[0])
    return fields
