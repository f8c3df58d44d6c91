"""One run's graph, in the drawing that the auditor's page uses. It is the peer's own word."""

from __future__ import annotations

import json
import time
from http import HTTPStatus
from urllib.parse import urlencode

from markupsafe import Markup
from starlette.responses import JSONResponse, Response

from fednode.errors import Erased, InvalidInput, NotFound
from fednode.graph.names import is_under
from fednode.graph.user_input import typed_lineage
from fednode.report.page.asset_files import DRAWING_SCRIPTS, asset
from fednode.report.page.data import NodeViews, in_script_element
from fednode.sdk.client.runs import RunSummary, page_of_runs
from fednode.sdk.peer import Peer
from fednode.text import printable
from fednode.v1 import api_pb2 as api
from fednode.web.console.run_window import (
    OPENS_WITH,
    RunWindow,
    length_of,
    place_in_run,
    read_window,
)
from fednode.web.console.visit import STAMP, PageRoute, PageVisit

_RUNS_BELOW = 10
# An approval may lapse with no new node in the run.
_REDRAW_SECONDS = 60
# What a node's fields give to its view.
_OF_FIELDS = ("fields", "types", "erased", "withheld", "gist", "tables")


def run(visit: PageVisit) -> Response:
    if not visit.query.get("lineage", "").strip():
        return visit.redirect("runs")
    lineage, peer = typed_lineage(visit.query["lineage"]), visit.peer
    if not visit.caller.sees(lineage):
        return visit.page("run.html", lineage=lineage, window=None)
    # What other runs do is no reason to draw this one again.
    youngest = "".join(one.first.ref for one in _runs_under(peer, lineage, 1))
    stamp = f"{length_of(peer, lineage)} {youngest} {time.monotonic() // _REDRAW_SECONDS}"
    if stamp == visit.stamp:
        return Response(status_code=HTTPStatus.NO_CONTENT)
    page = _drawn(visit, lineage)
    page.headers[STAMP] = stamp
    return page


def _runs_under(peer: Peer, lineage: str, most: int) -> list[RunSummary]:
    return page_of_runs(peer, api.ListRunsRequest(lineage=lineage, limit=most)).runs


def _drawn(visit: PageVisit, lineage: str) -> Response:
    peer, asked = visit.peer, visit.query.get("node", "")
    place = place_in_run(peer, lineage, asked) if asked else None
    window = read_window(peer, visit.caller, lineage, _start(visit), place)
    data = window.drawing | {"lineage": lineage, "from": window.start}
    under = _runs_under(peer, lineage, _RUNS_BELOW + 2)
    below = [one.lineage for one in under if one.lineage != lineage]
    return visit.page(
        "run.html",
        lineage=lineage,
        window=window,
        pages=_other_windows(lineage, window),
        below=below[:_RUNS_BELOW],
        has_more_below=len(below) > _RUNS_BELOW,
        is_foreign=not is_under(lineage, peer.partition),
        is_node_missing=bool(asked) and place is None and asked not in window.drawn,
        drawing=Markup(asset("drawing.html")),
        scripts=DRAWING_SCRIPTS,
        data=Markup(in_script_element(data)),
    )


def large_fields(visit: PageVisit) -> Response:
    """Those that the page came without."""
    node = visit.peer.get(visit.query.get("ref", ""))
    view = NodeViews([node]).view(node)
    return JSONResponse({name: view[name] for name in _OF_FIELDS if name in view})


def whole_field(visit: PageVisit) -> Response:
    """As a file, which no browser will run."""
    node, name = visit.peer.get(visit.query.get("ref", "")), visit.query.get("name", "")
    if name in map(printable, node.erased):
        raise Erased(f"the field {name!r:.80} was erased")
    for known, value in node.to_json()["fields"].items():
        if printable(known) == name:
            return Response(
                value if isinstance(value, str) else json.dumps(value, ensure_ascii=False),
                media_type="text/plain",
                headers={"Content-Disposition": 'attachment; filename="field.txt"'},
            )
    raise NotFound(f"that step has no field {name!r:.80}", remedy="Reload the run's page.")


def _start(visit: PageVisit) -> int | None:
    given = visit.query.get("from")
    if given is not None and not (given.isdecimal() and len(given) < 19):
        raise InvalidInput("`from` must be a whole number", remedy="Open the run again.")
    return None if given is None else int(given)


def _other_windows(lineage: str, window: RunWindow) -> dict[str, str]:
    starts: dict[str, dict[str, int]] = {}
    if window.start:
        starts |= {"First": {"from": 0}, "Earlier": {"from": max(0, window.start - OPENS_WITH)}}
    if window.end < window.total:
        starts |= {"Later": {"from": window.end}, "Newest": {}}
    return {name: f"run?{urlencode({'lineage': lineage, **at})}" for name, at in starts.items()}


ROUTES = [
    PageRoute("GET", "run", "Query", run),
    PageRoute("GET", "run-fields", "Query", large_fields),
    PageRoute("GET", "run-field", "Query", whole_field),
]
