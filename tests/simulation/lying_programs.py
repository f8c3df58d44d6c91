"""Random honest work on a real peer, for the other half: no honest bundle is held back."""

import random
from dataclasses import replace

from fednode import Proposal
from fednode.graph.names import delegated_lineage
from fednode.graph.refs import Ref
from tests.simulation import lying_rules as r
from tests.simulation.lying_rules import BANK

COMMENT = "Mallory"
FIELDS = ["amount", "value", "memo"]
_STATELESS = [r.CAP, r.LARGE, r.CLEAN, r.CHECKED, r.INDOORS, r.ABROAD, r.SMALL_LIMIT]
_PASSAGES = [r.TO_VAULT, r.TO_WEB, r.FROM_WEB, r.CLEAR_TAINT, r.ONE_DELEGATE]
_COMMENTED = r.Table(
    "rule",
    "commented",
    f"name = 'commented'\nwhen = '''node.name == 'check' // {COMMENT}\n'''\n"
    f"require = '''// {COMMENT}\nnode.actor != ''\n'''  # {COMMENT}\n",
)


class Program:
    """With `plain`, no rule reads state, nothing is erased, and no run has a parent in another."""

    def __init__(self, peer, seed, *, plain):
        self.top = f"{BANK}/seed-{seed}"
        self.own_runs = [f"{self.top}/run-{number}" for number in range(3)]
        self.runs = {lineage: [] for lineage in self.own_runs}
        self._peer, self._plain = peer, plain
        self._chance = chance = random.Random(seed)
        self._set_policy()
        if chance.random() < 0.6:
            peer.run(self.own_runs[0], actor="agent", topology=r.TOPOLOGY)
        actions = [self._step] * 5 + [self._approved] * 2 + [self._move, self._delegate]
        actions += [] if plain else [self._mutate] * 3 + [self._erase]
        for _ in range(24):
            chance.choice(actions)(chance.choice(list(self.runs)))
            if chance.random() < 0.08:
                self._set_policy()
            elif chance.random() < 0.02:
                peer.revoke_policy(self._policy)
                self._step(chance.choice(list(self.runs)))
                self._set_policy()
        self._commit(Proposal("close", self.own_runs[1], "close", record={"status": "ok"}))
        self._step(self.own_runs[1])
        self.runs = {lineage: nodes for lineage, nodes in self.runs.items() if nodes}
        # Only at the end: a step that comes after its plan was erased rightly owes that plan.
        if not plain and chance.random() < 0.4:
            peer.erase(next(iter(self.runs)), all_fields=True)
        self.nodes = [node for nodes in self.runs.values() for node in nodes]

    def _set_policy(self):
        chance = self._chance
        tables = [r.UNRELATED, r.SIGNED, _COMMENTED, *chance.sample(_STATELESS, 2)]
        tables += chance.sample(_PASSAGES, 3)
        tables += [] if self._plain else chance.sample([r.LIMIT, r.THAWED], chance.randint(1, 2))
        self._policy = self._peer.set_policy(r.source_of(tables))

    def _commit(self, proposal):
        (node,) = self._peer.commit_many([proposal])
        self.runs.setdefault(node.lineage, []).append(node)
        return node

    def _proposal(self, kind, lineage, name, **details):
        chance, own = self._chance, self.runs[lineage]
        parents = chance.sample(own, min(len(own), chance.choice([0, 1, 1, 1, 2])))
        others = [node for run in self.own_runs if run != lineage for node in self.runs[run]]
        if others and not self._plain and chance.random() < 0.3:
            parents.append(chance.choice(others))
        fields = {"amount": chance.choice([5, 50, 150, 700, 5000]), "memo": "for the roof"}
        usual = {"actor": chance.choice(["agent"] * 4 + ["reviewer"]), "fields": fields}
        return Proposal(kind, lineage, name, parents, **usual | details)

    def _step(self, lineage):
        chance = self._chance
        proposal = self._proposal(
            "tool",
            lineage,
            chance.choice(["wire", "wire", "plan", "check"]),
            labels=["tainted"] * (chance.random() < 0.15),
            clears=["tainted"] * (chance.random() < 0.1),
            predicate=r.OWN_PREDICATE if chance.random() < 0.2 else None,
        )
        step = self._commit(proposal)
        if step.kind == "tool" and chance.random() < 0.6:
            self._commit(Proposal("outcome", lineage, step.name, [step], record={"status": "ok"}))

    def _approved(self, lineage):
        proposal = self._proposal("tool", lineage, "wire", fields={"amount": 150})
        refusal = self._commit(proposal)
        if refusal.header.core.refusal.approvable:
            approval = self._commit(Proposal("approval", lineage, "ok", [refusal], actor="boss"))
            for _ in range(self._chance.choice([0, 1, 1, 2])):
                self._commit(replace(proposal, parents=[*proposal.parents, approval]))

    def _move(self, lineage):
        record = {"destination": self._chance.choice(["vault", "web", "default"])}
        self._commit(self._proposal("zone_transition", lineage, "move", record=record))

    def _delegate(self, lineage):
        record = {
            "to": BANK,
            "scope": ["wire", "check"],
            "actor": self._chance.choice(["", "agent"]),
        }
        order = self._commit(self._proposal("delegation", lineage, "plan", record=record))
        if order.kind == "delegation":
            work = delegated_lineage(BANK, Ref.parse(order.ref).id)
            for _ in range(2):
                self._commit(Proposal("tool", work, "wire", [order], {"amount": 5}, actor="agent"))

    def _mutate(self, lineage):
        prior = self._peer.state("limit")
        record = {"field": "limit", "prior": prior and prior.ref, "policy": self._policy.ref}
        fields = {"value": self._chance.choice([10, 900, 900, 5000])}
        self._commit(self._proposal("mutation", lineage, "set", record=record, fields=fields))

    def _erase(self, lineage):
        if holders := [node for node in self.runs[lineage] if node.fields]:
            self._peer.erase(self._chance.choice(holders), all_fields=True)


def could_apply(selector, core):
    """Whether a table with that selector is for this step, if its fields were anything."""
    match selector["table"]:
        case "gate":
            return core.zone_transition.destination == selector["to"]
        case "clear":
            return selector["label"] in core.clears
        case "zone":
            return (core.kind, core.zone) == ("delegation", selector["name"])
    key, _, word = selector["when"].partition(" == ")
    return not word or getattr(core, key.removeprefix("node.")) == word.split("'")[1]
