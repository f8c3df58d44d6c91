"""`refs`, `from_seq` and `field_bytes`, by which the console reads a stretch of a run."""

import pytest

import fednode
from fednode import Proposal
from fednode.errors import Forbidden, InvalidInput
from fednode.sdk.client.client import node_from
from fednode.v1 import api_pb2 as api
from tests.support.peers import VENDOR


def pages(peer, **request):
    answers = peer.endpoint.stream(api.QueryRequest(**request), api.QueryResponse)
    return [page.nodes for page in answers if page.nodes]


def nodes(peer, **request):
    return [node_from(one) for page in pages(peer, **request) for one in page]


def texts(bank, lineage, *lengths):
    return bank.commit_many(
        Proposal("tool", lineage, "read", fields={"text": "x" * length}) for length in lengths
    )


def test_a_run_is_read_from_a_place_or_by_refs(bank, lineage):
    made = texts(bank, lineage, 1, 2, 3)
    texts(bank, f"{lineage}/below", 1, 2, 3)
    for place in (0, 2, 3, 2**64 - 1):
        assert nodes(bank, lineage=lineage, from_seq=place) == made[place:]
    missing = made[0].ref[:-64] + "0" * 64
    refs = [made[2].ref, missing, made[0].ref, made[2].ref]
    assert nodes(bank, refs=refs) == [made[0], made[2]]
    assert nodes(bank, refs=refs, at=made[2].index) == [made[0]]
    assert nodes(bank, refs=[missing]) == []
    for bad in ({"refs": ["nonsense"]}, {"refs": [missing] * 501}, {"from_seq": 0}):
        with pytest.raises(InvalidInput):
            nodes(bank, **bad)


def test_the_largest_fields_stay_behind(bank, lineage):
    made = texts(bank, lineage, 10, 9000, 3000, 8000, 20)
    sent = [one for page in pages(bank, lineage=lineage, field_bytes=5000) for one in page]
    assert list(map(node_from, sent)) == made
    assert [bool(one.fields) for one in sent] == [True, False, True, False, True]
    assert [one.unsent_bytes // 1000 for one in sent] == [0, 9, 0, 8, 0]


@pytest.mark.parametrize("room", [1, 2**60])
def test_answers_stay_small_whatever_the_room_for_fields(embedded, lineage, room):
    labels = [f"{number:0120}" for number in range(1000)]
    made = embedded.bank.commit_many(
        Proposal("tool", lineage, "read", fields={"text": "x" * 100_000}, labels=labels)
        for _ in range(24)
    )
    answers = pages(embedded.bank, lineage=lineage, field_bytes=room)
    assert [node_from(one) for page in answers for one in page] == made
    assert max(sum(one.ByteSize() for one in page) for page in answers) < 1.5 * 2**20


@pytest.mark.parametrize("site", ["served", "on_postgresql"], indirect=True)
def test_a_confined_token_gets_nothing_from_outside_its_lineage(site, lineage, tmp_path):
    def exchange(name):
        run = site.bank.run(f"{lineage}/{name}")
        order = run.delegate("check", to=VENDOR)
        with site.vendor.accept(order.ref) as job:
            reply = job.reply(finding=name * 100)
        return [reply, order, run.receive(reply.ref)]

    above, own, other = texts(site.bank, lineage, 1), exchange("pay"), exchange("hr")
    refs = [node.ref for node in (*above, *other, *own)]
    site.bank.create_token("reader", "clerk", lineage=f"{lineage}/pay", out=tmp_path / "token")
    with fednode.connect(tmp_path / "token") as reader:
        for more in ({}, {"headers_only": True}, {"field_bytes": 1}):
            assert nodes(reader, refs=refs, **more) == own
        assert nodes(reader, refs=refs, lineage=lineage) == own[1:]
        assert nodes(reader, refs=refs, pending="waiting") == []
        for one_run in (False, True):
            assert nodes(reader, lineage=lineage, from_seq=0, one_run=one_run) == []
        with pytest.raises(Forbidden):
            nodes(reader, lineage=f"{lineage}/hr", from_seq=0)
