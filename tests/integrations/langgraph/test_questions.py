"""A step that needs an approval and also asks a person."""

import pytest

pytest.importorskip("langgraph")

from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.types import Command, interrupt

from fednode.integrations.langgraph import govern
from tests.support.graphs import GO, THREAD, agent, bank, build, sent, start  # noqa: F401
from tests.support.sites import lineage  # noqa: F401

# ruff: noqa: F811


def asking(where, ask):
    """A graph in which `wire` calls `ask`, and its input."""
    saver = InMemorySaver()

    def wire(amount: int) -> None:
        """Sends money."""
        task(ask)().result() if where == "inner task" else ask()

    if where == "tool":
        return agent([tool(wire)], ("wire", {"amount": 5000})).compile(saver), GO
    if where.endswith("task"):
        return entrypoint(saver)(lambda amount: task(wire)(amount).result()), 5000
    node = build("a", a=lambda _: ask()).compile() if where == "subgraph" else lambda _: ask()
    return build("wire", wire=node).compile(saver), {"amount": 5000}


@pytest.mark.parametrize("way", ["none", "true", "id"])
@pytest.mark.parametrize("where", ["node", "tool", "task", "subgraph", "inner task"])
def test_an_answer_outlasts_the_next_approval(bank, lineage, start, sent, where, way):
    graph, given = asking(where, lambda: sent.append([interrupt("1?"), interrupt("2?")]))
    graph = govern(graph, bank, lineage=lineage)
    for answer in (True, False, True, "yes", True):
        (asked,) = start(graph, given, THREAD)["__interrupt__"]
        assert isinstance(asked.value, dict) == (answer is True)
        given = Command(resume={asked.id: answer} if way == "id" else answer)
        if answer is True:
            bank.approve(asked.value["refusal"], actor="treasurer")
            given = None if way == "none" else given
    start(graph, given, THREAD)
    assert sent == [[False, "yes"]]
