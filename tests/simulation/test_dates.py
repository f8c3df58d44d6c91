"""The time in a cosignature, on a calm network with a clock that we turn."""

from unittest.mock import patch

import pytest

import fednode
from fednode import errors
from fednode.federation.anchoring import for_disclosure
from fednode.federation.anchoring.dated import DatedAnchors
from fednode.federation.status import status_of
from fednode.federation.witness.guest_logs import GuestLogs
from fednode.federation.witness.overdue_anchors import PATIENCE_SECONDS, unanchored_seconds
from fednode.graph.times import SECOND
from fednode.partition.auth.caller import THE_OWNER
from fednode.partition.census import take_census
from fednode.partition.disclosure import bundle as disclosure
from fednode.partition.disclosure.scope import Terms
from fednode.proof import bundle
from fednode.proof.bundle_request import RUNS, Ask
from fednode.proof.trusted_core.periods import Bounds
from fednode.store.schema import DATED_ANCHOR
from fednode.tlog.checkpoint import cosigned_at
from fednode.tlog.merkle import EMPTY_ROOT
from fednode.tlog.note import Note
from fednode.tlog.witness_protocol import Refusal, write_request
from fednode.v1 import api_pb2 as api
from fednode.v1 import peer_pb2 as rpc
from tests.simulation.host import Host
from tests.simulation.network import Network
from tests.support.trust import NOW, make_federation, make_party

WORLD = make_federation(*(f"{name}.example" for name in "abcd"))
SHOP = make_party("shop.example")


@pytest.fixture
def net():
    net = Network(1)
    net.hosts = {name: Host(net, party, WORLD.federation) for name, party in WORLD.parties.items()}
    return net


@pytest.fixture
def hosts(net):
    return list(net.hosts.values())


def held_back(owner):
    owner.commit()
    partition = owner.coordinator.partition
    head = owner.coordinator.signer.sign(take_census(partition.store, partition.events))
    return owner.federation.check_head(head.note)


def date(witness, owner, anchor):
    """Seconds from the start, by the witness's own answer."""
    replies = []
    owner.network.answered = lambda _callee, _request, reply: replies.append(reply)
    owner.coordinator.anchoring._ask(witness.entry, anchor)
    return cosigned_at(Note.parse(replies[-1].cosigned), witness.party.witness.verifier) - NOW


def exchange(witness, owner):
    witness.commit([str(owner.commit(share_with=[witness.prefix]))])


def failed_exchange(witness, owner):
    with pytest.raises(errors.UnresolvedParent):
        witness.commit([str(owner.commit())])


def gossip(witness, owner):
    owner.commit()
    witness.coordinator.learn(rpc.Rumour(anchor=owner.coordinator.signer.head().note), "c.example")


def unfinished_request(witness, owner):
    request = rpc.WitnessRequest(anchor=held_back(owner).note.to_bytes(), seen_size=999)
    assert not witness.service.witness(owner.entry, request).cosigned


def forget_sightings(host):
    """As in a store of the first release."""
    host.disk.run("DELETE FROM meta WHERE name LIKE 'sightings %'")
    host.restart()


@pytest.mark.parametrize("renewal", [False, True])
@pytest.mark.parametrize("sight", [exchange, failed_exchange, gossip, unfinished_request])
def test_an_old_anchor_is_dated_when_a_later_head_was_first_seen(net, hosts, sight, renewal):
    owner, witness, *_ = hosts
    anchor = held_back(owner)
    if renewal:
        assert date(witness, owner, anchor) == 0
    for _ in range(3):
        net.time += 5 * SECOND
        sight(witness, owner)
    witness.restart()
    net.time += 100 * SECOND
    assert date(witness, owner, anchor) == 5
    assert date(witness, owner, held_back(owner)) == 115


def test_a_busy_owner_gets_a_fresh_quorum_and_no_report(net, hosts):
    owner, *witnesses = hosts
    for _ in range(20):
        owner.commit()
        anchor, made = owner.coordinator.anchoring.anchor(), net.time // SECOND
        for _ in range(3):
            net.time += SECOND
            for witness in witnesses:
                exchange(witness, owner)
        best = owner.coordinator.anchoring.collect()
        net.drain()
        assert (best.size, best.as_of) == (anchor.size, made + 1)
        assert not any(status_of(witness.coordinator).warnings for witness in witnesses)


def test_a_long_lapse_takes_bounded_room_and_gives_a_true_date_or_none(net, hosts):
    owner, witness, *_ = hosts
    anchors = []
    for _ in range(80):
        anchors.append(held_back(owner))
        net.time += SECOND
        exchange(witness, owner)
    with witness.coordinator.partition.store.reading() as tables:
        assert len(tables.heads.sightings(owner.entry.origin)) == 32
    for true, anchor in enumerate(anchors, 1):
        if 8 < true <= 57:
            with pytest.raises(errors.Disputed, match="unknown time"):
                date(witness, owner, anchor)
        else:
            assert date(witness, owner, anchor) == true


def boast_in_an_exchange(witness, owner, head):
    with patch.object(owner.service, "resolve", lambda *_: rpc.ResolveResponse(head=head)):
        failed_exchange(witness, owner)


def boast_by_gossip(witness, _owner, head):
    witness.coordinator.learn(rpc.Rumour(anchor=head), "c.example")


def boast_in_a_request(witness, owner, head):
    witness.service.witness(owner.entry, rpc.WitnessRequest(anchor=head, seen_size=999))


@pytest.mark.parametrize("grows_first", [False, True])
@pytest.mark.parametrize("boast", [boast_in_an_exchange, boast_by_gossip, boast_in_a_request])
def test_a_made_up_head_dates_nothing_and_is_a_dispute(net, hosts, boast, grows_first):
    owner, witness, *_ = hosts
    boast(witness, owner, owner.party.head(12, bytes(32)))
    witness.restart()
    net.time += 100 * SECOND
    anchor = held_back(owner)
    while grows_first and owner.coordinator.partition.store.size < 11:
        owner.commit()
    if grows_first:
        exchange(witness, owner)
    with pytest.raises(errors.Disputed):
        date(witness, owner, anchor)
    assert witness.coordinator.watcher.state(owner.entry) == (
        "forked" if grows_first else "unreconciled"
    )


@pytest.mark.parametrize("lies", [False, True])
def test_a_made_up_head_hides_no_run_from_a_period(net, hosts, tmp_path, lies):
    owner, *witnesses = hosts
    coordinator, top, out = owner.coordinator, "a.example/pay", tmp_path / "list.fedproof"

    def work(*runs):
        for run in runs:
            coordinator.commit(
                [api.Proposal(kind="tool", lineage=f"{top}/{run}", name="w")], THE_OWNER
            )
        net.time += 5 * SECOND
        coordinator.anchor_round()
        net.drain()
        return coordinator.anchoring.newest

    work("old")
    for witness in witnesses if lies else ():
        boast_in_an_exchange(witness, owner, owner.party.head(12, bytes(32)))
    net.time += 100 * SECOND
    period = Bounds(net.time, net.time + 8 * SECOND)
    hidden, last = work("hidden"), work(*["shown"] * 12)
    shipment = for_disclosure.disclose(
        coordinator, Ask([top], RUNS, period=period), Terms("a.example", reach="a.example")
    ).shipment
    store = coordinator.partition.store
    records = disclosure.records(store, shipment, last, WORLD.federation, (), hidden, None)
    out.write_bytes(b"".join(bundle.encode(records)))
    bounds = {"after": period.after // SECOND, "before": period.before // SECOND}
    report = fednode.verify(out, trust=WORLD.federation, expect_runs=top, strict=True, **bounds)
    assert report.verdict == "insufficient"
    assert hidden.has_quorum != lies
    assert all((one.coordinator.watcher.state(owner.entry) == "ok") != lies for one in witnesses)


def test_an_owner_that_is_silent_about_a_head_gets_no_date_until_it_proves_it(net, hosts):
    owner, witness, *_ = hosts
    anchor = held_back(owner)
    net.time += 5 * SECOND
    gossip(witness, owner)
    net.time += 5 * SECOND
    net.linked = lambda caller, _callee: caller != witness.prefix
    with pytest.raises(errors.NoAnswer):
        date(witness, owner, anchor)
    assert witness.coordinator.watcher.state(owner.entry) == "ok"
    net.linked = lambda *_: True
    assert date(witness, owner, anchor) == 5


def test_a_retired_keys_made_up_head_lends_its_time_to_no_real_one(net, hosts):
    owner, witness, *_ = hosts
    start = held_back(owner)
    boast_in_an_exchange(witness, owner, owner.party.head(99, bytes(32)))
    net.time += 50 * SECOND
    exchange(witness, owner)
    anchor = held_back(owner)
    net.time += 5 * SECOND
    exchange(witness, owner)
    later = WORLD.change(owner.party.rotated("log"), heads=[start.note.to_bytes()])
    owner.party = later[owner.prefix]
    for host in hosts:
        host.install(later.federation.to_bytes())
    net.time += 5 * SECOND
    anchor = owner.federation.check_head(owner.party.head(anchor.size, anchor.root))
    assert date(witness, owner, anchor) == 55


def test_witnesses_outside_an_exchange_hear_of_it_and_report_the_lapse(net, hosts):
    owner, taker, *others = hosts
    anchor = held_back(owner)
    exchange(taker, owner)
    net.time += 2 * SECOND
    taker.coordinator.evidence_round()
    for other in others:
        taker.coordinator.gossip.exchange(other.entry)
    net.time += (PATIENCE_SECONDS + 1) * SECOND
    assert [date(one, owner, anchor) for one in (taker, *others)] == [0, 2, 2]
    for witness in taker, *others:
        witness.restart()
        (warning,) = status_of(witness.coordinator).warnings
        assert warning.startswith("a.example has stopped anchoring")
    assert unanchored_seconds(taker.coordinator)[owner.prefix] == PATIENCE_SECONDS + 3
    owner.coordinator.anchor_round()
    net.drain()
    assert not any(status_of(witness.coordinator).warnings for witness in hosts)


def test_a_head_that_the_first_release_stored_bars_older_anchors(net, hosts):
    owner, witness, *_ = hosts
    anchor = held_back(owner)
    exchange(witness, owner)
    forget_sightings(witness)
    net.time += 9 * SECOND
    covering = held_back(owner)
    exchange(witness, owner)
    with pytest.raises(errors.Disputed, match="unknown time"):
        date(witness, owner, anchor)
    assert date(witness, owner, covering) == 9


@pytest.mark.parametrize("joins", [True, False])
def test_a_later_generation_ends_new_dates_for_the_old_one(net, hosts, joins):
    owner, witness, *_ = hosts
    anchor = held_back(owner)
    later = WORLD.change(owner.party.next_generation(), heads=[anchor.note.to_bytes()])
    rumour = rpc.Rumour(manifest=later.federation.notes_after(1)[0])
    if joins:
        witness.coordinator.learn(rumour, "c.example")
        with pytest.raises(errors.Disputed, match="has ended"):
            date(witness, owner, anchor)
        return

    def lacks_keys(_manifest):
        raise errors.BadManifest("it lists other keys for this peer")

    witness.coordinator._install = lacks_keys
    with pytest.raises(errors.BadManifest):
        witness.coordinator.learn(rumour, "c.example")
    witness.restart()
    with pytest.raises(errors.Disputed, match="later head"):
        date(witness, owner, anchor)


def test_a_thiefs_head_stops_cosignatures_only_until_the_key_is_rotated(net, hosts):
    owner, witness, *_ = hosts
    anchor = held_back(owner)
    witness.coordinator.learn(rpc.Rumour(anchor=owner.party.head(10**9, bytes(32))), "c.example")
    later = WORLD.change(owner.party.rotated("log"), heads=[anchor.note.to_bytes()])
    owner.party = later[owner.prefix]
    for host in hosts:
        host.install(later.federation.to_bytes())
    net.time += 9 * SECOND
    assert date(witness, owner, held_back(owner)) == 9


def test_rotating_the_key_does_not_shed_a_node_that_was_taken(net, hosts):
    owner, witness, *_ = hosts
    anchor = held_back(owner)
    exchange(witness, owner)
    later = WORLD.change(owner.party.rotated("log"), heads=[anchor.note.to_bytes()])
    for host in hosts:
        host.install(later.federation.to_bytes())
    net.time += 9 * SECOND
    assert date(witness, owner, anchor) == 0


def guest_date(witness, parties, head, old=0):
    """Each call is a new start of the service."""
    logs = GuestLogs(witness.coordinator, {one.origin: [one.log.verifier] for one in parties})
    line = logs.add_checkpoint(write_request(old, [], Note.parse(head)))
    return cosigned_at(Note.parse(head + line), witness.party.witness.verifier) - NOW


def test_a_guests_refused_checkpoint_counts_as_seen_until_its_key_is_replaced(net, hosts):
    witness, head = hosts[0], SHOP.head(1, bytes(32))
    assert guest_date(witness, [SHOP], head) == 0
    net.time += 5 * SECOND
    with pytest.raises(Refusal):
        guest_date(witness, [SHOP], SHOP.head(7, bytes(32)), old=1)
    witness.restart()
    net.time += 5 * SECOND
    assert guest_date(witness, [SHOP], head, old=1) == 5
    rotated = SHOP.rotated("log")
    assert guest_date(witness, [rotated], rotated.head(1, bytes(32)), old=1) == 10


def test_a_guests_later_generation_counts_as_a_later_head(net, hosts):
    witness, head = hosts[0], SHOP.head(1, bytes(32))
    both = [SHOP, SHOP.next_generation(), make_party("other.example")]
    assert guest_date(witness, both, head) == 0
    net.time += 5 * SECOND
    assert guest_date(witness, both, both[1].head(0, EMPTY_ROOT)) == 5
    net.time += 5 * SECOND
    assert guest_date(witness, both, head, old=1) == 5
    assert guest_date(witness, both, both[2].head(1, bytes(32))) == 10
    forget_sightings(witness)
    with pytest.raises(Refusal, match="later head"):
        guest_date(witness, both, head, old=1)


@pytest.mark.parametrize("later", [SHOP, SHOP.next_generation()])
def test_a_guests_unproven_checkpoint_dates_no_new_one(net, hosts, later):
    witness, both = hosts[0], [SHOP, SHOP.next_generation()]
    with pytest.raises(Refusal):
        guest_date(witness, both, later.head(12, bytes(32)), old=3)
    net.time += 100 * SECOND
    with pytest.raises(Refusal, match="later head"):
        guest_date(witness, both, SHOP.head(4, bytes(32)))
    assert guest_date(witness, both, later.head(13, bytes(32))) == 100


def test_old_anchors_are_thinned_and_still_enclose_every_period(net, hosts):
    owner, hour = hosts[0], 3600 * SECOND
    day, coordinator = 24 * hour, owner.coordinator
    midnight = net.time = (net.time // day + 1) * day

    def anchor_at(time):
        net.time = time
        owner.commit()
        coordinator.anchor_round()
        net.drain()
        return coordinator.anchoring.newest.size

    def kept():
        with coordinator.partition.store.reading() as tables:
            return sorted(int(name.split()[2]) for name in tables.meta.names(DATED_ANCHOR))

    def enclosing(after, before):
        dated = DatedAnchors(coordinator.partition, coordinator.anchoring.newest)
        return dated.opening(midnight + after).size, dated.closing(midnight + before).size

    sizes = [anchor_at(midnight + SECOND + step * hour // 4) for step in range(12)]
    assert kept() == sizes
    assert enclosing(hour * 3 // 2, hour * 3 // 2) == (sizes[5], sizes[6])
    recent = [anchor_at(midnight + 2 * day + step * SECOND) for step in range(3)]
    assert kept() == [*(sizes[at] for at in (0, 3, 4, 7, 8, 11)), *recent]
    assert enclosing(hour * 3 // 2, hour * 3 // 2) == (sizes[4], sizes[7])
    assert enclosing(hour, 2 * hour) == (sizes[3], sizes[8])
    last = anchor_at(midnight + 100 * day)
    assert kept() == [sizes[0], sizes[11], recent[0], recent[2], last]
    assert enclosing(hour, 2 * hour) == (sizes[0], sizes[11])
