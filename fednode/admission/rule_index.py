"""Which rules a step need not meet, remembered by the few names that their `when` opens with.

Invariant: judging the rules that are left gives the same decision as judging them all.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

from fednode.admission.engines.base import Verdict
from fednode.admission.engines.cel.engine import opening_of
from fednode.admission.engines.exact_values import Unreadable, exact, exact_double, no_double
from fednode.admission.engines.header_views import NODE_KEYS, LazyMapping
from fednode.errors import Malformed
from fednode.graph.fields.values import decode_value
from fednode.graph.limits.meter import check_time
from fednode.v1 import node_pb2 as pb

if TYPE_CHECKING:
    from fednode.admission.policy import Rule

_MOST_REMEMBERED = 1024
# To look through so much of a value costs about as much as one `when`.
_BYTES_A_RULE = 256


class _FieldNames(NamedTuple):
    """Of a step's fields, those that some `when` reads after its opening."""

    readable: frozenset[str] = frozenset()
    # A value that the engine cannot take fails each rule that reads it, whatever its opening.
    doubtful: frozenset[str] = frozenset()


_NO_FIELDS = _FieldNames()


class RuleIndex:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._names = frozenset(rule.name for rule in rules)
        self._open = frozenset(rule.name for rule in rules if not rule.lack)
        self._rules = [(rule, opening_of(rule.when)) for rule in rules]
        openings = [opening for _, opening in self._rules if opening]
        self._keys = sorted({key for one in openings for key in one.keys})
        self._readers = Counter(name for one in openings for name in one.fields)
        self._computed = {name for one in openings if one.computes for name in one.fields}
        texts = sorted({text for one in openings for text in one.lineage_texts})
        self._texts_in = lru_cache(_MOST_REMEMBERED)(partial(_texts_in, texts)) if texts else None
        self._left: dict[tuple[object, ...], tuple[Rule, ...]] = {}

    def left_for(
        self, core: pb.Core, body: pb.Body | None, answered: frozenset[str]
    ) -> tuple[Rule, ...]:
        """In the policy's order, without the open rules that `answered` names."""
        fields = self._field_names(body) if self._readers else _NO_FIELDS
        texts = self._texts_in and self._texts_in(core.lineage)
        names = (answered, fields, texts, *[getattr(core, key) for key in self._keys])
        if (left := self._left.get(names)) is None:
            if len(self._left) >= _MOST_REMEMBERED:
                self._left.clear()
            left = self._left[names] = self._select(core, fields, answered)
        return left

    def left_out(
        self, core: pb.Core, body: pb.Body | None, answered: frozenset[str]
    ) -> frozenset[str]:
        """The names of those that are left out because they do not apply."""
        left = (rule.name for rule in self.left_for(core, body, answered))
        return self._names.difference(left, answered & self._open)

    def _field_names(self, body: pb.Body | None) -> _FieldNames:
        if body is None:
            return _FieldNames(doubtful=frozenset(self._readers))
        read = [field for field in body.fields[:] if field.name in self._readers]
        doubtful = frozenset(field.name for field in read if not self._is_readable(field))
        return _FieldNames(frozenset(field.name for field in read) - doubtful, doubtful)

    def _is_readable(self, field: pb.Field) -> bool:
        """False too where it is cheaper to ask the rules. The first of them is always asked."""
        if field.commitment or len(field.value) > (self._readers[field.name] - 1) * _BYTES_A_RULE:
            return False
        decimal = no_double if field.name in self._computed else exact_double
        try:
            exact(decode_value(field, Decimal), decimal)
        except (Unreadable, Malformed, RecursionError):
            return False
        return True

    def _select(
        self, core: pb.Core, fields: _FieldNames, answered: frozenset[str]
    ) -> tuple[Rule, ...]:
        variables = {"node": LazyMapping(NODE_KEYS, core)}
        left: list[Rule] = []
        # A decision names each engine that ran, and whether a decimal had been read by then.
        # So the first rule to read a field stays, and of the rules between two that may read
        # anything new, one stays for each engine.
        engines: set[str] = set()
        unread = set(fields.readable)
        for rule, opening in self._rules:
            check_time()
            if rule.name in answered and not rule.lack:
                continue
            if (
                opening is None
                or opening.fields & fields.doubtful
                or opening.test.evaluate(variables) != Verdict(False)
            ):
                left.append(rule)
                engines.clear()
                continue
            if opening.fields & unread:
                unread -= opening.fields
                engines.clear()
            if opening.test.engine not in engines:
                left.append(rule)
                engines.add(opening.test.engine)
        return tuple(left)


def _texts_in(texts: Sequence[str], lineage: str) -> bytes:
    """All that an opening can tell of a lineage, which many runs then have in common."""
    return bytes(
        text in lineage
        and 1 + 2 * lineage.startswith(text) + 4 * lineage.endswith(text) + 8 * (lineage == text)
        for text in texts
    )
