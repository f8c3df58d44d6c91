"""What crosses between partitions, and what is refused on arrival."""

import pytest

from fednode import Proposal, errors
from fednode.federation.service import PeerService
from fednode.federation.witness.watcher import size_of
from fednode.graph.refs import Ref
from fednode.v1 import peer_pb2 as rpc
from tests.support.peers import BANK, NOTARY, VENDOR


def offer(net, *share_with):
    fields = {"account": "DE89-3704"}
    return net.bank.commit(
        Proposal("tool", f"{BANK}/run", "work", fields=fields, share_with=share_with)
    ).ref


def use(peer, ref):
    return peer.commit(Proposal("tool", f"{peer.partition}/run", "use", parents=[ref]))


def delegate(net):
    run = net.bank.run(f"{BANK}/run")
    return run.delegate("screen", to=VENDOR, scope=["*"], fields={"payee": "Acme"}).ref


def answer_to(net, caller, ref):
    request = rpc.ResolveRequest(ids=[Ref.parse(ref).id])
    service = PeerService(net.members[BANK])
    return service.resolve(net.members[caller].partition.entry, request).SerializeToString()


def test_not_yours_and_not_there_are_alike(net):
    ref, absent = offer(net, VENDOR), f"{BANK}@sha256:{'0' * 64}"
    assert use(net.vendor, ref).parents == [ref]
    assert answer_to(net, NOTARY, ref) == answer_to(net, NOTARY, absent)
    messages = set()
    for asked in (ref, absent):
        with pytest.raises(errors.UnresolvedParent) as raised:
            use(net.notary, asked)
        messages.add(str(raised.value).replace(asked, ""))
    assert len(messages) == 1
    assert list(net.notary.query(f"{NOTARY}/run")) == []


def test_only_the_fields_of_a_message_cross(net):
    shared, order = offer(net, VENDOR), delegate(net)
    assert b"DE89" not in answer_to(net, VENDOR, shared)
    assert b"Acme" in answer_to(net, VENDOR, order)
    assert b"Acme" not in answer_to(net, NOTARY, order)
    use(net.vendor, shared)
    assert net.vendor.get(shared).fields == {}
    assert net.vendor.accept(order).request.fields == {"payee": "Acme"}


def replace_in(message, name, old, new):
    setattr(message, name, getattr(message, name).replace(old, new))


def change_body(reply):
    body = reply.nodes[0].body
    body.ParseFromString(body.SerializeToString().replace(b"Acme", b"Evil"))


LIES = {
    "header": lambda reply: replace_in(reply.nodes[0], "header", b"screen", b"scream"),
    "cut header": lambda reply: setattr(reply.nodes[0], "header", reply.nodes[0].header[:-3]),
    "index": lambda reply: setattr(reply.nodes[0], "index", 0),
    "huge index": lambda reply: setattr(reply.nodes[0], "index", 2**64 - 1),
    "proof": lambda reply: reply.nodes[0].inclusion.__setitem__(0, bytes(32)),
    "no proof": lambda reply: reply.nodes[0].ClearField("inclusion"),
    "body": change_body,
    "no body": lambda reply: reply.nodes[0].ClearField("body"),
    "head": lambda reply: replace_in(reply, "head", b"/1\n", b"/1\n1"),
    "no head": lambda reply: reply.ClearField("head"),
}


@pytest.mark.parametrize("lie", LIES)
def test_an_answer_that_does_not_check_is_refused(net, lie):
    offer(net)
    order = delegate(net)
    net.alter = lambda reply: isinstance(reply, rpc.ResolveResponse) and LIES[lie](reply)
    with pytest.raises(errors.BadProof, match=BANK):
        use(net.vendor, order)
    with pytest.raises(errors.NotFound):
        net.vendor.get(order)
    net.alter = lambda reply: None
    assert net.vendor.accept(order).request.fields == {"payee": "Acme"}


def test_what_no_commitment_covers_is_not_kept(net):
    def hide(reply):
        if isinstance(reply, rpc.ResolveResponse):
            for part in (reply.nodes[0].body, reply.nodes[0].body.fields[0]):
                part.MergeFromString(b"\x7a\x06hidden")

    order, net.alter = delegate(net), hide
    assert net.vendor.accept(order).request.fields == {"payee": "Acme"}
    with net.members[VENDOR].partition.store.reading() as tables:
        ((body,),) = tables.session.all("SELECT body FROM foreign_nodes")
    assert b"Acme" in body and b"hidden" not in body


def test_a_true_answer_about_another_node_is_refused(net):
    asked, other = offer(net, VENDOR), offer(net, VENDOR)
    swapped = answer_to(net, VENDOR, other)
    net.alter = lambda reply: reply.ParseFromString(swapped)
    with pytest.raises(errors.UnresolvedParent):
        use(net.vendor, asked)


def test_an_owner_that_will_not_join_its_heads_is_unreconciled_until_it_does(net):
    def drop_proofs(reply):
        for name in {"consistency", "proofs"} & set(reply.DESCRIPTOR.fields_by_name):
            reply.ClearField(name)

    use(net.vendor, offer(net, VENDOR))
    later, net.alter = offer(net, VENDOR), drop_proofs
    with pytest.raises(errors.Disputed):
        use(net.vendor, later)
    assert len([*net.vendor.query(f"{VENDOR}/run")]) == 1
    assert net.vendor.status()["peers"][0]["state"] == "unreconciled"
    net.alter = lambda reply: None
    net.members[VENDOR].evidence_round()
    assert use(net.vendor, later).parents == [later]


@pytest.mark.parametrize("failure", [errors.NoAnswer, errors.Closed])
def test_a_call_that_breaks_off_is_no_dispute(net, failure):
    def break_off(reply):
        if isinstance(reply, rpc.ProveResponse):
            raise failure("the call broke off")
        if isinstance(reply, rpc.ResolveResponse):
            reply.ClearField("consistency")

    use(net.vendor, offer(net, VENDOR))
    later, net.alter = offer(net, VENDOR), break_off
    with pytest.raises(failure):
        use(net.vendor, later)
    vendor = net.members[VENDOR]
    assert vendor.watcher.state(net.members[BANK].partition.entry) == "ok"


@pytest.mark.parametrize("is_reply", [False, True])
def test_a_message_of_too_many_values_is_refused_before_it_is_parsed(net, monkeypatch, is_reply):
    fields = {"many": [0] * 200}
    run = net.bank.run(f"{BANK}/run")
    order = run.delegate("screen", to=VENDOR, scope=["*"], fields=fields)
    take, ref = (lambda ref: net.vendor.accept(ref).request), order.ref
    if is_reply:
        take, ref = run.receive, net.vendor.accept(order.ref).reply(**fields).ref
    with monkeypatch.context() as lowered:
        lowered.setattr("fednode.graph.limits.json_values.MAX_JSON_VALUES", 200)
        lowered.setattr("fednode.federation.exchange.check_encoded", None)
        with pytest.raises(errors.LimitExceeded, match="JSON values"):
            take(ref)
    assert take(ref)


def seen_of_bank(net):
    """In memory, and on disk."""
    vendor, origin = net.members[VENDOR], net.members[BANK].partition.entry.origin
    with vendor.partition.store.reading() as tables:
        stored = tables.heads.watches()[origin].seen
        assert all(one.is_proven for one in tables.heads.sightings(origin))
    return size_of(vendor.watcher.seen(origin)), size_of(stored)


def test_a_new_head_is_stored_in_the_write_of_the_node_that_rests_on_it(net, monkeypatch):
    use(net.vendor, offer(net, VENDOR))
    store, writes, later = net.members[VENDOR].partition.store, [], offer(net, VENDOR)
    write = store.write
    monkeypatch.setattr(store, "write", lambda work: writes.append(work) or write(work))
    assert use(net.vendor, later).parents == [later]
    assert len(writes) == 1
    assert seen_of_bank(net) == (net.bank.status()["size"],) * 2


@pytest.mark.parametrize("fails", ["in the write", "before it"])
def test_a_head_is_kept_when_its_request_fails(net, fails):
    step = {"kind": "tool", "lineage": f"{VENDOR}/run", "name": "use", "key": "taken"}
    net.vendor.commit(Proposal(**step, parents=[offer(net, VENDOR)]))
    absent = [f"{NOTARY}@sha256:{'0' * 64}"] * (fails == "before it")
    later = offer(net, VENDOR)
    with pytest.raises(errors.UnresolvedParent if absent else errors.KeyConflict):
        net.vendor.commit(Proposal(**step, parents=[later, *absent]))
    assert seen_of_bank(net) == (net.bank.status()["size"],) * 2
    with pytest.raises(errors.NotFound):
        net.vendor.get(later)


def test_a_head_does_not_wait_for_an_upload(net, monkeypatch):
    """Or a smaller anchor would meanwhile be cosigned as if nothing larger had been seen."""
    bodies, seen = net.members[VENDOR].partition.store.bodies, []
    use(net.vendor, offer(net, VENDOR))
    uploaded, later = bodies.uploaded, offer(net, VENDOR)
    monkeypatch.setattr(bodies, "is_large", lambda size: True)
    monkeypatch.setattr(
        bodies, "uploaded", lambda some: seen.append(seen_of_bank(net)) or uploaded(some)
    )
    assert use(net.vendor, later).parents == [later]
    assert seen == [(net.bank.status()["size"],) * 2]


@pytest.mark.parametrize("then", ["accept", "cosign"])
def test_a_head_that_was_stored_by_a_write_in_doubt_is_not_set_back(net, monkeypatch, then):
    bank, vendor = net.members[BANK].partition, net.members[VENDOR]
    store = vendor.partition.store

    def head_over(ref):
        answer = rpc.ResolveResponse.FromString(answer_to(net, VENDOR, ref))
        return bank.federation.check_head(answer.head)

    use(net.vendor, ref := offer(net, VENDOR))
    first, between = head_over(ref), head_over(offer(net, VENDOR))
    write, writes, later = store.write, [], offer(net, VENDOR)

    def lose_the_database(work):
        if not writes:
            writes.append(write(work))
        raise errors.DatabaseAway("the connection ended before the answer")

    with monkeypatch.context() as patch, pytest.raises(errors.DatabaseAway):
        patch.setattr(store, "write", lose_the_database)
        use(net.vendor, later)
    assert len([*net.vendor.query(f"{VENDOR}/run")]) == 2
    if then == "accept":
        vendor.watcher.accept(bank.entry, between, {})
    else:
        vendor.watcher.record_cosigned(bank.entry, first)
    assert seen_of_bank(net) == (net.bank.status()["size"],) * 2
