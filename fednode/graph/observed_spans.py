"""The marks of an observed span. Its edge says where it ran, and nothing of what it read."""

from __future__ import annotations

from fednode.graph.node import Node

# Labels, since no disclosure withholds those.
NESTED = "nesting-not-data-flow"
PARENT_MISSING = "parent-span-missing"


def enclosing_span(node: Node) -> str | None:
    """Any agent can set a label, so on an admitted step it must not explain an edge away."""
    is_nested = node.observed and NESTED in node.header.core.labels and len(node.parents) == 1
    return node.parents[0] if is_nested else None


def lacks_parent_span(node: Node) -> bool:
    return node.observed and PARENT_MISSING in node.header.core.labels
