"""Puts one ref into a message, and reads it back: HTTP, W3C baggage, MCP and A2A.

A carrier proves nothing. Pass what it gave to `fednode.integrations.receiving`.
Each `from_` function returns None where there is no ref, and never picks one of several.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol
from urllib.parse import quote, unquote

from fednode.errors import InvalidInput, LimitExceeded
from fednode.graph.node import Node
from fednode.graph.proposal import ref_of
from fednode.graph.refs import Ref

HEADER = "Fednode-Ref"
BAGGAGE_KEY = "fednode.ref"
META_KEY = "org.fednode/ref"
# In an MCP result's `_meta` or an error's `data`: the code of our error.
ERROR_KEY = "org.fednode/error"
A2A_EXTENSION = "urn:fednode:ref:v1"
A2A_HEADER = "A2A-Extensions"

# W3C baggage promises to pass on this much, and may drop entries beyond it.
MAX_BAGGAGE_BYTES = 8192
MAX_BAGGAGE_ENTRIES = 64

Headers = Mapping[str, str] | Iterable[tuple[str | bytes, str | bytes]]
# One header's value, or the values of a header that came on several lines.
Baggage = str | Iterable[str] | None


class A2AMessage(Protocol):
    """An `a2a.types.Message` or `Artifact`."""

    @property
    def metadata(self) -> Any: ...

    @property
    def extensions(self) -> Any: ...


def to_headers(ref: str | Node) -> dict[str, str]:
    """HTTP headers that carry the ref."""
    return {HEADER: _whole(ref)}


def from_headers(headers: Headers) -> str | None:
    """Reads it back, or None.

    Takes a mapping, or pairs as ASGI gives them.
    """
    pairs = headers.items() if hasattr(headers, "items") else headers
    lines = [_text(value) for name, value in pairs if _text(name).lower() == HEADER.lower()]
    # A proxy may join repeated lines with commas.
    return _only([part for line in lines for part in line.split(",")], f"the header {HEADER}")


def to_baggage(ref: str | Node, baggage: Baggage = None) -> str:
    """A W3C `baggage` value with the ref.

    It replaces an earlier ref, and keeps other entries as they are.
    """
    entries = [f"{BAGGAGE_KEY}={quote(_whole(ref), safe='')}", *_other_entries(baggage)]
    value = ",".join(entries)
    if len(entries) > MAX_BAGGAGE_ENTRIES or len(value) > MAX_BAGGAGE_BYTES:
        raise LimitExceeded(
            f"baggage may have {MAX_BAGGAGE_ENTRIES} entries and {MAX_BAGGAGE_BYTES:,} bytes, "
            f"and this would be {len(entries):,} and {len(value):,}",
            remedy=f"Drop other entries, or use the header {HEADER}.",
        )
    return value


def from_baggage(baggage: Baggage) -> str | None:
    """Reads it back, or None."""
    ours = [entry for entry in _entries(baggage) if _is_ours(entry)]
    values = [unquote(entry.partition(";")[0].partition("=")[2]) for entry in ours]
    return _only(values, f"the baggage entry {BAGGAGE_KEY}")


def strip_baggage(baggage: Baggage) -> str:
    """Removes the ref, for a call to a third party.

    If nothing is left, send no header.
    """
    return ",".join(_other_entries(baggage))


def to_meta(ref: str | Node, meta: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A copy of an MCP `_meta`, with the ref."""
    return {**(meta or {}), META_KEY: _whole(ref)}


def from_meta(meta: Mapping[str, Any] | None) -> str | None:
    """Reads it back, or None."""
    if meta is None:
        return None
    if not isinstance(meta, Mapping):
        raise InvalidInput(f"_meta must be an object, not a {type(meta).__name__}")
    return _only([meta[META_KEY]] if META_KEY in meta else [], f"the _meta key {META_KEY}")


def to_a2a(ref: str | Node, message: A2AMessage) -> None:
    """Puts the ref in an A2A message.

    A request also names `A2A_EXTENSION` in its `A2A_HEADER`.
    """
    message.metadata[A2A_EXTENSION] = _whole(ref)
    if A2A_EXTENSION not in message.extensions:
        message.extensions.append(A2A_EXTENSION)


def from_a2a(message: A2AMessage) -> str | None:
    """Reads it back, or None."""
    place = f"the metadata key {A2A_EXTENSION}"
    if A2A_EXTENSION in message.metadata:
        return _only([message.metadata[A2A_EXTENSION]], place)
    if A2A_EXTENSION in message.extensions:
        raise InvalidInput(f"the message names the extension, and lacks {place}")
    return None


def _whole(ref: str | Node) -> str:
    return str(Ref.parse(ref_of(ref)))


def _only(values: Sequence[Any], place: str) -> str | None:
    if not values:
        return None
    if len(values) > 1:
        raise InvalidInput(f"{place} is repeated", remedy="Send one ref. Join several in a node.")
    try:
        return str(Ref.parse(values[0]))
    except InvalidInput as error:
        raise error.at(place) from None


def _text(value: str | bytes) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else value


def _entries(baggage: Baggage) -> list[str]:
    lines = [baggage] if isinstance(baggage, str) else baggage or ()
    return [entry for line in lines for part in line.split(",") if (entry := part.strip(" \t"))]


def _is_ours(entry: str) -> bool:
    return entry.partition(";")[0].partition("=")[0].strip() == BAGGAGE_KEY


def _other_entries(baggage: Baggage) -> list[str]:
    others = [entry for entry in _entries(baggage) if not _is_ours(entry)]
    for entry in others:
        if not (entry.isascii() and entry.replace("\t", " ").isprintable()):
            raise InvalidInput(
                f"the baggage entry {entry!r:.60} cannot go in a header",
                remedy="Percent-encode its value.",
            )
    return others
