"""Field values: JSON or raw bytes, which come back as they went in."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import partial
from itertools import filterfalse
from typing import Any

from fednode.errors import InvalidInput, LimitExceeded, Malformed, UnencodableField
from fednode.files import memory_error
from fednode.graph.commitments import MAX_BODY_BYTES, MAX_FIELDS
from fednode.graph.fields.histories import PlainList, items_in, plain_json, plain_size
from fednode.graph.fields.json_forms import (
    DECIMAL_MARK,
    TOO_DEEP,
    Former,
    FromDigits,
    compact_json,
    read_number,
    safe_repr,
    to_text,
)
from fednode.graph.fields.json_forms import MAX_NESTING as MAX_NESTING
from fednode.graph.limits.allowance import check_values
from fednode.graph.limits.json_values import MAX_JSON_VALUES, has_too_many_values
from fednode.graph.limits.meter import note_want_of_memory
from fednode.graph.names import check_name
from fednode.v1 import node_pb2 as pb

JSON, BYTES, REPR = 0, 1, 2
# JSON with secrets that the client has yet to key. It is never sent, and no peer takes it.
UNBOUND = 255
# A shorter value would save less than sharing costs, and a longer one would hold up the writer.
SHARED_SIZES = range(2**11, 2**22 + 1)

# By a field's number, JSON that is valid exactly if the field's value is.
Unparsed = dict[int, bytes]

# Fields that fednode adds to a node. No proposal may use the prefix for its own.
RESERVED_PREFIX = "fednode:"
# It is empty. Its presence marks a step as a framework's own, and no call of a tool.
FRAMEWORK_FIELD = "fednode:framework"
# In an approval or a denial, the name of whoever gave it.
PERSON_FIELD = "person"
# It is empty too. Anyone can write a name, and this says that the peer saw that person sign in.
SIGNED_IN_FIELD = "fednode:signed-in"
# In an outcome, how to give its result back to a program that resumes. In a step, the classes
# of its arguments.
TYPES_FIELD = "fednode:types"
# A mutation's new value.
VALUE_FIELD = "value"

# A refusal's text tells of a total, and finds its way into outcomes, prompts and results. Their
# readers may have no right to the sum, and an erasure could not find it there. So the figures have
# one form, which those leave out. A caller who was not told stores the same, and so resumes alike.
FIGURES_START = "[fednode: counted "
NOT_SHOWN = "[fednode: not shown]"
_FIGURES_START = FIGURES_START.encode()
_NUMBER = r"[0-9]{1,150}(?:\.[0-9]{1,150})?"
_FIGURES = (
    rf"{re.escape(FIGURES_START)}(?:{_NUMBER}|an erased sum)(?:, {_NUMBER} left)?"
    r"(?:, until [0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:00Z)?\]"
)

_BYTES_LIKE = (bytes, bytearray, memoryview)
_SCALARS = frozenset({int, float, bool, type(None)})
_WORTH_REMEMBERING_BYTES = 1024
_SPLIT_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Unencodable(str):
    """The `repr` of an output that could not be stored as it was."""

    __slots__ = ()


def encode_fields(values: Mapping[str, object], *, lenient: bool = False) -> list[pb.Field]:
    """Sorted, unsalted fields. `lenient` is for outputs, whose effect has already happened."""
    if not isinstance(values, (dict, Mapping)):
        raise InvalidInput(f"fields must map names to values, not be a {type(values).__name__}")
    fields: list[pb.Field] = []
    room = MAX_BODY_BYTES
    for name in sorted([check_name("a field's name", name) for name in values]):
        try:
            try:
                # What cannot fit is refused before it is copied.
                if (least := _least_size(values[name])) > room:
                    raise _too_large([*_sizes(fields), (least, name)])
                encoding, data = _encode(values[name])
            except TypeError:
                encoding, data = _encode_form(values[name], with_secrets=not lenient)
                if len(data) > room:
                    raise _too_large([*_sizes(fields), (len(data), name)]) from None
        except (TypeError, ValueError) as error:
            if not lenient:
                raise UnencodableField(f"field {name!r} cannot be stored: {error}") from None
            encoding, data = _encode(Unencodable(safe_repr(values[name])))
        room -= len(data)
        fields.append(pb.Field(name=name, encoding=encoding, value=data))
    if lenient:
        hide_figures(fields)
    return fields


def hide_figures(fields: Iterable[pb.Field]) -> None:
    """Not for a call's arguments: anyone can write that form, and rules must see what will run."""
    for field in fields:
        if field.encoding != BYTES and _FIGURES_START in field.value:
            field.value = re.sub(_FIGURES.encode(), NOT_SHOWN.encode(), field.value)


def without_figures(text: str) -> str:
    """For text that is about to be cut, which could leave them in another form."""
    return re.sub(_FIGURES, NOT_SHOWN, text)


def decode_fields(fields: Iterable[pb.Field], decimal: FromDigits = float) -> dict[str, Any]:
    """The open fields that the node's author gave."""
    given = [one for one in fields if not (one.commitment or one.name.startswith(RESERVED_PREFIX))]
    check_affordable(given)
    return {field.name: decode_value(field, decimal) for field in given}


def without_mark(fields: Iterable[pb.Field]) -> list[pb.Field]:
    """A mark has no value to compare, withhold or erase."""
    return [one for one in fields if one.name not in (FRAMEWORK_FIELD, SIGNED_IN_FIELD)]


def check_affordable(fields: Iterable[pb.Field]) -> None:
    """For fields of a bundle that will be in memory together."""
    check_values(field.value for field in fields if field.encoding != BYTES)


def decode_value(field: pb.Field, decimal: FromDigits = float) -> Any:
    """`decimal` is given the digits of each number that was stored as a decimal."""
    if field.encoding == BYTES:
        return field.value
    data = field.value
    check_values((data,))
    try:
        text = data.decode()
        if decimal is float or DECIMAL_MARK not in text:
            value = _decode_json(text)
        else:
            number = partial(read_number, decimal=decimal)
            value = json.loads(text, object_pairs_hook=without_repeated_keys, parse_float=number)
    except MemoryError:
        note_want_of_memory(f"field {field.name!r:.600}")
        raise memory_error(f"field {field.name!r:.600}") from None
    except (ValueError, RecursionError) as error:
        raise Malformed(f"field {field.name!r} is not valid JSON") from error
    if field.encoding == JSON:
        return value
    if field.encoding == REPR and isinstance(value, str):
        return Unencodable(value)
    raise Malformed(f"field {field.name!r} has an unknown encoding")


def check_encoded(fields: Iterable[pb.Field]) -> None:
    """For values that another program encoded."""
    for field in fields:
        if field.encoding != BYTES:
            checked_value(field)


def checked_value(field: pb.Field) -> Any:
    try:
        value = decode_value(field)
        _least_size(value)
    except (Malformed, ValueError) as error:
        raise UnencodableField(f"field {field.name!r} cannot be stored: {error}") from None
    return value


def check_proposed(fields: list[pb.Field], unparsed: Unparsed | None = None) -> None:
    """As `check_encoded`, but what a node could not hold is refused before it is parsed."""
    in_json = [field for field in fields if field.encoding != BYTES]
    if len(fields) > MAX_FIELDS or sum([len(field.value) for field in in_json]) > MAX_JSON_VALUES:
        check_new_fields(fields)
    if unparsed:
        fields = [
            pb.Field(name=one.name, encoding=one.encoding, value=unparsed[at])
            if at in unparsed
            else one
            for at, one in enumerate(fields)
        ]
    check_encoded(fields)


def beyond(checked: bytes, value: bytes) -> bytes:
    """Given valid JSON, some that is valid exactly if `value` is. For a chat, the new turn."""
    if value == checked:
        return b"0"
    end = len(checked) - 1
    has_items = checked.endswith(b"]") and checked[end - 1] not in b"[ \t\r\n"
    if has_items and value.startswith(memoryview(checked)[:end]) and value.startswith(b",", end):
        return b"[0" + value[end:]
    # An earlier message has changed, such as a system prompt with the time in it.
    if (old := items_in(checked)) and (items := items_in(value)):
        return b"[%b]" % b",".join(filterfalse(set(old).__contains__, items))
    return value


def without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers disagree on which of two equal keys wins, so a rule and a tool could too."""
    merged = dict(pairs)
    if len(merged) != len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key {key!r:.60} appears twice")
            seen.add(key)
    return merged


_decode_json = json.JSONDecoder(object_pairs_hook=without_repeated_keys).decode


def check_new_fields(fields: list[pb.Field]) -> None:
    """Only a proposal's values are counted: what is in a log stays readable, however many."""
    if check_body_size(fields) > MAX_JSON_VALUES and has_too_many_values(
        [field.value for field in fields if field.encoding != BYTES]
    ):
        raise LimitExceeded(
            f"a node's fields take at most {MAX_JSON_VALUES:,} JSON values and keys",
            remedy="Store the value as bytes, or split it over several nodes.",
        )


def check_body_size(fields: list[pb.Field]) -> int:
    if len(fields) > MAX_FIELDS:
        raise LimitExceeded(f"a node has at most {MAX_FIELDS:,} fields, not {len(fields):,}")
    if (size := sum([field.ByteSize() for field in fields])) > MAX_BODY_BYTES:
        raise _too_large(_sizes(fields))
    return size


def _sizes(fields: list[pb.Field]) -> list[tuple[int, str]]:
    return [(len(field.value), field.name) for field in fields]


def _too_large(sizes: list[tuple[int, str]]) -> LimitExceeded:
    size, name = max(sizes)
    return LimitExceeded(
        f"a node's fields take at most {MAX_BODY_BYTES >> 20} MiB; "
        f"the largest here is {name!r}, with {size:,} bytes or more"
    )


def is_plain(value: object) -> bool:
    """It is stored as it is, and not by its form."""
    try:
        _least_size(value)
    except (TypeError, ValueError):
        return False
    return True


def _least_size(value: object) -> int:
    if type(value) is str:
        return len(value) + 2
    if isinstance(value, _BYTES_LIKE):
        return memoryview(value).nbytes
    return plain_size(value) or _measure_json(value, MAX_NESTING, {})


def _encode(value: object) -> tuple[int, bytes]:
    """For a value that `_least_size` has accepted."""
    if isinstance(value, _BYTES_LIKE):
        return BYTES, bytes(value)
    if type(value) is PlainList and (data := plain_json(value)):
        return JSON, data
    # The encoder is slow to start for anything but text.
    text = repr(value) if type(value) is int else compact_json(value)
    return (REPR if isinstance(value, Unencodable) else JSON), utf8_json(text)


def _encode_form(value: object, *, with_secrets: bool) -> tuple[int, bytes]:
    former = Former(loose=False)
    form, _ = former.form(value)
    if former.has_secret and not with_secrets:
        raise ValueError("it contains a secret")
    return (UNBOUND if former.has_secret else JSON), utf8_json(to_text(form))


def utf8_json(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        if _SPLIT_PAIR.search(text):
            raise ValueError("two lone surrogates in a row would read back as one") from None
        return _SURROGATE.sub(lambda lone: f"\\u{ord(lone[0]):04x}", text).encode()


def _measure_json(value: object, levels: int, known: dict[tuple[int, int], int]) -> int:
    """The least size of its JSON. It refuses keys that `json` would quietly turn into strings.

    The depth also bounds a cycle. `known` spares a second walk of a part that is held twice.
    """
    if not isinstance(value, (dict, list, tuple)):
        if type(value) in _SCALARS:
            return 1
        is_scalar = isinstance(value, (str, int, float))
        if not is_scalar or isinstance(value, Enum) or hasattr(value, "get_secret_value"):
            raise TypeError(f"{type(value).__name__} is not a JSON type")
        return len(value) + 2 if isinstance(value, str) else 1
    if type(value) not in (dict, list) and hasattr(type(value), "get_secret_value"):
        raise TypeError(f"{type(value).__name__} is not a JSON type")
    if levels == 0:
        raise ValueError(TOO_DEEP)
    if known and (id(value), levels) in known:
        return known[id(value), levels]
    items: Iterable[object]
    if isinstance(value, dict):
        size = 1 + 5 * len(value)
        for key in value:
            if type(key) is not str:
                raise TypeError(f"it has a key of type {type(key).__name__}")
            size += len(key)
        items = value.values()
    else:
        size, items = 1 + 2 * len(value), value
    # One byte of each item has been counted.
    for item in items:
        if type(item) is str:
            size += len(item) + 1
        elif type(item) not in _SCALARS:
            size += _measure_json(item, levels - 1, known) - 1
    if size >= _WORTH_REMEMBERING_BYTES:
        known[id(value), levels] = size
    return size
