"""The key of a model request that goes on from a finished history, in any process."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fednode.graph import kinds
from fednode.graph.node import Node
from fednode.graph.proposal import Proposal
from fednode.sdk.client.client import Client, in_run
from fednode.sdk.run import keys
from fednode.sdk.run.comparison import GivenFields, Likeness
from fednode.sdk.run.run import Run


def key_of_turn(run: Run, parent: str, name: str, fields: Mapping[str, Any]) -> str:
    """A new one, since a program may go on from one history in several ways.

    But that of this same request, if it was last refused there and an approval would admit it.
    """
    client, lineage = run.client, run.lineage
    for found in in_run(client, lineage, children_of=parent, kind=kinds.REFUSAL, name=name):
        if found.header.core.refusal.approvable and has_fields(run, found, fields):
            key = keys.first_attempt(found.key or "")
            if attempts_under(client, lineage, key)[-1].kind == kinds.REFUSAL:
                return key
    return keys.random_stem()


def has_fields(run: Run, prompt: Node, fields: Mapping[str, Any]) -> bool:
    """With their secrets masked. It may have others too."""
    # Under its key, a text that only later proved a secret is left as that prompt has it.
    given = Proposal(
        kinds.PROMPT, run.lineage, prompt.name, fields=fields, key=prompt.key, actor=run.actor
    )
    recorded = (one for one in run.client.get(prompt).encoded_fields if one.name in fields)
    return GivenFields(run.client.endpoint, given.encode()).likeness(recorded) > Likeness.OTHER


def attempts_under(client: Client, lineage: str, key: str) -> list[Node]:
    attempts: list[Node] = []
    while found := in_run(client, lineage, key=key):
        attempts.append(found[0])
        key = keys.next_attempt(found[0], key)
    return attempts
