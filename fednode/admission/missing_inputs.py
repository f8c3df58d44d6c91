"""Why a decision cannot be made: what is lacking, and of which sort that is."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple


class Needs(Enum):
    # A field's value, or a governed one.
    VALUE = auto()
    # A parent, for the zone, the authority or the labels that the step inherits.
    PARENT = auto()
    # A parent, which a rule reads.
    PARENT_READ = auto()
    # The approval without which the step would have been refused, or its refusal.
    APPROVAL = auto()
    # An earlier node of a bound run.
    RUN = auto()
    # A node that the decision cites, or the delegation that it acts under.
    CITATION = auto()
    POLICY_TEXT = auto()
    # The step's own predicate, or the plan or topology of its run.
    OWN_TEXT = auto()
    ENGINE = auto()
    # The gate itself lacked something, and refused for that.
    NOTHING = auto()


class ClosedValue(NamedTuple):
    """A value that a rule reads, and that is withheld or erased."""

    name: str
    is_governed: bool = False

    def __str__(self) -> str:
        what = "the value of the governed field" if self.is_governed else "the field"
        return f"{what} {self.name!r}"


class Lack(NamedTuple):
    why: str
    needs: Needs = Needs.VALUE
    # For a policy's text or a step's own predicate, the field that holds it.
    field: str = ""
    value: ClosedValue | None = None


UNDATED = "the time at which an imported step began, in its field 'span', is not shown"


class Unavailable(Exception):
    """The gate refuses, and a second evaluation gives no verdict."""

    def __init__(
        self,
        why: str,
        needs: Needs = Needs.VALUE,
        field: str = "",
        value: ClosedValue | None = None,
    ) -> None:
        super().__init__(why)
        self.lack = Lack(why, needs, field, value)


def not_open(value: ClosedValue) -> Unavailable:
    return Unavailable(f"{value} is not open", value=value)
