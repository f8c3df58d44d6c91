"""What a secret costs the replicas, and how much the gateway remembers of it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from fednode.errors import Overloaded, ReplicasAway, Unauthenticated
from fednode.replication.gateway import callers
from fednode.replication.packets import new_secret
from fednode.rpc.lanes import Lanes
from fednode.rpc.load import ServedCall
from fednode.v1.replica_pb2 import IdentifiedCaller
from tests.support.peers import BANK, eventually


class Asked:
    def __init__(self):
        self.actors, self.secrets, self.is_away = {}, [], False
        self.strangers_may_go = threading.Event()
        self.strangers_may_go.set()
        self.who = callers.KnownCallers(BANK, self._answer).who

    def token(self, actor):
        self.actors[secret := new_secret()] = actor
        return secret

    def _answer(self, secret):
        self.secrets.append(secret)
        if self.is_away:
            raise ReplicasAway("away")
        if secret not in self.actors:
            self.strangers_may_go.wait(60)
            raise Unauthenticated("unknown", remedy="Ask for another.")
        return IdentifiedCaller(actor=self.actors[secret])


@pytest.mark.parametrize("secret", ["", "short", "é" * 43, "a" * 44, "a" * 43 + "\n"])
def test_what_no_token_has_is_not_passed_on(secret):
    asked = Asked()
    with pytest.raises(Unauthenticated):
        asked.who(secret)
    assert asked.secrets == []


def test_an_answer_is_kept_only_while_it_is_fresh(monkeypatch):
    monkeypatch.setattr(callers, "FRESH_SECONDS", 3600)
    secret = (asked := Asked()).token("clerk")
    assert [asked.who(secret).actor for _ in range(3)] == ["clerk"] * 3
    assert asked.secrets == [secret]
    del asked.actors[secret]
    monkeypatch.setattr(callers, "FRESH_SECONDS", 0)
    with pytest.raises(Unauthenticated) as raised:
        asked.who(secret)
    assert raised.value.remedy == "Ask for another."


def test_the_oldest_is_forgotten(monkeypatch):
    monkeypatch.setattr(callers, "FRESH_SECONDS", 3600)
    monkeypatch.setattr(callers, "MOST_KNOWN", 2)
    asked = Asked()
    first, second, third = map(asked.token, "abc")
    for secret in first, second, third, second, first:
        asked.who(secret)
    assert asked.secrets == [first, second, third, first]


def test_strangers_are_bounded_and_crowd_out_no_known_caller(monkeypatch):
    monkeypatch.setattr(callers, "FRESH_SECONDS", 0)
    secret = (asked := Asked()).token("clerk")
    asked.who(secret)
    asked.is_away = True
    with pytest.raises(ReplicasAway):
        asked.who(secret)
    asked.is_away, asked.secrets = False, []
    asked.strangers_may_go.clear()
    strangers = [new_secret() for _ in range(callers.MOST_STRANGERS)]
    with ThreadPoolExecutor(len(strangers)) as pool:
        try:
            waiting = [pool.submit(asked.who, one) for one in strangers]
            eventually(lambda: len(asked.secrets) == len(strangers))
            with pytest.raises(Overloaded):
                asked.who(new_secret())
            assert asked.who(secret).actor == "clerk"
        finally:
            asked.strangers_may_go.set()
    assert {type(one.exception()) for one in waiting} == {Unauthenticated}


@pytest.mark.parametrize("home", ["Commit", "Query"])
def test_lookups_that_wait_for_replicas_do_not_wait_for_each_other(home):
    lanes, together = Lanes(64, 2**20, relays=True), threading.Barrier(16, timeout=20)

    def look_up(_):
        call = ServedCall(SimpleNamespace(is_active=lambda: True))
        with lanes.within(lanes.of(home), "Get").computing(call, is_first=True):
            return together.wait()

    with ThreadPoolExecutor(16) as pool:
        assert sorted(pool.map(look_up, range(16))) == [*range(16)]
