"""A step that diverges makes as many requests however many branches came before it, to a limit."""

import pytest
from pydantic import SecretStr

import fednode
from benchmarks.shapes import RUN
from fednode.daemon.local import LocalFederation
from fednode.errors import Erased
from fednode.graph.proposal import MAX_KEY_CHARS
from fednode.sdk.run import branches
from tests.cost.statements import rows_read
from tests.support.peers import BANK


@pytest.fixture
def peer(tmp_path):
    with fednode.open(LocalFederation(tmp_path, [BANK])[BANK]) as peer:
        yield peer


def pay(peer, fields, **options):
    """Whether its effect ran."""
    effects = []
    run = peer.run(RUN, on_divergence="branch")
    run.call("tool", "pay", lambda **_: effects.append(1), fields, **options)
    return bool(effects)


@pytest.mark.parametrize("key", [None, "own", "k" * MAX_KEY_CHARS], ids=["none", "own", "long"])
def test_earlier_branches_are_read_in_one_request(peer, key, monkeypatch):
    sent, requests = [], []

    def counting(send):
        return lambda *given, **options: sent.append(1) or send(*given, **options)

    for name in ("call", "stream"):
        monkeypatch.setattr(peer.endpoint, name, counting(getattr(peer.endpoint, name)))
    for amount in range(31):
        sent.clear()
        assert pay(peer, {"amount": amount}, key=key)
        requests.append(len(sent))
    assert requests[30] == requests[3] > 0
    assert not any(pay(peer, {"amount": amount}, key=key) for amount in (0, 1, 17, 29, 30))
    assert len(list(peer.query(RUN, kind="divergence"))) == 30


def test_a_branch_that_may_be_the_same_call_is_not_passed(peer):
    calls = [
        ({"amount": 0}, {}),
        ({"amount": 1}, {"labels": ["pii"]}),
        ({"amount": 1}, {"predicate": "true"}),
        ({"amount": 1}, {}),
        ({"amount": 1, "pin": SecretStr("first secret")}, {}),
        ({"amount": 1, "pin": SecretStr("second secret")}, {}),
        ({"amount": 2}, {}),
        ({}, {}),
    ]
    assert all(pay(peer, fields, **options) for fields, options in calls)
    assert not any(pay(peer, fields, **options) for fields, options in calls)
    peer.erase(list(peer.query(RUN, kind="tool"))[6], ["amount"])
    with pytest.raises(Erased):
        pay(peer, {"amount": 2})


def test_nor_is_one_that_was_recorded_before_its_text_was_a_secret(peer):
    def ask(text):
        return peer.run(RUN, on_divergence="branch").commit("prompt", "ask", {"text": text})

    texts = ["one", "two", "it is hunter2-hunter2", "three", "four"]
    steps = list(map(ask, texts))
    peer.run(RUN).commit("tool", "login", {"pin": SecretStr("hunter2-hunter2")}, key="login")
    assert list(map(ask, texts)) == steps


@pytest.mark.parametrize("key", [None, "own"])
@pytest.mark.parametrize("differing", ["fields", "labels"])
def test_a_step_has_only_so_many_branches(peer, monkeypatch, differing, key):
    def call(number, run=None):
        effects, run = [], run or peer.run(RUN, on_divergence="branch")
        fields, labels = ({"n": number}, []) if differing == "fields" else ({}, [f"l{number}"])
        run.call("tool", "pay", lambda **_: effects.append(1), fields, labels=labels, key=key)
        return bool(effects)

    def refused(number, run=None):
        with rows_read() as read, pytest.raises(fednode.Diverged, match="only 3 times") as raised:
            call(number, run)
        assert "key=" in raised.value.remedy
        return read.total()

    monkeypatch.setattr(branches, "MOST_BRANCHES", 3)
    assert all(map(call, range(4)))
    work = [refused(number) for number in range(4, 15)]
    assert work[-1] == work[1] > 0
    run = peer.run(RUN, on_divergence="branch")
    refused(4, run)
    refused(4, run)
    assert not call(1, run)
    assert len(list(peer.query(RUN, kind="tool"))) == 4
    assert pay(peer, {"n": 4}, key="another")

    # As if a release with no limit had made them.
    monkeypatch.setattr(branches, "MOST_BRANCHES", 1)
    assert not any(map(call, range(4)))
    with pytest.raises(fednode.Diverged):
        call(4)
