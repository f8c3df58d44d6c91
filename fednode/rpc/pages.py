"""Pages that a client can take, however large the headers in them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypeVar

from google.protobuf.message import Message

M = TypeVar("M", bound=Message)

_PAGE_BYTES = 4 * 2**20


def fitting(items: Iterable[M]) -> Iterator[list[M]]:
    """At least one page. An item larger than a page has one to itself."""
    page: list[M] = []
    room = _PAGE_BYTES
    for item in items:
        if (size := item.ByteSize()) > room and page:
            yield page
            page, room = [], _PAGE_BYTES
        page.append(item)
        room -= size
    yield page
