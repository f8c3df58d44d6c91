"""What a topology or a plan must answer for a run to be bound to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.structure.memory import ByNode
from fednode.v1 import node_pb2 as pb

# Each raises where the body is withheld or erased. The decision is then not made.
FieldNames = Callable[[], list[str]]
# None for a field that the node lacks.
FieldValue = Callable[[str], Any]


class Recorded(NamedTuple):
    header: Header
    names: FieldNames
    value: FieldValue


class Candidate(NamedTuple):
    core: pb.Core
    parents: Sequence[Header]
    names: FieldNames
    value: FieldValue


class Breach(NamedTuple):
    rule: str
    # It goes into a header, so it never quotes a field.
    reason: str
    # An approval of the refusal admits the retry.
    approvable: bool = False


class RunRules(Protocol):
    """A fold over one run's nodes. Its whole state is `by_node` and the summary."""

    @property
    def by_node(self) -> ByNode[Any]: ...

    def summary(self) -> str:
        """It holds no value of a field, since no erasure would reach it."""

    def resume(self, summary: str, node: Callable[[Ref], Recorded]) -> None:
        """In place of adding the nodes after the binding that the summary covers."""

    def add(self, node: Recorded) -> None:
        """Takes every node of the run in order, from its binding on."""

    def breaches(self, step: Candidate) -> Iterable[Breach]:
        """For the step that would come next. It changes nothing."""
