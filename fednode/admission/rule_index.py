"""Which rules a step need not meet, remembered by the few names that their `when` reads.

Invariant: judging the rules that are left gives the same decision as judging them all.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fednode.admission.engines.base import Predicate, Verdict
from fednode.admission.engines.cel.engine import node_keys_read
from fednode.admission.engines.header_views import NODE_KEYS, LazyMapping
from fednode.graph.limits.meter import check_time
from fednode.v1 import node_pb2 as pb

if TYPE_CHECKING:
    from fednode.admission.policy import Rule

# Many steps have the same values of these.
_RECURRING = frozenset({"partition", "kind", "name", "actor", "zone"})
_MOST_REMEMBERED = 1024


class RuleIndex:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._names = frozenset(rule.name for rule in rules)
        self._open = frozenset(rule.name for rule in rules if not rule.lack)
        # Each with its `when`, if that reads nothing but recurring names.
        self._rules: list[tuple[Rule, Predicate | None]] = []
        read: set[str] = set()
        for rule in rules:
            keys = node_keys_read(rule.when)
            is_indexed = keys is not None and keys <= _RECURRING
            self._rules.append((rule, rule.when if is_indexed else None))
            read.update(keys if keys and is_indexed else ())
        self._keys = sorted(read)
        self._left: dict[tuple[object, ...], tuple[Rule, ...]] = {}

    def left_for(self, core: pb.Core, answered: frozenset[str]) -> tuple[Rule, ...]:
        """In the policy's order, without the open rules that `answered` names."""
        names = (answered, *(getattr(core, key) for key in self._keys))
        if (left := self._left.get(names)) is None:
            if len(self._left) >= _MOST_REMEMBERED:
                self._left.clear()
            left = self._left[names] = self._select(core, answered)
        return left

    def left_out(self, core: pb.Core, answered: frozenset[str]) -> frozenset[str]:
        """The names of those that are left out because they do not apply."""
        left = (rule.name for rule in self.left_for(core, answered))
        return self._names.difference(left, answered & self._open)

    def _select(self, core: pb.Core, answered: frozenset[str]) -> tuple[Rule, ...]:
        variables = {"node": LazyMapping(NODE_KEYS, core)}
        left: list[Rule] = []
        # A decision names each engine that ran, and whether a decimal had been read by then.
        # So of the rules between two that may apply, one stays for each engine.
        engines: set[str] = set()
        for rule, when in self._rules:
            check_time()
            if rule.name in answered and not rule.lack:
                continue
            if when is None or when.evaluate(variables) != Verdict(False):
                left.append(rule)
                engines.clear()
            elif when.engine not in engines:
                left.append(rule)
                engines.add(when.engine)
        return tuple(left)
