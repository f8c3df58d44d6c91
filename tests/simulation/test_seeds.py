"""The seeds, their replay, and bugs that they must catch."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from fednode.federation.anchoring.signer import HeadSigner
from fednode.federation.coordinator import Coordinator
from fednode.federation.peer_calls import Contacts
from fednode.federation.witness import watcher
from fednode.federation.witness.first_seen import Sightings
from fednode.federation.witness.watcher import Watcher
from fednode.proof.forks import Fork
from fednode.store.tables.log import Heads
from tests.simulation.referee import Referee, Violation
from tests.simulation.replay import summary
from tests.simulation.scenario import simulate

SEEDS, BATCH = 200, 20
FAULTS = ["lost request", "lost reply", "late request", "cut", "down", "restart", "power", "skew"]


@pytest.mark.parametrize("first", range(0, SEEDS, BATCH))
def test_every_promise_holds(first):
    runs = [simulate(seed) for seed in range(first, first + BATCH)]
    counts = sum((run.net.counts for run in runs), Counter())
    assert all(counts[event] for event in [*FAULTS, "foreign parent"])
    assert {run.outcome for run in runs} == {"ok", "forked", "unreconciled"}


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_seeds_replay_byte_for_byte_in_another_process(hash_seed):
    replayed = subprocess.run(
        [sys.executable, "-m", "tests.simulation.replay", "0", "5"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": hash_seed},
        capture_output=True,
        text=True,
        check=True,
    )
    assert replayed.stdout.splitlines() == [summary(seed) for seed in range(6)]


def trusting(proof, federation):
    smaller, larger = (
        federation.check_head(one).checkpoint for one in (proof.smaller, proof.larger)
    )
    return Fork(smaller, larger, federation.log_keys(larger.origin)[-1], False, True, proof)


def silence_is_refusal(self, *arguments, root_at=Watcher.root_at):
    try:
        return root_at(self, *arguments)
    except watcher.FednodeError:
        raise watcher.BadProof("no proof came") from None


def deaf_to(field, learn=Coordinator.learn):
    return lambda self, rumour, relay: rumour.HasField(field) or learn(self, rumour, relay)


def never_again(self, prefix):
    return not (self.last(prefix) and self.last(prefix).failures)


def from_this_life_only(self, *arguments, start=Sightings.__init__):
    start(self, *arguments)
    self._store.write(lambda t: t.session.run("DELETE FROM meta WHERE name LIKE 'sightings %'"))
    self.align = self.bar = lambda *_: None


def by_any_head(self, origin, size, date_for=Sightings.date_for):
    return date_for(self, origin, size, is_known=True)


BUGS = {
    "unproven heads give dates": (Sightings, "date_for", by_any_head, "before it existed"),
    "old anchors dated today": (Sightings, "date_for", lambda self, *_: self._now(), "a new date"),
    "sightings lost on restart": (Sightings, "__init__", from_this_life_only, "a new date"),
    "exchanged heads kept quiet": (Coordinator, "_spread_seen", lambda *_: None, "stops anchoring"),
    "no consistency check": (watcher, "extends", lambda *_: True, "rolled back|have a quorum"),
    "witness forgets on restart": (Heads, "watches", lambda _: {}, "rolled back"),
    "fork proofs unchecked": (watcher, "check_fork", trusting, "honest .* (frozen|forked)"),
    "silence is a dispute": (Watcher, "root_at", silence_is_refusal, "honest .* unreconciled"),
    "fork proofs not relayed": (Coordinator, "learn", deaf_to("fork"), "not proven to every peer"),
    "manifests not relayed": (Coordinator, "learn", deaf_to("manifest"), "stays at version"),
    "anchors not relayed": (Coordinator, "learn", deaf_to("anchor"), "do not converge"),
    "disputes kept quiet": (Watcher, "contested", lambda *_: (b"", b""), "passes for ok"),
    "old copy never freezes": (HeadSigner, "freeze", lambda *_: None, "is not frozen"),
    "endless back-off": (Contacts, "is_due", never_again, "quorum|version|converge|anchors"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught_and_names_its_seed(monkeypatch, bug):
    *planted, symptom = BUGS[bug]
    monkeypatch.setattr(*planted)
    with pytest.raises(Violation, match=symptom) as caught:
        for seed in range(SEEDS):
            simulate(seed)
    assert caught.value.__notes__[0].endswith(f"-m tests.simulation.replay {seed}")


def test_the_quorum_check_alone_catches_witnesses_that_check_nothing(monkeypatch):
    monkeypatch.setattr(watcher, "extends", lambda *_: True)
    monkeypatch.setattr(Referee, "check_witnesses", lambda _: None)
    for seed in range(SEEDS):
        try:
            simulate(seed)
        except Violation as violation:
            if "have a quorum" in str(violation):
                return
    pytest.fail("no seed gave two histories a quorum")
