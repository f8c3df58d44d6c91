"""Bounds, back-off, fairness and witness state, on a calm network with a clock that we turn."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import pytest

from benchmarks.gossip import Crowd
from fednode import errors
from fednode.federation import gossip
from fednode.federation.witness.watcher import checkpoint_of
from fednode.graph.times import SECOND
from fednode.tlog.merkle import EMPTY_ROOT
from fednode.v1 import bundle_pb2 as bundle
from fednode.v1 import peer_pb2 as rpc
from tests.simulation.host import Host
from tests.simulation.network import Network
from tests.support.trust import make_federation

WORLD = make_federation(*(f"{name}.example" for name in "abcde"))


@pytest.fixture
def net():
    net = Network(1)
    net.hosts = {name: Host(net, party, WORLD.federation) for name, party in WORLD.parties.items()}
    return net


@pytest.fixture
def hosts(net):
    return list(net.hosts.values())


def anchored(host):
    host.commit()
    host.coordinator.anchor_round()
    host.network.drain()
    return host.coordinator.anchoring.newest


def exhaust(net, caller, callee, request):
    with pytest.raises(errors.Overloaded):
        for _ in range(1000):
            net.call(caller, callee.prefix, request)


@pytest.mark.parametrize("size, count", [(10, 1000), (300_000, 10)])
def test_gossip_is_bounded_both_ways(net, hosts, size, count):
    for host in hosts[:2]:
        for number in range(count):
            host.coordinator.rumours.put(f"{host.prefix} {number}", rpc.Rumour(anchor=bytes(size)))
    sent = []
    net.answered = lambda _, *messages: sent.extend(one.rumours for one in messages if one.rumours)
    hosts[0].coordinator.gossip.exchange(hosts[1].entry)
    assert len(sent) == 2
    for rumours in sent:
        assert len(rumours) <= gossip.MAX_RUMOURS
        assert sum(one.ByteSize() for one in rumours) <= gossip.MAX_RUMOUR_BYTES


def test_an_oversized_request_is_read_only_up_to_the_limits(net, hosts):
    a, b, *_ = hosts
    last = rpc.Rumour(anchor=WORLD.head(hosts[2].prefix, 1, bytes(32)))
    request = rpc.GossipRequest(
        digests=range(2 * gossip.MAX_DIGESTS), rumours=[rpc.Rumour()] * gossip.MAX_RUMOURS + [last]
    )
    assert len(net.call(a, b.prefix, request).wanted) == gossip.MAX_DIGESTS
    assert b.coordinator.book.of(hosts[2].entry.origin).newest is None


def test_pauses_double_up_to_a_limit_differ_between_peers_and_end_with_an_answer(net, hosts):
    silent, *callers = hosts
    silent.crash()
    for longest in (0.25, 0.5, 1, 2, 4, 8, 8):
        for caller in callers:
            net.attempt(lambda caller=caller: caller.coordinator.gossip.exchange(silent.entry))
        contacts = [caller.coordinator.contacts for caller in callers]
        assert len({one.last(silent.prefix).pause for one in contacts}) == len(callers)
        net.time += int(longest * SECOND * 0.7)
        assert not any(one.is_due(silent.prefix) for one in contacts)
        net.time += int(longest * SECOND * 0.3) + 1
        assert all(one.is_due(silent.prefix) for one in contacts)
    silent.restart()
    callers[0].coordinator.gossip.exchange(silent.entry)
    assert contacts[0].last(silent.prefix).failures == 0
    assert contacts[0].is_due(silent.prefix)


def test_a_slow_peer_holds_one_call_and_rounds_go_on_without_it(net, hosts):
    a, slow, *rest = hosts
    called = []

    def dawdle(callee, _request, _reply):
        called.append(callee)
        if callee is slow and called.count(slow) == 1:
            for _ in range(5):
                a.coordinator.gossip_round()
                net.drain()

    net.answered = dawdle
    while slow not in called:
        a.coordinator.gossip_round()
        net.drain()
    assert called.count(slow) == 1
    assert all(called.count(host) >= 4 for host in rest)


def test_a_flood_costs_only_the_flooder_and_only_its_gossip(net, hosts):
    flooder, victim, other, *_ = hosts
    summary = rpc.GossipRequest(summary=b"x")
    exhaust(net, flooder, victim, summary)
    assert net.call(other, victim.prefix, summary).buckets
    assert victim.prefix in anchored(flooder).cosigned
    net.time += SECOND
    assert net.call(flooder, victim.prefix, summary).buckets


def test_a_busy_peer_is_never_throttled_into_a_dispute(net, hosts):
    owner, busy, relay, *_ = hosts
    anchored(owner)
    net.linked = lambda *pair: busy.prefix not in pair
    later = anchored(owner)
    net.linked = lambda *_: True
    relay.coordinator.gossip.exchange(busy.entry)
    exhaust(net, busy, owner, rpc.ProveRequest(origin=later.origin, old_sizes=[1], new_size=2))
    watcher = busy.coordinator.watcher
    busy.coordinator.evidence_round()
    assert checkpoint_of(watcher.seen(later.origin)).size < later.size
    assert watcher.state(owner.entry) == "ok"
    net.time += SECOND
    busy.coordinator.evidence_round()
    assert checkpoint_of(watcher.seen(later.origin)) == later.checkpoint


def test_a_peer_that_was_away_catches_up_by_its_own_calls(net, hosts, monkeypatch):
    monkeypatch.setattr(gossip, "MAX_RUMOURS", 3)
    away, *rest = hosts
    away.crash()
    world = WORLD
    for port in range(7500, 7530):
        world = world.change(replace(world[away.prefix], peer_address=f"127.0.0.1:{port}"))
    for host in rest:
        host.install(world.federation.to_bytes())
    anchors = [anchored(host) for host in rest]
    away.restart()
    for _ in range(20):
        net.time += SECOND
        away.coordinator.gossip_round()
        net.drain()
    assert away.federation.version == world.federation.version
    for anchor in anchors:
        assert away.coordinator.book.of(anchor.origin).witnessed.checkpoint == anchor.checkpoint


def cosigns(witness, owner, root, seen_size):
    request = rpc.WitnessRequest(anchor=owner.party.head(4, root), seen_size=seen_size)
    with suppress(errors.Disputed):
        return bool(witness.service.witness(owner.entry, request).cosigned)
    return False


def test_a_witness_remembers_across_restarts(hosts):
    owner, witness, *_ = hosts
    assert cosigns(witness, owner, b"a" * 32, 0)
    witness.restart()
    assert cosigns(witness, owner, b"a" * 32, 4)
    witness.restart()
    assert not any(cosigns(witness, owner, b"b" * 32, size) for size in (0, 4))
    witness.restart()
    assert witness.coordinator.watcher.state(owner.entry) == "forked"


def test_racing_threads_get_at_most_one_history_cosigned(hosts):
    owner, *witnesses = hosts
    for witness in witnesses:
        watcher, together = witness.coordinator.watcher, threading.Barrier(8, timeout=60)
        looks = threading.local()

        # All have read that nothing was seen, in `accept` too, before any goes on.
        def seen(origin, read=watcher.seen, together=together, looks=looks):
            note = read(origin)
            looks.count = getattr(looks, "count", 0) + 1
            if looks.count == 2:
                together.wait()
            return note

        watcher.seen = seen
        with ThreadPoolExecutor(8) as pool:
            asked = [pool.submit(cosigns, witness, owner, bytes([n]) * 32, 0) for n in range(8)]
        assert sum(one.result() for one in asked) <= 1
        assert watcher.state(owner.entry) == "forked"


def test_a_dispute_that_is_settled_meanwhile_lets_no_other_head_through(hosts, monkeypatch):
    owner, witness, *_ = hosts
    size = anchored(owner).size
    monkeypatch.setattr(witness.coordinator.watcher, "check_undisputed", lambda _: None)
    stranger = WORLD.federation.check_head(owner.party.head(size + 5, bytes(32)))
    with pytest.raises(errors.Disputed):
        witness.coordinator.watcher.accept(owner.entry, stranger, {})


def test_a_peer_that_crashed_between_its_fork_proof_and_freezing_starts_frozen(hosts):
    host = hosts[0]
    smaller, larger = (host.party.head(1, root) for root in (bytes(32), EMPTY_ROOT))
    host.coordinator.forks.add(bundle.Fork(smaller=smaller, larger=larger))
    host.restart()
    with pytest.raises(errors.Frozen):
        host.commit()


def test_the_benchmark_meets_its_goal_at_a_small_size():
    small, large = Crowd(8, seed=1), Crowd(32, seed=1)
    assert small.round() / 8 == large.round() / 32
    assert large.spread(loss=0.2)[0] <= 10


def forked(party):
    return bundle.Fork(smaller=party.head(5, bytes(32)), larger=party.head(5, EMPTY_ROOT))


def test_a_proof_by_a_replaced_key_stops_no_log(hosts):
    owner, witness, *_ = hosts
    later = WORLD.change(owner.party.rotated("log"), heads=[anchored(owner).note.to_bytes()])
    for host in owner, witness:
        host.install(later.federation.to_bytes())
        with pytest.raises(errors.RetiredKey):
            host.coordinator.learn(rpc.Rumour(fork=forked(owner.party)), "c.example")
    assert not owner.coordinator.signer.frozen
    assert witness.coordinator.watcher.state(owner.entry) == "ok"


def test_a_removed_members_proof_still_spreads_and_its_anchor_is_reported_once(hosts, caplog):
    owner, holder, late, *_ = hosts
    heads = [anchored(host).note.to_bytes() for host in hosts]
    holder.coordinator.book.add(WORLD.federation.check_head(forked(owner.party).smaller))
    holder.coordinator.forks.add(forked(owner.party))
    later = WORLD.change(remove=[owner.prefix], heads=heads)
    for host in holder, late:
        host.install(later.federation.to_bytes())
    for _ in range(2):
        holder.restart()
        holder.coordinator.book.reload()
    assert caplog.text.count("no longer counts") == 1
    late.coordinator.gossip.exchange(holder.entry)
    assert late.coordinator.forks.of(owner.entry.origin) == holder.coordinator.forks.of(
        owner.entry.origin
    )
