"""A page of a filtered query is what filtering everything would give, and reads far less."""

import os
from collections import Counter
from itertools import combinations, count, product
from random import Random

import pytest

import fednode
from benchmarks.growth import BOUND
from benchmarks.shapes import RUN, chain, store
from fednode import Proposal
from fednode.daemon.local import LocalFederation
from fednode.graph.names import is_under
from fednode.partition.events import Events
from fednode.sdk.client.client import ask
from fednode.store.tables import facets
from fednode.store.tables.facets import BLOCK
from fednode.store.tables.nodes import Filter
from fednode.v1 import node_pb2 as pb
from tests.cost.statements import rows_read
from tests.store.test_store import EVENTS, opened
from tests.support.peers import BANK, configure

JOBS = f"{BANK}/jobs"


def pages(peer, size):
    """By name, queries whose answers are the same length whatever the size."""
    store(peer, chain(f"{BANK}/before", size))
    store(peer, chain(RUN, size))
    jobs = store(peer, (Proposal("tool", f"{JOBS}/{n // 2}", "job") for n in range(size)))
    rare = store(
        peer,
        (Proposal("prompt", run, "ask", zone="rare") for run in [RUN, f"{JOBS}/0"] * (BLOCK // 2)),
    )
    store(peer, (Proposal("tool", f"{BANK}/few/{n}", "job") for n in range(2)))
    store(peer, chain(f"{BANK}/later", size))
    period = {"since": rare[0].header.core.time, "until": rare[24].header.core.time}
    filters = {"kind": {"kind": "prompt"}, "zone": {"zone": "rare"}, "time": period}
    filters["kind and zone"] = {"kind": "tool", "zone": "rare"}
    return {
        "a common kind under a prefix": {"lineage": JOBS, "kind": "tool"},
        "a wide period under a prefix": {"lineage": JOBS, "since": 1},
        "a wide period": {"since": 1},
        "a later page of a prefix": {"lineage": JOBS, "after": jobs[size // 2].ref},
        "all of a small prefix": {"lineage": f"{BANK}/few", "kind": "tool"},
        **{
            f"{lineage} by {name}": {"lineage": lineage, **asked}
            for lineage, (name, asked) in product((RUN, JOBS), filters.items())
        },
    }


def test_a_page_does_not_read_the_lineage(tmp_path, counting):
    def work(size):
        found = {}
        with fednode.open(LocalFederation(tmp_path / str(size), [BANK])[BANK]) as peer:
            for name, asked in pages(peer, size).items():
                ask(peer, limit=10, **asked)
                with counting() as counted:
                    page = ask(peer, limit=10, **asked)
                found[name] = len(page), counted
        return found

    small, large = work(6 * BLOCK), work(60 * BLOCK)
    for name, (length, counted) in large.items():
        assert length == small[name][0] and (length or "kind and zone" in name), name
        assert all(counted[sort] <= BOUND * small[name][1][sort] for sort in counted), (
            name,
            small[name],
            counted,
        )


def test_no_mix_of_filters_reads_the_nodes_that_just_miss_it(tmp_path, store_url):
    """Every block has each sought value, and each mix of all but one, but the whole is rare."""
    sought = {"lineage": RUN, "kind": "prompt", "zone": "rare", "name": "pay", "actor": "ann"}
    others = {"lineage": f"{BANK}/x", "kind": "tool", "zone": "default", "name": "x", "actor": "x"}
    mixes = [mix for size in range(1, 6) for mix in combinations(sought, size)]
    directory = LocalFederation(tmp_path, [BANK])[BANK]
    configure(directory, store=store_url or "")

    def work(peer, blocks):
        misses = [sought | {one: others[one]} for one in sought]
        nodes = store(peer, (Proposal(**misses[n % 5]) for n in range(blocks * BLOCK)))
        hits = store(peer, [Proposal(**sought)] * 3)
        store(peer, [Proposal(**others)] * (2 * BLOCK - peer.status()["size"] % BLOCK))
        late = {"since": hits[0].header.core.time, "until": 2**62}
        found = Counter()
        for mix, period in product(mixes, ({"since": nodes[BLOCK + 5].header.core.time}, late)):
            for lineage in (RUN, RUN.rpartition("/")[0]) if "lineage" in mix else ("",):
                asked = {one: sought[one] for one in mix} | {"lineage": lineage} | period
                with rows_read() as read:
                    page = ask(peer, limit=3, headers_only=True, **asked)
                assert len(page) == 3 and (page == hits or len(mix) < 5)
                found[mix, lineage, period is late] = read.total()
        return found

    with fednode.open(directory) as peer:
        small, large = work(peer, 5), work(peer, 45)
    assert [one for one in large if large[one] > BOUND * small[one]] == []


def test_a_period_is_found_however_often_the_clock_went_back(tmp_path, store_url):
    ticks = count()
    events = Events(EVENTS.algorithm, lambda: 10**15 + (next(ticks) ^ 1), os.urandom)

    def work(log, blocks):
        def fill(transaction):
            return [
                events.append(transaction, pb.Core(kind="handover")) for _ in range(blocks * BLOCK)
            ]

        entries = log.write(fill)[-100:-90]
        since = entries[1].header.core.time
        with log.reading() as tables, rows_read() as read:
            found = tables.nodes.matching(Filter(log.size, since=since, until=since + 10))
        assert list(found) == [one.position for one in entries]
        return read.total()

    with opened(tmp_path / "db", store_url) as log:
        small = work(log, 6)
        assert work(log, 54) <= BOUND * small


@pytest.mark.parametrize("hashes_collide", [False, True])
def test_pages_are_what_filtering_everything_gives(
    tmp_path, store_url, monkeypatch, hashes_collide
):
    if hashes_collide:
        whole = facets.facet
        monkeypatch.setattr(facets, "facet", lambda *mix: whole(*mix) % 7)
    random, directory = Random(2), LocalFederation(tmp_path, [BANK])[BANK]
    runs = [BANK + name for name in ("/a", "/a/b", "/a/b/c", "/a-b", "/e/f", "/e/g", "/h")]
    configure(directory, store=store_url or "")
    with fednode.open(directory) as peer:
        # In stretches, so that whole blocks lack a run, a kind or a zone.
        for _ in range(25):
            some = random.sample(runs, 2)
            kinds = random.choices(["tool", "tool", "prompt", "delegation"], k=2)
            zones = random.choices(["default"] * 5 + ["rare"], k=2)
            peer.commit_many(
                Proposal(
                    kind,
                    random.choice(some),
                    random.choice("xxxy"),
                    actor=random.choice(["ann", "ann", "bob"]),
                    zone=random.choice(zones),
                    record={"to": BANK} if kind == "delegation" else None,
                )
                for kind in random.choices(kinds, k=random.randrange(1, 60))
            )
        nodes = list(peer.query(headers_only=True))
        assert [node.index for node in nodes] == list(range(peer.status()["size"]))
        cores = [node.header.core for node in nodes]
        times = [None] * len(nodes) * 2 + [core.time for core in cores]
        for _ in range(20 if hashes_collide else 300):
            lineage = random.choice(["", f"{BANK}/e", *runs])
            one_run = bool(lineage) and random.random() < 0.2
            kind = random.choice(["", "", "tool", "prompt", "delegation", "outcome"])
            zone = random.choice(["", "", "default", "rare"])
            since, until = random.choices(times, k=2)
            at = random.choice([len(nodes), 8 * BLOCK, random.randrange(1, len(nodes))])
            after, limit = random.choice([-1, random.randrange(at)]), random.choice([0, 1, 5, 70])
            asked = {"lineage": lineage, "one_run": one_run, "kind": kind, "zone": zone, "at": at}
            asked |= {"since": since, "until": until, "limit": limit}
            name, actor = random.choice(["", "", "x", "y"]), random.choice(["", "", "ann", "bob"])
            asked |= {"name": name, "actor": actor}
            expected = [
                index
                for index, core in enumerate(cores)
                if after < index < at
                and (not lineage or is_under(core.lineage, lineage))
                and (not one_run or core.lineage == lineage)
                and kind in ("", core.kind)
                and zone in ("", core.zone)
                and name in ("", core.name)
                and actor in ("", core.actor)
                and (since or 0) <= core.time < (until or 2**63)
            ]
            found = ask(
                peer, after=nodes[after].ref if after >= 0 else "", headers_only=True, **asked
            )
            assert [node.index for node in found] == expected[: limit or None], (after, asked)
        assert list(peer.query(name="y", actor="bob")) == [
            node for node in nodes if (node.name, node.actor) == ("y", "bob")
        ]
