"""An owner who alters one part of one node as it is recorded, and builds on it as if it had not."""

import copy
import random
import re
from collections import defaultdict
from functools import cache

from fednode.admission.policy import parse_policy
from fednode.admission.policy_fields import SELECTORS, policy_values
from fednode.graph import kinds
from fednode.graph.envelope import envelope_of
from fednode.graph.header import Header
from fednode.proof.trusted_core.continuity import generation_name
from fednode.v1 import node_pb2 as pb
from tests.simulation import lying_alterations as alterations
from tests.simulation.lying_oracle import POLICIES
from tests.simulation.lying_rules import BANK, UNRELATED, VENDOR, source_of
from tests.support.logs import Owner
from tests.support.trust import make_federation

_parsed, _values = cache(parse_policy), cache(policy_values)


@cache
def first_world():
    return make_federation(BANK, VENDOR, "third.example")


class Liar(Owner):
    """It alters the node numbered `at`, as `seed` chooses. `lie` then says what it did."""

    def __init__(self, at=None, seed=0, *, in_parts=True):
        super().__init__(first_world(), BANK)
        self.vendor = Owner(self.world, VENDOR)
        self.lie = ""
        # The log, and what a recovery lost of it.
        self.history = []
        # The fields that each node was given, even if its header now commits to others.
        self.meant = {}
        # By a policy's body: its tables, and those whose stored parts say something else.
        self.tables, self.altered_tables = {}, {}
        self._openings = {}
        self._at, self._chance, self._in_parts = at, random.Random(seed), in_parts

    def rule_by(self, *tables):
        tables = sorted([UNRELATED, *tables], key=lambda table: table.kind)
        source = source_of(tables)
        honest = _values(source) if self._in_parts else {"source": source}
        values = copy.deepcopy(honest)
        if self._is_due() and self._in_parts and self._chance.random() < 0.7:
            self._tell(alterations.of_policy(values))
        header = self.record(kinds.POLICY, "policy", lineage=POLICIES, fields=values)
        body = self.draft(kinds.POLICY, "policy", body=self.meant[header.ref])[0].body
        self.tables[body] = tables
        self.altered_tables[body] = [
            *(one for n, one in enumerate(tables) if _part(values, n) != _part(honest, n)),
            *([None] if values.get(SELECTORS) != honest.get(SELECTORS) else []),
        ]
        self.policy = header.ref.id, _parsed(source)
        return header

    def recover(self, held):
        """Goes on in a new generation, from the first `held` entries."""
        self.world = self.world.change(self.world[BANK].next_generation(), heads=[self.head()])
        del self.log[held:]
        self.runs = {name: [h for h in run if h in self.log] for name, run in self.runs.items()}
        self.runs = {name: run for name, run in self.runs.items() if run}
        self.marks = {key: header for key, header in self.marks.items() if header in self.log}
        self.record(kinds.RECOVERY, generation_name(2), lineage=f"{BANK}/_recovery")

    def append(self, header, body=None):
        self._openings[header.core.body] = body
        if self._is_due():
            header = self._altered(header)
        self.history.append(header)
        opening = self._openings.get(header.core.body)
        self.meant[header.ref] = opening or body
        return super().append(header, opening)

    def _is_due(self):
        return len(self.history) == self._at and not self.lie

    def _altered(self, header):
        core, envelope = copy.copy(header.core), copy.copy(header.envelope)
        if self._chance.random() < 0.15:
            self._tell(alterations.of_message(envelope, [], "envelope."))
            return Header.seal(core, header.core_bytes, envelope)
        self._tell(alterations.of_message(core, [one.ref.id for one in self.history]))
        # The envelope is made to fit, or it alone would give most lies away.
        data, refs = core.SerializeToString(), Header.seal(core, b"", envelope).parents
        if all(ref in self.headers for ref in refs):
            envelope = envelope_of(core, data, [self.headers[ref] for ref in refs])
        return Header.seal(pb.Core.FromString(data), data, envelope)

    def _tell(self, lies):
        """Each part is as likely as any other, however many values it could be given."""
        by_part = defaultdict(list)
        for said, do in lies:
            by_part[re.sub(r" = .*|(?<=^add ).* to ", "", said)].append((said, do))
        said, do = self._chance.choice(self._chance.choice(list(by_part.values())))
        self.lie = f"node {self._at}: {said}"
        do()


def _part(values, number):
    selectors = values.get(SELECTORS)
    selector = selectors[number : number + 1] if isinstance(selectors, list) else None
    return selector, values.get(f"fednode:table/{number}")
