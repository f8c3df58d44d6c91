"""What one receiver is sent, and when. The test turns the rounds, and the clock of back-off."""

import re
import time
from contextlib import contextmanager
from email.utils import formatdate
from urllib.parse import quote

import pytest
import trio
from msgspec.structs import replace

import fednode
from fednode.daemon.services.webhooks import service
from fednode.daemon.services.webhooks.courier import Courier
from fednode.daemon.services.webhooks.incidents import Incidents
from fednode.graph.times import SECOND
from fednode.peer.directory_lock import COMMAND
from fednode.peer.embedded import Embedded
from fednode.peer.open import OpenPeer
from fednode.store.tables.nodes import Nodes
from tests.support.peers import BANK
from tests.support.webhook_receivers import URL_SECRET, wire, wire_policy

WAITING, APPROVED, DENIED = "step.waiting", "step.approved", "step.denied"


class Rounds:
    def __init__(self, opened):
        self.opened, self.coordinator = opened, opened.coordinator
        self.bank = fednode.Peer(Embedded(opened))
        self.bank.set_policy(wire_policy())
        self.ahead = 0

    def start(self, **changes):
        self.incidents = Incidents(self.coordinator, 30)
        (config,) = self.opened.directory.config.webhooks.to
        self.courier = Courier(self.opened, replace(config, **changes), self.incidents)
        self.courier.begin()

    def turn(self, seconds=0):
        self.ahead += int(seconds * SECOND)
        now = self.coordinator.world.clock() + self.ahead
        self.incidents.watch_quorum(now)
        while self.courier.round(now):
            pass

    @property
    def problem(self):
        return self.coordinator.sinks["webhook team"]


@contextmanager
def opening(directory):
    rounds = Rounds(OpenPeer(directory, COMMAND))
    with rounds.bank:
        rounds.start()
        yield rounds


@pytest.fixture
def rounds(directory, receiver):
    receiver.add_to(directory)
    with opening(directory) as rounds:
        yield rounds


def test_a_wait_and_its_answers_hold_a_link_and_no_field(rounds, receiver):
    bank = rounds.bank
    one, other = wire(bank), wire(bank, "pay/2")
    rounds.turn()
    bank.approve(one, actor="Ada Lovelace", fields={"note": "private words"})
    bank.deny(other, actor="Ada Lovelace", note="private words")
    rounds.turn()
    assert receiver.heard() == [(WAITING, one), (WAITING, other), (APPROVED, one), (DENIED, other)]
    data = receiver.taken()[0]["data"]
    address = rounds.opened.directory.config.web.listen
    assert data == {
        "partition": BANK,
        "link": f"http://{address}/console/step?ref={quote(one, safe='')}",
        "ref": one,
        "lineage": f"{BANK}/pay/1",
        "name": "wire",
        "waiting": True,
        "again": False,
    }
    assert not re.search(r"98765\.25|Lovelace|private|amount", str(receiver.attempts))
    assert len(set(receiver.ids())) == 4


def test_a_step_waits_again_under_a_new_policy_and_after_an_expiry(rounds, receiver):
    bank, partition = rounds.bank, rounds.coordinator.partition
    ref = wire(bank)
    bank.approve(ref, actor="cfo")
    rounds.turn()
    bank.set_policy(wire_policy("approvals = 2"))
    rounds.turn()
    bank.approve(ref, actor="risk")
    bank.set_policy(wire_policy('approval_expires = "1h"'))
    rounds.turn()
    partition.expiries.catch_up(partition.events.clock() + 7200 * SECOND)
    rounds.turn()
    told = [(one["type"], one["data"].get("again")) for one in receiver.taken()]
    again, approved = (WAITING, True), (APPROVED, None)
    assert told == [(WAITING, False), approved, again, approved, again]
    assert len(set(receiver.ids())) == 5


def test_one_approval_of_two_says_that_the_step_still_waits(rounds, receiver):
    rounds.bank.set_policy(wire_policy("approvals = 2"))
    ref = wire(rounds.bank)
    for actor in ("cfo", "risk"):
        rounds.bank.approve(ref, actor=actor)
        rounds.turn()
    told = [(one["type"], one["data"]["waiting"]) for one in receiver.taken()]
    assert told == [(WAITING, True), (APPROVED, True), (APPROVED, False)]


def test_a_later_receiver_hears_only_what_waits_in_its_lineage(directory, receiver):
    with fednode.open(directory) as bank:
        bank.set_policy(wire_policy())
        bank.deny(wire(bank, "pay/old"))
        outside = wire(bank, "payroll/1")
        waiting = [wire(bank, f"pay/{number}") for number in range(70)]
    receiver.add_to(directory, lineage=f"{BANK}/pay", events=[WAITING])
    with opening(directory) as rounds:
        rounds.bank.deny(outside)
        wire(rounds.bank, "payroll/2")
        waiting += [wire(rounds.bank, f"pay/new-{number}") for number in range(70)]
        rounds.bank.deny(waiting[-1])
        rounds.turn()
        rounds.start()
        rounds.turn()
    assert receiver.heard() == [(WAITING, ref) for ref in waiting]


def test_a_start_without_a_receiver_loses_nothing(directory, receiver, monkeypatch):
    receiver.add_to(directory)
    receiver.answer = lambda body: (503, {})
    with opening(directory) as rounds:
        ref = wire(rounds.bank)
        rounds.turn()
    with monkeypatch.context() as patch:
        patch.setenv("FEDNODE_WEBHOOKS_TO", "[]")
        with fednode.Peer(Embedded(opened := OpenPeer(directory, COMMAND))) as bank:
            trio.run(service.run, opened)
            bank.deny(ref)
    receiver.answer = lambda body: (200, {})
    with opening(directory) as rounds:
        rounds.turn()
    assert receiver.heard() == [(WAITING, ref), (DENIED, ref)]


@pytest.mark.parametrize("narrower", [{"lineage": f"{BANK}/pay"}, {"events": (DENIED,)}])
def test_what_is_owed_keeps_to_the_receivers_settings(rounds, receiver, narrower):
    receiver.answer = lambda body: (503, {})
    wire(rounds.bank, "layoffs/1")
    rounds.bank.deny(ref := wire(rounds.bank))
    rounds.turn()
    receiver.answer = lambda body: (200, {})
    rounds.start(**narrower)
    rounds.turn()
    assert {about for _, about in receiver.heard()} == {ref}
    assert (DENIED, ref) in receiver.heard()


def test_a_return_to_waiting_is_stored_only_until_every_receiver_has_it(directory, receiver):
    def stored(opened):
        with opened.coordinator.partition.store.reading() as tables:
            return len(tables.notes.starting("waits again "))

    def wait_again(bank):
        bank.set_policy(wire_policy())
        bank.set_policy(wire_policy("approvals = 2"))

    receiver.add_to(directory)
    rounds = Rounds(opened := OpenPeer(directory, COMMAND))
    with rounds.bank as bank:
        bank.approve(wire(bank), actor="cfo")
        wait_again(bank)
        assert stored(opened) == 0
        rounds.start(name="away", secret_file="keys/webhook-team.secret")
        away = rounds.courier
        rounds.start()
        wait_again(bank)
        rounds.turn()
        assert stored(opened) == 1
        rounds.courier = away
        rounds.turn()
        assert stored(opened) == 0
    assert [one["data"]["again"] for one in receiver.taken()] == [False, True] * 2


def test_the_cost_follows_the_events_and_not_the_log(rounds, receiver, monkeypatch):
    rounds.bank.commit_many([fednode.Proposal("tool", f"{BANK}/r{n}", "look") for n in range(900)])
    ref, read, at = wire(rounds.bank), [], Nodes.at
    monkeypatch.setattr(Nodes, "at", lambda nodes, place: read.append(place) or at(nodes, place))
    rounds.turn()
    assert receiver.heard() == [(WAITING, ref)]
    assert len(read) == 1


def test_a_failing_receiver_is_tried_ever_less_often_and_loses_nothing(rounds, receiver):
    receiver.answer = lambda body: (503, {})
    refs = [wire(rounds.bank, f"pay/{number}") for number in range(3)]
    for _ in range(120):
        rounds.turn(1)
    assert "status 503; 3 or more undelivered" in rounds.problem
    assert 7 <= len(receiver.attempts) <= 10
    for _ in range(40):
        rounds.turn(86_400)
    receiver.answer = lambda body: (200, {})
    rounds.start()
    rounds.turn()
    assert sorted(receiver.heard()) == sorted((WAITING, ref) for ref in refs)
    assert len(set(receiver.ids())) == 3
    assert not rounds.problem


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_heeded(rounds, receiver, as_date):
    later = formatdate(time.time() + 900, usegmt=True) if as_date else "900"
    receiver.answer = lambda body: (429, {"Retry-After": later})
    wire(rounds.bank)
    counts = []
    for seconds in (0, 800, 200):
        rounds.turn(seconds)
        counts.append(len(receiver.attempts))
    assert counts == [1, 1, 2]


@pytest.mark.parametrize("status", [400, 500])
def test_an_event_that_is_always_rejected_blocks_no_other(rounds, receiver, status):
    receiver.answer = lambda body: (status if body["data"]["name"] == "bad" else 200, {})
    bad, good = wire(rounds.bank, name="bad"), wire(rounds.bank, "pay/2")
    for _ in range(4):
        rounds.turn(5)
    assert receiver.heard() == [(WAITING, good)]
    assert f"status {status}; 1 or more undelivered" in rounds.problem
    for number in range(12):
        wire(rounds.bank, f"later/{number}")
        rounds.turn(43_200)
    assert len(receiver.heard()) == 13
    # Nor do its later tries make another wait.
    for _ in range(8):
        rounds.turn(600)
    newest = wire(rounds.bank, "pay/3")
    rounds.turn()
    assert receiver.heard()[-1] == (WAITING, newest)
    receiver.answer = lambda body: (200, {})
    rounds.turn(600)
    assert (receiver.heard()[-1], rounds.problem) == ((WAITING, bad), "")


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        ((307, {"Location": "/elsewhere"}), "redirects are not followed"),
        ((503, {"Retry-After": "9" * 500}), "status 503"),
        (f"POST /hooks/{URL_SECRET} HTTP/1.1\r\n\r\n".encode(), "no answer"),
        (b"HTTP/1.1 200 OK\r\nA: " + b"a" * 200_000, "no answer"),
    ],
    ids=["redirect", "retry-after", "echo", "endless"],
)
def test_an_odd_answer_is_a_failure_that_names_no_secret(rounds, receiver, caplog, answer, problem):
    receiver.answer = lambda body: answer
    wire(rounds.bank)
    rounds.turn()
    assert problem in rounds.problem
    assert len(receiver.attempts) <= 1
    assert URL_SECRET not in rounds.problem + caplog.text


def test_a_missing_secret_shows_at_once_and_loses_nothing(rounds, receiver, directory):
    secret = directory / "keys/webhook-team.secret"
    secret.unlink()
    rounds.turn()
    assert "fednode webhook secret team" in rounds.problem
    ref = wire(rounds.bank)
    rounds.turn()
    secret.write_bytes(b"\xef\xbb\xbf" + receiver.secret.encode() + b" \r\n\r\n")
    rounds.turn(5)
    assert (receiver.heard(), rounds.problem) == ([(WAITING, ref)], "")


def test_a_quorum_that_flaps_is_told_of_once(rounds, receiver, monkeypatch):
    def last(is_lost, seconds):
        where = "fednode.daemon.services.webhooks.incidents.why_no_quorum"
        monkeypatch.setattr(where, lambda coordinator: is_lost)
        rounds.turn()
        rounds.turn(seconds)
        return [type for type, _ in receiver.heard()]

    assert last(True, 10) == last(False, 10) == []
    for _ in range(5):
        assert last(True, 40) == last(False, 40) == ["quorum.lost"]
        rounds.start()
    assert last(False, 301) == ["quorum.lost", "quorum.regained"]
    assert last(True, 31)[2:] == ["quorum.lost"]
    assert len(set(receiver.ids())) == 3


@pytest.mark.parametrize("format", ["slack", "mattermost"])
def test_in_a_chat_an_agents_name_stays_text(directory, receiver, format):
    receiver.add_to(directory, format=format)
    with opening(directory) as rounds:
        wire(rounds.bank, name="é` <!channel> @all [x](https://evil.example)\n\u202e")
        rounds.turn()
    (body,) = receiver.taken()
    shown = r"é\u0060 \u003c\u0021channel\u003e \u0040all \u005bx\u005d(https://evil.example)"
    shown += r"\u000a\u202e"
    if format == "mattermost":
        assert list(body) == ["text"]
        assert body["text"].splitlines()[1] == f"Step: `{shown}`"
    else:
        facts, link = (block["text"] for block in body["blocks"])
        assert (facts["type"], facts["text"].splitlines()[1]) == ("plain_text", f"Step: {shown}")
        assert "evil" not in body["text"] + link["text"]


@pytest.mark.parametrize(
    ("variable", "link"),
    [("https://fed.bank.example", "https://fed.bank.example/console/federation"), ("", None)],
)
def test_the_link_follows_the_web_port(directory, receiver, monkeypatch, variable, link):
    config = directory / "fednode.toml"
    monkeypatch.setenv("FEDNODE_WEB_URL", variable)
    if not variable:
        config.write_text(re.sub(r"(?m)^\[web\]\nlisten.*", "", config.read_text()))
    receiver.add_to(directory)
    with opening(directory) as rounds:
        rounds.coordinator.signer.freeze("a test")
        rounds.turn()
        rounds.start()
        rounds.turn()
    (event,) = receiver.taken()
    assert (event["type"], event["data"]) == ("peer.frozen", {"partition": BANK, "link": link})
