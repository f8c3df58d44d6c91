"""What a run's lineage had on record, against which a second run of the program is compared."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from fednode.errors import KeyConflict, NotFound
from fednode.graph import kinds
from fednode.graph.node import Diverged, Node
from fednode.graph.proposal import Proposal
from fednode.sdk.client.client import Client, as_needed, in_run
from fednode.sdk.run import keys

_MOST_COMPARED = 16


class Differs(Exception):
    """The program's step is not the one on record."""

    def __init__(self, recorded: Node, how: str) -> None:
        super().__init__(how)
        self.recorded = recorded


class RecordedRun:
    """The run as it stood when this was made. Each question reads only its own few nodes."""

    def __init__(self, client: Client, lineage: str) -> None:
        self._client, self._lineage = client, lineage
        ends = in_run(client, lineage, run_ends=True)
        self._size = (ends[-1].index or 0) + 1 if ends else 0
        # Where new work joins on.
        self.last = [node.ref for node in ends if node.kind in kinds.WORK][-1:]

    def keyed(self, key: str) -> Node | None:
        found = in_run(self._client, self._lineage, at=self._size, key=key) if self._size else []
        return found[0] if found else None

    def next_after(self, parents: list[str], met: set[str]) -> Node | None:
        """Steps with keys of their own are left out: they may run in any order."""
        # A parent that is newer than this history has no child in it.
        with suppress(NotFound):
            for node in self._children(parents[0]) if parents and self._size else ():
                if (
                    node.header.judged.kind in kinds.STEPS
                    and keys.is_counted(node.key)
                    and node.ref not in met
                    and self._was_proposed_with(node, set(parents))
                ):
                    return node
        return None

    def _was_proposed_with(self, node: Node, given: set[str]) -> bool:
        """The peer may have added the last few of its parents, for their labels."""
        first, added = node.parents[: len(given)], node.parents[len(given) :]
        return set(first) == given and (
            not added or (len(given) <= _MOST_COMPARED and all(map(self._has_labels, added)))
        )

    def _has_labels(self, ref: str) -> bool:
        if ref.startswith(f"{self._client.partition}@"):
            with suppress(NotFound):
                node = self._client.get(ref)
                return node.lineage == self._lineage and bool(node.envelope.labels)
        return False

    def _children(self, parent: str) -> Iterator[Node]:
        return as_needed(
            self._client,
            lineage=self._lineage,
            one_run=True,
            headers_only=True,
            at=self._size,
            children_of=parent,
        )


def record_divergence(client: Client, differs: Differs, name: str, actor: str | None) -> Diverged:
    """Once for each recorded step and each name that differs from it, however often it is run."""
    recorded = differs.recorded
    key = keys.divergence(recorded, name)
    how = {"how": str(differs)}
    with suppress(KeyConflict):
        client.commit(
            Proposal(kinds.DIVERGENCE, recorded.lineage, name, [recorded], how, key, actor)
        )
    return Diverged(next(client.query(recorded.lineage, key=key)), recorded, str(differs))


def begins_with_counted_step(client: Client, step: Node) -> bool:
    """Whether a first step inside it is on record under a key that the SDK made."""
    children = as_needed(
        client, lineage=step.lineage, one_run=True, headers_only=True, children_of=step.ref
    )
    return any(
        one.header.judged.kind in kinds.STEPS and keys.is_inside(one.key) for one in children
    )
