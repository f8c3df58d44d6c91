"""A long value travels as edits to a stored one, which gives a token nothing that it lacked."""

import hashlib
import json
import secrets
from concurrent.futures import ThreadPoolExecutor

import fednode
from benchmarks.counted_link import counted
from fednode import Proposal
from fednode.daemon.local import LocalFederation
from fednode.graph.fields.values import BYTES, JSON
from fednode.graph.limits.json_values import MAX_JSON_VALUES
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb
from tests.support.peers import BANK, cli
from tests.support.sites import rejected


def messages(count):
    return [secrets.token_hex(500) for _ in range(count)]


def say(peer, lineage, history):
    return peer.commit(Proposal("prompt", lineage, "model", fields={"messages": history}))


def store(peer, lineage, value):
    return peer.commit(Proposal("tool", lineage, "keep", fields={"a": value}))


def send_edits(peer, lineage, index, value, splices=(), name="a", times=1, **changed):
    """Claims that the splices turn that node's field into `value`."""
    edits = {"encoding": BYTES, "base_index": index, "base_field": name, "splices": splices}
    edits |= {"sha256": hashlib.sha256(value).digest(), **changed}
    proposal = api.Proposal(
        kind="tool", lineage=lineage, name="copy", fields=[pb.Field(name="a")], spliced=[edits]
    )
    request = api.CommitRequest(proposals=[proposal] * times)
    return peer.get(peer.endpoint._connection.call(request, api.CommitResponse).receipts[0].ref)


def test_a_base_that_is_anothers_or_erased_is_as_one_that_is_absent(served, lineage, tmp_path):
    bank, own, value = served.bank, f"{lineage}/own", secrets.token_bytes(5000)
    token = tmp_path / "token"
    create = ["token", "create", "--scope=agent", "--actor=agent", "--lineage", own, "--out", token]
    cli(*create, "-C", served.peers[BANK])
    readable, erased, others = (store(bank, one, value) for one in (own, own, f"{own}-not"))
    bank.erase(erased, ["a"])
    answers = set()
    with fednode.connect(token) as agent:
        assert send_edits(agent, own, readable.index, value).fields == {"a": value}
        for index in (erased.index, others.index, 0, 2**64 - 1):
            for guess in (value, value[::-1], b"", bytes(5000)):
                with rejected(bank, "not-found") as raised:
                    send_edits(agent, own, index, guess)
                answers.add(str(raised.value))
    assert len(answers) == 1


def test_the_rebuilt_value_is_checked_as_a_whole_one_is(served, lineage):
    bank, value = served.bank, b"[" * 3000 + b"]" * 3000
    base = store(bank, lineage, value).index
    for code, changed in [
        ("unencodable-field", {"encoding": JSON}),
        ("not-found", {"splices": [{"start": 2**32 - 1, "removed": 2**32 - 1, "added": b"x"}]}),
        ("not-found", {"name": "b"}),
        ("invalid-input", {"field": 1}),
        ("invalid-input", {"splices": [{}] * 9}),
    ]:
        with rejected(bank, code):
            send_edits(bank, lineage, base, value, **changed)
    many = b"[" + b"0," * 3000 + b"0]"
    base, added = store(bank, lineage, many).index, b"0," * MAX_JSON_VALUES
    with rejected(bank, "limit-exceeded"):
        value = b"[" + added[: -2 * 2000] + many[1:]
        splices = [{"start": 1, "added": added[: -2 * 2000]}]
        send_edits(bank, lineage, base, value, splices, encoding=JSON)


def test_a_list_that_goes_on_is_accepted_only_if_all_of_it_is_json(served, lineage):
    bank, said = served.bank, messages(4)

    def extend(index, base, added):
        splices = [{"start": len(base) - 1, "removed": 1, "added": added}]
        return send_edits(bank, lineage, index, base[:-1] + added, splices, encoding=JSON)

    index, base = store(bank, lineage, said).index, json.dumps(said, separators=",:").encode()
    assert extend(index, base, b',{"a":1}]').fields == {"a": [*said, {"a": 1}]}
    deep = b"," + b"[" * 200 + b"]" * 201
    for added in (b",]", b",1", b".5]", b"1]", b",1]]", b',{"a":1,"a":2}]', b',"\xff"]', deep):
        with rejected(bank, "unencodable-field"):
            extend(index, base, added)
    # Nothing has parsed a base of raw bytes.
    raw = b"{" + base[1:]
    index = store(bank, lineage, raw).index
    for added in (b"]", b",1]"):
        with rejected(bank, "unencodable-field"):
            extend(index, raw, added)
    empty = b"[" + b" " * 3000 + b"]"
    splices = [{"removed": len(raw), "added": empty}]
    index = send_edits(bank, lineage, index, empty, splices, encoding=JSON).index
    with rejected(bank, "unencodable-field"):
        extend(index, empty, b",1]")


def test_a_small_request_cannot_make_the_peer_hold_much(served, lineage):
    bank, value = served.bank, secrets.token_bytes(200_000)
    base = store(bank, lineage, value).index
    for _ in range(10):
        with rejected(bank, "not-found"):
            send_edits(bank, lineage, base, value, times=10_000)
    assert send_edits(bank, lineage, base, value).fields == {"a": value}


def test_a_chat_goes_on_whatever_becomes_of_its_last_turn(tmp_path):
    said, run = messages(40), f"{BANK}/chat"
    with LocalFederation(tmp_path, [BANK]) as peers:
        peers.start()
        with counted(peers[BANK]) as (bank, traffic):

            def is_sent_whole(turn):
                before = traffic.sent
                nodes.append(say(bank, run, said[:turn]))
                assert bank.get(nodes[-1]).fields == {"messages": said[:turn]}
                return traffic.sent - before > 10_000

            nodes = []
            assert [is_sent_whole(30), is_sent_whole(31)] == [True, False]
            bank.erase(nodes[-1], ["messages"])
            assert [is_sent_whole(32), is_sent_whole(33)] == [True, False]
            bank.compact("0s")
            assert [is_sent_whole(34), is_sent_whole(35)] == [True, False]
            assert bank.get(nodes[1]).erased == ["messages"]
        with fednode.connect(peers[BANK], retry_for=30) as bank:
            say(bank, run, said[:36])
            peers.stop(kill=True)
            peers.start()
            assert bank.get(say(bank, run, said)).fields == {"messages": said}


def test_threads_and_batches_keep_their_own_values(served, lineage):
    bank = served.bank

    def chat(number):
        said, run = messages(8), f"{lineage}/{number}"
        for turn in range(3, 8):
            fields = [{"all": said[:turn], "most": said[1:turn]}, {"all": said[: turn + 1]}]
            nodes = bank.commit_many(Proposal("prompt", run, "model", fields=f) for f in fields)
            assert [bank.get(one).fields for one in nodes] == fields

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(chat, range(4)))
