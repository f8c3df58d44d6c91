"""A search of runs gives what reading every node would, and reads far less."""

from collections import defaultdict
from itertools import product
from random import Random

import pytest

import fednode
from benchmarks.growth import BOUND
from benchmarks.shapes import POLICY, store
from fednode import Proposal
from fednode.daemon.local import LocalFederation
from fednode.graph.names import is_reserved, is_under
from fednode.partition import run_listing
from fednode.sdk.client.runs import page_of_runs
from fednode.store.tables import facets, run_leads
from fednode.store.tables.facets import BLOCK
from fednode.v1 import api_pb2 as api
from tests.cost.statements import rows_read
from tests.support.peers import BANK, cli, configure

STATUSES = ["", "waiting", "refused", "failed", "open", "closed"]


def wire(lineage):
    return Proposal("tool", lineage, "wire", fields={"amount": 5000}, actor="ann")


def failure(lineage, key="try"):
    yield Proposal("tool", lineage, "try", key=key)
    yield Proposal("outcome", lineage, "try", [key], record={"status": "failed"})


def close(lineage, status="done"):
    return Proposal("close", lineage, "close", record={"status": status})


def mixed_history(random):
    """Short runs among two long ones, some of which go on long after they began."""
    runs = []
    for number in range(70):
        runs.append(f"{BANK}/{random.choice(['a', 'a/b', 'a-b'])}/Run-{number}")
        for run in (
            runs[-1],
            random.choice(runs),
            *random.choices([f"{BANK}/a", f"{BANK}/c"], k=6),
        ):
            name, actor = random.choice("x" * 12 + "y"), random.choice(["ann"] * 6 + ["bob"])
            yield Proposal("tool", run, name, actor=actor)
        run = random.choice(runs)
        yield from random.choice([[wire(run)], failure(run, str(number)), [], []])
        if number == 50:
            yield from failure(f"{BANK}/c")
        if random.random() < 0.3:
            yield close(runs.pop(random.randrange(len(runs))), random.choice(["done", "failed"]))
    yield from failure(f"{BANK}/a")


def test_pages_are_what_reading_every_node_gives(tmp_path, store_url, monkeypatch):
    random, directory = Random(3), LocalFederation(tmp_path, [BANK])[BANK]
    configure(directory, store=store_url or "")
    monkeypatch.setattr(run_leads, "_FIRST_BATCH", 4)
    monkeypatch.setattr(run_leads, "_LONG_RUN", BLOCK)
    with fednode.open(directory) as peer:
        peer.set_policy(POLICY)
        times = [node.header.core.time for node in store(peer, mixed_history(random))]
        runs = defaultdict(list)
        for node in peer.query(headers_only=True):
            runs[node.lineage].append(node.header.core)
        waiting = {node.lineage for node in peer.query(pending="waiting")}

        def statuses(run):
            kinds = {core.kind for core in runs[run]}
            has = {
                "": True,
                "waiting": run in waiting,
                "refused": "refusal" in kinds,
                "failed": any("failed" in (c.outcome.status, c.close.status) for c in runs[run]),
                "closed" if "close" in kinds else "open": True,
            }
            return {status for status in has if has[status]}

        def expected(lineage, containing, name, actor, status, since=0, until=2**62):
            return [
                run
                for run in reversed(runs)
                if not is_reserved(run)
                and is_under(run, lineage or BANK)
                and containing in run.lower()
                and status in statuses(run)
                and any(
                    name in ("", c.name) and actor in ("", c.actor) and since <= c.time < until
                    for c in runs[run]
                )
            ]

        def paged(**asked):
            request = api.ListRunsRequest(limit=7, **asked)
            while True:
                page = page_of_runs(peer, request)
                yield from (run.lineage for run in page.runs)
                if page.next is None:
                    return
                request.before = page.next

        mixes = product(
            ["", BANK, f"{BANK}/a", f"{BANK}/a/b", f"{BANK}/c"],
            ["", "", "run-1"],
            ["", "", "y", "wire"],
            ["", "", "bob"],
            STATUSES,
        )
        answers = []
        for mix in random.sample(list(mixes), 30 if store_url else 120):
            asked = dict(
                zip(("lineage", "containing", "name", "actor", "status"), mix, strict=True)
            )
            if random.random() < 0.4:
                asked["since"], asked["until"] = sorted(random.sample(times, 2))
            monkeypatch.setattr(run_listing, "MOST_WORK", random.choice([3000, 400_000]))
            answers.append(expected(**asked))
            assert list(paged(**asked)) == answers[-1], asked
        assert sum(map(bool, answers)) > len(answers) / 3
        for run in peer.runs():
            has = {"waiting": run.waiting, "refused": run.refused, "failed": run.failed}
            has |= {"": True, "closed": run.end, "open": not run.end}
            assert {status for status in has if has[status]} == statuses(run.lineage)
            assert run.nodes == len(runs[run.lineage])
    cli("fsck", "-C", directory)


def small_runs(under, nodes):
    for number in range(nodes):
        yield Proposal("tool", f"{BANK}/{under}/{number // 2}", "work", actor=under)


def huge_runs(under, nodes):
    for number in range(nodes):
        yield Proposal("tool", f"{BANK}/{under}/{number % 2}", "work", actor=under)


@pytest.mark.parametrize("history", [small_runs, huge_runs])
def test_a_page_does_not_read_the_history(tmp_path, history):
    def work(nodes):
        found = {}
        with fednode.open(LocalFederation(tmp_path / str(nodes), [BANK])[BANK]) as peer:
            peer.set_policy(POLICY)
            store(peer, history("old", nodes))
            rare = f"{BANK}/rare/one"
            first, *_, last = store(
                peer, [wire(rare), *failure(rare), close(f"{BANK}/rare/two"), wire(rare)]
            )
            middle = store(peer, history("new", nodes))[nodes // 2]
            searches = [
                {},
                {"before": middle.index},
                {"before": middle.index, "actor": "new"},
                {"lineage": f"{BANK}/rare"},
                {"lineage": f"{BANK}/old"},
                {"lineage": f"{BANK}/none"},
                {"actor": "old"},
                {"actor": "nobody"},
                {"name": "wire"},
                {"name": "work", "status": "waiting"},
                {"since": first.header.core.time, "until": last.header.core.time},
                {"since": last.header.core.time + 10**12},
                *({"status": status} for status in STATUSES),
            ]
            for number, asked in enumerate(searches):
                with rows_read() as read:
                    page = page_of_runs(peer, api.ListRunsRequest(limit=5, **asked))
                assert len(page.runs) == 5 or page.next is None
                found[number, *asked] = len(page.runs), read.total()
        return found

    small, large = work(10 * BLOCK), work(40 * BLOCK)
    grown = {
        search: (small[search], (length, read))
        for search, (length, read) in large.items()
        if length != small[search][0] or read > BOUND * small[search][1]
    }
    assert grown == {}


def test_a_long_run_that_fits_is_not_read_to_find_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(run_leads, "_LONG_RUN", BLOCK)
    with fednode.open(LocalFederation(tmp_path, [BANK])[BANK]) as peer:
        store(peer, small_runs("other", 600))
        store(peer, huge_runs("bot", 3000))
        with rows_read() as read:
            assert [run.nodes for run in peer.runs(actor="bot")] == [1500, 1500]
    assert read["rows"] < 2000


def test_a_name_with_a_long_runs_hash_hides_no_run(tmp_path, monkeypatch):
    monkeypatch.setattr(run_leads, "_LONG_RUN", BLOCK)
    long, hidden, facet = f"{BANK}/long", f"{BANK}/hidden", facets.facet

    def alike(place, traits):
        """As if the name "sly" had been searched for until its hashes were those of the run."""
        kind, zone, name, actor = traits
        return facet(long, (kind, zone, "", actor)) if name == "sly" else facet(place, traits)

    monkeypatch.setattr(facets, "facet", alike)
    with fednode.open(LocalFederation(tmp_path, [BANK])[BANK]) as peer:
        work = [Proposal("tool", long, "work", actor="bot")]
        store(peer, [*work * 100, Proposal("tool", hidden, "sly", actor="bot")])
        store(peer, [*work * 30, *small_runs("other", 600), *work * 600])
        assert [run.lineage for run in peer.runs(actor="bot")] == [hidden, long]


def test_looking_further_does_not_spend_its_work_on_earlier_pages(tmp_path, monkeypatch):
    monkeypatch.setattr(run_listing, "MOST_WORK", 16_000)
    with fednode.open(LocalFederation(tmp_path, [BANK])[BANK]) as peer:
        store(peer, [Proposal("tool", f"{BANK}/oldest", "work", actor="bot")])
        store(peer, small_runs("other", 1000))
        first = store(peer, small_runs("bot", 3000))[0]
        page = page_of_runs(peer, api.ListRunsRequest(actor="bot", before=first.index))
    assert [run.lineage for run in page.runs] == [f"{BANK}/oldest"]
