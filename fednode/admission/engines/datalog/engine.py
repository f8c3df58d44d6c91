"""Restricted Datalog predicates, on biscuit-python. No verdict depends on time or on fact order."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import lru_cache
from importlib.metadata import version
from itertools import islice
from typing import Any

import biscuit_auth

from fednode.admission.engines.base import BadPredicate, Predicate, Reads, Verdict, failed
from fednode.admission.engines.datalog.cost import MAX_FACTS, MAX_ITERATIONS, MAX_STEPS, Cost
from fednode.admission.engines.datalog.facts import (
    INPUTS,
    MAY_BE_OWN,
    Wanted,
    facts_of,
    reads_of,
    wanted_by,
)
from fednode.admission.engines.datalog.syntax import Atom, Clause, parse
from fednode.admission.engines.exact_values import Unreadable, exact
from fednode.graph.kinds import ABSENT, BUDGET
from fednode.graph.limits.meter import note_want_of_memory
from fednode.text import choices

_ENGINE = f"biscuit-python/{version('biscuit-python')}"
_NEVER = timedelta(days=36_500)
# A check stops at its first match, in an order that differs by process, so it may or may not
# meet a value of the wrong type. As a rule too, it meets them all. No program can write this name.
_PROBE = "fednode:probe(true)"


@dataclass(frozen=True)
class _DatalogPredicate:
    code: str
    reads: Reads
    wanted: Wanted = field(repr=False, compare=False)
    stated: Sequence[Atom] = field(repr=False, compare=False)
    cost: Cost = field(repr=False, compare=False)
    engine: str = _ENGINE

    def evaluate(self, variables: Mapping[str, object]) -> Verdict:
        try:
            given = list(islice(facts_of(self.wanted, variables), MAX_FACTS))
            if len(given) + len(self.stated) >= MAX_FACTS:
                return Verdict(False, BUDGET, f"it has {MAX_FACTS:,} facts or more")
            if self.cost.steps([*self.stated, *given]) > MAX_STEPS:
                return Verdict(False, BUDGET, f"its joins could take over {MAX_STEPS:,} steps")
            _authorize(self.code, given)
        except Unreadable as error:
            return failed(f"it reads {error}")
        except biscuit_auth.AuthorizationError as error:
            return _refusal(str(error))
        except MemoryError:
            note_want_of_memory("a rule")
            return Verdict(False, ABSENT, "this process is short of memory")
        except Exception as error:  # Whatever went wrong, the gate must stay shut.
            return failed(f"{type(error).__name__}: {error}")
        return Verdict(True)


@lru_cache(maxsize=256)
def compile_datalog(source: str) -> Predicate:
    try:
        exact(source)
    except Unreadable as error:
        raise BadPredicate(f"a program cannot be {error}") from None
    statements = parse(source)
    read = [atom for one in statements for body in one.bodies for atom in body.atoms]
    heads = [one.head for one in statements if one.head is not None]
    inputs = INPUTS.keys() - MAY_BE_OWN.intersection(head.relation for head in heads)
    _check_relations(heads, read, inputs)
    wanted = wanted_by(atom for atom in read if atom.relation in inputs)
    code = "\n".join(map(_code, statements))
    if not any(one.head is None and one.source.startswith("allow") for one in statements):
        raise BadPredicate("the program has no `allow if`, so it is never true")
    stated = [one.head for one in statements if one.head is not None and not one.bodies]
    cost = Cost(statements)
    if len(stated) >= MAX_FACTS or cost.steps(stated) > MAX_STEPS:
        raise BadPredicate("the program's own facts and joins are beyond its budget")
    return _DatalogPredicate(code, reads_of(wanted), wanted, stated, cost)


def _check_relations(heads: Sequence[Atom], read: Sequence[Atom], inputs: Collection[str]) -> None:
    """A misspelt relation would be empty, and a `deny if` on it would never deny."""
    terms = {relation: given.terms for relation, given in INPUTS.items() if relation in inputs}
    for head in heads:
        if head.relation in inputs:
            message = f"`{head.relation}` comes from the step, and a program cannot add to it"
            raise BadPredicate(message, line=head.line)
        terms.setdefault(head.relation, len(head.terms))
    for relation, given, line in (*heads, *read):
        if relation not in terms:
            message = f"there is no relation {relation!r:.60}. {choices(relation, terms):.200}"
            raise BadPredicate(message, line=line)
        if len(given) != terms[relation]:
            message = f"`{relation:.60}` has {terms[relation]} terms, not {len(given)}"
            raise BadPredicate(message, line=line)


def _code(statement: Clause) -> str:
    probed = [body for body in statement.bodies if statement.head is None and body.tested]
    code = f"{statement.source};" + "".join(f"{_PROBE} <- {body.source};" for body in probed)
    try:
        biscuit_auth.AuthorizerBuilder(code)
    except biscuit_auth.DataLogError:
        message = f"this is not valid Datalog: {statement.source!r:.100}"
        raise BadPredicate(message, line=statement.line) from None
    return code


def _authorize(code: str, facts: Sequence[Atom]) -> None:
    # The library's type stubs omit limits.
    builder: Any = biscuit_auth.AuthorizerBuilder(code)
    for fact in facts:
        values = {f"p{place}": term for place, term in enumerate(fact.terms)}
        slots = ", ".join(f"{{{name}}}" for name in values)
        builder.add_fact(biscuit_auth.Fact(f"{fact.relation}({slots})", values))
    limits = builder.limits()
    limits.max_facts, limits.max_iterations, limits.max_time = MAX_FACTS, MAX_ITERATIONS, _NEVER
    builder.set_limits(limits)
    builder.build_unauthenticated().authorize()


def _refusal(message: str) -> Verdict:
    if message.startswith("authorization failed"):
        return Verdict(False)
    if message.startswith("Reached Datalog execution limits"):
        reached = f"{MAX_FACTS:,} facts or {MAX_ITERATIONS} iterations"
        return Verdict(False, BUDGET, f"its rules reached {reached}")
    # Of several faults, the engine names whichever it met first.
    return failed("an expression met a value of the wrong type, overflowed or divided by zero")
