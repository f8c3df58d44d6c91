"""The seconds that fednode, or a syncing checkpointer, adds to a step of one LangGraph loop."""

from __future__ import annotations

from typing import Any, TypedDict

import fednode
from benchmarks import workload
from benchmarks.bench import Bench, make_store
from benchmarks.peers.install import from_this_environment
from benchmarks.workload import RUN_NODES, check, timed

_RUNS = 20


class State(TypedDict):
    prompt: str
    answer: str
    account: str
    done: int


def governed(bench: Bench) -> float:
    builder, lineage = _loop(), workload.new_lineage()
    from fednode.integrations.langgraph import govern

    with bench.scratch() as folder, fednode.open(make_store(folder).directory) as peer:
        graph = govern(builder.compile(), peer, lineage=lineage, actor="agent")
        added, threads = _added_to_a_step(bench, graph)
        for kind in ("tool", "outcome"):
            stored = sum(1 for _ in peer.query(lineage, kind=kind))
            check(f"{kind} nodes", stored, len(threads) * RUN_NODES)
    return added


def checkpointed(bench: Bench) -> float:
    saving = from_this_environment("langgraph.checkpoint.sqlite").SqliteSaver.from_conn_string
    with bench.scratch() as folder, saving(str(folder / "checkpoints.db")) as saver:
        added, threads = _added_to_a_step(bench, _loop().compile(saver), durability="sync")
        check("synchronous", saver.conn.execute("PRAGMA synchronous").fetchone(), (2,))
        for thread in threads:
            saved = {one.checkpoint["channel_values"].get("done") for one in saver.list(thread)}
            check("steps with no checkpoint", set(range(RUN_NODES + 1)) - saved, set())
    return added


def _loop() -> Any:
    graph = from_this_environment("langgraph.graph")
    builder = graph.StateGraph(State)
    builder.add_node("work", lambda state: {**workload.fields(), "done": state["done"] + 1})
    builder.add_edge(graph.START, "work")
    builder.add_conditional_edges(
        "work", lambda state: state["done"] < RUN_NODES, {True: "work", False: graph.END}
    )
    return builder


def _added_to_a_step(bench: Bench, graph: Any, **options: str) -> tuple[float, list[Any]]:
    """Each run follows the same run on the bare graph. The first pair only warms up."""
    bare, runs = _loop().compile(), bench.scaled(_RUNS, unit=1)
    threads = [
        {"configurable": {"thread_id": f"run-{run}"}, "recursion_limit": 2 * RUN_NODES}
        for run in range(1 + runs)
    ]
    with from_this_environment("langsmith").tracing_context(enabled=False):
        added = [-_run(bare, thread) + _run(graph, thread, **options) for thread in threads]
    return sum(added[1:]) / (runs * RUN_NODES), threads


def _run(graph: Any, thread: Any, **options: str) -> float:
    seconds, state = timed(graph.invoke, {**workload.fields(), "done": 0}, thread, **options)
    check("steps run", state["done"], RUN_NODES)
    return seconds
