"""The checks that need nothing but a few entries, so that any process can make them.

Plain values go in and come out. None of it is proven until the inclusion proof holds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Protocol, TypeVar

from fednode.errors import (
    BadProof,
    BadSignature,
    InvalidInput,
    LimitExceeded,
    Malformed,
    NewerFormat,
)
from fednode.graph.commitments import check_opening
from fednode.graph.envelope import envelope_of
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.proof.trusted_core.findings import Fault
from fednode.proof.trusted_core.spool import HeaderGist, gist_of
from fednode.proof.trusted_core.sums import opened_sums
from fednode.v1.node_pb2 import Body, Field

T = TypeVar("T")
R = TypeVar("R")

FAILED = (BadProof, BadSignature, InvalidInput, Malformed)

# Each entry's index, header, opened body and opened sums.
Page = list[tuple[int, bytes, bytes | None, Sequence[Field]]]
# A further check of a node's open fields. It can only raise.
FieldCheck = Callable[[list[Field]], None]


class Spread(Protocol):
    """Does what `in_turn` does. In place of `work(item)`, it may call `parcel(item)` elsewhere."""

    def __call__(
        self,
        work: Callable[[T], R],
        items: Iterable[T],
        parcel: Callable[[T], Callable[[], R] | None],
    ) -> Iterator[tuple[T, R]]: ...


def in_turn(work: Callable[[T], R], items: Iterable[T], parcel: object) -> Iterator[tuple[T, R]]:
    return ((item, work(item)) for item in items)


@dataclass
class CheckedPage:
    # One for each entry. None for a header of a newer format.
    gists: list[HeaderGist | None] = field(default_factory=list)
    sums: dict[int, dict[str, Decimal]] = field(default_factory=dict)
    # An altered header can look newer, or as if its body were false. Only its proof can tell.
    newer: str | None = None
    false_body: tuple[str, Ref] | None = None


def check_page(check_fields: FieldCheck, page: Page, *, is_census: bool = False) -> CheckedPage:
    checked = CheckedPage()
    headers: list[Header | None] = []
    for index, raw, _, _ in page:
        try:
            headers.append(Header.parse(raw))
        except NewerFormat as error:
            headers.append(None)
            checked.newer = str(error)
        except Malformed as error:
            raise Fault("malformed", f"{entry_name(index, is_census)}: {error}") from None
    for (index, _, body, sums), header in zip(page, headers, strict=True):
        if header is None:
            continue
        try:
            if body is not None:
                opened = Body.FromString(body)
                check_opening(opened, header.core.body)
                check_fields([one for one in opened.fields[:] if not one.commitment])
            if sums:
                checked.sums[index] = opened_sums(sums, header)
        except LimitExceeded:
            # This process is short of memory, which says nothing of the bundle.
            raise
        except FAILED as error:
            checked.false_body = checked.false_body or (str(error), header.ref)
    near = {header.ref: header for header in headers if header is not None}
    checked.gists = [None if header is None else _gist(header, near) for header in headers]
    return checked


def _gist(header: Header, near: dict[Ref, Header]) -> HeaderGist:
    """Most parents lie in the same page, where they are parsed already."""
    refs = header.parents
    parents = [near[ref] for ref in refs if ref in near]
    follows = len(parents) == len(refs) and envelope_fault(header, parents) is None
    return gist_of(header, refs, follows)


def envelope_fault(header: Header, parents: list[Header]) -> str | None:
    try:
        if envelope_of(header.core, header.core_bytes, parents) == header.envelope:
            return None
    except InvalidInput as error:
        return str(error)
    return "the envelope does not follow from the parents"


def entry_name(index: int, is_census: bool) -> str:
    return f"entry {index:,} (the anchor's census)" if is_census else f"entry {index:,}"
