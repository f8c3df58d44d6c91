"""A run's binding: its first node, named by the digest of the topology or plan that it holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fednode.errors import InvalidInput
from fednode.structure.run_rules import Recall, RunRules

TOPOLOGY, PLAN, OPTIONS = "topology", "plan", "options"


def rules_for(digest: str, fields: Mapping[str, Any], recall: Recall | None = None) -> RunRules:
    """Raises InvalidInput unless the fields are sound and have that digest."""
    declared = fields.keys() - {OPTIONS}
    if declared == {TOPOLOGY}:
        from fednode.structure.topology.bound import TopologyRules

        return TopologyRules(digest, fields[TOPOLOGY], fields.get(OPTIONS, {}), recall)
    if declared == {PLAN}:
        from fednode.structure.plan.bound import PlanRules

        return PlanRules(digest, fields[PLAN], fields.get(OPTIONS, {}), recall)
    raise InvalidInput(
        f"a binding has the field {TOPOLOGY!r} or {PLAN!r}, and may have {OPTIONS!r}"
    )
