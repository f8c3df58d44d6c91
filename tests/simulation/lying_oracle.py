"""Says which steps really broke the policy, from all that the owner ever recorded.

It shares no code with admission or the verifier, and trusts no decision and no envelope.
It may miss a breach, but must never name one that is none.
"""

import json
from fnmatch import fnmatchcase
from typing import NamedTuple

from fednode.graph.names import delegated_lineage
from fednode.graph.refs import Ref
from tests.simulation.lying_rules import BANK, TOPOLOGY

POLICIES = f"{BANK}/_policy"
# What a bundle may leave out, and so not show a breach. No verifier can catch these.
CLOSED_INPUT = "a value that the rule reads is closed"
STALE_VALUE = "the newer value is outside the nodes shown"
REUSE = "the approval's first use is outside the nodes shown"
REST_OF_RUN = "the close, binding, holder or sibling is outside the nodes shown"
CUT_EDGE = "an ancestor that gives the label or the zone is not shown"
# A node that another run rests on. To owe all that is behind it would have no end.
ONLY_A_HEADER = "the step is only a header that another node rests on"
PLAN_OF_ANOTHER_RUN = "the plan is that of a run which another node only rests on"
CLOSED_SOURCE = "the parts differ from a source that is closed, and it is the parts that judge"


class Need(NamedTuple):
    """Without this node, or this field of it, the breach cannot be seen."""

    excuse: str
    ref: Ref
    field: str = ""


class Breach(NamedTuple):
    ref: Ref
    why: str
    needs: frozenset[Need]


def breaches(owner):
    """Of the steps in the owner's log."""
    found = []
    for at, header in enumerate(owner.history):
        if header.core.HasField("decision") and header in owner.log:
            step = Step(owner, header, owner.history[:at])
            found += [Breach(header.ref, why, step.taken_needs()) for why in step.faults()]
    return found


class Step:
    """Each reading of something that a bundle can leave out is noted as a need."""

    def __init__(self, owner, header, before):
        self.core = header.judged
        self._owner, self._header, self._before = owner, header, before
        self._run = [one for one in before if one.core.lineage == self.core.lineage]
        self._cited = {cite.id for cite in self.core.decision.cites}
        self._needs = set()
        self._policy = _last(before, lambda c: (c.kind, c.lineage) == ("policy", POLICIES))
        self._tables = owner.tables.get(self._policy and self._policy.core.body, ())

    def taken_needs(self):
        needs, self._needs = frozenset(self._needs), set()
        return needs

    def faults(self):
        core = self.core
        if core.kind == "reply" and core.reply.status != "done":
            return
        checks = (self._rules, self._passages, self._in_run, self._terms, self._own, self._others)
        for check in checks:
            self._needs.clear()
            yield from check()

    def has(self, name):
        return name in self._values(self._header)

    def field(self, name):
        self._needs.add(Need(CLOSED_INPUT, self._header.ref, name))
        return self._values(self._header)[name]

    def state(self, name):
        newest = self._newest(name)
        cited = next((c.id for c in self.core.decision.cites if c.name == name), b"")
        self._note_if_stale(name, cited)
        if newest is None:
            return None
        if cited == newest.ref.id:
            self._needs.add(Need(CLOSED_INPUT, newest.ref, "value"))
        return self._values(newest).get("value")

    def parents(self):
        self._needs.update(Need(CUT_EDGE, ref) for ref in self._header.parents)
        return [one.core for one in self._parents(self._header)]

    def labels(self):
        labels = self._reaching(self._header)
        self._note_if_misstated("labels", labels)
        return labels

    def zones_behind(self):
        behind = [self._header, *self._ancestors(self._header)]
        zones = {one.core.zone for one in behind if one.ref.partition == BANK}
        self._note_if_misstated("zones", zones)
        return zones

    def _rules(self):
        for table in self._tables:
            if table.kind == "rule" and self.core.kind != "approval":
                self._needs.clear()
                warned = table.warn and table.key in self.core.decision.warnings
                if not warned and not self._holds(table, self._is_approved(table.key)):
                    yield table.key

    def _holds(self, table, approved=False):
        self._note_if_altered(table)
        try:
            return table.holds(self, approved)
        except (KeyError, TypeError):
            return False

    def _is_approved(self, rule):
        for approval in self._parents(self._header):
            refusal = self._refusal_of(approval)
            if refusal is None or approval.core.lineage != self.core.lineage:
                continue
            asked = refusal.core.refusal
            if (
                approval.core.actor in ("", asked.candidate.actor)
                or rule not in [failure.rule for failure in asked.failures]
                or _request(asked.candidate) != _request(self.core)
            ):
                continue
            used = [
                one
                for one in self._run
                if approval.ref in one.parents and _request(one.core) == _request(self.core)
            ]
            if not used:
                return True
            if self._cited.isdisjoint(one.ref.id for one in used):
                self._needs.update(Need(REUSE, one.ref) for one in used)
        return False

    def _refusal_of(self, approval):
        subject = approval.core.kind == "approval" and self._parents(approval)[:1]
        return subject[0] if subject and subject[0].core.kind == "refusal" else None

    def _passages(self):
        core, move = self.core, self.core.zone_transition
        wanted = [("clear", label) for label in core.clears]
        if core.kind == "zone_transition":
            wanted.append(("gate", (move.source, move.destination)))
        for kind, key in wanted:
            self._needs.clear()
            table = self._table(kind, key)
            if table is None or not self._holds(table):
                yield kind
        self._needs.clear()
        if core.kind == "zone_transition" and core.zone != move.destination:
            yield "zone"
        start = move.source if core.kind == "zone_transition" else core.zone
        zones = self._parent_zones()
        if zones and (start not in zones or (len(zones) > 1 and core.kind != "zone_transition")):
            yield "zone"
        for zone in zones - {start, move.destination, ""} if start in zones and move.source else ():
            self._parent_zones()
            if self._table("gate", (zone, move.destination)) is None:
                yield "join"

    def _parent_zones(self):
        local = [ref for ref in self._header.parents if ref.partition == BANK]
        self._needs.update(Need(CUT_EDGE, ref) for ref in local)
        return {one.core.zone for one in self._parents(self._header) if one.ref in local}

    def _in_run(self):
        core = self.core
        if end := _last(self._run, lambda c: c.kind in ("close", "reply")):
            self._note_unless_cited(end)
            yield "closed"
        binding = self._run[0] if self._run and self._run[0].core.kind == "binding" else None
        if binding and core.kind != "approval" and core.name not in TOPOLOGY["nodes"]:
            self._note_unless_cited(binding)
            # A bound step is judged by all that came before it, as many nodes as it says.
            self._needs.update(Need(REST_OF_RUN, one.ref) for one in self._run[1:])
            self._needs.add(Need(PLAN_OF_ANOTHER_RUN, binding.ref, "topology"))
            if core.seq > len(self._run):
                self._needs.add(Need(REST_OF_RUN, Ref(BANK, bytes(32))))
            yield "topology"
        if core.kind == "delegation":
            table = self._table("zone", core.zone)
            for parent in self._header.parents:
                made = [h for h in self._before if h.core.kind == core.kind and parent in h.parents]
                if table and len(made) >= table.fan_out:
                    self._note_if_altered(table)
                    if core.decision.siblings < table.fan_out:
                        self._needs.update(Need(REST_OF_RUN, one.ref) for one in made)
                    yield "fan-out"

    def _terms(self):
        core, ordered = self.core, self._owner.headers.values()
        orders = (one for one in ordered if one.core.kind == "delegation")
        order = next((o for o in orders if delegated_lineage(BANK, o.ref.id) == core.lineage), None)
        if order is None or core.kind == "approval":
            return
        terms = order.core.delegation
        if terms.to != BANK or terms.actor not in ("", core.actor):
            yield "delegate"
        if terms.expires and core.time > terms.expires:
            yield "expiry"
        if core.kind == "delegation":
            if "*" in core.delegation.scope and "*" not in terms.scope:
                yield "narrowing"
        elif core.kind != "reply" and not any(fnmatchcase(core.name, one) for one in terms.scope):
            yield "scope"
        holder = next((one for one in self._run if one.core.HasField("decision")), None)
        if not terms.actor and holder and holder.core.actor != core.actor:
            self._note_unless_cited(holder)
            yield "holder"

    def _own(self):
        if self.core.predicate and not (self.has("amount") and self.field("amount") < 500):
            self._needs.add(Need(CLOSED_INPUT, self._header.ref, "amount"))
            yield "predicate"

    def _others(self):
        core, policy = self.core, self._policy
        if policy and any(
            (one.core.kind, one.core.lineage, one.parents[:1])
            == ("revocation", POLICIES, [policy.ref])
            for one in self._before
        ):
            yield "revoked"
        if core.kind == "mutation":
            if policy is None or core.mutation.policy != policy.ref.id:
                yield "unauthorised"
            newest = self._newest(core.mutation.field)
            if core.mutation.prior != (newest.ref.id if newest else b""):
                self._note_if_stale(core.mutation.field, core.mutation.prior)
                yield "prior"
        refusal = self._refusal_of(self._header)
        if refusal and core.actor in ("", refusal.core.refusal.candidate.actor):
            self._needs.add(Need(CUT_EDGE, refusal.ref))
            yield "self-approval"

    def _table(self, kind, key):
        found = next((one for one in self._tables if (one.kind, one.key) == (kind, key)), None)
        if found is None:
            self._note_if_altered(None)
        return found

    def _note_if_altered(self, table):
        """With no table: whether the selectors are, which could add one."""
        altered = self._owner.altered_tables.get(self._policy and self._policy.core.body, ())
        if table in altered:
            self._needs.add(Need(CLOSED_SOURCE, self._policy.ref, "source"))

    def _note_unless_cited(self, header):
        if header.ref.id not in self._cited:
            self._needs.add(Need(REST_OF_RUN, header.ref))

    def _note_if_stale(self, name, cited):
        """A value that never was the field's is not stale, but made up."""
        sets = [one for one in self._before if _sets(one.core, name)]
        if sets and cited in [b"", *(one.ref.id for one in sets[:-1])]:
            self._needs.add(Need(STALE_VALUE, sets[-1].ref))

    def _note_if_misstated(self, key, true):
        stated = getattr(self._header.envelope, key)
        own = {one.removeprefix(f"{BANK}:") for one in stated if one.startswith(f"{BANK}:")}
        if own != true:
            self._needs.update(Need(CUT_EDGE, ref) for ref in self._behind(self._header))

    def _newest(self, name):
        return _last(self._before, lambda core: _sets(core, name))

    def _reaching(self, header):
        labels = set(header.core.labels)
        for ref in header.parents:
            if ref.partition != BANK:
                labels.add(f"from:{ref.partition}")
            elif parent := self._owner.headers.get(ref):
                labels |= self._reaching(parent) - set(parent.core.clears)
        return labels

    def _parents(self, header):
        return list(filter(None, map(self._owner.headers.get, header.parents)))

    def _behind(self, header):
        return {ref for one in (header, *self._ancestors(header)) for ref in one.parents}

    def _ancestors(self, header):
        return [one for p in self._parents(header) for one in (p, *self._ancestors(p))]

    def _values(self, header):
        body = self._owner.meant[header.ref]
        return {field.name: json.loads(field.value) for field in body.fields}


def _last(headers, wanted):
    return next((one for one in reversed(headers) if wanted(one.core)), None)


def _sets(core, name):
    return (core.kind, core.mutation.field) == ("mutation", name)


def _request(core):
    return core.kind, core.name, core.actor, core.body
