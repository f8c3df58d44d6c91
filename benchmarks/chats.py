"""The disk that a governed LangGraph chat takes, with default options."""

from __future__ import annotations

import secrets
from collections.abc import Iterator

import fednode
from benchmarks import workload
from benchmarks.bench import Bench, bytes_under
from benchmarks.peers.install import from_this_environment
from benchmarks.workload import BANK, check
from fednode.daemon.local import LocalFederation

TURN_BYTES = 1000


def disk_bytes(bench: Bench, turns: int) -> int:
    """Of the peer's whole directory. Each turn is a question and its answer."""
    models = from_this_environment("langchain_core.language_models.fake_chat_models")
    agent = from_this_environment("langchain.agents").create_agent(
        models.GenericFakeChatModel(messages=_messages()),
        checkpointer=from_this_environment("langgraph.checkpoint.memory").InMemorySaver(),
    )
    from fednode.integrations.langgraph import govern

    lineage, thread = workload.new_lineage(), {"configurable": {"thread_id": "chat"}}
    untraced = from_this_environment("langsmith").tracing_context(enabled=False)
    with bench.scratch() as folder, untraced:
        directory = LocalFederation(folder, [BANK])[BANK]
        with fednode.open(directory) as peer:
            chat = govern(agent, peer, lineage=lineage)
            for _ in range(turns):
                chat.invoke({"messages": [("user", next(_messages()))]}, thread)
            recorded = [len(one.fields["messages"]) for one in peer.query(lineage, kind="prompt")]
            check("messages in each prompt", recorded, list(range(1, 2 * turns, 2)))
        return bytes_under(directory)


def _messages() -> Iterator[str]:
    while True:
        yield secrets.token_hex(TURN_BYTES // 4)
