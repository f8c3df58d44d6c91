"""The list of runs, and its search."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from functools import partial
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import urlencode
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from starlette.responses import Response

from fednode.errors import Forbidden, InvalidInput, LimitExceeded
from fednode.graph.names import DELEGATED, is_under
from fednode.rpc import api_values
from fednode.sdk.client.runs import RunsPage, page_of_runs, runs_request
from fednode.web.console.visit import PageRoute, PageVisit

RUNS_A_PAGE = 25
_DELEGATION_ID = re.compile(rf"^({DELEGATED}/[0-9a-f]{{8}})[0-9a-f]{{56,}}")
_STATUSES = {
    api_values.WAITING: "Waiting for a person",
    api_values.REFUSED: "Had a refusal",
    api_values.FAILED: "Had a failure",
    api_values.OPEN: "Open",
    api_values.CLOSED: "Closed",
}


class _SearchForm(NamedTuple):
    lineage: str
    actor: str
    name: str
    status: str
    since: str
    until: str
    # The reader's time zone, which the page's script fills in.
    zone: str

    @property
    def asks_anything(self) -> bool:
        return any(self._replace(zone=""))

    def link(self, **more: int) -> str:
        query = urlencode({name: text for name, text in self._asdict().items() if text} | more)
        return f"runs?{query}" if query else "runs"


def _list(visit: PageVisit) -> Response:
    form = _SearchForm(*(visit.query.get(name, "").strip() for name in _SearchForm._fields))
    before, problem = visit.query.get("before", ""), None
    try:
        page = _search(visit, form, before)
    except (InvalidInput, LimitExceeded) as error:
        page, problem = RunsPage([], None), error
    except Forbidden:
        # The lineage is beyond the token's.
        page = RunsPage([], None)
    return visit.page(
        "runs.html",
        HTTPStatus.BAD_REQUEST if problem else HTTPStatus.OK,
        form=form,
        problem=problem,
        runs=page.runs,
        shorten=partial(_shorten, visit.peer.partition),
        statuses=_STATUSES,
        most_waiting=api_values.MOST_COUNTED_WAITING,
        ended_early=page.next is not None and len(page.runs) < RUNS_A_PAGE,
        first=before and form.link(),
        next=page.next is not None and form.link(before=page.next),
    )


def _shorten(partition: str, lineage: str) -> str:
    return _DELEGATION_ID.sub(r"\1…", lineage.removeprefix(f"{partition}/"))


def _search(visit: PageVisit, form: _SearchForm, before: str) -> RunsPage:
    since, until = (_time(text, form.zone) if text else None for text in (form.since, form.until))
    if since and until and since >= until:
        raise InvalidInput("“From” must be earlier than “Until”", remedy="Change either.")
    is_whole = is_under(form.lineage.lower(), visit.peer.partition)
    lineage, containing = (form.lineage, "") if is_whole else ("", form.lineage)
    request = runs_request(lineage, containing, form.name, form.actor, form.status, since, until)
    request.limit = RUNS_A_PAGE
    if before:
        try:
            request.before = int(before)
        except ValueError:
            raise InvalidInput("this link names no page", remedy="Search again.") from None
    return page_of_runs(visit.peer, request)


def _time(text: str, zone: str) -> datetime:
    with suppress(ValueError):
        when = datetime.fromisoformat(text)
        return when if when.tzinfo else when.replace(tzinfo=_zone(zone))
    raise InvalidInput(f"{text!r:.60} is not a time", remedy="Write it as in 2026-03-01T14:30.")


def _zone(name: str) -> tzinfo:
    try:
        return ZoneInfo(name) if name else UTC
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidInput(
            f"{name!r:.60} is not a time zone", remedy="Clear the search, and try again."
        ) from None


ROUTES = [PageRoute("GET", "runs", "ListRuns", _list)]
