"""A filter does not read the backlog, and a follower does not walk the descendants again."""

from itertools import combinations, islice, product
from random import Random

import pytest

import fednode
from benchmarks.growth import BOUND
from benchmarks.shapes import RUN, store
from fednode import Proposal
from fednode.daemon.local import LocalFederation
from fednode.graph.names import is_under
from fednode.sdk.client.client import ask
from fednode.store import descendants
from fednode.store.tables import facets
from fednode.store.tables.facets import BLOCK
from tests.cost.statements import rows_read
from tests.support.peers import BANK, configure


@pytest.fixture
def peer(tmp_path, store_url):
    directory = LocalFederation(tmp_path, [BANK])[BANK]
    configure(directory, store=store_url or "")
    with fednode.open(directory) as peer:
        yield peer


def test_a_filter_reads_neither_other_pending_work_nor_work_that_has_ended(peer):
    sought = {"lineage": RUN, "kind": "prompt", "zone": "rare", "name": "pay", "actor": "ann"}
    others = {"lineage": f"{BANK}/x", "kind": "tool", "zone": "default", "name": "x", "actor": "x"}
    history = [Proposal(**sought | {one: others[one]}, queued=True) for one in sought]
    history.append(Proposal(**sought))
    mixes = [mix for size in (1, 2, 5) for mix in combinations(sought, size)]

    def work(blocks):
        store(peer, (history[n % 6] for n in range(blocks * BLOCK)))
        hits = store(peer, [Proposal(**sought, queued=True)] * 3)
        store(peer, [Proposal(**others)] * (2 * BLOCK - peer.status()["size"] % BLOCK))
        since, found = hits[0].header.core.time, {}
        for mix, period in product(mixes, ({}, {"since": since})):
            asked = {one: sought[one] for one in mix} | period
            with rows_read() as read:
                page = ask(peer, pending="queued", limit=3, headers_only=True, **asked)
            assert len(page) == 3 and (page == hits or not period)
            found[mix, bool(period)] = read.total()
        for sort, asked in (("queued", {"name": "none"}), ("overdue", {"lineage": RUN})):
            with rows_read() as read:
                assert ask(peer, pending=sort, **asked) == []
            found[sort] = read.total()
        for hit in hits:
            peer.claim(hit)
        return found

    small, large = work(5), work(45)
    assert {one: (small[one], n) for one, n in large.items() if n > BOUND * small[one]} == {}


@pytest.mark.parametrize("hashes_collide", [False, True])
def test_a_filtered_list_is_what_filtering_the_whole_list_gives(peer, monkeypatch, hashes_collide):
    if hashes_collide:
        whole = facets.facet
        monkeypatch.setattr(facets, "facet", lambda *mix: whole(*mix) % 7)
    random, runs = Random(3), [BANK + name for name in ("", "/a", "/a/b", "/a/b/c", "/a-b", "/e/f")]
    values = {"kind": ["tool", "prompt"], "zone": ["default", "rare"], "name": "xy", "actor": "ab"}
    peer.set_policy("[[rule]]\nname = 'ask'\nrequire = '!has(fields.large) || approved'\n")
    nodes = peer.commit_many(
        Proposal(
            lineage=random.choice(runs),
            fields={"large": 1} if number % 4 == 0 else {},
            queued=True,
            **{trait: random.choice(some) for trait, some in values.items()},
        )
        for number in range(3 * BLOCK)
    )
    for node in random.sample(nodes, 30):
        peer.approve(node, actor="boss") if node.kind == "refusal" else peer.claim(node)
    values["kind"].append("refusal")
    for sort in ("waiting", "queued", "running"):
        everything = ask(peer, pending=sort)
        assert len(everything) == peer.status()[sort] > 5
        for _ in range(40):
            traits = {one: random.choice(values[one]) for one in values if random.random() < 0.4}
            lineage = random.choice(["", f"{BANK}/e", *runs])
            one_run = bool(lineage) and random.random() < 0.3
            since = random.choice([None, random.choice(nodes).header.core.time])
            after = random.choice(nodes[: random.choice([1, len(nodes)])])
            asked = {"lineage": lineage, "one_run": one_run, "since": since, "after": after.ref}
            assert ask(peer, pending=sort, **asked, **traits) == [
                node
                for node in everything
                if node.index > after.index
                and node.header.core.time >= (since or 0)
                and (
                    node.lineage == lineage if one_run else is_under(node.lineage, lineage or BANK)
                )
                and all(getattr(node.header.core, one) == traits[one] for one in traits)
            ], (asked, traits)


def test_news_costs_a_follower_the_same_however_many_descendants_came_before(peer):
    def work(size):
        root, stranger = store(peer, [Proposal("tool", RUN, "first")] * 2)
        *_, last = store(peer, [Proposal("tool", RUN, "old", [root])] * size)
        follower = peer.follow(RUN, descendants_of=root, headers_only=True)
        assert list(islice(follower, size))[-1] == last
        peer.commit(Proposal("tool", RUN, "unrelated", [stranger]))
        outside = peer.commit(Proposal("tool", f"{BANK}/other", "between", [last]))
        new = peer.commit(Proposal("tool", RUN, "new", [stranger, outside]))
        with rows_read() as read:
            assert next(follower) == new
        return read.total()

    assert work(300) <= BOUND * work(30)


@pytest.mark.parametrize("room", [descendants.MOST_POSITIONS, 300, 0])
def test_a_walk_that_is_carried_on_gives_what_a_new_one_would(peer, monkeypatch, room):
    monkeypatch.setattr(descendants, "MOST_POSITIONS", room)
    random, nodes = Random(4), store(peer, [Proposal("tool", RUN, "first")] * 3)
    below = {root: [root] for root in nodes}
    for _ in range(40):
        new = peer.commit(Proposal("tool", RUN, "step", random.sample(nodes, random.randrange(3))))
        nodes.append(new)
        for root, found in below.items():
            if any(one.ref in new.parents for one in found):
                found.append(new)
            start, last = sorted(random.choice([new, *nodes[2:]]).index for _ in range(2))
            last = random.choice([last, new.index])
            assert ask(peer, descendants_of=root.ref, start=start, at=last + 1) == [
                one for one in found[1:] if start <= one.index <= last
            ]
    walks = peer.endpoint._peer.coordinator.partition.store.walks._walks
    assert len(walks) == {0: 0, 300: 2}.get(room, 3)
