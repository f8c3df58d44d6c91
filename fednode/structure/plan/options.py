"""What a binding adds to its plan: the nodes that may run, and caps on time and cost."""

from __future__ import annotations

from typing import Annotated

import msgspec

from fednode.errors import InvalidInput
from fednode.structure.contract import Contract

# The bounds also keep out NaN and the infinities.
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e18)]


class PlanOptions(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    # With none, every node may run, and each effect waits for an approval.
    nodes: frozenset[str] | None = None
    max_seconds: Amount | None = None
    max_cost: Amount | None = None
    # What a node is charged for each admission, unless its outcome reports more.
    costs: dict[str, Amount] = {}


def parse_options(options: object, contract: Contract) -> PlanOptions:
    try:
        parsed = msgspec.convert(options, PlanOptions)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidInput(
            f"the options of a plan are wrong: {error}",
            remedy=f"Their keys are: {', '.join(PlanOptions.__struct_fields__)}.",
        ) from None
    named = {*(parsed.nodes or ()), *parsed.costs}
    if unknown := named - {node.id for node in contract.nodes}:
        raise InvalidInput(f"the options name {min(unknown)!r:.80}, which is not in the plan")
    return parsed
