"""Labels that an auditor's rules look for and no step can have. A ban on one always passes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fednode.admission.engines.cel.mistakes import LABEL, QUALIFIED_LABEL
from fednode.admission.new_policies import GIVEN_LABEL, Mention
from fednode.errors import BadPolicy
from fednode.graph.names import qualify
from fednode.graph.node import Node


def label_warnings(mentions: Sequence[Mention], nodes: Sequence[Node]) -> Iterator[str]:
    """A label may be absent by right. With a prefix it is surely a slip, which raises BadPolicy."""
    partitions = {node.partition for node in nodes}
    given = {one.name for one in mentions if one.topic == GIVEN_LABEL}
    qualified = {qualify(partition, name) for partition in partitions for name in given}
    for node in nodes:
        qualified.update(node.header.envelope.labels)
        qualified.update(qualify(node.partition, name) for name in node.header.judged.clears)
    known = {QUALIFIED_LABEL: qualified, LABEL: {one.partition(":")[2] for one in qualified}}
    partitions.update(one.partition(":")[0] for one in qualified)
    for one in dict.fromkeys(mentions):
        if one.topic in known and one.name not in known[one.topic]:
            if advice := one.prefix_advice(partitions):
                raise BadPolicy(f"{one.table}: no step has the label {one.name!r}", remedy=advice)
            yield (
                f"{one.table} looks for the label {one.name!r}, which no [[label]] gives and no "
                "node of the bundle has. Check its spelling."
            )
