"""An upper bound on the work of one evaluation, found before it starts.

The engine counts facts and iterations only between rounds, so one join could run for hours.
It joins from left to right, and scans every fact for each partial match.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from fednode.admission.engines.datalog.syntax import Atom, Clause, ClauseBody, Variable

MAX_FACTS = 1_000
MAX_ITERATIONS = 32
MAX_STEPS = 20_000_000

# In steps, where looking at one fact is one.
_MATCH = 20
_TEXT_CHARS_A_STEP = 8


class Cost:
    def __init__(self, statements: Sequence[Clause]) -> None:
        self._bodies = [body for statement in statements for body in statement.bodies]
        self._rules: dict[str, list[tuple[Atom, ClauseBody]]] = {}
        for _, _, head, bodies in statements:
            if head is not None and bodies:
                self._rules.setdefault(head.relation, []).append((head, bodies[0]))
        heads = (head for rules in self._rules.values() for head, _ in rules)
        self._made = _constants(list(heads))
        self._longest = max((len(body.source) for body in self._bodies), default=0)
        needs = {
            relation: {atom.relation for _, body in rules for atom in body.atoms} & {*self._rules}
            for relation, rules in self._rules.items()
        }
        self._order: list[str] | None = None
        rounds = MAX_ITERATIONS
        try:
            self._order = list(TopologicalSorter(needs).static_order())
        except CycleError:
            pass
        else:
            depths: dict[str, int] = {}
            for relation in self._order:
                depths[relation] = 1 + max((depths[need] for need in needs[relation]), default=0)
            rounds = min(rounds, max(depths.values(), default=0))
        # The probes take a round, another finds nothing new, and then the checks run.
        self._rounds = rounds + 3

    def steps(self, facts: Sequence[Atom]) -> int:
        given: dict[str, list[Atom]] = {}
        for fact in facts:
            given.setdefault(fact.relation, []).append(fact)
        constants = _constants(facts) | self._made
        derived = self._derived(given, len(constants))
        total = min(MAX_FACTS, len(facts) + derived.total()) + 1
        longest = max([self._longest, *(len(one) for _, one in constants if isinstance(one, str))])
        steps = 0
        for body in self._bodies:
            matches, work = _join(body, given, derived, total)
            # Text that `+` builds grows with the expression, and is looked up among the constants.
            built = (len(constants) + longest * body.tested) * body.source.count("+")
            tests = body.tested * (_MATCH + longest // _TEXT_CHARS_A_STEP) + built
            steps += self._rounds * (work + matches * (_MATCH + tests))
            if steps > MAX_STEPS:
                break
        return steps

    def _derived(self, given: Mapping[str, Sequence[Atom]], constants: int) -> Counter[str]:
        """The most facts that rules add to each relation. A rule makes no new constant."""
        derived: Counter[str] = Counter()
        for relation in self._order or self._rules:
            size = 0
            for head, body in self._rules[relation]:
                most = constants ** len(head.variables)
                size += min(most, _join(body, given, derived, 0)[0]) if self._order else most
            derived[relation] = min(size, MAX_FACTS)
        return derived


def _join(
    body: ClauseBody, given: Mapping[str, Sequence[Atom]], derived: Counter[str], total: int
) -> tuple[int, int]:
    """The most matches of a body, and the steps to find them."""
    matches, work = 1, 0
    bound: set[str] = set()
    for atom in body.atoms:
        fitting = derived[atom.relation] + _fitting(atom, given.get(atom.relation, ()))
        work += matches * (total + fitting * (_MATCH + len(bound) + len(atom.terms)))
        matches *= min(fitting, 1) if atom.variables <= bound else fitting
        bound |= atom.variables
    return matches, work


def _fitting(atom: Atom, facts: Sequence[Atom]) -> int:
    for place, term in enumerate(atom.terms):
        if not isinstance(term, Variable):
            facts = [fact for fact in facts if fact.terms[place] == term]
    return len(facts)


def _constants(atoms: Sequence[Atom]) -> set[tuple[type, object]]:
    """With their types, since Python takes `true` for 1."""
    terms = (term for atom in atoms for term in atom.terms)
    return {(type(term), term) for term in terms if not isinstance(term, Variable)}
