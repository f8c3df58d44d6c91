"""The usual governed chat in each framework, with default options and a fake model."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Callable, Iterator
from copy import copy
from itertools import count, islice, pairwise, repeat
from pathlib import Path
from typing import Any

import fednode
from benchmarks import workload
from benchmarks.bench import Bench, bytes_under
from benchmarks.counted_link import Traffic, counted
from benchmarks.peers.install import from_this_environment
from benchmarks.workload import BANK, check
from fednode.daemon.local import LocalFederation

TURN_BYTES = 1000

# Each item is one turn, a question and its answer, in the next of the runs with those lineages.
Chat = Callable[[fednode.Peer, Iterator[str]], Iterator[None]]


def disk_bytes(bench: Bench, chat: Chat, turns: int, *, new_runs: bool) -> int:
    """Of the peer's whole directory."""
    lineage = workload.new_lineage()
    with bench.scratch() as folder:
        directory = LocalFederation(folder, [BANK])[BANK]
        with fednode.open(directory) as peer:
            for _ in islice(chat(peer, lineages(lineage, new_runs)), turns):
                pass
            prompts = (one.fields for one in peer.query(lineage, kind="prompt"))
            recorded = [len(one.get("messages") or one["input"]) for one in prompts]
            check("messages in each prompt", recorded, list(range(1, 2 * turns, 2)))
        return bytes_under(directory)


def traffic_by_turn(directory: Path, chat: Chat, turns: int, *, new_runs: bool) -> list[Traffic]:
    """Through `connect` to that served peer."""
    with counted(directory) as (peer, traffic):
        turns_taken = chat(peer, lineages(workload.new_lineage(), new_runs))
        sums = [Traffic(), *(copy(traffic) for _ in islice(turns_taken, turns))]
    return [Traffic(b.sent - a.sent, b.received - a.received) for a, b in pairwise(sums)]


def lineages(under: str, new_runs: bool) -> Iterator[str]:
    return (f"{under}/{turn}" for turn in count()) if new_runs else repeat(f"{under}/chat")


def plain_steps(peer: fednode.Peer, lineages: Iterator[str]) -> Iterator[None]:
    messages = []
    for run in _runs(peer, lineages):
        messages.append({"role": "user", "content": _message()})
        with run.step("prompt", "assistant", {"messages": messages}) as step:
            step.output(result=(answer := _message()))
        messages.append({"role": "assistant", "content": answer})
        yield


def langgraph(peer: fednode.Peer, lineages: Iterator[str]) -> Iterator[None]:
    models = from_this_environment("langchain_core.language_models.fake_chat_models")
    agent = from_this_environment("langchain.agents").create_agent(
        models.GenericFakeChatModel(messages=iter(_message, None)),
        checkpointer=from_this_environment("langgraph.checkpoint.memory").InMemorySaver(),
    )
    from fednode.integrations.langgraph import govern

    chat, last, history = None, None, []
    for lineage in lineages:
        # A thread is a run, so a new run is a new thread that is given the history.
        under, _, thread = lineage.rpartition("/")
        chat = chat or govern(agent, peer, lineage=under)
        given = [*(history if lineage != last else ()), ("user", _message())]
        with from_this_environment("langsmith").tracing_context(enabled=False):
            state = chat.invoke({"messages": given}, {"configurable": {"thread_id": thread}})
        last, history = lineage, state["messages"]
        yield


def openai_session(peer: fednode.Peer, lineages: Iterator[str]) -> Iterator[None]:
    session = from_this_environment("agents").SQLiteSession("chat")
    try:
        for run in _runs(peer, lineages):
            _openai_turn(run, _message(), session)
            yield
    finally:
        session.close()


def openai_input_list(peer: fednode.Peer, lineages: Iterator[str]) -> Iterator[None]:
    history: list[Any] = []
    for run in _runs(peer, lineages):
        result = _openai_turn(run, [*history, {"role": "user", "content": _message()}], None)
        history = result.to_input_list()
        yield


def pydantic_ai(peer: fednode.Peer, lineages: Iterator[str]) -> Iterator[None]:
    library = from_this_environment("pydantic_ai")
    from fednode.integrations.pydantic_ai import govern

    async def answer(*_: object) -> Any:
        return library.ModelResponse([library.TextPart(_message())])

    model = from_this_environment("pydantic_ai.models.function").FunctionModel(answer)
    agent, history = library.Agent(model, name="assistant"), None
    for run in _runs(peer, lineages):
        result = asyncio.run(govern(agent, run).run(_message(), message_history=history))
        history = result.all_messages()
        yield


CHATS: dict[str, Chat] = {
    "run.step": plain_steps,
    "LangGraph": langgraph,
    "OpenAI Agents with a session": openai_session,
    "OpenAI Agents with to_input_list": openai_input_list,
    "Pydantic AI": pydantic_ai,
}


def _openai_turn(run: fednode.Run, given: Any, session: Any) -> Any:
    agents = from_this_environment("agents")
    from fednode.integrations.openai_agents import govern

    async def get_response(*_: object, **__: object) -> Any:
        text = {"type": "output_text", "text": _message(), "annotations": []}
        message = from_this_environment("openai.types.responses").ResponseOutputMessage(
            id=f"msg_{secrets.token_hex(24)}",
            type="message",
            role="assistant",
            status="completed",
            content=[text],
        )
        return agents.ModelResponse([message], agents.Usage(), None)

    model = type("Fake", (agents.Model,), {"get_response": get_response, "stream_response": None})
    agent = govern(agents.Agent(name="assistant", model=model()), run)
    untraced = agents.RunConfig(tracing_disabled=True)
    return asyncio.run(agents.Runner.run(agent, given, session=session, run_config=untraced))


def _runs(peer: fednode.Peer, lineages: Iterator[str]) -> Iterator[fednode.Run]:
    run = None
    for lineage in lineages:
        run = run if run and run.lineage == lineage else peer.run(lineage)
        yield run


def _message() -> str:
    return secrets.token_hex(TURN_BYTES // 4)
