"""A file of OTLP JSON as observed nodes: one run for each trace, stored whole or not at all."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache

from fednode.errors import FednodeError, InvalidInput, KeyConflict, LimitExceeded
from fednode.graph.fields.values import without_repeated_keys
from fednode.graph.names import check_lineage
from fednode.graph.node import Node
from fednode.graph.proposal import MAX_PROPOSALS, MAX_REQUEST_BYTES, text_of
from fednode.integrations.cage import Imported
from fednode.integrations.otlp.mapping import proposals_for, run_of
from fednode.integrations.otlp.spans import Span, outermost_first, spans_in
from fednode.partition.erasure import ERASED_WHILE_HELD
from fednode.partition.waiting_spans import placed
from fednode.sdk.client.client import Client, in_run, node_from, pages_of
from fednode.sdk.run import keys
from fednode.v1 import api_pb2 as api

MAX_SPANS = MAX_PROPOSALS // 2
# Its step, its outcome and its parent.
_LOOKUPS_A_SPAN = 3
# About how many can be listed in the time that one request takes.
_NODES_FOR_A_LOOKUP = 4


def _without_nulls(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """In protobuf's JSON, null stands for a key that is left out."""
    return {key: value for key, value in without_repeated_keys(pairs).items() if value is not None}


_DECODER = json.JSONDecoder(object_pairs_hook=_without_nulls)
# Files that were joined end to end may each have begun with a byte order mark.
_NEXT_VALUE = re.compile("[^ \t\r\n\ufeff]")


def requests_in(text: str) -> list[object] | None:
    """One request, an array or lines of them. None if the text is something else."""
    requests: list[object] = []
    end, is_otlp = 0, False
    while start := _NEXT_VALUE.search(text, end):
        try:
            value, end = _DECODER.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"not valid JSON: {error}") from None
        found = value if isinstance(value, list) else [value]
        is_otlp = is_otlp or any(isinstance(one, dict) and "resourceSpans" in one for one in found)
        # An empty request is written with no key at all.
        requests += (one for one in found if one != {})
        # It is no request, so the file fails here. Bare values have no marks to be counted by.
        if not isinstance(value, list | dict):
            break
    return requests if is_otlp else None


def read_spans(requests: list[object]) -> list[Span]:
    spans: dict[tuple[str, str], Span] = {}
    for number, request in enumerate(requests, 1):
        try:
            for span in spans_in(request):
                if isinstance(span, InvalidInput):
                    raise span
                if spans.setdefault((span.trace, span.id), span) != span:
                    raise InvalidInput(f"two spans that differ have the id {span.id}")
                if len(spans) > MAX_SPANS:
                    raise LimitExceeded(f"an import may have at most {MAX_SPANS:,} spans")
        except FednodeError as error:
            raise error.at(f"request {number}") from None
    if not spans:
        raise InvalidInput("it has no span")
    return list(spans.values())


def _stored_in(peer: Client, run: str, lookups: int) -> Callable[[str], Node | None]:
    """By key. A run is read whole only if that costs no more than so many lookups."""
    newest = in_run(peer, run, newest=1)
    if newest and newest[-1].header.core.seq >= lookups * _NODES_FOR_A_LOOKUP:
        return cache(lambda key: next(peer.query(run, key=key), None))
    pages = pages_of(peer.endpoint, api.QueryRequest(lineage=run, one_run=True)) if newest else ()
    nodes = (node_from(node) for page in pages for node in page.nodes)
    return {node.key: node for node in nodes if node.lineage == run}.get


def import_spans(
    peer: Client, spans: list[Span], lineage: str, *, actor: str | None = None
) -> Imported:
    check_lineage(text_of("lineage", lineage))
    runs: dict[str, list[Span]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: (span.start, span.trace, span.id)):
        runs[run_of(span, lineage)].append(span)
    proposals: list[api.Proposal] = []
    erased: list[Node] = []
    size = 0
    for run, members in runs.items():
        stored = _stored_in(peer, run, _LOOKUPS_A_SPAN * len(members))
        known: set[str] = set()
        for span in outermost_first(members):
            earlier, parent = stored(keys.span(span.id)), keys.span(span.parent)
            # A span that is stored keeps its place, even if its parent has come since.
            if earlier is None:
                found = parent in known or stored(parent) is not None
            else:
                found = bool(earlier.parents)
            known.add(keys.span(span.id))
            try:
                pair = proposals_for(span, lineage, actor)
            except FednodeError as error:
                raise error.at(f"span {span.id}") from None
            stripped = earlier is not None and ERASED_WHILE_HELD in earlier.header.core.labels
            for proposal in placed(pair, span.parent, found=found):
                if (node := stored(proposal.key)) is not None and (node.erased or stripped):
                    erased.append(node)
                else:
                    proposals.append(proposal)
                    size += proposal.ByteSize()
            # Checked as it grows, since a small file can hold a great many copies.
            if size > MAX_REQUEST_BYTES:
                raise LimitExceeded(
                    f"an import's nodes take at most {MAX_REQUEST_BYTES >> 20} MiB, "
                    "and each span's has a copy of its resource",
                    remedy="Split the file by trace.",
                )
    try:
        committed = peer.send(proposals) if proposals else []
    except KeyConflict as conflict:
        raise KeyConflict(
            f"{lineage} already has one of these spans, with other contents: {conflict}",
            remedy="Import under a new lineage.",
        ) from None
    nodes = erased + [one.node for one in committed]
    return Imported(lineage, nodes, all(one.replayed for one in committed))
