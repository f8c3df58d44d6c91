"""Envelopes summarise ancestry. Here each is worked out again by walking all of it."""

import hashlib
from collections import Counter
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from random import Random

import pytest

import fednode
from fednode import Proposal
from fednode.graph import hashing
from fednode.graph.names import delegated_lineage
from fednode.peer.directory import init_directory
from fednode.sdk.client.governance import Review
from tests.support.governed import POLICY
from tests.support.peers import BANK

EVENTS = {"mutation", "delegation", "zone_transition", "approval"}


def grow(peer, random):
    nodes, proposals, answered = [], {}, set()

    def commit(proposal):
        (node,) = peer.commit_many([proposal])
        nodes.append(node)
        proposals[node] = proposal
        return node

    for _ in range(150):
        usable = [node for node in nodes if node.kind != "refusal"][-12:]
        parents = random.sample(usable, min(len(usable), random.choice([0, 1, 1, 1, 2, 2, 3])))
        lineage, under = parents[0].lineage if parents else f"{BANK}/run", None
        if parents and parents[0].kind == "delegation" and random.random() < 0.7:
            lineage = delegated_lineage(BANK, parents[0].header.ref.id)
            under = parents[0].ref
        state = peer.state("limit")
        prior = state.ref if state and random.random() < 0.8 else None
        source = parents[0].zone or "default" if parents else "default"
        move = {"source": source, "destination": "payments" if source == "default" else "default"}
        amount = {"amount": random.choice([5, 5000])}
        kind, name, options = random.choice(
            [
                ("tool", "read", {"labels": [random.choice(["pii", "secret"])]}),
                ("tool", "redact", {"clears": ["pii"]}),
                ("tool", "publish", {}),
                ("tool", "wire", {"fields": amount}),
                ("tool", "spend", {"fields": amount}),
                ("zone_transition", "move", {"record": move}),
                ("delegation", "job", {"record": {"scope": random.choice([None, ["*e*"]])}}),
                ("mutation", "limit", {"fields": {"value": 50}, "record": {"prior": prior}}),
            ]
        )
        step = Proposal(kind, lineage, name, parents, actor="agent", under=under, **options)
        node = commit(step)
        if node.kind == "refusal" and node.record["approvable"]:
            approval = commit(Proposal("approval", lineage, "ok", [node], actor="ada"))
            answered.add(commit(replace(step, parents=[*parents, approval])).kind)
        elif node.kind == "tool" and random.random() < 0.4:
            commit(Proposal("outcome", lineage, name, [node], labels=random.choice([[], ["pii"]])))
    assert "tool" in answered
    return nodes, proposals


class Walk:
    def __init__(self, nodes, proposals):
        self.nodes, self.proposals = {node.ref: node for node in nodes}, proposals
        self.history = cache(self._history)

    def ancestry(self, node, through=lambda _: True):
        reached, pending = set(), [node]
        while pending:
            if (one := pending.pop()) not in reached and through(one):
                reached.add(one)
                pending += [self.nodes[ref] for ref in one.parents]
        return reached

    def clears(self, node):
        return [] if node.kind == "refusal" else self.proposals[node].clears

    def labels(self, node):
        """A label holds if some path from where it was set passes no step that clears it."""
        return [
            f"{BANK}:{label}"
            for label in ("pii", "secret")
            for reach in [self.ancestry(node, lambda one, x=label: x not in self.clears(one))]
            if any(label in self.proposals[one].labels for one in reach)
        ]

    def nearest_moves(self, node):
        """The zones that the last transition, or the root, on each path leads into."""
        plain = self.ancestry(node, lambda one: one.kind != "zone_transition")
        edge = {self.nodes[ref] for one in plain for ref in one.parents} - plain
        moves = edge if plain else {node}
        roots = {"default" for one in plain if not one.parents}
        return {self.proposals[one].record["destination"] for one in moves} | roots

    def _history(self, node):
        parents = sorted({self.history(self.nodes[ref]) for ref in node.parents} - {b""})
        event = node.kind in EVENTS or self.clears(node)
        if not event and len(parents) < 2:
            return b"".join(parents)
        core = hashing.CORE + node.header.core.SerializeToString()
        parts = [hashing.HISTORY, hashing.u32(len(parents)), *map(hashing.sized, parents)]
        parts.append(b"\1" + hashlib.sha256(core).digest() if event else b"\0")
        return hashlib.sha256(b"".join(parts)).digest()


@pytest.mark.parametrize("seed", range(4))
def test_envelopes_match_a_walk_and_every_decision_is_made_again(tmp_path, seed):
    directory = init_directory(tmp_path / "bank", BANK)
    with fednode.open(directory.path) as peer:
        peer.set_policy(POLICY)
        nodes, proposals = grow(peer, Random(seed))
        review, draft = peer.replay(), peer.test_policy(POLICY)
        peer.disclose(BANK, out=tmp_path / "bundle", reveal_all=True)
    kinds = Counter(node.kind for node in nodes)
    assert kinds.keys() >= EVENTS | {"refusal", "outcome"}
    walk = Walk(nodes, proposals)
    assert any(node.under for node in nodes) and any(map(walk.clears, nodes))
    for node in nodes:
        ancestry, envelope = walk.ancestry(node), node.envelope
        assert envelope.zones == sorted({f"{BANK}:{one.zone}" for one in ancestry if one.zone})
        assert envelope.labels == walk.labels(node)
        assert envelope.history == walk.history(node).hex()
        if node.kind == "refusal":
            continue
        assert walk.nearest_moves(node) == {node.zone}
        orders = [one for one in ancestry - {node} if one.kind == "delegation"]
        held = [one for one in orders if delegated_lineage(BANK, one.header.ref.id) == node.lineage]
        assert [one.ref for one in held] == ([node.under] if node.under else [])
        if not node.under:
            assert not any(one.under for one in ancestry)
        while held and node.kind not in ("delegation", "approval"):
            assert any(fnmatchcase(node.name, glob) for glob in held[0].record["scope"])
            held = [walk.nodes[held[0].under]] if held[0].under else []
    decisions = len(nodes) - kinds["outcome"]
    assert review == Review(decisions)
    unseen = f"rule watched: {BANK} has not seen the name 'risky'."
    assert draft == Review(decisions, warnings=[unseen])
    report = fednode.verify(tmp_path / "bundle", trust=directory.federation(), expect=BANK)
    assert (report.verdict, report.findings, report.rechecked) == ("verified", [], decisions)
