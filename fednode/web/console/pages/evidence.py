"""Choosing a run and its fields, seeing what would leave, and downloading just that."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from starlette.responses import Response

from fednode.errors import FednodeError, InvalidInput, LimitExceeded, NotFound
from fednode.graph import kinds
from fednode.graph.fields.values import RESERVED_PREFIX, decode_value, without_mark
from fednode.graph.names import own_lineage
from fednode.graph.node import Node
from fednode.graph.tallies import tallies_of
from fednode.graph.user_input import typed_lineage
from fednode.proof.redaction.withholding import FIELD, TOTAL
from fednode.report import disclosure_summary
from fednode.report.wording import count
from fednode.sdk.client.client import ask, holds_runs, node_from
from fednode.sdk.client.disclosure import node_leaving
from fednode.sdk.client.runs import page_of_runs
from fednode.v1 import api_pb2 as api
from fednode.v1 import bundle_pb2
from fednode.web.console import evidence_bundle
from fednode.web.console.evidence_bundle import EvidenceBundle, EvidenceChoice
from fednode.web.console.paging import Slice
from fednode.web.console.visit import PageRoute, PageVisit
from fednode.web.json_api.failures import status_for

_RECENT_RUNS = 10
_NODES_A_PAGE = 25
_MOST_FIELDS_OFFERED = 100
# A form's key for a field's treatment. Names are quoted, since a page spells some characters out.
_CHOSEN = "field:"
_LONG_DIGEST = re.compile(r"([:/][0-9a-f]{8})[0-9a-f]{56,}")
_SHOWN_APART = ("fields", "withheld", "erased", "outcome")
_DOWNLOADS: dict[str, Callable[[EvidenceBundle], bytes]] = {
    "fedproof": lambda bundle: bundle.data,
    "html": EvidenceBundle.page,
    "zip": EvidenceBundle.with_page,
}


class OfferedField(NamedTuple):
    name: str
    # As `reveal` and `withhold` spell it.
    chosen_as: str
    nodes: int


def _answer(visit: PageVisit, act: Callable[[PageVisit, EvidenceChoice], Response]) -> Response:
    typed = (visit.form if visit.is_posted else visit.query).get("lineage", "").strip()
    if visit.is_posted:
        visit.caller.check_operator(visit.caller.lineage)
    if not (typed and visit.caller.operates):
        return _choose_run(visit)
    try:
        choice = _choice_in(visit, typed_lineage(typed))
        visit.caller.check_lineage(choice.lineage)
        if not holds_runs(visit.peer, choice.lineage):
            raise NotFound(f"there is no run at or under {choice.lineage}", remedy="Check it.")
    except FednodeError as error:
        return _choose_run(visit, typed, error)
    try:
        reach = visit.caller.lineage or visit.peer.partition
        evidence_bundle.check_size(visit.peer, choice.lineage, reach)
        return act(visit, choice)
    except LimitExceeded as error:
        return visit.page("evidence/too_large.html", status_for(error), choice=choice, error=error)


def _choice_in(visit: PageVisit, lineage: str) -> EvidenceChoice:
    def names(treatment: str) -> tuple[str, ...]:
        typed = (line.strip() for line in visit.form.get(treatment, "").splitlines())
        chosen = (
            unquote(key.removeprefix(_CHOSEN))
            for key, value in visit.form.multi_items()
            if key.startswith(_CHOSEN) and value == treatment
        )
        return tuple(sorted({*chosen, *filter(None, typed)}))

    withhold = names("withhold")
    reveal = tuple(name for name in names("reveal") if name not in withhold)
    return EvidenceChoice(lineage, reveal, withhold)


def _choose_run(visit: PageVisit, typed: str = "", error: FednodeError | None = None) -> Response:
    status = status_for(error) if error else HTTPStatus.OK
    newest = api.ListRunsRequest(limit=_RECENT_RUNS)
    recent = page_of_runs(visit.peer, newest).runs if visit.caller.operates else []
    return visit.page("evidence/run.html", status, typed=typed, error=error, recent=recent)


def _choose_fields(
    visit: PageVisit, choice: EvidenceChoice, error: FednodeError | None = None
) -> Response:
    found, is_all = _fields_in(visit, choice.lineage)
    offered = found[:_MOST_FIELDS_OFFERED]
    known = {field.chosen_as for field in offered}
    offered += (
        OfferedField(name, name, 0)
        for name in (*choice.reveal, *choice.withhold)
        if name not in known
    )
    return visit.page(
        "evidence/fields.html",
        status_for(error) if error else HTTPStatus.OK,
        choice=choice,
        fields=offered,
        is_all=is_all and len(found) <= _MOST_FIELDS_OFFERED,
        error=error,
        key_of=_key_of,
    )


def _fields_in(visit: PageVisit, lineage: str) -> tuple[list[OfferedField], bool]:
    """And whether those are all. Names come with their values, so it stops at a bundle's size."""
    names: Counter[str] = Counter()
    totals = _totals_of_policies(visit)
    size = 0
    request = api.QueryRequest(lineage=lineage, limit=evidence_bundle.MOST_NODES)
    for page in visit.peer.endpoint.stream(request, api.QueryResponse):
        for node in map(node_from, page.nodes):
            totals.update(tally.total.name for tally in tallies_of(node.header.core))
            # Rules are not closed by default, so the page says apart that they leave.
            if node.kind not in (kinds.POLICY, kinds.BINDING):
                names.update(field.name for field in without_mark(node.encoded_fields))
        if (size := size + page.ByteSize()) > evidence_bundle.MOST_BYTES:
            break
    offered = [
        OfferedField(name, FIELD + name if name.removeprefix(TOTAL) in totals else name, nodes)
        for name, nodes in sorted(names.items())
        if not name.startswith(RESERVED_PREFIX)
    ]
    return offered, size <= evidence_bundle.MOST_BYTES


def _totals_of_policies(visit: PageVisit) -> set[str]:
    """A field's name is ambiguous if any policy had such a total, even where it counts nothing."""
    lineage = own_lineage(visit.peer.partition, kinds.POLICY)
    if not visit.caller.sees(lineage):
        return set()
    policies = ask(visit.peer, lineage=lineage, headers_only=True)
    return {total.name for one in policies for total in one.header.core.policy.totals}


def _preview_or_download(visit: PageVisit, choice: EvidenceChoice) -> Response:
    form = visit.form
    if "change" in form:
        return _choose_fields(visit, choice)
    if (suffix := form.get("download")) not in (None, *_DOWNLOADS):
        raise InvalidInput("there is no such download", remedy="Use the page's buttons.")
    try:
        bundle = EvidenceBundle.make(visit.peer, choice)
    except LimitExceeded:
        raise
    except FednodeError as error:
        return _choose_fields(visit, choice, error)
    has_changed = (bool(suffix) or "seen" in form) and form.get("seen") != bundle.fingerprint
    if suffix and not has_changed:
        return _attachment(f"{choice.stem}.{suffix}", _DOWNLOADS[suffix](bundle))
    whole = not has_changed and "whole" in form
    start = None if has_changed else form.get("whole", form.get("start"))
    nodes, under = list(map(node_leaving, bundle.entries)), f"{choice.lineage}/"
    # What was not asked for comes after the run.
    in_order = sorted(
        zip(nodes, bundle.entries, strict=True),
        key=lambda pair: not f"{pair[0].lineage}/".startswith(under),
    )
    entries = Slice.of(in_order, start, 1 if whole else _NODES_A_PAGE)
    disclosed = bundle.disclosed
    return visit.page(
        "evidence/preview.html",
        HTTPStatus.CONFLICT if has_changed else HTTPStatus.OK,
        choice=choice,
        facts=bundle.facts(),
        has_changed=has_changed,
        whole=whole,
        start=entries.start,
        next_start=entries.next,
        per_page=_NODES_A_PAGE,
        rows=[_row(node, entry) for node, entry in entries.rows],
        summary=[*map(str.strip, disclosure_summary.summary(disclosed)), *_whose(visit, nodes)],
        warnings=[
            *disclosure_summary.unmatched(choice.reveal, disclosed),
            *disclosure_summary.withheld_totals(choice.withhold, disclosed.totals),
            *disclosure_summary.warnings(disclosed),
        ],
        short=partial(_LONG_DIGEST.sub, r"\1…"),
        key_of=_key_of,
    )


def _whose(visit: PageVisit, nodes: list[Node]) -> Iterator[str]:
    """So that nobody has to turn every page to learn it."""
    if actors := sorted({node.actor for node in nodes} - {""}):
        yield f"the names of these actors: {', '.join(actors)}"
    for partition, number in sorted(Counter(node.partition for node in nodes).items()):
        if partition != visit.peer.partition:
            yield f"from {partition}: {count(number, 'record')} that it sent you"


def _row(node: Node, entry: bundle_pb2.Entry) -> dict[str, Any]:
    row = disclosure_summary.preview_row(node)
    sums = {f"sum of {one.name}": decode_value(one) for one in entry.sums}
    as_json = partial(json.dumps, ensure_ascii=False, default=str)
    return {
        "node": Node(node.header),
        "opened": [
            (name, value if isinstance(value, str) else as_json(value))
            for name, value in (*row["fields"].items(), *sums.items())
        ],
        "closed": [one.name for one in without_mark(node.encoded_fields) if one.commitment],
        "header": as_json({key: row[key] for key in row if key not in _SHOWN_APART}, indent=1),
    }


def _key_of(name: str) -> str:
    return _CHOSEN + quote(name, safe="")


def _manifest(visit: PageVisit) -> Response:
    return _attachment(evidence_bundle.MANIFEST_NAME, evidence_bundle.manifest_file(visit.peer))


def _attachment(name: str, data: bytes) -> Response:
    """Never as HTML, so that no browser would run the auditor's page in the console's origin."""
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(data, headers=headers, media_type="application/octet-stream")


ROUTES = [
    PageRoute("GET", "evidence", "Query", partial(_answer, act=_choose_fields)),
    PageRoute("POST", "evidence", "Disclose", partial(_answer, act=_preview_or_download)),
    PageRoute("GET", "manifest", "ReadManifest", _manifest),
]
