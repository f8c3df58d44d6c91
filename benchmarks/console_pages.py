"""The seconds that each list of the console takes to open, over HTTP from a served peer."""

from __future__ import annotations

import pickle
import re
import shutil
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from html import unescape
from pathlib import Path
from urllib.parse import unquote, urlencode

import httpx

import fednode
from benchmarks import shapes, workload
from benchmarks.bench import Bench, say
from benchmarks.workload import BANK, check, timed
from fednode import Proposal
from fednode.cli.console_link import console_link
from fednode.daemon.local import LocalFederation
from fednode.web.console.pages.runs import RUNS_A_PAGE

_NODES, _NODES_A_ROUND = 1_000_000, 100
_SHORT_RUNS_A_ROUND, _SHORT_RUN_NODES, _LONG_RUNS = 10, 5, 4
_ROUNDS_A_FAILURE = 100
_WIRES, _ORDERS, _CHATS = (f"{BANK}/{name}" for name in ("wires", "orders", "chats"))
_TOTAL = """
[[total]]
name = "checks"
when = 'node.name == "check"'
add = '1'
per = "run"
"""

Check = Callable[[str], None]


@dataclass(frozen=True)
class _Filled:
    peers: LocalFederation
    # When each round's wire was refused.
    times: list[datetime]


def median_seconds(bench: Bench) -> tuple[int, int, dict[str, float]]:
    """The nodes and the waiting steps in the store, and the time of each page by its title."""
    rounds = bench.scaled(_NODES // _NODES_A_ROUND, unit=1)
    filled = _filled(bench.kept / f"console-{rounds}", rounds)
    seconds = {}
    with filled.peers as peers, bench.scratch() as folder:
        peers.start()
        with fednode.connect(peers[BANK]) as peer:
            peer.create_token("operator", "benchmark", out=folder / "token")
            status = peer.status()
        check("waiting steps", status["waiting"], rounds)
        check("the store is full", status["size"] >= rounds * _NODES_A_ROUND, True)
        with _signed_in(peers[BANK], folder / "token") as browser:
            for title, link, is_right in _pages(filled.times):
                say(f"  {title}")
                tries = [timed(browser.get, link) for _ in range(bench.repeats)]
                for _, answer in tries:
                    check(f"the status of {link}", answer.status_code, 200)
                    is_right(unescape(answer.text))
                seconds[title] = statistics.median(one for one, _ in tries)
    return rounds * _NODES_A_ROUND, rounds, seconds


def _filled(root: Path, rounds: int) -> _Filled:
    note = root / "filled.pickle"
    if not note.exists():
        # What an interrupted run left is of no use.
        shutil.rmtree(root, ignore_errors=True)
        say(f"  building a store of {rounds * _NODES_A_ROUND:,} nodes")
        peers, times = LocalFederation(root, [BANK]), []
        with fednode.open(peers[BANK]) as peer:
            peer.set_policy(shapes.POLICY + _TOTAL)
            for first in range(0, rounds, 10):
                numbers = range(first, min(first + 10, rounds))
                nodes = peer.commit_many(one for number in numbers for one in _round(number))
                times += (node.time for node in nodes if node.kind == "refusal")
            peer.anchor()
        check("refusals", len(times), rounds)
        note.write_bytes(pickle.dumps(_Filled(peers, times)))
    filled: _Filled = pickle.loads(note.read_bytes())  # noqa: S301 (written above)
    return filled


def _round(number: int) -> Iterator[Proposal]:
    """A wire that waits, short runs that are closed, and as much again of a few long runs."""
    yield Proposal("tool", _wire(number), "wire", fields={"amount": 5000}, actor="treasury")
    for run in _orders(number):
        steps = _SHORT_RUN_NODES - 2
        yield from (_step(run, "check", "clerk", turn) for turn in range(steps))
        fails = number % _ROUNDS_A_FAILURE == 0 and run.endswith("-0")
        ended = {"status": "failed" if fails else "ok"}
        yield Proposal("outcome", run, "check", [str(steps - 1)], actor="clerk", record=ended)
        yield Proposal("close", run, "close", actor="clerk", record={"status": "done"})
    turns = _NODES_A_ROUND - 1 - _SHORT_RUNS_A_ROUND * _SHORT_RUN_NODES
    for turn in range(number * turns, (number + 1) * turns):
        yield _step(f"{_CHATS}/{turn % _LONG_RUNS}", "turn", "assistant", turn // _LONG_RUNS)


def _step(run: str, name: str, actor: str, turn: int) -> Proposal:
    parents = [str(turn - 1)] if turn else []
    return Proposal("tool", run, name, parents, workload.fields(), str(turn), actor)


def _wire(number: int) -> str:
    return f"{_WIRES}/wire-{number:05}"


def _orders(number: int) -> list[str]:
    return [f"{_ORDERS}/order-{number:05}-{one}" for one in range(_SHORT_RUNS_A_ROUND)]


def _pages(times: list[datetime]) -> Iterator[tuple[str, str, Check]]:
    rounds, middle = len(times), len(times) // 2
    wires = [_wire(number) for number in range(rounds)]
    chats = [f"{_CHATS}/{number}" for number in range(_LONG_RUNS)]
    runs = [run for number in range(rounds) for run in (wires[number], *_orders(number))]
    runs[_SHORT_RUNS_A_ROUND + 1 : _SHORT_RUNS_A_ROUND + 1] = chats
    orders = [run for run in runs if run.startswith(_ORDERS)]
    failed = orders[:: _ROUNDS_A_FAILURE * _SHORT_RUNS_A_ROUND]
    earlier = {"until": times[middle].isoformat(), "actor": "clerk"}
    searches: dict[str, tuple[dict[str, str], list[str]]] = {
        "all": ({}, runs),
        "the oldest page": ({"before": str(_NODES_A_ROUND)}, runs[: runs.index(chats[-1]) + 1]),
        "under a lineage": ({"lineage": _CHATS}, chats),
        "by a part of an old lineage": ({"lineage": "order-00000-3"}, orders[3:4]),
        "by the actor of the long runs": ({"actor": "assistant"}, chats),
        "by a step that none has": ({"name": "none"}, []),
        "by an actor, in the older half": (earlier, orders[: middle * _SHORT_RUNS_A_ROUND]),
        "waiting": ({"status": "waiting"}, wires),
        "with a refusal": ({"status": "refused"}, wires),
        "with a failure": ({"status": "failed"}, failed),
        "closed": ({"status": "closed"}, orders),
        "open, where all are closed": ({"status": "open", "lineage": _ORDERS}, []),
        "by two common things that none has both of": ({"status": "closed", "name": "wire"}, []),
    }
    yield "the inbox, first page", "inbox", _holding(wires[0], f"{rounds:,}")
    yield "the inbox, last page", "inbox?newest=1", _holding(wires[-1])
    for title, (asked, found) in searches.items():
        yield f"runs, {title}", f"runs?{urlencode(asked)}", _listing(found)
    yield "a short run", f"run?lineage={orders[-1]}", _holding(orders[-1], "check", "clerk")
    yield "a long run", f"run?lineage={chats[0]}", _holding(chats[0], "turn", "assistant")
    yield "the policy", "policy", _holding("large-wires", "fields.amount")
    yield "the policy's history", "policy-history", _holding("large-wires")
    yield "the totals", "policy-totals", _holding("checks", "orders/order-")
    yield "a total of every run", "policy-totals?name=checks", _holding("orders/order-")
    yield "refusals by rule", "policy-refusals?period=30d", _holding("large-wires", f">{rounds:,}<")
    yield "the federation", "federation", _holding("1 member")
    yield "evidence", "evidence", _holding(orders[-1].removeprefix(f"{BANK}/"))
    yield "evidence of a run", f"evidence?lineage={orders[-1]}", _holding("account", "prompt")


def _holding(*texts: str) -> Check:
    def is_right(page: str) -> None:
        check("missing from the page", [text for text in texts if text not in unquote(page)], [])

    return is_right


def _listing(oldest_first: list[str]) -> Check:
    def is_right(page: str) -> None:
        shown = [unquote(one) for one in re.findall(r'href="run\?lineage=(.*?)"', page)]
        is_paused = "Look further" in page
        if is_paused:
            say(f"    it paused at its bound on work, with {len(shown)} runs")
        length = len(shown) if is_paused else RUNS_A_PAGE
        check("the runs on the page", shown, oldest_first[::-1][:length])

    return is_right


@contextmanager
def _signed_in(directory: Path, token: Path) -> Iterator[httpx.Client]:
    link = console_link(directory, token).url
    with httpx.Client(follow_redirects=True, trust_env=False, timeout=120) as client:
        client.base_url = client.get(link).url.join(".")
        yield client
