"""A page of a filtered query is what filtering everything would give, and reads far less."""

from itertools import product
from random import Random

import pytest

import fednode
from benchmarks.growth import BOUND
from benchmarks.shapes import RUN, chain, store
from fednode import Proposal
from fednode.daemon.local import LocalFederation
from fednode.graph.names import is_under
from fednode.sdk.client.client import ask
from fednode.store.tables.facets import BLOCK
from tests.support.peers import BANK, configure

JOBS = f"{BANK}/jobs"


@pytest.fixture
def clock(monkeypatch):
    """Facets know times only to the second, which is too coarse for a log written this fast."""
    monkeypatch.setattr("fednode.store.tables.facets._SECOND", 1000)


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


def test_a_page_does_not_read_the_lineage(tmp_path, counting, clock):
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


def test_pages_are_what_filtering_everything_gives(tmp_path, store_url, clock):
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
        for _ in range(400):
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
