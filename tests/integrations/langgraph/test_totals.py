"""A model is told what is left of a total, and the run's readers are not."""

import pytest

pytest.importorskip("langgraph")

import fednode
from fednode.peer.directory import init_directory
from tests.support.graphs import (  # noqa: F401
    GO,
    THREAD,
    agent,
    answers,
    governed,
    sent,
    start,
    wire,
)
from tests.support.peers import BANK
from tests.support.sites import lineage  # noqa: F401
from tests.support.totals import cap

# ruff: noqa: F811


@pytest.fixture
def bank(tmp_path):
    with fednode.open(init_directory(tmp_path / "bank", BANK).path) as peer:
        peer.set_policy(cap().replace('"pay"', '"wire"'))
        peer.set_total("paid", "873.25")
        yield peer


def test_the_figures_reach_the_model_and_no_field(bank, lineage, governed, start, wire, sent):
    graph = agent([wire], ("wire", {"amount": 200}))
    graph.add_node("echo", lambda state: {"messages": [("ai", state["messages"][-1].content)]})
    ((_, told),) = answers(start(governed(graph.add_edge("tools", "echo")), GO, THREAD))
    assert "counted 873.25, 126.75 left" in told
    assert sent == []
    stored = b"".join(one.value for node in bank.query(lineage) for one in node.encoded_fields)
    assert b"[fednode: not shown]" in stored
    assert b"873.25" not in stored
    assert b"126.75" not in stored
