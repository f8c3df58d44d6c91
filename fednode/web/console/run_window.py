"""A stretch of one run, as its visitor may see it, and ready to draw.

Invariant: of a node that the visitor may not read, it holds not even the ref.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from fednode.errors import InvalidInput
from fednode.graph import kinds
from fednode.graph.names import delegated_lineage
from fednode.graph.node import Node
from fednode.partition.auth.caller import Caller
from fednode.report.graph_view import party_of
from fednode.report.page.data import NodeViews, as_shown, drawing_data
from fednode.rpc.api_values import WAITING
from fednode.sdk.client.client import in_run, node_from
from fednode.sdk.peer import Peer
from fednode.v1 import api_pb2 as api
from fednode.web.console.people import signed_in_person

# A run opens at its newest nodes, with room for as many more to arrive.
OPENS_WITH, MOST_NODES = 200, 400
_FIELD_BYTES, _FOREIGN_FIELD_BYTES = 2**20, 2**13
# A header may name 100,000 parents, or 1,024 labels. A stretch of such nodes is shorter.
_HEADER_BYTES = 2**20
_MOST_LOOKUPS, _MOST_FOREIGN = 500, 100
# What stands in place of a ref.
_UNREADABLE, _NOT_LOOKED_UP = "unreadable", "not-looked-up"


@dataclass(frozen=True)
class RunWindow:
    # Places in the run: from `start`, up to but not including `end`.
    start: int
    end: int
    total: int
    drawn: set[str]
    drawing: dict[str, Any]


def length_of(peer: Peer, lineage: str) -> int:
    return max((node.seq + 1 for node in in_run(peer, lineage, newest=1)), default=0)


def place_in_run(peer: Peer, lineage: str, ref: str) -> int | None:
    with suppress(InvalidInput):
        return next((node.seq for node in in_run(peer, lineage, refs=[ref])), None)
    return None


def read_window(
    peer: Peer, caller: Caller, lineage: str, start: int | None, including: int | None
) -> RunWindow:
    total = length_of(peer, lineage)
    if start is None or start >= total:
        start = max(0, total - OPENS_WITH)
        including = max(0, total - 1) if including is None else including
    if including is not None and not start <= including < start + MOST_NODES:
        start = max(0, including - OPENS_WITH)
    run = {"lineage": lineage, "one_run": True, "limit": MOST_NODES, "field_bytes": _FIELD_BYTES}
    own, is_whole = _read(peer, from_seq=start, **run)
    if not is_whole and including is not None and including >= start + len(own):
        start = including
        own, _ = _read(peer, from_seq=start, **run)
    waiting = set()
    if refusals := [node.ref for node in own if node.kind == kinds.REFUSAL]:
        waiting = {node.ref for node in in_run(peer, lineage, pending=WAITING, refs=refusals)}
    views = _RunViews(peer, caller, own, waiting)
    end = start + len(own)
    drawing = drawing_data(views.drawn, views) | {
        "elsewhere": views.elsewhere(),
        # It changes whenever a field of this run may have been erased.
        "erasures": total if end < total else sum(node.kind == kinds.ERASURE for node in own),
    }
    return RunWindow(start, end, max(total, end), {node.ref for node in views.drawn}, drawing)


def _read(peer: Peer, **request: Any) -> tuple[dict[Node, int], bool]:
    """With the size of the fields that each came without, and whether there was room for all."""
    found: dict[Node, int] = {}
    room = _HEADER_BYTES
    for page in peer.endpoint.stream(api.QueryRequest(**request), api.QueryResponse):
        for one in page.nodes:
            if room < 0:
                return found, False
            room -= len(one.header)
            found[node_from(one)] = one.unsent_bytes
    return found, True


def _named_by(node: Node) -> Iterator[str]:
    decision, record = node.decision or {}, node.record
    record = record.get("record", record)
    cited = [one["ref"] for one in decision.get("cites", ())]
    single = node.under, decision.get("policy"), (node.outcome or {}).get("ref")
    in_record = record.get("prior"), record.get("policy")
    return filter(None, (*single, *cited, *in_record, *node.parents[:_MOST_LOOKUPS]))


class _RunViews(NodeViews):
    def __init__(self, peer: Peer, caller: Caller, own: dict[Node, int], waiting: set[str]) -> None:
        inside = {node.ref for node in own}
        named = dict.fromkeys(ref for node in own for ref in _named_by(node) if ref not in inside)
        self._asked = set(islice(named, _MOST_LOOKUPS))
        others: dict[Node, int] = {}
        if self._asked:
            request = {"headers_only": True, "field_bytes": _FOREIGN_FIELD_BYTES}
            others, is_whole = _read(peer, refs=self._asked, **request)
            if not is_whole:
                self._asked.clear()
        foreign = [node for node in others if node.partition != peer.partition]
        self.drawn = [*foreign[:_MOST_FOREIGN], *own]
        super().__init__(self.drawn)
        self._undrawn = {node.ref: node for node in others if node.ref not in self._by_ref}
        self._unsent = own | others
        self._partition, self._caller, self._waiting = peer.partition, caller, waiting

    def elsewhere(self) -> dict[str, Any]:
        return {
            ref: as_shown(
                {name: getattr(node, name) for name in ("name", "kind", "index", "lineage")}
            )
            for ref, node in self._undrawn.items()
        }

    def view(self, node: Node) -> dict[str, Any]:
        view = super().view(node)
        is_foreign = node.partition != self._partition
        view |= {
            "sealed": is_foreign and node.kind not in kinds.MESSAGES,
            "foreign": is_foreign,
            "person": "" if is_foreign else as_shown(signed_in_person(node)),
            "waiting": node.ref in self._waiting,
            "unsent_bytes": self._unsent[node],
            "delegated_run": self._delegated_run(node),
            "takes": {},
        }
        del view["parents"][_MOST_LOOKUPS:]
        view["more_parents"] = len(node.header.core.parents) - len(view["parents"])
        decision, record = view["decision"] or {}, view["record"].get("record", view["record"])
        for holder in (view, decision, record):
            for key in ("parents", "under", "nested_in", "policy", "prior"):
                self._hide(holder, key)
        for cite in decision.get("cites", ()):
            self._hide(cite, "ref")
        return view

    def _hide(self, holder: dict[str, Any], key: str) -> None:
        if refs := holder.get(key):
            is_list = isinstance(refs, list)
            holder[key] = list(map(self._told, refs)) if is_list else self._told(refs)

    def _told(self, ref: str) -> str:
        if ref in self._by_ref or ref in self._undrawn:
            return ref
        if ref in self._asked:
            return _UNREADABLE
        return _NOT_LOOKED_UP if party_of(ref) == self._partition else f"{party_of(ref)}@"

    def _delegated_run(self, node: Node) -> str | None:
        if node.kind != kinds.DELEGATION or node.record["to"] != self._partition:
            return None
        lineage = delegated_lineage(self._partition, node.header.ref.id)
        return lineage if self._caller.sees(lineage) else None
