"""Threads that share a call each get their own answer."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import fednode
from fednode import Proposal
from fednode.errors import NoAnswer, ObjectsAway, Overloaded, UnresolvedParent
from tests.support.peers import BANK, eventually


@pytest.mark.parametrize("fault", [None, UnresolvedParent, ObjectsAway])
def test_one_thread_s_error_is_its_own(served, lineage, monkeypatch, fault):
    peer = fednode.connect(served.peers[BANK])
    remote, sizes, filled = peer.endpoint, [], threading.Event()
    call = remote._connection.call

    def once_the_rest_wait(request, reply):
        sizes.append(len(request.proposals))
        filled.wait()
        if fault is ObjectsAway and any(one.parents for one in request.proposals):
            raise ObjectsAway("its body cannot be put")
        return call(request, reply)

    def commit(number):
        parents = ["absent"] if fault and number == 5 else []
        name = "wire" if number == 6 else "work"
        return peer.commit(Proposal("tool", lineage, name, parents, {"amount": 1000 + number}))

    monkeypatch.setattr(remote._connection, "call", once_the_rest_wait)
    with peer, ThreadPoolExecutor(10) as pool:
        futures = [pool.submit(commit, number) for number in range(10)]
        eventually(lambda: len(remote._linked().shared._waiting) + sum(sizes) == 10)
        filled.set()
        errors = {number: type(f.exception()) for number, f in enumerate(futures) if f.exception()}
    assert errors == {6: fednode.Refused} | ({5: fault} if fault else {})
    assert max(sizes) > 2
    stored = {node.ref: node.fields["amount"] for node in served.bank.query(lineage, kind="tool")}
    assert stored == {f.result().ref: 1000 + n for n, f in enumerate(futures) if n not in errors}


def test_a_lost_answer_is_not_reported_as_nothing_done(served, lineage, monkeypatch):
    with fednode.connect(served.peers[BANK], retry_for=0.1) as peer:
        errors = iter([NoAnswer("lost")])

        def fail(*_):
            raise next(errors, Overloaded("busy"))

        monkeypatch.setattr(peer.endpoint._connection, "call", fail)
        with pytest.raises(NoAnswer):
            peer.commit(Proposal("tool", lineage, "work"))
