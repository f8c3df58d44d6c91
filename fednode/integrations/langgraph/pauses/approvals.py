"""Turns a refusal that waits for an approval into an interrupt.

Resuming grants nothing: only the approval in the log admits the retry. `interrupt()` is not used,
because it hands out answers by position, and parallel tools would get each other's.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt

from fednode.graph.node import Node, Refused
from fednode.graph.refs import Ref
from fednode.integrations.langgraph.internals import Task
from fednode.sdk.client.answers import decline
from fednode.sdk.client.client import Client

# In the outcome of an attempt that stopped for an approval.
WAITING_FIELD = "waiting_for"
_GIVEN_UP = "_fednode_given_up"


class Answers:
    def __init__(self, task: Task, client: Client) -> None:
        self.task = task
        self._client = client
        # By interrupt id, answers that waited for an approval of this task or of one around it.
        self.held: dict[str, Any] = {}
        self._answer: Any = None
        self._asked: set[str] = set()
        self._refusals: list[Node] | None = None
        self._claimed: set[str] = set()
        self._lock = threading.Lock()

    def take(self, refusals: Iterable[str]) -> None:
        """For a task whose last attempt stopped for these."""
        self._asked = set(refusals)
        if self._asked:
            self._answer = self.task.take_answer()
            self.decline(self._asked, self._answer)

    def decline(self, refusals: Iterable[str], answer: Any) -> None:
        """Denies those that were answered with `False`, before an approval can admit them."""
        for ref in sorted(refusals):
            if answer is False or self.task.answer_to(_interrupt_id(ref)) is False:
                decline(self._client, self._client.get(ref))

    def hold(self, by_id: Mapping[str, Any]) -> None:
        self.held |= by_id
        self.task.answer_from(self.held)

    def refusals(self, client: Client) -> list[Node]:
        """Those that the last attempt stopped for."""
        with self._lock:
            if self._refusals is None:
                self._refusals = [client.get(ref) for ref in sorted(self._asked)]
            return self._refusals

    def claim(self, client: Client, fits: Callable[[Node], bool]) -> Node | None:
        """One of those refusals. No other call is given it."""
        refusals = self.refusals(client)
        with self._lock:
            for refusal in refusals:
                if refusal.ref not in self._claimed and fits(refusal):
                    self._claimed.add(refusal.ref)
                    return refusal
        return None

    def waits(self, error: BaseException) -> bool:
        """False once the caller has resumed with `False`, which is recorded as a denial."""
        if not isinstance(error, Refused) or not error.approvable or _GIVEN_UP in vars(error):
            return False
        answers = (self._answer, self.task.answer_to(_interrupt_id(error.refusal.ref)))
        if error.refusal.ref in self._asked and any(one is False for one in answers):
            # In place, since the error may be on its way out through the program's own code.
            declined = decline(self._client, error.refusal)
            error.args = declined.args
            vars(error).update(vars(declined))
            self.give_up(error)
        return _GIVEN_UP not in vars(error)

    def give_up(self, refused: Refused) -> Refused:
        """The steps around it, through which it is raised, must not ask for it again."""
        vars(refused)[_GIVEN_UP] = True
        return refused


def interrupt_for(waiting: Iterable[Refused]) -> GraphInterrupt:
    return GraphInterrupt(
        [Interrupt(_question(one), id=_interrupt_id(one.refusal.ref)) for one in waiting]
    )


def refusals_among(interrupts: Iterable[Interrupt]) -> list[str]:
    """A question of the program's own may look like one of these, but has another id."""
    refusals = []
    for one in interrupts:
        ref = one.value.get("refusal") if isinstance(one.value, dict) else None
        if isinstance(ref, str) and f":{one.id}" in ref:
            refusals.append(ref)
    return refusals


def _question(refused: Refused) -> dict[str, Any]:
    refusal = refused.refusal
    return {
        "refusal": refusal.ref,
        "name": refusal.name,
        "rules": refused.rules,
        "reason": refused.reason,
        **({"types": types} if (types := refusal.types) else {}),
    }


def _interrupt_id(refusal: str) -> str:
    # LangGraph takes a dictionary as answers by id only if each key is 32 hex digits.
    return Ref.parse(refusal).id[:16].hex()
