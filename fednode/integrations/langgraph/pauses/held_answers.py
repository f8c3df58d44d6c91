"""A person's answers, held while the task that they are for waits for an approval.

LangGraph saves an answer only when `interrupt()` is given it, and a refused start never gets there.
"""

from __future__ import annotations

from collections.abc import Sequence

from langgraph.errors import GraphInterrupt

from fednode.graph.node import Refused
from fednode.integrations.langgraph.internals import withdrawals
from fednode.integrations.langgraph.pauses.approvals import Answers, interrupt_for, refusals_among
from fednode.integrations.langgraph.pauses.kept_results import keep, kept, save_writes, saved_writes
from fednode.integrations.langgraph.recording.scope import GraphScope


def wait_for(scope: GraphScope, answers: Answers, waiting: Sequence[Refused]) -> GraphInterrupt:
    """The interrupt to raise. The answers so far are kept with each refusal."""
    task, saved = answers.task, saved_writes(answers.task)
    interrupt = interrupt_for(waiting)
    if held := answers.held | task.answers_by_id(saved):
        for refused in waiting:
            keep(scope, task, refused.refusal, held)
        # The question of a task inside it would still count, and a resume would then need ids.
        own = {one.id for one in interrupt.args[0]}
        for owner, writes in withdrawals(saved, held.keys() - own).items():
            if owner != task.id:
                save_writes(task, owner, writes)
    return interrupt


def decline_for_routers(answers: Answers) -> None:
    """A router waits after its node's outcome, so only the checkpoint says for what."""
    task = answers.task
    if task.may_be_told_no:
        asked = task.last_asked(saved_writes(task))
        answers.decline(refusals_among(asked), task.peek_answer())


def restore(scope: GraphScope, answers: Answers) -> None:
    """Takes up the answers that were kept with the refusals that the last attempt stopped for."""
    for refusal in answers.refusals(scope.settings.client):
        answers.hold(kept(scope, answers.task, refusal) or {})
