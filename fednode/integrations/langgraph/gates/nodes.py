"""The gate around each node, and the writer after it that leaves the node's note."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.constants import START
from langgraph.errors import GraphBubbleUp, ParentCommand

from fednode.graph import kinds
from fednode.graph.node import Node, Refused
from fednode.integrations.langgraph.gates import stores
from fednode.integrations.langgraph.gates.state_edits import parents_of_edit, record_edit
from fednode.integrations.langgraph.internals import SENDS, Task, unsupported
from fednode.integrations.langgraph.pauses.approvals import WAITING_FIELD, Answers, interrupt_for
from fednode.integrations.langgraph.pauses.held_answers import (
    decline_for_routers,
    restore,
    wait_for,
)
from fednode.integrations.langgraph.recording.notes import (
    CHANNEL,
    GraphNotes,
    Sources,
    TaskNote,
    with_labelled_state,
)
from fednode.integrations.langgraph.recording.open_steps import (
    RUNNING,
    CallSite,
    OpenStep,
    status_of,
    waited_for,
)
from fednode.integrations.langgraph.recording.receivers import receiver_for, with_receiver
from fednode.integrations.langgraph.recording.scope import (
    SCOPE,
    GraphScope,
    Settings,
    outermost_scope,
)
from fednode.integrations.langgraph.recording.values import (
    commanded_fields,
    result_fields,
    state_fields,
    written_fields,
)
from fednode.sdk.concurrency import admitting, in_thread
from fednode.sdk.run import keys
from fednode.sdk.run.resume import ALWAYS


@dataclass(frozen=True)
class NodePlace:
    """A node's place in its graph."""

    name: str
    settings: Settings
    triggers: Sequence[str]
    # If its `input_schema` keeps a part of the state from it: the keys that it can read.
    narrowed_to: Collection[str] | None
    all_keys: Collection[str]
    all_triggers: Collection[str]


class _Ran(NamedTuple):
    """What the gate leaves for the writer, or on an error for the node that handles it."""

    sources: Sources
    follows: list[str]
    fired: list[str]
    # Where the turn that this begins is recorded.
    lineage: str = ""
    has_past: bool = False


class NodeGate(Runnable[Any, Any]):
    def __init__(self, place: NodePlace, bound: Runnable[Any, Any]) -> None:
        self.place = place
        self._bound = bound

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        visit = _Visit(self.place, config)
        work = visit.admit(input, self._bound)
        try:
            with work.running():
                result = self._bound.invoke(input, config, **kwargs)
        except Exception as error:
            visit.stop(work, error)
            raise
        visit.finish(work, result)
        return result

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        visit = _Visit(self.place, config)
        work = await admitting(partial(visit.admit, input, self._bound))
        try:
            with work.running():
                result = await self._bound.ainvoke(input, config, **kwargs)
        except Exception as error:
            await in_thread(partial(visit.stop, work, error), shielded=True)
            raise
        await in_thread(partial(visit.finish, work, result), shielded=True)
        return result


class _Visit:
    """One attempt at one task."""

    def __init__(self, place: NodePlace, config: RunnableConfig | None) -> None:
        if config is None or SCOPE not in config.get("configurable", {}):
            raise unsupported("a node was run outside the graph's `stream`")
        self._place, self._config = place, config
        self._task = task = Task(config)
        values = task.read([CHANNEL, *place.triggers])
        notes: GraphNotes = values.pop(CHANNEL)
        scope: GraphScope = task.configurable[SCOPE].in_turn(notes["lineage"])
        self._answers = Answers(task, scope.settings.client)
        if (around := RUNNING.get()) is not None:
            self._answers.hold(around.answers.held)
        if "before" not in notes:
            scope = replace(scope, first_release=scope.first_release or self._answers)
        self._scope, self._keys = scope, scope.settings.state_keys
        parents, self._fired = _parents_of(task, notes, list(values))
        # A turn's input may hold anything that the run has seen, and no key says so.
        before = notes.get("before", [])
        takes_input = before is not None and parents.keys() <= {*before}
        self._narrow = place.narrowed_to is not None and not (takes_input or task.handles)
        parents = (parents | notes["edits"]) or scope.entry
        if self._narrow:
            parents = with_labelled_state(notes, parents, place.narrowed_to or ())
        self._parents = parents
        if task.store is not None:
            stores.watch(task.store)

    def admit(self, state: Any, code: Runnable[Any, Any]) -> OpenStep:
        scope, name = self._scope, self._place.name
        fields = state_fields(state, self._keys, "input")
        fields = with_receiver(fields, receiver_for(code, self._config))
        attempts = scope.attempts(
            kinds.TOOL,
            name,
            fields,
            self._parents,
            self._task.id,
            narrow=self._narrow,
            framework=True,
        )
        try:
            if step := attempts.first():
                return self._begin(step)
            # Only LangGraph keeps a node's writes, so a node that it starts again must run.
            earlier = attempts.recorded(lambda _: ALWAYS)
            self._answers.take(waited_for(self._scope.settings.client, earlier.attempts[-1]))
            if status_of(earlier.attempts[-1]) == "ok":
                decline_for_routers(self._answers)
            restore(scope, self._answers)
            same = [one for one in earlier.admitted if attempts.has_same_input(one)]
            return self._begin(attempts.next(earlier), same)
        except Refused as refused:
            if self._answers.waits(refused):
                raise wait_for(scope, self._answers, [refused]) from None
            self._leave_on(refused, refused.refusal)
            raise

    def _begin(self, step: Node, earlier: Sequence[Node] = ()) -> OpenStep:
        work = OpenStep(self._scope, step, self._task.id, self._answers, earlier)
        if self._narrow:
            work.keep_apart()
        self._scope.unfinished[work.task_id] = (step, work.ends)
        return work

    def finish(self, work: OpenStep, result: Any) -> None:
        self._scope.unfinished.pop(work.task_id, None)
        if work.failure is not None:
            self.stop(work, work.failure)
            raise work.failure
        if work.waiting:
            self._wait(work, work.waiting)
        fields = commanded_fields(result, self._keys)
        outcome = work.end("ok", result_fields(result, self._keys) if fields is None else fields)
        self._task.writes.append((CHANNEL, self._ran(outcome)))

    def stop(self, work: OpenStep, error: Exception) -> None:
        self._scope.unfinished.pop(work.task_id, None)
        if isinstance(error, ParentCommand):
            self.finish(work, error.args[0])
        elif isinstance(error, GraphBubbleUp):
            work.pause(error)
        elif isinstance(error, Refused) and self._answers.waits(error):
            self._wait(work, list(dict.fromkeys([*work.waiting, error])))
        else:
            self._leave_on(error, work.fail(error) or work.step)

    def _wait(self, work: OpenStep, waiting: list[Refused]) -> None:
        work.end("interrupted", {WAITING_FIELD: [one.refusal.ref for one in waiting]})
        raise wait_for(self._scope, self._answers, waiting) from None

    def _ran(self, end: Node) -> _Ran:
        return _Ran({end.ref: list(end.header.envelope.labels)}, list(self._parents), self._fired)

    def _leave_on(self, error: Exception, end: Node) -> None:
        vars(error)[CHANNEL] = self._ran(end)


def _parents_of(task: Task, notes: GraphNotes, fired: list[str]) -> tuple[Sources, list[str]]:
    """The tasks that started this one, and the triggers by which they did."""
    if task.handles is not None:
        return _failed(task.configurable[SCOPE], *task.handles, notes)
    if (index := task.send_index) is not None:
        # A thread that began ungoverned has no note of its pending tasks.
        return (notes["sends"][index] if index < len(notes["sends"]) else {}), []
    if START in fired:
        # An entrypoint takes the input itself, with no node before it to leave a note.
        return notes["ends"] | task.configurable[SCOPE].entry, fired
    writers = (notes["triggers"].get(trigger, {}) for trigger in fired)
    return {ref: labels for sources in writers for ref, labels in sources.items()}, fired


def _failed(
    scope: GraphScope, node: str, error: BaseException, notes: GraphNotes
) -> tuple[Sources, list[str]]:
    if ran := vars(error).get(CHANNEL):
        return ran.sources, ran.fired
    # A timeout raises an error of LangGraph's own.
    cancelled: Sources = {}
    for step, ends in list(scope.unfinished.values()):
        if step.name == node:
            cancelled |= {step.ref: step.envelope.labels, **ends.now()}
    # In a new process the error is a copy, and any end may have led to it.
    return cancelled or notes["ends"], []


class NoteWriter(Runnable[Any, Any]):
    """LangGraph runs a node's writers after the node, and for `update_state` instead of it."""

    def __init__(self, place: NodePlace) -> None:
        self._place = place

    def invoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> Any:
        task = Task(config or {})
        self._write(task, self._ran(task) or self._edited(task))
        return input

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> Any:
        task = Task(config or {})
        self._write(task, self._ran(task) or await in_thread(partial(self._edited, task)))
        return input

    @contextmanager
    def routing(self, config: RunnableConfig) -> Iterator[None]:
        """Around a router. Its calls follow the node, and the next tasks follow them."""
        task = Task(config)
        ran = self._ran(task)
        notes: GraphNotes = task.read([CHANNEL])[CHANNEL]
        if ran is None:
            scope = outermost_scope(self._place.settings, task.configurable)
            answers = Answers(task, scope.settings.client)
            site = CallSite(scope, parents_of_edit(scope, notes), keys.random_stem(), answers)
        else:
            scope = task.configurable[SCOPE].in_turn(ran.lineage or notes["lineage"])
            answers = Answers(task, scope.settings.client)
            site = CallSite(scope, ran.sources, keys.random_stem(), answers)
            # When the task starts again, a call finds the approval that it lacked.
            site.call_stem = task.id
        site.has_ended = True
        try:
            with site.running():
                yield
            if hidden := site.failure or next(iter(site.waiting), None):
                raise hidden
        except Exception as error:
            if site.waiting and task.node == START:
                # LangGraph shows no interrupt of this task. With no writes, a resume repeats it.
                task.writes.clear()
            elif ran is not None:
                site.answers.take(one.refusal.ref for one in site.waiting)
                if waiting := [one for one in site.waiting if site.answers.waits(one)]:
                    raise interrupt_for(waiting) from None
                # LangGraph keeps what the node wrote, so the note of it is due too.
                if not isinstance(error, GraphBubbleUp):
                    self._write(task, ran)
            raise
        if ran is not None:
            task.writes.append((CHANNEL, ran._replace(sources=site.ends.now() or ran.sources)))

    def _ran(self, task: Task) -> _Ran | None:
        for at, (channel, value) in enumerate(task.writes):
            if channel == CHANNEL and isinstance(value, _Ran):
                del task.writes[at]
                return value
        if self._place.name != START or task.node != START:
            return None
        notes: GraphNotes = task.read([CHANNEL])[CHANNEL]
        scope: GraphScope = task.configurable[SCOPE]
        return _Ran(notes["ends"] | scope.entry, [], [], scope.lineage, scope.has_past)

    def _edited(self, task: Task) -> _Ran:
        place = self._place
        scope = outermost_scope(place.settings, task.configurable)
        notes: GraphNotes = task.read([CHANNEL])[CHANNEL]
        parents = parents_of_edit(scope, notes)
        writes = [write for write in task.writes if write[0] in place.all_keys]
        fields = written_fields(writes, place.settings.state_keys)
        return _Ran(record_edit(scope, fields, parents, place.name), list(parents), [])

    def _write(self, task: Task, ran: _Ran) -> None:
        place, written = self._place, [channel for channel, _ in task.writes]
        note = TaskNote(
            sources=ran.sources,
            follows=ran.follows,
            fired=ran.fired,
            triggers=[channel for channel in written if channel in place.all_triggers],
            state=[channel for channel in written if channel in place.all_keys],
            sends=written.count(SENDS),
            is_step=True,
            lineage=ran.lineage,
        )
        if ran.lineage:
            note["has_past"] = ran.has_past
        task.writes.append((CHANNEL, note))
