"""What does the work of one plan node, and how its result becomes an outcome."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from fednode.errors import InvalidInput, NotFound
from fednode.graph import kinds
from fednode.graph.fields.values import check_new_fields
from fednode.graph.node import Node
from fednode.graph.proposal import Proposal, ref_of
from fednode.sdk.client.client import Client, receive_message
from fednode.sdk.run.outcomes import describe, outcome_for
from fednode.structure.contract import Contract

EXIT_FIELD = "exit"

Wait = Callable[[Awaitable[Any]], Any]


@dataclass(frozen=True)
class Work:
    """`function` maps inputs to artifacts. With `to`, it maps a delegation's ref to its reply's."""

    function: Callable[[Any], Any]
    _: KW_ONLY
    kind: str = kinds.TOOL
    actor: str | None = None
    # Another connection to the run's peer, since a token speaks for one actor.
    peer: Client | None = None
    labels: Sequence[str] = ()
    idempotent: bool = False
    to: str | None = None
    delegate: str | None = None
    scope: Sequence[str] | None = None


def check_not_lazy(function: Callable[..., Any]) -> None:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidInput(
            "a generator cannot do the work of a plan's node",
            remedy="Return the node's artifacts by name, in a dict.",
        )


@dataclass(frozen=True)
class PlanStep:
    """An admitted step, and all that it takes to finish it."""

    client: Client
    contract: Contract
    work: Work
    step: Node
    wait: Wait | None

    def perform(self) -> None:
        if self.step.kind == kinds.DELEGATION:
            # An error here says nothing of the delegate's work, so it leaves no outcome.
            self.receive(self._call(self.step.ref))
            return
        node, given = self.contract.node(self.step.name), self.step.fields
        try:
            made = self._call({key: given[key] for key in [*node.consumes, *given] if key in given})
            outcome = self._success({} if made is None else made)
        except CancelledError:
            raise
        except Exception as error:
            outcome = replace(self._outcome(), fields=describe(error), record={"status": "failed"})
        self.client.commit(outcome)

    def receive(self, reply: object = None) -> bool:
        """With no reply given, it asks the delegate's peer. False if there is none yet."""
        try:
            message = receive_message(self.client, ref_of(reply or self.step), reply_to=not reply)
        except NotFound:
            if reply:
                raise
            return False
        self.client.commit(replace(self._outcome(message.fields), parents=[self.step, message]))
        return True

    def _call(self, argument: object) -> Any:
        result = self.work.function(argument)
        if not inspect.isawaitable(result):
            return result
        if self.wait is not None:
            return self.wait(result)
        if inspect.iscoroutine(result):
            result.close()
        raise InvalidInput("the function is async, and never ran", remedy="Use `arun`.")

    def _success(self, made: object) -> Proposal:
        node = self.contract.node(self.step.name)
        if not isinstance(made, Mapping):
            raise InvalidInput(f"{node.id!r} must return its artifacts by name, in a dict")
        if missing := [key for key in node.produces if key not in made]:
            raise InvalidInput(f"{node.id!r} did not produce {missing[0]!r}")
        if node.role == "loop" and made.get(EXIT_FIELD) not in (None, *node.exit_conditions):
            raise InvalidInput(f"the `exit` of {node.id!r} is none of its exit conditions")
        outcome = replace(self._outcome(made), fields=made)
        check_new_fields(list(outcome.encode().fields))
        return outcome

    def _outcome(self, made: Mapping[str, Any] | None = None) -> Proposal:
        step, node = self.step, self.contract.node(self.step.name)
        met = (made or {}).get(EXIT_FIELD)
        name = str(met) if node.role == "loop" and met in list(node.exit_conditions) else step.name
        return replace(outcome_for(step), name=name)
