import sqlite3
import threading
from functools import partial

import pytest

import fednode
from fednode.graph.fields.argument_types import RECEIVER
from fednode.graph.fields.object_state import MOST_BYTES, MOST_PARTS, state_of
from tests.support.governed import policy, refusal  # noqa: F401

SENT = []


class Holder:
    def __init__(self, name):
        self.name, self.own = name, self


class Account:
    bank = "first"

    def __init__(self, iban, count=0):
        self.iban, self.count, self.lock = iban, count, threading.Lock()

    def __call__(self, amount):
        SENT.append(self.iban)
        return len(SENT)

    wire = fednode.governed(name="wire")(__call__)
    keyed = fednode.governed(name="wire", key="k", parents=[])(__call__)

    @fednode.governed(name="wire", idempotent=True)
    def crash(self, amount):
        SENT.append(self.iban)
        raise KeyboardInterrupt

    @classmethod
    @fednode.governed(name="wire")
    def sweep(cls, amount):
        SENT.append(cls.bank)


class Savings(Account):
    pass


@pytest.fixture(autouse=True)
def nothing_sent():
    SENT.clear()


@pytest.fixture
def anew(bank, run):
    """Calls it as a new process would."""

    def call(method, amount=5000):
        with bank.run(run.lineage, actor="agent"):
            return method(amount)

    return call


CALLS = {
    "method": lambda run, one: one.wire(5000),
    "object": lambda run, one: run.call("tool", "wire", one, {"amount": 5000}),
    "bound": lambda run, one: run.call("tool", "wire", one.__call__, {"amount": 5000}),
    "governed": lambda run, one: fednode.governed(name="wire")(one.__call__)(5000),
    "partial": lambda run, one: run.call("tool", "wire", partial(one.__call__), {"amount": 5000}),
    "argument": lambda run, one: run.call(
        "tool", "wire", partial(Account.__call__, one), {"amount": 5000}
    ),
}


@pytest.mark.parametrize("how", CALLS)
@pytest.mark.parametrize("other", [Account("OTHER"), Savings("GOOD")], ids=["state", "class"])
def test_an_approval_admits_no_other_object(bank, run, how, other):
    call = partial(CALLS[how], run)
    with run:
        waiting = refusal(call, Account("GOOD"))
        bank.approve(waiting, actor="ada")
        refusal(call, other)
        call(Account("GOOD"))
    assert SENT == ["GOOD"]
    assert (waiting.fields, list(waiting.types)) == ({"amount": 5000}, [RECEIVER])
    stored = (one.value for node in bank.query(run.lineage) for one in node.encoded_fields)
    assert b"GOOD" not in b"".join(stored)


def test_a_class_is_bound_with_its_attributes(bank, run, monkeypatch):
    with run:
        bank.approve(refusal(Account.sweep, 5000), actor="ada")
        refusal(Savings.sweep, 5000)
        with monkeypatch.context() as patch:
            patch.setattr(Account, "bank", "second")
            refusal(Account.sweep, 5000)
        Account.sweep(5000)
    assert SENT == ["first"]


def test_state_is_followed_into_objects_but_not_connections():
    assert state_of(Account(Holder("a"))) == state_of(Account(Holder("a"))) is not None
    assert state_of(Account(Holder("a"))) != state_of(Account(Holder("b")))
    assert len({state_of(Account(one)) for one in ([1], (1,), ["1"], [1.0], [True], {1})}) == 6
    first, second = sqlite3.connect(":memory:"), sqlite3.connect(":memory:")
    assert state_of(Account(first)) == state_of(Account(second)) is not None
    first.close()
    second.close()


@pytest.mark.parametrize(
    "large", [[0] * MOST_PARTS, "x" * (MOST_BYTES + 1)], ids=["parts", "bytes"]
)
def test_no_approval_admits_an_object_too_large_to_read(bank, run, anew, large):
    with run:
        assert Account(large).wire(5) == 1
        waiting = refusal(Account(large).wire, 5000)
        bank.approve(waiting, actor="ada")
        refusal(Account(large).wire, 5000)
    assert "unbound" in waiting.types[RECEIVER][0]
    assert (anew(Account(large).wire, 5), len(SENT)) == (1, 1)


@pytest.mark.parametrize("method", ["wire", "keyed"])
def test_a_changed_object_needs_its_own_approval_and_runs_once(bank, run, anew, method):
    def wire(count):
        return anew(getattr(Account("A", count), method))

    first = refusal(wire, 0)
    assert refusal(wire, 1) == first
    bank.approve(first, actor="ada")
    second = refusal(wire, 1)
    assert (second != first, SENT) == (True, [])
    bank.approve(second, actor="ada")
    assert [wire(count) for count in (1, 0, 1, 2)] == [1] * 4


@pytest.mark.parametrize("counts", [(0, 1, 1), (0, 0, 0), (5, 6, 7)])
def test_a_loop_whose_object_changed_resumes_and_does_not_run_again(bank, run, counts):
    with run:
        for count in (0, 1):
            bank.approve(refusal(Account("A", count).wire, 5000), actor="ada")
        Account("A", 1).wire(5000)
        Account("A").wire(5)
    with bank.run(run.lineage, actor="agent"):
        for count in counts[:2]:
            refusal(Account("A", count).wire, 5000)
        assert (Account("A", counts[2]).wire(5000), Account("A", 9).wire(5)) == (1, 2)
    assert len(SENT) == 2


@pytest.mark.parametrize("restarts", [False, True])
def test_two_objects_that_wait_each_use_their_own_approval(bank, run, restarts):
    with run:
        for iban in "AB":
            bank.approve(refusal(Account(iban).wire, 5000), actor="ada")
    for _ in range(1 + 2 * restarts):
        with bank.run(run.lineage, actor="agent") if restarts else run:
            assert [Account(iban).wire(5000) for iban in "AB"] == [1, 2]
    assert SENT == ["A", "B"]


def test_a_step_in_doubt_does_not_lend_its_approval(bank, run, anew):
    bank.approve(refusal(anew, Account("A").crash), actor="ada")
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            anew(Account("A").crash)
    refusal(anew, Account("B").crash)
    assert SENT == ["A", "A"]


def test_a_step_in_doubt_stays_so_when_its_object_has_changed(run, anew):
    class Cancelled(Account):
        @fednode.governed
        def wire(self, amount):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        anew(Cancelled("A").wire, 5)
    with pytest.raises(fednode.InDoubt):
        anew(Cancelled("A", 1).wire, 5)


def test_no_argument_can_take_the_place_of_self(run):
    class Open:
        def __call__(self, **given):
            SENT.append(given)

    with run, pytest.raises(fednode.FednodeError, match="reserved"):
        fednode.governed(name="read")(Open())(**{RECEIVER: 1})
    with pytest.raises(fednode.FednodeError, match="reserved"):
        run.call("tool", "read", Open(), {RECEIVER: 1})
    assert SENT == []
