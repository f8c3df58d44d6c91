"""Tells an owner what a bundle or a grant shows, and what it keeps back."""

from __future__ import annotations

import base64
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from fednode.report.wording import count

if TYPE_CHECKING:
    from fednode.graph.node import Node
    from fednode.sdk.client.disclosure_summary import Disclosed, PolicyShown


def contents(disclosed: Disclosed) -> str:
    if disclosed.nodes:
        return count(disclosed.nodes, "node")
    return f"a list of {count(len(disclosed.runs), 'run')}"


def summary(disclosed: Disclosed) -> Iterator[str]:
    if disclosed.nodes:
        yield f"  opened: {', '.join(disclosed.opened) or 'no field'}"
        yield f"  withheld: {', '.join(disclosed.withheld) or 'no field'}"
    if both := sorted({*disclosed.opened} & {*disclosed.withheld}):
        yield f"  opened in some nodes and withheld in others: {', '.join(both)}"
    yield from sums(disclosed.sums)
    yield from copies(disclosed.copies)
    if disclosed.policy_headers:
        yield f"  policies: who set each and when ({count(disclosed.policy_headers, 'header')})"
    yield from map(_policy, disclosed.policies)
    if disclosed.plans:
        yield f"  the text of the plan or topology of: {', '.join(disclosed.plans)}"
    if disclosed.predicates:
        yield f"  the text of the own predicate of {count(disclosed.predicates, 'step')}"
    yield from other_runs(disclosed.other_runs)
    if disclosed.nodes and disclosed.runs:
        yield f"  it lists {count(len(disclosed.runs), 'run')}"


def warnings(disclosed: Disclosed) -> Iterator[str]:
    yield from in_headers(disclosed.in_headers, disclosed.in_headers_from)
    yield from unsought(disclosed.unsought)
    if disclosed.lacking:
        yield "An auditor may find it insufficient, since it lacks some evidence:"
        yield from (f"  {sentence}" for sentence in disclosed.lacking)
    if not disclosed.witnessed:
        yield "Its anchor has no quorum, so it verifies as insufficient. Disclose again later."


def preview_row(node: Node) -> dict[str, Any]:
    """A row, with the fields that fednode added too."""
    from fednode.graph.fields.values import decode_value, without_mark

    row = node.to_json()
    for field in without_mark(node.encoded_fields):
        if not field.commitment and field.name not in row["fields"]:
            value = decode_value(field)
            is_bytes = isinstance(value, bytes)
            row["fields"][field.name] = base64.b64encode(value).decode() if is_bytes else value
    return row


def unmatched(reveal: Sequence[str] | None, disclosed: Disclosed) -> Iterator[str]:
    named = {*disclosed.opened, *disclosed.withheld}
    if any(policy.whole for policy in disclosed.policies):
        named.add("source")
    named.update([f"field:{name}" for name in named])
    named.update(prefix + name for name in disclosed.totals for prefix in ("", "total:"))
    of_steps = tuple(f":{name}" for name in disclosed.opened)
    named.update(one for one in reveal or () if one.startswith("step:") and one.endswith(of_steps))
    for name in sorted(set(reveal or ()) - named):
        yield f"No disclosed node has a field {name!r}. Check the spelling before you send it."


def sums(totals: Sequence[str]) -> Iterator[str]:
    if totals:
        yield f"  opened sums, which also tell of steps that are not shown: {', '.join(totals)}"


def withheld_totals(withhold: Sequence[str] | None, totals: Collection[str] = ()) -> Iterator[str]:
    for name in withhold or ():
        if name in totals or name.startswith("total:"):
            yield (
                f"Withholding {name} closes its sums, and each field that contains one, as a "
                "window's first amount does. The amounts that are open can still be added up. "
                "To prevent that, withhold the field that the total adds."
            )


def copies(names: Sequence[str]) -> Iterator[str]:
    from fednode.proof.redaction.withholding import POLICY_TEXT

    if names:
        yield f"  also withheld, where it may have a withheld or erased value: {', '.join(names)}"
    if any(name.startswith(POLICY_TEXT) for name in names):
        yield "  so bundles under that policy are insufficient wherever they need that text"


def other_runs(lineages: Sequence[str]) -> Iterator[str]:
    if lineages:
        yield f"  nodes that a decision rests on, which name their runs: {', '.join(lineages)}"


def in_headers(refs: Sequence[str], sources: Sequence[str]) -> Iterator[str]:
    if refs:
        yield "A withheld or erased value leaves all the same, in a name or a label:"
        yield from (f"  {ref}" for ref in refs)
    if sources:
        yield f"The value comes from: {', '.join(sources)}"


def unsought(names: Sequence[str]) -> Iterator[str]:
    for name in names:
        yield (
            f"Copies of {name!r} could not be sought, since it is already closed or erased. "
            "An open field may contain its value."
        )


def _policy(policy: PolicyShown) -> str:
    if policy.whole:
        return f"  policy {policy.ref}: its whole text, with every rule and comment"
    texts = ", ".join(policy.opened) or "none"
    return (
        f"  policy {policy.ref}: when each rule, gate or the like applies "
        f"({policy.tables:,} in all), and the full text of: {texts}"
    )
