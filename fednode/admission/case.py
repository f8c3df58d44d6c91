"""What admission may look at: the candidate, its parents' headers, and facts that it cites."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Protocol

from fednode.admission.engines.languages import Compile, compile_predicate
from fednode.admission.missing_inputs import Unavailable
from fednode.admission.policy import Policy
from fednode.graph.header import Header, parents_of
from fednode.graph.refs import Ref
from fednode.structure.run_rules import Recall, RunRules
from fednode.v1 import node_pb2 as pb

PREDICATE_FIELD = "fednode:predicate"


class Facts(Protocol):
    """The partition as it stood at the candidate's place in the log."""

    def policy(self) -> tuple[bytes, Policy]:
        """The id of the policy last set, or empty, and its rules."""

    def lookup(self, role: str, name: str) -> Header | None: ...

    def state_names(self) -> Iterable[str]: ...

    def siblings(self) -> int:
        """The most delegations that any one of the candidate's parent steps has made."""

    def tally(self, core: pb.Core, name: str) -> pb.Tally:
        """The candidate's place in a total: its window, and the sum that it follows."""

    def sum(self, core: pb.Core, name: str, amount: Callable[[], Decimal]) -> Decimal:
        """That total with the candidate included, which adds `amount`."""

    def run_node(self, seq: int) -> Header:
        """An earlier node of the candidate's run."""

    def header(self, ref: Ref) -> Header: ...

    def body(self, ref: Ref) -> pb.Body: ...


@dataclass
class Fold:
    """A bound run's rules, as they stand after one of its nodes."""

    binding: Ref
    rules: RunRules
    last: Header
    # The summary that the store holds. The rules recall what they knew of the nodes up to it.
    stored: str | None = None
    # A value that the rules read was erased. They still follow the run, but can judge no step.
    lacks: Unavailable | None = None


# By binding. Keeping one across steps saves reading each run from its start.
Folds = dict[Ref, Fold]


@dataclass(slots=True)
class Case:
    core: pb.Core
    parents: Sequence[Header]
    # None where even the names of the fields are withheld.
    body: pb.Body | None
    facts: Facts
    cited: dict[tuple[str, str], Header] = field(default_factory=dict)
    # For the step's own predicate.
    compile: Compile = compile_predicate
    folds: Folds = field(default_factory=dict)
    # Given when a parent is absent: the node, whose envelope then stands in for the parents'.
    claim: Header | None = None
    # By binding, what the writer has stored of a fold. Nobody else relies on that.
    recall: Callable[[Ref], Recall] | None = None
    # Set once it has been brought up to this step.
    fold: Fold | None = None

    def cite(self, role: str, name: str = "") -> Header | None:
        found = self.facts.lookup(role, name)
        if found is not None:
            self.cited[role, name] = found
        return found

    def lacks_local_parent(self) -> bool:
        """Only a local parent gives a zone or an approval, so a foreign one excuses neither."""
        absent = {*parents_of(self.core)}.difference(parent.ref for parent in self.parents)
        return any(ref.partition == self.core.partition for ref in absent)


def builtin(rule: str, reason: str) -> pb.Failure:
    """The reason goes into a header, so it never quotes a field."""
    return pb.Failure(rule=f"builtin:{rule}", reason=reason)
