"""Makes a governed copy of an agent, and gives the gates to each run of it or inside it.

No capability reaches an agent that a tool runs, an output function's own call, or another
capability's answer to a deferred call. For those, the framework's functions are wrapped once.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import cache, partial, wraps
from types import SimpleNamespace
from typing import Any, TypeVar

from pydantic_ai import Agent, UserError
from pydantic_ai.models import Model
from pydantic_ai.tool_manager import ToolManager

from fednode.errors import InvalidInput, Ungovernable
from fednode.graph.proposal import texts_of
from fednode.integrations.common.background import note_caller
from fednode.integrations.common.queues import check_job, follow_queues, is_idle_worker
from fednode.integrations.common.threads import carrying, follow_threads
from fednode.integrations.common.ungoverned import OUTSIDE
from fednode.integrations.pydantic_ai import calls, internals, model_gate
from fednode.integrations.pydantic_ai.capabilities import AroundAll, InsideAll, record_results
from fednode.integrations.pydantic_ai.conversation import AgentConversation
from fednode.integrations.pydantic_ai.internals import Caller
from fednode.integrations.pydantic_ai.model_classes import gate_models
from fednode.integrations.pydantic_ai.tool_gates import DISPATCH, gate_functions
from fednode.integrations.pydantic_ai.visit import VISIT, AgentTerms, AgentVisit
from fednode.sdk.run import ambient
from fednode.sdk.run.ambient import having
from fednode.sdk.run.run import Run

A = TypeVar("A", bound=Agent[Any, Any])

_TERMS = "_fednode_terms"
# The governed runs that are under way, in any thread.
_OPEN: list[AgentVisit] = []


def govern(
    agent: A,
    run: Run | None = None,
    *,
    labels: Mapping[str, Iterable[str]] | None = None,
    ungated: Iterable[str] = (),
    dynamic: Iterable[str] = (),
) -> A:
    """Returns a governed copy of an agent.

    With no `run`, each use takes the enclosing one. `labels` go on the steps of those names, and
    `dynamic` lists those among them that the agent's first request does not have. `ungated` names
    tools that may run with no gate.
    """
    if not isinstance(agent, Agent):
        raise InvalidInput(
            f"expected a pydantic_ai.Agent, not {agent!r:.60}",
            remedy="If it wraps one, govern that first.",
        )
    if hasattr(agent, _TERMS):
        raise InvalidInput(f"{agent.name or 'the agent'!r} is already governed")
    if run is not None and not isinstance(run, Run):
        raise InvalidInput(f"expected a run, not {run!r:.60}", remedy="Pass `peer.run(...)`.")
    if labels is not None and not isinstance(labels, Mapping):
        raise InvalidInput('labels are given by name, as in {"read_customer": ["pii"]}')
    by_name = {name: frozenset(texts_of("labels", given)) for name, given in (labels or {}).items()}
    expected = frozenset(by_name) - set(texts_of("dynamic", dynamic))
    _install()
    governed = copy.copy(agent)
    setattr(
        governed,
        _TERMS,
        AgentTerms(run, by_name, frozenset(texts_of("ungated", ungated)), expected),
    )
    return governed


def _terms_of(agent: Agent[Any, Any]) -> AgentTerms | None:
    """None if it may run with no gate."""
    own: AgentTerms | None = getattr(agent, _TERMS, None)
    name, outer = repr(agent.name or "an agent"), VISIT.get()
    if outer is not None or own is None:
        check_job(name)
    if outer is not None:
        return outer.terms.around(own)
    if own is not None:
        note_caller()
    else:
        _check_serves_none(name)
    return own


def _gate_for(model: Model) -> model_gate.RequestGate | None:
    """For a request that has come to a model's own class."""
    visit, name = VISIT.get(), f"the model {type(model).__name__}"
    if visit is None or not model_gate.is_sending(visit):
        check_job(name)
    if visit is None:
        _check_serves_none(name)
        return None

    def run() -> Run:
        is_inside = calls.ADMITTED.get() is not None or model_gate.is_sending(visit)
        return ambient.current_run(name) if is_inside else visit.conversation.run

    return model_gate.RequestGate(model, visit, beside=run)


def _check_serves_none(name: str) -> None:
    if (_OPEN or is_idle_worker()) and not OUTSIDE.get():
        # Such as a worker that reads a queue, which any tool may have filled.
        raise Ungovernable(
            f"{name} was run in a thread or task that may be working for a governed agent",
            remedy="If it works for none, put `@ungoverned()` on its handler or "
            "`with ungoverned():` around the call, after "
            "`from fednode.integrations.pydantic_ai import ungoverned`. If it works for a tool, "
            "have the tool submit it to a ThreadPoolExecutor, "
            "or hand over `fednode.carry(function)`.",
        )


def _run_for(agent: Agent[Any, Any], terms: AgentTerms) -> Run:
    if calls.ADMITTED.get() is None:
        if terms.run is not None:
            return terms.run
        # A hook runs it, or the block around another agent's stream.
        outer, has_its_own = VISIT.get(), hasattr(agent, _TERMS) and ambient.enclosing()
        if outer is not None and not has_its_own:
            return outer.conversation.run
    return ambient.current_run("a governed agent")


@asynccontextmanager
async def _governed_run(
    begin: Callable[..., Any], agent: Agent[Any, Any], terms: AgentTerms, options: dict[str, Any]
) -> AsyncIterator[Any]:
    if options.pop("infer_name", True) and agent.name is None:
        internals.infer_name(agent, inspect.currentframe())
    stem = call.next_stem(agent.name or "agent") if (call := calls.ADMITTED.get()) else None
    conversation = AgentConversation(_run_for(agent, terms), stem)
    visit = AgentVisit(agent, terms, conversation, options.get("output_type"))
    given = list(options.get("capabilities") or ())
    # Before the engine refuses the gates, in words that do not say why.
    visit.check_not_durable([agent.root_capability, *given])
    options["capabilities"] = [AroundAll(visit), *given, InsideAll(visit)]
    _OPEN.append(visit)
    try:
        with having(VISIT, visit), having(DISPATCH, None):
            async with begin(infer_name=False, **options) as agent_run:
                if not visit.has_gates:
                    raise Ungovernable(
                        f"the capabilities of {visit.name!r} have left out the gates"
                    )
                visit.learn_output(agent_run)
                yield agent_run
    except UserError as error:
        if not visit.waiting or "`DeferredToolRequests`" not in str(error):
            raise
        refused = next(iter(visit.waiting.values()))
        refused.add_note(
            "To pause instead, add `DeferredToolRequests` to the agent's output types."
        )
        raise refused from None
    finally:
        _OPEN.remove(visit)
    visit.conversation.check()


def _gating_output_functions(execute: Caller) -> Caller:
    async def gated(schema: Any, **options: Any) -> Any:
        if (visit := VISIT.get()) is None:
            return await execute(schema, **options)

        async def call(arguments: dict[str, Any], context: Any) -> Any:
            fields = calls.function_fields(schema, arguments, context)
            body = partial(schema.call, arguments, context)
            return await calls.as_output(visit, context, schema.name, fields, body)

        return await execute(SimpleNamespace(call=call), **options)

    return gated


def _gating_choice_actions(execute: Caller) -> Caller:
    async def gated(action: Any) -> Any:
        if (visit := VISIT.get()) is None:
            return await execute(action)
        if (context := visit.output_context) is None:
            raise Ungovernable("the action of a choice was called outside the run's output")
        named = action.func if isinstance(action, partial) else action
        name = getattr(named, "__name__", type(named).__name__)
        fields = calls.bound_to(action, {})
        return await calls.as_output(visit, context, name, fields, partial(execute, action))

    return gated


def _gating_compaction(model: Model) -> Model:
    return model_gate.gated(model, visit, is_aside=True) if (visit := VISIT.get()) else model


def _carried(function: Callable[..., Any]) -> Callable[..., Any]:
    return carrying(function, VISIT, calls.ADMITTED, DISPATCH) if VISIT.get() else function


@cache
def _install() -> None:
    internals.check_version()
    iterate: Any = Agent.iter
    resolve = ToolManager.resolve_deferred_tool_calls

    @wraps(iterate)
    def governed_iter(agent: Agent[Any, Any], *args: Any, **options: Any) -> Any:
        if (terms := _terms_of(agent)) is None:
            return iterate(agent, *args, **options)
        return _governed_run(partial(iterate, agent, *args), agent, terms, options)

    @wraps(resolve)
    async def recorded_resolve(manager: Any, requests: Any, **options: Any) -> Any:
        results = await resolve(manager, requests, **options)
        if results is not None and (visit := VISIT.get()) is not None:
            asked = [*requests.approvals, *requests.calls]
            await record_results(visit, asked, results.to_tool_call_results())
        return results

    def refusing(original: Any) -> Any:
        @wraps(original)
        def refused(agent: Agent[Any, Any], *args: Any, **options: Any) -> Any:
            if _terms_of(agent) is not None:
                raise Ungovernable("a realtime session has no gate")
            return original(agent, *args, **options)

        return refused

    internals.wrap_realtime(refusing)
    internals.wrap_output_callers(_gating_output_functions, _gating_choice_actions)
    internals.wrap_compacting_models(_gating_compaction)
    gate_functions()
    gate_models(_gate_for)
    follow_threads(_carried)
    follow_queues()
    Agent.iter = governed_iter  # type: ignore[method-assign, assignment]
    ToolManager.resolve_deferred_tool_calls = recorded_resolve  # type: ignore[method-assign, assignment]
