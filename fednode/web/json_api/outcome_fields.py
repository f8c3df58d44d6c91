"""An outcome's effect has happened, so a value that cannot be stored is kept as its text."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from fednode.errors import InvalidInput, LimitExceeded
from fednode.graph.commitments import MAX_BODY_BYTES, MAX_FIELDS
from fednode.graph.fields.exact_json import read_json
from fednode.graph.fields.values import (
    RESERVED_PREFIX,
    Unencodable,
    check_new_fields,
    encode_fields,
    hide_figures,
)
from fednode.graph.limits.json_values import MAX_JSON_VALUES, count_values, has_too_many_values
from fednode.graph.names import check_name
from fednode.graph.proposal import with_raw_bytes
from fednode.v1 import node_pb2 as pb
from fednode.web.json_api.requests import NewOutcome, checked

# In place of the fields, if their names cannot be stored.
_WHOLE = "result"
_TOO_LARGE = Unencodable("<a value too large to store>")
_TEXT = rb'"(?:[^"\\]++|\\.)*+"?'
_TOKEN = re.compile(_TEXT + rb"|[][{},:]", re.DOTALL)
_INNER_TOKEN = re.compile(_TEXT + rb"|[][{}]", re.DOTALL)
_BLANKS = b" \t\r\n"
_BOM = b"\xef\xbb\xbf"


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
        return request, _fitted({_WHOLE: raw}, {})
    return request, _fitted(named, request.encodings or {})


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
    """An object's keys and values, unparsed, however deep they go. None if it is no object.

    It stops once there are more than a node has fields.
    """
    if not (text.startswith(b"{") and text.endswith(b"}")):
        return None
    try:
        return [*islice(_split(text), MAX_FIELDS + 1)]
    except ValueError:
        return None


def _split(text: bytes) -> Iterator[tuple[bytes, bytes]]:
    depth, start, key = 1, 1, None
    at = start
    while depth and (token := (_TOKEN if depth == 1 else _INNER_TOKEN).search(text, at)):
        mark, at = text[token.start()], token.end()
        if depth == 1 and mark in b":,}":
            part, start = text[start : token.start()].strip(_BLANKS), token.end()
            if not part or (key is None) != (mark == ord(":")):
                raise ValueError
            if key is not None:
                yield key, part
            key = part if key is None else None
        depth += (mark in b"[{") - (mark in b"]}")
    if depth or start != len(text):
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


def _fitted(named: dict[str, bytes], encodings: Mapping[str, str]) -> list[pb.Field]:
    """The smallest first, so that only the largest give way."""
    room = MAX_BODY_BYTES - sum(_stand_in(name).ByteSize() for name in named)
    values, fields = MAX_JSON_VALUES - len(named), []
    for name, raw in sorted(named.items(), key=lambda item: len(item[1])):
        field = None
        if room > 0 and (count := count_values(raw, values)) <= values:
            values -= count
            with suppress(InvalidInput):
                encoding = {name: encodings[name]} if name in encodings else {}
                (field,) = _storable(with_raw_bytes({name: read_json(raw)}, encoding))
        if room > 0 and field is None:
            with suppress(LimitExceeded):
                (field,) = _storable({name: Unencodable(raw.decode(errors="backslashreplace"))})
        room -= 0 if field is None else field.ByteSize()
        fields.append(_stand_in(name) if field is None or room <= 0 else field)
    return sorted(fields, key=lambda one: one.name)


def _stand_in(name: str) -> pb.Field:
    return _storable({name: _TOO_LARGE})[0]
