"""What the policies in a log say of their totals, read with no engine but CEL's."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from fednode.admission.policy import TotalTable, assemble
from fednode.admission.policy_fields import PolicyFields
from fednode.errors import BadPolicy, Damaged
from fednode.store.transaction import Tables


class _Parts(NamedTuple):
    totals: Mapping[str, TotalTable]
    # By name, each rule's keys as they are stored.
    rules: Mapping[str, Mapping[str, Any]]


class StoredPolicies:
    """Each is named by its id."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._parts = lru_cache(maxsize=64)(self._read)

    def total(self, policy: bytes, name: str) -> TotalTable | None:
        """None if this peer can no longer compile it."""
        return self._parts(policy).totals.get(name)

    def rule(self, policy: bytes, name: str) -> Mapping[str, Any] | None:
        return self._parts(policy).rules.get(name)

    def _read(self, policy: bytes) -> _Parts:
        entry = self._tables.nodes.by_id(policy)
        if entry is None:
            raise Damaged("the policy that a decision cites is missing")
        tables = list(PolicyFields(self._tables.nodes.body(entry)).tables())
        totals: Mapping[str, TotalTable] = {}
        with suppress(BadPolicy):
            totals = assemble(one for one in tables if one.kind == "total").totals
        rules = {one.values["name"]: one.values for one in tables if one.kind == "rule"}
        return _Parts(totals, rules)
