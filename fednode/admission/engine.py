"""What admission asks of a predicate, in any language."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from fednode.errors import BadPolicy

ERROR = "error"
BUDGET = "budget"
ABSENT = "absent"


class Verdict(NamedTuple):
    """With a cause, the predicate gave no answer and does not hold."""

    holds: bool
    cause: str = ""
    # The engine's own words, which may quote a value.
    detail: str = ""


class Reads(NamedTuple):
    """Everything that a predicate could read. None means any field, or any governed field."""

    variables: frozenset[str]
    fields: frozenset[str] | None
    state: frozenset[str] | None


class Predicate(Protocol):
    @property
    def engine(self) -> str:
        """`<name>/<version>`, as decisions record it."""

    @property
    def language(self) -> str: ...

    @property
    def source(self) -> str: ...

    @property
    def reads(self) -> Reads: ...

    def evaluate(self, variables: Mapping[str, object]) -> Verdict:
        """Never raises, is safe in any thread, and gives the same verdict in every process."""


class BadPredicate(BadPolicy):
    """A source that does not compile. `line` counts from 1 within that source."""

    def __init__(self, message: str, *, remedy: str | None = None, line: int = 1) -> None:
        super().__init__(message, remedy=remedy)
        self.line = line
