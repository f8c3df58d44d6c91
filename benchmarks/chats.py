"""The usual governed chat in each framework, with default options and a fake model."""

from __future__ import annotations

import asyncio
import json
import secrets
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from copy import copy
from itertools import chain, count, islice, pairwise, repeat
from pathlib import Path
from typing import Any

from pydantic import SecretStr

import fednode
from benchmarks import workload
from benchmarks.bench import Bench, bytes_under
from benchmarks.counted_link import Traffic, counted
from benchmarks.peers.install import from_this_environment
from benchmarks.workload import BANK, check
from fednode.daemon.local import LocalFederation

TURN_BYTES = 1000
PASSWORD = "correct horse battery staple"

# A tool's name, and its arguments.
Call = tuple[str, dict[str, str]]
# Each item is one turn, a question and its answer, in the next of the runs with those lineages.
# Its model gives the next of those replies. With no peer, the framework runs by itself.
Chat = Callable[[fednode.Peer | None, Iterator[str], Iterator[str | Call]], Iterator[None]]


def talk() -> Iterator[str | Call]:
    return iter(_message, None)


def tool_use() -> Iterator[str | Call]:
    """A tool's call before each answer. The first has a secret, which the history then keeps."""
    yield sign_in.__name__, {"password": PASSWORD}
    while True:
        yield _message()
        yield look_up.__name__, {"query": secrets.token_hex(16)}


STYLES = {"talk": talk, "tools": tool_use}


def sign_in(password: SecretStr) -> str:
    """Signs in."""
    return "Signed in."


def look_up(query: str) -> str:
    """Looks something up."""
    return f"Nothing is known of {query}."


def disk_bytes(bench: Bench, chat: Chat, turns: int, *, new_runs: bool) -> int:
    """Of the peer's whole directory."""
    lineage = workload.new_lineage()
    with bench.scratch() as folder:
        directory = LocalFederation(folder, [BANK])[BANK]
        with fednode.open(directory) as peer:
            for _ in islice(chat(peer, lineages(lineage, new_runs), talk()), turns):
                pass
            prompts = (one.fields for one in peer.query(lineage, kind="prompt"))
            recorded = [len(one.get("messages") or one["input"]) for one in prompts]
            check("messages in each prompt", recorded, list(range(1, 2 * turns, 2)))
        return bytes_under(directory)


def traffic_by_turn(directory: Path, chat: Chat, turns: int, *, new_runs: bool) -> list[Traffic]:
    """Through `connect` to that served peer."""
    with counted(directory) as (peer, traffic):
        turns_taken = chat(peer, lineages(workload.new_lineage(), new_runs), talk())
        sums = [Traffic(), *(copy(traffic) for _ in islice(turns_taken, turns))]
    return [Traffic(b.sent - a.sent, b.received - a.received) for a, b in pairwise(sums)]


def lineages(under: str, new_runs: bool) -> Iterator[str]:
    return (f"{under}/{turn}" for turn in count()) if new_runs else repeat(f"{under}/chat")


def plain_steps(
    peer: fednode.Peer | None, lineages: Iterator[str], replies: Iterator[str | Call]
) -> Iterator[None]:
    messages: list[dict[str, Any]] = []
    for run in _runs(peer, lineages):
        messages.append({"role": "user", "content": _message()})
        for reply in replies:
            if run is not None:
                with run.step("prompt", "assistant", {"messages": messages}) as step:
                    step.output(result=reply if isinstance(reply, str) else reply[0])
            if isinstance(reply, str):
                messages.append({"role": "assistant", "content": reply})
                break
            name, given = reply
            typed = {key: SecretStr(one) if one == PASSWORD else one for key, one in given.items()}
            with nullcontext() if run is None else run.step("tool", name, typed):
                result = globals()[name](**typed)
            messages.append({"role": "assistant", "tool_calls": [{"name": name, "input": given}]})
            messages.append({"role": "tool", "content": result})
        yield


def langgraph(
    peer: fednode.Peer | None, lineages: Iterator[str], replies: Iterator[str | Call]
) -> Iterator[None]:
    models = from_this_environment("langchain_core.language_models.fake_chat_models")
    message = from_this_environment("langchain_core.messages").AIMessage
    tools, replies = _tools_for(replies)
    answers = (
        one
        if isinstance(one, str)
        else message("", tool_calls=[{"name": one[0], "args": one[1], "id": _call_id()}])
        for one in replies
    )
    model = type("Fake", (models.GenericFakeChatModel,), {"bind_tools": lambda it, *_, **__: it})
    agent = from_this_environment("langchain.agents").create_agent(
        model(messages=answers),
        tools,
        checkpointer=from_this_environment("langgraph.checkpoint.memory").InMemorySaver(),
    )
    from fednode.integrations.langgraph import govern

    chat, last, history = None, None, []
    for lineage in lineages:
        # A thread is a run, so a new run is a new thread that is given the history.
        under, _, thread = lineage.rpartition("/")
        chat = chat or (agent if peer is None else govern(agent, peer, lineage=under))
        given = [*(history if lineage != last else ()), ("user", _message())]
        with from_this_environment("langsmith").tracing_context(enabled=False):
            state = chat.invoke({"messages": given}, {"configurable": {"thread_id": thread}})
        last, history = lineage, state["messages"]
        yield


def openai_session(
    peer: fednode.Peer | None, lineages: Iterator[str], replies: Iterator[str | Call]
) -> Iterator[None]:
    session, agent = from_this_environment("agents").SQLiteSession("chat"), _openai_agent(replies)
    try:
        for run in _runs(peer, lineages):
            _openai_turn(agent, run, _message(), session)
            yield
    finally:
        session.close()


def openai_input_list(
    peer: fednode.Peer | None, lineages: Iterator[str], replies: Iterator[str | Call]
) -> Iterator[None]:
    history, agent = list[Any](), _openai_agent(replies)
    for run in _runs(peer, lineages):
        result = _openai_turn(agent, run, [*history, {"role": "user", "content": _message()}], None)
        history = result.to_input_list()
        yield


def pydantic_ai(
    peer: fednode.Peer | None, lineages: Iterator[str], replies: Iterator[str | Call]
) -> Iterator[None]:
    library = from_this_environment("pydantic_ai")
    tools, replies = _tools_for(replies)
    from fednode.integrations.pydantic_ai import govern

    async def answer(*_: object) -> Any:
        reply = next(replies)
        part = library.TextPart(reply) if isinstance(reply, str) else library.ToolCallPart(*reply)
        # Without a usage, the fake model would count the words of the whole history.
        return library.ModelResponse([part], usage=library.RequestUsage(input_tokens=1))

    model = from_this_environment("pydantic_ai.models.function").FunctionModel(answer)
    agent, history = library.Agent(model, name="assistant", tools=tools), None
    for run in _runs(peer, lineages):
        asked = agent if run is None else govern(agent, run)
        history = asyncio.run(asked.run(_message(), message_history=history)).all_messages()
        yield


CHATS: dict[str, Chat] = {
    "run.step": plain_steps,
    "LangGraph": langgraph,
    "OpenAI Agents with a session": openai_session,
    "OpenAI Agents with to_input_list": openai_input_list,
    "Pydantic AI": pydantic_ai,
}


def _openai_agent(replies: Iterator[str | Call]) -> Any:
    agents, types = map(from_this_environment, ("agents", "openai.types.responses"))
    tools, replies = _tools_for(replies)

    async def get_response(*_: object, **__: object) -> Any:
        if isinstance(reply := next(replies), str):
            item = types.ResponseOutputMessage(
                id=f"msg_{secrets.token_hex(24)}",
                type="message",
                role="assistant",
                status="completed",
                content=[{"type": "output_text", "text": reply, "annotations": []}],
            )
        else:
            name, given = reply
            item = types.ResponseFunctionToolCall(
                type="function_call", call_id=_call_id(), name=name, arguments=json.dumps(given)
            )
        return agents.ModelResponse([item], agents.Usage(), None)

    model = type("Fake", (agents.Model,), {"get_response": get_response, "stream_response": None})
    return agents.Agent(name="assistant", model=model(), tools=[*map(agents.function_tool, tools)])


def _openai_turn(agent: Any, run: fednode.Run | None, given: Any, session: Any) -> Any:
    agents = from_this_environment("agents")
    from fednode.integrations.openai_agents import govern

    asked = agent if run is None else govern(agent, run)
    untraced = agents.RunConfig(tracing_disabled=True)
    return asyncio.run(agents.Runner.run(asked, given, session=session, run_config=untraced))


def _tools_for(replies: Iterator[str | Call]) -> tuple[list[Any], Iterator[str | Call]]:
    """None for a chat that only talks, since a whole process remembers a tool with a secret."""
    first = next(replies)
    return [] if isinstance(first, str) else [sign_in, look_up], chain([first], replies)


def _runs(peer: fednode.Peer | None, lineages: Iterator[str]) -> Iterator[fednode.Run | None]:
    run = None
    for lineage in lineages:
        if peer is not None and not (run and run.lineage == lineage):
            run = peer.run(lineage)
        yield run


def _call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def _message() -> str:
    return secrets.token_hex(TURN_BYTES // 4)
