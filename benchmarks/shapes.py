"""Operations whose input and output stay the same, each with the history that might slow it.

A shape stores so much history, and returns what makes its operation on a newly opened peer. The
benchmark times these, and the tests count their work.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import fednode
from benchmarks.peers.install import from_this_environment
from benchmarks.workload import BANK, BATCH_NODES, RUN_NODES, WrongResult, check, text
from fednode import Peer, Proposal
from fednode.sdk.client.client import ask

# It is given a number that no earlier call had.
Operation = Callable[[int], object]
Start = Callable[[Peer], Operation]
Build = Callable[[Peer, int, Path], Start]

# No operation is called more often, so a shape need keep no more in stock.
MOST_CALLS = 200
RUN, SHORT, QUEUE = f"{BANK}/chats/long", f"{BANK}/chats/short", f"{BANK}/jobs"
POLICY = """\
[[rule]]
name = "large-wires"
when = 'node.name == "wire"'
require = 'fields.amount <= 1000 || approved'

[[zone]]
name = "*"
fan_out = 1000000
"""


class Shape(NamedTuple):
    title: str
    # What is counted, and how many the benchmark's smaller history has.
    unit: str
    size: int
    build: Build


SHAPES: dict[str, Shape] = {}


def shape(title: str, unit: str, size: int = 2000) -> Callable[[Build], Build]:
    def register(build: Build) -> Build:
        SHAPES[build.__name__] = Shape(title, unit, size, build)
        return build

    return register


def store(peer: Peer, proposals: Iterable[Proposal]) -> list[fednode.Node]:
    nodes: list[fednode.Node] = []
    proposals = iter(proposals)
    while batch := list(islice(proposals, BATCH_NODES)):
        nodes += peer.commit_many(batch)
    return nodes


def chain(lineage: str, size: int, kind: str = "tool") -> Iterator[Proposal]:
    for number in range(1, size + 1):
        parents = [f"turn#{number - 1}"] if number > 1 else []
        fields = {"n": number % 10, "said": text(40)}
        yield Proposal(kind, lineage, "turn", parents, fields, f"turn#{number}", "agent")


def _wire(lineage: str) -> Proposal:
    return Proposal("tool", lineage, "wire", [], {"amount": 5000}, actor="agent")


def _refused(run: fednode.Run, amount: int) -> None:
    with suppress(fednode.Refused):
        run.commit("tool", "wire", {"amount": amount})
        check("a large wire", "admitted", "refused")


def _request(peer: Peer, name: str, **options: Any) -> None:
    """What a web handler does."""
    with peer.run(RUN, actor="agent") as run:
        check("the result", run.call("tool", name, lambda: 1, **options), 1)


@shape("Reopen a run and add a step with a key", "nodes in the run")
def keyed_request(peer: Peer, size: int, _folder: Path) -> Start:
    store(peer, chain(RUN, size))
    return lambda peer: lambda number: _request(peer, "turn", key=f"request-{number}")


@shape("Reopen a run and add a step with no key", "nodes in the run")
def unkeyed_request(peer: Peer, size: int, _folder: Path) -> Start:
    store(peer, chain(RUN, size))
    return lambda peer: lambda number: _request(peer, f"request-{number}")


@shape("Reopen a run, resume its first step, and diverge", "nodes in the run")
def divergence(peer: Peer, size: int, _folder: Path) -> Start:
    (first, *_) = store(peer, chain(RUN, size))

    def diverge(peer: Peer, number: int) -> None:
        run = peer.run(RUN, actor="agent")
        run.commit("tool", "turn", first.fields)
        with suppress(fednode.Diverged):
            run.commit("tool", f"other-{number}")
            check("a step in another's place", "admitted", "diverged")

    return lambda peer: lambda number: diverge(peer, number)


@shape("Reopen a run and be refused", "refusals at the run's end")
def refused_request(peer: Peer, size: int, _folder: Path) -> Start:
    store(peer, [*chain(RUN, 2), *(_wire(RUN) for _ in range(size))])
    return lambda peer: lambda number: _refused(peer.run(RUN), 2000)


@shape("A refusal in an open run", "refusals of that name", 200)
def new_refusal(_peer: Peer, size: int, _folder: Path) -> Start:
    def start(peer: Peer) -> Operation:
        run = peer.run(f"{RUN}-{text(8)}")
        for number in range(size):
            _refused(run, 10**6 + number)
        return lambda number: _refused(run, 2000 + number)

    return start


@shape("Repeat a step that waits for its approval", "earlier tries", 200)
def repeated_refusal(_peer: Peer, size: int, _folder: Path) -> Start:
    def start(peer: Peer) -> Operation:
        run = peer.run(f"{RUN}-{text(8)}")
        for _ in range(size):
            _refused(run, 2000)
        return lambda _number: _refused(run, 2000)

    return start


@shape("Be refused, be approved, and retry", "approved steps in the run", 100)
def approval(_peer: Peer, size: int, _folder: Path) -> Start:
    def start(peer: Peer) -> Operation:
        run = peer.run(f"{RUN}-{text(8)}", actor="agent")

        def wire(_number: int) -> None:
            try:
                run.commit("tool", "wire", {"amount": 2000})
            except fednode.Refused as refused:
                peer.approve(refused.refusal, actor="boss")
            run.commit("tool", "wire", {"amount": 2000})

        for number in range(size):
            wire(number)
        return wire

    return start


@shape("A mutation", "mutations of the field", 200)
def mutation(peer: Peer, size: int, _folder: Path) -> Start:
    def mutate(peer: Peer, key: str) -> None:
        peer.run(RUN).mutate("limit", 1, prior=peer.state("limit"), key=key)

    for number in range(size):
        mutate(peer, f"earlier-{number}")
    return lambda peer: lambda number: mutate(peer, str(number))


@shape("A delegation", "delegations from its parent")
def fan_out(peer: Peer, size: int, _folder: Path) -> Start:
    (top,) = store(peer, chain(RUN, 1))
    order = Proposal("delegation", RUN, "help", [top], record={"to": BANK})
    store(peer, [order] * size)
    return lambda peer: lambda _number: peer.commit(order)


@shape("A step of a run that is bound to a topology", "nodes in the run")
def topology(peer: Peer, size: int, _folder: Path) -> Start:
    peer.run(RUN).bind(
        {"nodes": ["turn"], "parentEdges": {"turn": ["turn"]}, "terminalNode": "turn"}
    )
    store(peer, chain(RUN, size))
    return lambda peer: lambda number: _request(peer, "turn", key=f"request-{number}")


class _Chat(TypedDict):
    turn: int


@shape("A LangGraph thread's next turn", "nodes in the thread")
def graph_turn(peer: Peer, size: int, _folder: Path) -> Start:
    graphs = from_this_environment("langgraph.graph")
    saver = from_this_environment("langgraph.checkpoint.memory").InMemorySaver
    from fednode.integrations.langgraph import govern

    store(peer, chain(RUN, size))
    above, _, thread = RUN.rpartition("/")

    def start(peer: Peer) -> Operation:
        builder = graphs.StateGraph(_Chat).add_node("answer", lambda state: state)
        compiled = builder.add_edge(graphs.START, "answer").compile(saver())
        graph = govern(compiled, peer, lineage=above, actor="agent")
        return lambda turn: graph.invoke({"turn": turn}, {"configurable": {"thread_id": thread}})

    return start


@shape("Get a node", "nodes in its run")
def get(peer: Peer, size: int, _folder: Path) -> Start:
    middle = store(peer, chain(RUN, size))[size // 2]
    return lambda peer: lambda _number: peer.get(middle)


@shape("Erase a null, which has no copies to seek", "nodes in the run, a tenth erased")
def erase(peer: Peer, size: int, _folder: Path) -> Start:
    nodes = store(peer, (replace(one, fields={"n": None}) for one in chain(RUN, size + MOST_CALLS)))
    for node in nodes[MOST_CALLS::10]:
        peer.erase(node, ["n"])
    return lambda peer: lambda number: peer.erase(nodes[number], ["n"])


def _backlog(peer: Peer, size: int) -> None:
    """Behind another queue that is as deep."""
    for queue in (f"{BANK}/others", QUEUE):
        lineages = (f"{queue}/run-{number}" for number in range(size + MOST_CALLS))
        store(peer, (Proposal("tool", one, "job", queued=True) for one in lineages))
    store(peer, (_wire(f"{BANK}/wires/run-{number}") for number in range(size)))


@shape("Claim the next step, and end it", "queued and waiting")
def claim_next(peer: Peer, size: int, _folder: Path) -> Start:
    def work(peer: Peer) -> None:
        claim = peer.claim_next(QUEUE, actor="worker")
        if claim is None:
            raise WrongResult("the queue was empty")
        with claim:
            pass

    _backlog(peer, size)
    return lambda peer: lambda _number: work(peer)


@shape("Poll a queue that holds only lapsed steps", "lapsed steps", 200)
def lapsed_queue(peer: Peer, size: int, _folder: Path) -> Start:
    store(peer, [Proposal("tool", QUEUE, "job", fields={"n": 1}, queued=True)] * size)
    peer.erase(QUEUE, ["n"])
    return lambda peer: lambda _number: check("a claim", peer.claim_next(QUEUE), None)


@shape("`status`", "queued and waiting")
def status(peer: Peer, size: int, _folder: Path) -> Start:
    _backlog(peer, size)
    return lambda peer: lambda _number: check("waiting", peer.status()["waiting"], size)


@shape("One run's waiting refusals", "queued and waiting")
def waiting(peer: Peer, size: int, _folder: Path) -> Start:
    _backlog(peer, size)
    lineage = f"{BANK}/wires/run-0"
    return lambda peer: lambda _number: check("waiting", len(list(peer.waiting(lineage))), 1)


@shape("The first ten of each sort of list", "queued, waiting and in one run")
def first_page(peer: Peer, size: int, _folder: Path) -> Start:
    _backlog(peer, size)
    store(peer, chain(RUN, size, "prompt"))
    lists: list[dict[str, str]] = [{}, {"lineage": RUN}, {"lineage": QUEUE}, {"kind": "tool"}]
    lists += [{"pending": "waiting"}, {"pending": "queued", "lineage": QUEUE}]

    def read(peer: Peer) -> None:
        for asked in lists:
            check("a page", len(ask(peer, limit=10, **asked)), 10)

    return lambda peer: lambda _number: read(peer)


def _beside_a_short_run(peer: Peer, size: int) -> list[fednode.Node]:
    """Half in one long run, and half in a run each."""
    short = store(peer, chain(SHORT, RUN_NODES))
    store(peer, chain(RUN, size // 2))
    store(peer, (Proposal("tool", f"{BANK}/chats/{one}", "turn") for one in range(size // 2)))
    peer.anchor()
    return short


@shape("Disclose one short run", "other nodes")
def disclose_run(peer: Peer, size: int, folder: Path) -> Start:
    _beside_a_short_run(peer, size)
    return lambda peer: lambda number: peer.disclose(SHORT, out=folder / f"{number}.fedproof")


@shape("Disclose one ref", "later nodes in its run")
def disclose_ref(peer: Peer, size: int, folder: Path) -> Start:
    node = store(peer, chain(RUN, RUN_NODES + size))[RUN_NODES - 1]
    peer.anchor()
    return lambda peer: lambda number: peer.disclose(node, out=folder / f"{number}.fedproof")


@shape("Disclose a list of one run", "nodes in the run")
def disclose_list(peer: Peer, size: int, folder: Path) -> Start:
    store(peer, chain(RUN, size))
    peer.anchor()
    return lambda peer: lambda n: peer.disclose(RUN, out=folder / f"{n}.fedproof", show="runs")


@shape("Grant one short run, withholding a field", "other nodes")
def grant(peer: Peer, size: int, folder: Path) -> Start:
    _beside_a_short_run(peer, size)

    def make(peer: Peer, number: int) -> None:
        peer.create_grant(SHORT, out=folder / f"{number}.grant", reveal_all=True, withhold=["said"])

    return lambda peer: lambda number: make(peer, number)


@shape("A commit and an anchor", "runs")
def anchor(peer: Peer, size: int, _folder: Path) -> Start:
    _beside_a_short_run(peer, 2 * size)

    def grow(peer: Peer, number: int) -> None:
        peer.commit(Proposal("tool", f"{BANK}/chats/new-{number}", "turn"))
        peer.anchor()

    return lambda peer: lambda number: grow(peer, number)


@shape("Make a token and revoke it", "tokens", 100)
def token(peer: Peer, size: int, folder: Path) -> Start:
    files = (folder / f"{number}.token" for number in count())
    for _ in range(size):
        peer.create_token("agent", "agent", out=next(files))
    return lambda peer: (
        lambda _number: peer.revoke_token(peer.create_token("agent", "agent", out=next(files)))
    )


def _set_rules(peer: Peer, size: int) -> None:
    """Only the first applies to a turn."""
    names = ["turn", *(f"other-{number}" for number in range(size - 1))]
    rule = "[[rule]]\nname = '{0}'\nwhen = 'node.name == \"{0}\"'\nrequire = 'fields.n < 10'\n"
    peer.set_policy("".join(map(rule.format, names)), warn=lambda _sentence: None)


@shape("A commit that one rule applies to", "rules", 50)
def rules(peer: Peer, size: int, _folder: Path) -> Start:
    _set_rules(peer, size)
    return lambda peer: lambda _number: peer.commit(Proposal("tool", RUN, "turn", [], {"n": 1}))


@shape("Disclose 200 steps that one rule applies to", "rules", 3)
def disclose_rules(peer: Peer, size: int, folder: Path) -> Start:
    _set_rules(peer, size)
    store(peer, chain(RUN, 200))
    peer.anchor()
    return lambda peer: lambda number: peer.disclose(RUN, out=folder / f"{number}.fedproof")
