"""The steps that wait for a person, oldest first, and one step with its answer."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from http import HTTPStatus
from urllib.parse import urlencode

from starlette.responses import Response

from fednode.errors import Forbidden, InvalidInput, NotFound
from fednode.graph import kinds
from fednode.graph.fields.values import BYTES
from fednode.graph.node import Node
from fednode.rpc.api_values import WAITING
from fednode.sdk.client.client import ask
from fednode.v1 import api_pb2 as api
from fednode.web.console.visit import PageRoute, PageVisit
from fednode.web.console.waiting import answering
from fednode.web.console.waiting.card import ALONE, IN_A_LIST, MOST_NOTE_CHARS, StepCard

PAGE_LENGTH = 20
# A page ends early once it has read so much of its steps' fields.
_MOST_BYTES_READ = 4 << 20
_FILTERS = ("lineage", "name", "actor")


def _list(visit: PageVisit) -> Response:
    filters = {name: text for name in _FILTERS if (text := visit.query.get(name, "").strip())}
    given = visit.query.get("start", "")
    start = int(given[:18]) if given.isdecimal() else 0

    def link(**more: object) -> str:
        return f"inbox?{urlencode(filters | more)}".removesuffix("?")

    try:
        counted = visit.peer.endpoint.call(
            api.CountWaitingRequest(**filters), api.CountWaitingResponse
        )
    except (InvalidInput, Forbidden) as error:
        return visit.page("inbox.html", filters=filters, error=error, counted=None)
    if "newest" in visit.query:
        return visit.redirect("inbox", **filters, start=str(_start_of_newest(visit, filters)))
    found = _waiting(visit, filters, start, PAGE_LENGTH + 1)
    cards = list(_cards(visit, found[:PAGE_LENGTH]))
    rest = found[len(cards) :]
    return visit.page(
        "inbox.html",
        filters=filters,
        error=None,
        counted=counted,
        cards=cards,
        oldest=start and link(),
        later=rest and link(start=rest[0].index),
        newest=rest and link(newest=1),
        most_note=MOST_NOTE_CHARS,
    )


def _waiting(visit: PageVisit, filters: dict[str, str], start: int, limit: int) -> list[Node]:
    return ask(visit.peer, pending=WAITING, start=start, limit=limit, headers_only=True, **filters)


def _cards(visit: PageVisit, headers: list[Node]) -> Iterator[StepCard]:
    read = 0
    for refusal in map(visit.peer.get, headers):
        yield StepCard(visit, refusal, IN_A_LIST)
        if (
            read := read + sum(one.ByteSize() for one in refusal.encoded_fields)
        ) > _MOST_BYTES_READ:
            return


def _start_of_newest(visit: PageVisit, filters: dict[str, str]) -> int:
    """Of half a page, which leaves room for those that come next. The queue reads only forward."""
    half = PAGE_LENGTH // 2

    def is_near_end(start: int) -> bool:
        return len(_waiting(visit, filters, start, half + 1)) <= half

    beyond = 1
    while not is_near_end(beyond):
        beyond *= 16
    return bisect_left(range(beyond), True, key=is_near_end)


def _refusal(visit: PageVisit) -> Node | None:
    """An approval's or a denial's ref leads to the step that it answers."""
    try:
        node = visit.peer.get(visit.peer.expand(visit.query.get("ref", "")))
        if node.kind in (kinds.APPROVAL, kinds.DENIAL):
            node = visit.peer.get(node.parents[0])
    except (InvalidInput, NotFound):
        return None
    return node if node.kind == kinds.REFUSAL and node.index is not None else None


def _step_page(
    visit: PageVisit,
    refusal: Node | None,
    failure: answering.NotRecorded | None = None,
    note: str = "",
) -> Response:
    if refusal is None:
        return visit.page("step.html", HTTPStatus.NOT_FOUND, card=None)
    # The inbox's script asks for a card as the inbox draws it.
    card = StepCard(visit, refusal, IN_A_LIST if "brief" in visit.query else ALONE)
    return visit.page(
        "step.html",
        failure.status if failure else HTTPStatus.OK,
        card=card,
        failure=failure,
        note="" if failure and failure.is_repeat else note,
        most_note=MOST_NOTE_CHARS,
    )


def _step(visit: PageVisit) -> Response:
    return _step_page(visit, _refusal(visit))


def _answer(visit: PageVisit) -> Response:
    if (refusal := _refusal(visit)) is None:
        return _step_page(visit, None)
    form = visit.form
    note = form.get("note", "").replace("\r\n", "\n").strip()
    card = StepCard(visit, refusal, IN_A_LIST)
    if failure := answering.record(card, form.get("answer", ""), note, form.get("seen", "")):
        return _step_page(visit, refusal, failure, note)
    return visit.redirect("step", **visit.query)


def _field(visit: PageVisit) -> Response:
    """A value as it is stored, for one that is too long for any page."""
    refusal, name = _refusal(visit), visit.query.get("name")
    for one in refusal.encoded_fields if refusal else ():
        if one.name == name and not one.commitment:
            file = "value.bin" if one.encoding == BYTES else "value.json"
            headers = {"Content-Disposition": f'attachment; filename="{file}"'}
            return Response(one.value, headers=headers, media_type="application/octet-stream")
    return _step_page(visit, refusal)


ROUTES = [
    PageRoute("GET", "inbox", "Query", _list),
    PageRoute("GET", "step", "Query", _step),
    PageRoute("POST", "step", "Commit", _answer),
    PageRoute("GET", "step-field", "Query", _field),
]
