"""Turns each event into steps and outcomes. To return is to admit."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from fednode.integrations.hooks import history, hosts
from fednode.integrations.hooks.api import ErrorAnswer, Row
from fednode.integrations.hooks.blocked import Blocked
from fednode.integrations.hooks.events import SUB_AGENT, USER_PROMPT, Fields, HostEvent, HostStep
from fednode.integrations.hooks.session_run import RECENT, SessionRun, is_step_of

# On a call that was judged only once it had run, and so on the rest of its run.
RAN_UNJUDGED = "ran-unjudged"

_NO_RESULT = (
    "No result came in its turn. The call was declined or cancelled, or its result is late."
)
_REWRITTEN = "The input was changed after this step was admitted. What ran is a step of its own."
_LONGEST_WAIT = 30


def record(run: SessionRun, event: HostEvent, wait: float) -> None:
    match event.meaning:
        case hosts.SESSION:
            history.note_start(run, event)
        case hosts.PROMPT:
            step = _admit(run, event, prompt := event.prompt(), wait)
            if prompt.name != USER_PROMPT:
                run.end(step, "ok", {})
        case hosts.CALL:
            _admit(run, event, event.tool(), wait)
        case hosts.AGENT_START:
            _admit(run, event, event.sub_agent(), wait)
        case hosts.RESULT | hosts.FAILURE | hosts.DECLINED:
            _end_call(run, event)
        case hosts.AGENT_END:
            _end_sub_agent(run, event)
        case hosts.TURN_END | hosts.SESSION_END:
            _end_turn(run, event)


# Before a step.


def _admit(run: SessionRun, event: HostEvent, call: HostStep, wait: float) -> str:
    history.inherit(run, event)
    deadline = time.monotonic() + wait
    while True:
        try:
            return run.propose(call)
        except ErrorAnswer as error:
            if error.code != "refused":
                raise
            refusal = error.body
        while _waits(refusal) and (left := deadline - time.monotonic()) > 0:
            try:
                seconds = f"{min(left, _LONGEST_WAIT):.3f}"
                run.client.get(f"/v1/approvals/{refusal['ref']}", wait=seconds)
                break
            except ErrorAnswer as error:
                if error.code == "refused":
                    refusal = error.body
                elif error.code != "still-waiting":
                    raise
        else:
            raise Blocked(_advice(refusal, call))


def _waits(refusal: Row) -> bool:
    return refusal["approvable"] and "denied_by" not in refusal


def _advice(refusal: Row, call: HostStep) -> str:
    said = f"{refusal['message']} (Rules: {', '.join(refusal['rules'])}.)"
    if not _waits(refusal):
        return f"{said} Do not try to do the same in another way."
    approve = f"`fednode approve {refusal['ref']}`"
    if call.name == USER_PROMPT:
        return f"{said} Once an approver has run {approve}, send the same prompt again."
    return (
        f"{said} Ask the user to have an approver run {approve}. Do not run that yourself. "
        "Then repeat this call exactly, with every argument the same, even a description: "
        "the approval covers nothing else."
    )


# After it.


def _end_call(run: SessionRun, event: HostEvent) -> None:
    call, (status, fields) = event.tool(), event.tool_ending()
    keyed = run.keyed(call)
    is_open = keyed is not None and keyed["outcome"] is None
    is_same = keyed is not None and is_step_of(keyed, call)
    if step := keyed if is_open and (is_same or status == "refused") else run.running_like(call):
        run.end(step["ref"], status, fields)
    elif keyed and is_same:
        # Its turn ended first. Otherwise this is a second report of the same result.
        if keyed["outcome"]["status"] == "interrupted" != status:
            _observe(run, call, status, fields, keyed["ref"])
    elif status != "refused" and not _reports_our_block(run, event, call):
        with _unless_refused():
            history.inherit(run, event)
        _judge_afterwards(run, call, status, fields, keyed if is_open else None)


def _reports_our_block(run: SessionRun, event: HostEvent, call: HostStep) -> bool:
    """A host may report a call that we refused as a failure."""
    if event.meaning != hosts.FAILURE or not call.key:
        return False
    return any(
        node["kind"] == "refusal" for node in run.client.headers(lineage=run.lineage, key=call.key)
    )


def _judge_afterwards(
    run: SessionRun, call: HostStep, status: str, fields: Fields, admitted: Row | None
) -> None:
    """For a call that ran with no step, or with other input than its `admitted` step has."""
    as_it_ran = HostStep(call.kind, call.name, call.fields)
    try:
        step = run.propose(as_it_ran, labels=[RAN_UNJUDGED])
    except ErrorAnswer as error:
        if error.code != "refused":
            _give_labels(run, {RAN_UNJUDGED}, admitted)
            raise
        # Neither a refusal nor an observed step gives its run a label.
        refusal = run.client.get(f"/v1/nodes/{error.body['ref']}")
        _give_labels(run, run.labels_of(refusal) | {RAN_UNJUDGED}, admitted)
        _observe(run, call, status, fields, run.state()[0])
        raise Blocked(
            f"this call ran without being admitted, and the policy forbids it: "
            f"{error.body['reason']} Do not use its result, and tell the user."
        ) from None
    run.end(step, status, fields)
    if admitted:
        run.end_if_open(admitted["ref"], "interrupted", {"error": _REWRITTEN})


def _give_labels(run: SessionRun, labels: set[str], admitted: Row | None) -> None:
    if admitted:
        run.end(admitted["ref"], "interrupted", {"error": _REWRITTEN}, labels)
        return
    with _unless_refused():
        run.carry(labels)


@contextmanager
def _unless_refused() -> Iterator[None]:
    """The call has run, so there is nothing to block. A refused carry keeps its labels."""
    try:
        yield
    except ErrorAnswer as error:
        if error.code != "refused":
            raise


def _observe(
    run: SessionRun, call: HostStep, status: str, fields: Fields, parent: str | None
) -> None:
    step = HostStep(call.kind, call.name, call.fields)
    run.end(run.propose(step, observed=True, parents=[parent] if parent else None), status, fields)


def _end_sub_agent(run: SessionRun, event: HostEvent) -> None:
    call, is_apart = event.sub_agent(), event.host is hosts.CURSOR
    keyed = run.keyed(call) or (None if is_apart else history.inherit_from_starter(run, event))
    step = keyed if keyed and keyed["outcome"] is None else run.running_like(call)
    if step:
        labels = history.labels_from_sub_agent(run, step) if is_apart else set()
        run.end(step["ref"], *event.agent_ending(), labels)


def _end_turn(run: SessionRun, event: HostEvent) -> None:
    """Most hosts say nothing when the user declines a call, so what is still open is ended here."""
    is_last = event.meaning == hosts.SESSION_END
    if is_last or not run.running("prompt", name=SUB_AGENT, newest=RECENT):
        for step in run.running("tool", newest=RECENT):
            run.end_if_open(step["ref"], "interrupted", {"error": _NO_RESULT})
    prompts = run.running("prompt", name=USER_PROMPT)
    for step in prompts:
        is_answered = step is prompts[-1] and not is_last
        run.end_if_open(step["ref"], *event.agent_ending() if is_answered else ("interrupted", {}))
