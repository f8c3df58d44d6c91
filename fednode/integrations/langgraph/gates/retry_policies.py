"""Retry policies that do not ask again for what the peer has refused."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from langgraph.types import RetryPolicy

from fednode.errors import InDoubt
from fednode.graph.node import Declined, Refused
from fednode.integrations.langgraph import internals


def sparing_refusals(policies: Sequence[RetryPolicy]) -> tuple[RetryPolicy, ...]:
    def retries(policy: RetryPolicy, error: Exception) -> bool:
        return not isinstance(error, Refused | Declined | InDoubt) and internals.would_retry(
            policy, error
        )

    return tuple(policy._replace(retry_on=partial(retries, policy)) for policy in policies)
