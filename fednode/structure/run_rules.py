"""What a topology or a plan must answer for a run to be bound to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import msgspec

from fednode.errors import Damaged
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.v1 import node_pb2 as pb

T = TypeVar("T")

# By its name, a text that was stored for the run.
Recall = Callable[[str], str | None]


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


class ByNode(Generic[T]):
    """What the rules know of each node. A store can keep it, so that no run is read twice.

    Values are replaced, and never changed in place.
    """

    def __init__(self, sort: type[T], recall: Recall | None = None) -> None:
        self._sort, self._recall = sort, recall
        self._unstored: dict[Ref, T] = {}

    def get(self, ref: Ref) -> T | None:
        if (value := self._unstored.get(ref)) is not None or self._recall is None:
            return value
        text = self._recall(ref.id.hex())
        return None if text is None else from_text(text, self._sort)

    def __getitem__(self, ref: Ref) -> T:
        if (value := self.get(ref)) is None:
            raise Damaged(f"the stored state of a bound run lacks {ref}")
        return value

    def __setitem__(self, ref: Ref, value: T) -> None:
        self._unstored[ref] = value

    def hand_over(self) -> dict[str, str]:
        """What is new, by name. From now on it is only recalled."""
        new, self._unstored = self._unstored, {}
        return {ref.id.hex(): to_text(value) for ref, value in new.items()}


def to_text(value: object) -> str:
    """The same for equal values."""
    return msgspec.json.encode(value, order="deterministic").decode()


def from_text(text: str, sort: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=sort)
    except (msgspec.DecodeError, TypeError):
        raise Damaged("the stored state of a bound run cannot be read") from None
