"""Bundles from a lying owner: a breach, at most one altered part, and a choice of what to show.

for case in cases(seed):
    verify_stream(io.BytesIO(case.bundle), case.world.federation, **case.options["strict"])
"""

import os
import random
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from fednode.errors import FednodeError
from fednode.graph import kinds
from fednode.graph.body import only
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from tests.simulation.lying_oracle import POLICIES, Breach, breaches
from tests.simulation.lying_owner import Liar
from tests.simulation.lying_rules import BANK
from tests.simulation.lying_scenarios import SCENARIOS
from tests.support.logs import to_bytes

SELECTIONS = ("partition", "run", "ancestry", "filtered", "descendant")


@dataclass
class Case:
    name: str
    owner: Liar
    step: Header
    bundle: bytes
    # What `verify` is also asked, under the names default, expect and strict.
    options: dict
    breaches: list[Breach]

    @property
    def world(self):
        return self.owner.world


def seeds(usual):
    """LYING_SEEDS=50 runs that many in place of the usual few."""
    return range(int(os.environ.get("LYING_SEEDS", usual)))


def cases(seed, lies=2):
    """For each scenario: as it is, and with each of that many lies. A seed gives the same bytes."""
    for name in SCENARIOS:
        chance = random.Random(f"{seed} {name}")
        for number in range(lies + 1):
            owner, step = _told(name, chance) if number else recorded(name)
            found = breaches(owner)
            for selection in chance.sample(SELECTIONS, 2):
                whole = Selected(owner, step, selection)
                cut = chance.choice(whole.cuts()) if chance.random() < 0.7 else ()
                yield whole.case(name, found, *cut, source=chance.random() < 0.2)


def recorded(name, at=None, seed=0, *, in_parts=True):
    """The owner and its step, which has a child in another run."""
    owner = Liar(at, seed, in_parts=in_parts)
    step = SCENARIOS[name][1](owner)
    owner.record(kinds.CLOSE, "close", [step], lineage=f"{BANK}/later", close={"status": "ok"})
    owner.anchor()
    return owner, step


@cache
def _size(name):
    owner, step = recorded(name)
    return owner.history.index(step) + 1


def _told(name, chance):
    """Most lies that leave a header malformed are drawn again, as they all end alike."""
    while True:
        size = _size(name)
        at = size - 1 if chance.random() < 0.5 else chance.randrange(size)
        # Some lies leave nothing that the rest of the scenario can be built on.
        with suppress(FednodeError, LookupError, AttributeError):
            owner, step = recorded(name, at, chance.random(), in_parts=chance.random() < 0.85)
            if chance.random() < 0.95:
                Header.parse(owner.history[at].raw)
            return owner, step


class Selected:
    """What the owner would show of a step if it held nothing back."""

    def __init__(self, owner, step, selection):
        self._owner, self._step, self._selection = owner, step, selection
        self._expect, self._lineages = str(Ref(BANK, step.ref.id)), [POLICIES]
        log = [one for one in owner.log if one.core.kind != kinds.CENSUS]
        chosen = [step]
        if selection == "partition":
            chosen, self._expect, self._lineages = owner.log[:-1], BANK, [BANK]
        elif selection == "run":
            self._expect = step.core.lineage
            self._lineages.append(step.core.lineage)
            chosen = self._with([one for one in log if one.core.lineage == step.core.lineage], 1)
        elif selection != "filtered":
            chosen = self._with([step if selection == "ancestry" else log[-1]], len(log))
        chosen = self._with(chosen, 2, kinds.APPROVAL, kinds.REFUSAL)
        cited = {one.local(c.id) for one in chosen for c in one.judged.decision.cites}
        wanted = cited | {one.under for one in chosen} | {one.ref for one in chosen}
        self._nodes = [
            one
            for one in (*log, *owner.vendor.log)
            if one.ref in wanted or one.core.lineage == POLICIES or one.core.kind == kinds.RECOVERY
        ]

    def cuts(self):
        """Each one thing that could be left out."""
        found = [("census", ""), *(("proof", lineage) for lineage in self._lineages)]
        for node in self._nodes:
            fields = getattr(self._owner.bodies.get(node.ref), "fields", ())
            found += [("node", node.ref)] * (node is not self._step)
            found += [("body", node.ref)] * bool(fields)
            found += [("field", (node.ref, field.name)) for field in fields]
        return found

    def case(self, name, found, cut="", what=None, *, source=False):
        owner = self._owner
        nodes = [one for one in self._nodes if (cut, what) != ("node", one.ref)]
        lineages = [one for one in self._lineages if cut != "census" and what != one]
        records = owner.section(nodes, lineages=lineages, bare=cut == "census", currency=False)
        for record in (one for one in records if one.entry.HasField("body")):
            ref, body = owner.log[record.entry.index].ref, record.entry.body
            closed = {what[1]} if cut == "field" and what[0] == ref else set()
            if not source and len(body.fields) > 1:
                closed.add("source")
            body.CopyFrom(only(body, ref, lambda name, closed=closed: name not in closed))
            if (cut, what) == ("body", ref):
                record.entry.ClearField("body")
        if foreign := [one for one in nodes if one in owner.vendor.log]:
            records += owner.vendor.section(foreign, bare=True)
        left_out = f"no {cut} {self._named(what)}" if cut else "nothing left out"
        return Case(
            f"{name}; {owner.lie or 'no other lie'}; {self._selection}; {left_out}",
            owner,
            self._step,
            to_bytes(records),
            {"default": {}, "expect": {"expect": self._expect}, "strict": {"strict": True}},
            found,
        )

    def _with(self, nodes, generations, *of_kinds):
        for _ in range(generations):
            parents = [self._owner.headers.get(ref) for one in nodes for ref in one.parents]
            wanted = [p for p in parents if p and (not of_kinds or p.core.kind in of_kinds)]
            nodes = list(dict.fromkeys([*nodes, *wanted]))
        return nodes

    def _named(self, what):
        if isinstance(what, str):
            return what
        ref, field = (what, "") if what in self._owner.headers else what
        core = self._owner.headers[ref].core
        return f"{field} of {core.kind} {core.name:.12} {core.seq}".strip()
