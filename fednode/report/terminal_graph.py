"""The graph that `fednode show` draws, oldest first. The only escapes in it are our own colours.

A node keeps a lane until its last child is drawn. The width is bounded: a node that finds no lane
free gets none, and its children name it instead.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fednode.graph import kinds
from fednode.graph.names import DEFAULT_ZONE
from fednode.report.approvals import Approved, approvals_by_ref, denials_by_refusal
from fednode.report.graph_view import (
    UNKNOWN,
    GraphView,
    Item,
    caveat_line,
    drawn_as,
    listing,
    party_of,
    quoted,
    status_of,
    sum_lines,
    title_of,
)
from fednode.report.wording import count, not_drawn

MAX_LANES = 8
_NODE = "●"
GLYPHS = "●│─├┤┼└┘┴"
_TO_ASCII = str.maketrans(GLYPHS, "*|-+++`''")

_DIM, _RED, _GREEN, _YELLOW, _CYAN = "2", "1;31", "32", "33", "1;36"
_COLOURS = {
    "REFUSED": _RED,
    "failed": _RED,
    "declined": _RED,
    "DENIED": _RED,
    "APPROVED": _CYAN,
    "ok": _GREEN,
    "done": _GREEN,
}


class _Rail(NamedTuple):
    beside: str
    below: str
    # Parents that no line leads to.
    undrawn: list[str]


def draw(view: GraphView, *, colour: bool = False, ascii_only: bool = False) -> Iterator[str]:
    def paint(text: str, code: str) -> str:
        return f"\x1b[{code}m{text}\x1b[0m" if colour else text

    items = view.items
    if not items:
        return
    drawn = list(_rails(items))
    width = max(len(rail.beside) for rail in drawn)
    state_width = max(len(item.state) for item in items)
    glyphs = _TO_ASCII if ascii_only else {}
    zoned = any(item.row["zone"] != DEFAULT_ZONE for item in items)
    approvals, denials = approvals_by_ref(view.nodes), denials_by_refusal(view.nodes)
    run, below = None, ""
    for item, rail in zip(items, drawn, strict=True):
        row, short = item.row, view.short(item.ref)
        place = party_of(item.ref), row["lineage"]
        if place != run:
            run = place
            yield f"{below:<{width}}  " + paint(f"{place[0]}, run {quoted(place[1])}", "1")
        beside, below = rail.beside.translate(glyphs), rail.below.translate(glyphs)
        state = paint(f"{item.state:<{state_width}}", _COLOURS.get(item.state, _YELLOW))
        actor = f" by {quoted(row['actor'])}" if row["actor"] else ""
        zone = "  " + paint(f"[zone {quoted(row['zone'])}]", _DIM) if zoned and row["zone"] else ""
        checked = ""
        if view.report is not None and row["decision"]:
            same = item.ref in view.report.rechecked_refs
            words = "[decision re-run]" if same else "[decision NOT re-run]"
            checked = "  " + paint(words, _DIM if same else _YELLOW)
        what = f"{title_of(row | drawn_as(view.nodes[item.ref]))}{actor}{zone}{checked}"
        yield f"{beside:<{width}}  {paint(short, _DIM)}  {state}  {what}"
        notes = view.notes(item) + sum_lines(item.row)
        notes += (_approval_note(view, item, one) for one in approvals.get(item.ref, ()))
        if denial := denials.get(item.ref):
            notes.append(f"denied by {quoted(denial.actor)} in {view.short(denial.ref)}")
        if rail.undrawn and "nested_in" not in row:
            notes.append(f"follows {listing([view.short(ref) for ref in rail.undrawn])} (no line)")
        for verb, nests in (("inside", True), ("follows", False)):
            refs = (ref for ref in item.cut if item.is_inside(ref) == nests)
            if cut := [f"{party_of(ref)}@{view.short(ref)}" for ref in refs]:
                notes.append(f"cut: {verb} {listing(cut)}, not shown")
        for note in (*notes, *_caveats(view, item)):
            yield f"{below:<{width + len(short) + state_width + 8}}{note}"
    yield ""
    yield _summary(view, items)


def _rails(items: Sequence[Item]) -> Iterator[_Rail]:
    children = Counter(parent for item in items for parent in item.parents)
    lanes: dict[str, int] = {}
    for item in items:
        children.subtract(item.parents)
        undrawn = [parent for parent in item.parents if parent not in lanes]
        joined = {lanes[parent] for parent in item.parents if parent in lanes}
        ended = [lanes.pop(p) for p in item.parents if p in lanes and not children[p]]
        passing = set(lanes.values())
        own = min(ended or set(range(MAX_LANES + 1)) - passing)
        beside = _beside(own, joined, passing)
        if children[item.ref] and own < MAX_LANES:
            lanes[item.ref] = own
            passing.add(own)
        below = " ".join("│" if lane in passing else " " for lane in range(MAX_LANES))
        yield _Rail(beside, below.rstrip(), undrawn)


def _beside(own: int, joined: set[int], passing: set[int]) -> str:
    left, right = min(joined | {own}), max(joined | {own})
    cells = []
    for lane in range(max(passing | {right}) + 1):
        if lane == own:
            cell = _NODE
        elif lane in joined:
            at_left, between, at_right = "├┼┤" if lane in passing else "└┴┘"
            cell = at_left if lane == left else at_right if lane == right else between
        elif lane in passing:
            cell = "│"
        else:
            cell = "─" if left < lane < right else " "
        cells.append(cell + ("─" if left <= lane < right else " "))
    return "".join(cells).rstrip()


def _approval_note(view: GraphView, item: Item, approved: Approved) -> str:
    refusal, approval, retries = approved
    by = f"approved by {quoted(approval.actor)} in {view.short(approval.ref)}"
    shorts = [view.short(retry.ref) for retry in retries]
    then = f"retried as {listing(shorts)}" if retries else "no retry is shown"
    if item.ref == refusal.ref:
        return f"{by}; {then}"
    return then if item.ref == approval.ref else f"retry of {view.short(refusal.ref)}, {by}"


def _caveats(view: GraphView, item: Item) -> list[str]:
    if view.report is None:
        return []
    rows = filter(None, (item.row, item.outcome))
    found = (one for row in rows for one in view.report.caveats(row["ref"]))
    return list(dict.fromkeys(caveat_line(one.code, one.message) for one in found))


def _summary(view: GraphView, items: list[Item]) -> str:
    by_kind = Counter(item.row["kind"] for item in items)
    counts = {
        "node": len(view.nodes),
        "refusal": by_kind[kinds.REFUSAL],
        "approval": by_kind[kinds.APPROVAL],
        "denial": by_kind[kinds.DENIAL],
        "unknown outcome": sum(status_of(item.row) == UNKNOWN for item in items),
        "cut edge": sum(len(item.cut) for item in items),
    }
    summary = ", ".join(count(number, noun) for noun, number in counts.items() if number)
    return f"{summary}. {not_drawn(len(view.idle_policies))}" if view.idle_policies else summary
