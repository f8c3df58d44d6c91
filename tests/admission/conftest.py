"""A partition in memory, with just enough of a commit path to put `decide` to work."""

import random
from types import SimpleNamespace

import pytest

from fednode.admission.builtin.authority import offered
from fednode.admission.builtin.zones import inherited_zone
from fednode.admission.case import Case
from fednode.admission.decide import decide, refusal_core
from fednode.admission.policy import EMPTY_POLICY, parse_policy
from fednode.admission.state import CLOSED, HOLDER, SPENT, STATE
from fednode.graph import kinds
from fednode.graph.body import salt_fields
from fednode.graph.commitments import body_commitment
from fednode.graph.envelope import seal
from fednode.graph.fields.values import encode_fields
from fednode.graph.hashing import SHA256
from fednode.graph.header import Header
from fednode.graph.names import delegated_lineage
from fednode.v1 import node_pb2 as pb


class MemoryFacts:
    def __init__(self, partition, core):
        self._partition = partition
        self._core = core

    def policy(self):
        return self._partition.policy

    def lookup(self, role, name):
        name = self._core.lineage if role in (CLOSED, HOLDER) else name
        return self._partition.marks.get((role, name))

    def state_names(self):
        return [name for role, name in self._partition.marks if role == STATE]

    def siblings(self):
        made = [h for h in self._partition.headers.values() if h.core.kind == kinds.DELEGATION]
        counts = (sum(link in h.core.parents for h in made) for link in self._core.parents)
        return max(counts, default=0)

    def header(self, ref):
        id, policy = self._partition.policy
        if ref.id == id:
            return SimpleNamespace(core=pb.Core(policy=policy.outline()))
        return self._partition.headers[ref]

    def body(self, ref):
        return self._partition.bodies[ref]


class MemoryPartition:
    def __init__(self, prefix):
        self.prefix = prefix
        self.policy = (b"", EMPTY_POLICY)
        self.headers, self.bodies, self.marks = {}, {}, {}
        self.ruling = None
        self._random = random.Random(prefix).randbytes

    def set_policy(self, text):
        self.policy = (self._random(32), parse_policy(text))

    def case(self, kind, name, *parents, fields=None, body=None, under=None, **rest):
        body = body or salt_fields(encode_fields(fields or {}), SHA256, self._random)
        inherited = inherited_zone(self.prefix, parents)
        local = [parent for parent in parents if parent.ref.partition == self.prefix]
        defaults = {
            "lineage": local[0].core.lineage if local else f"{self.prefix}/run",
            "actor": "agent",
            "zone": "default" if inherited is None else inherited,
            "time": 1_000,
        }
        if under is not None:
            defaults["lineage"] = delegated_lineage(self.prefix, under.ref.id)
        core = pb.Core(
            version=1,
            partition=self.prefix,
            seq=len(self.headers),
            kind=kind,
            name=name,
            parents=[parent.ref.link(self.prefix) for parent in parents],
            body=body_commitment(body, SHA256),
            **(defaults | rest),
        )
        offers = {under.ref} if under else offered(self.prefix, core.lineage, parents)
        if len(offers) == 1:
            core.under.CopyFrom(offers.pop().link(self.prefix))
        self.headers.update({parent.ref: parent for parent in parents})
        return Case(core, parents, body, MemoryFacts(self, core))

    def commit(self, kind, name, *parents, **rest):
        case = self.case(kind, name, *parents, **rest)
        core = case.core
        if kind in kinds.STEPS:
            self.ruling = ruling = decide(case)
            core.decision.CopyFrom(ruling.decision)
            if ruling.failures:
                refusal = pb.Refusal(failures=ruling.failures, approvable=ruling.approvable)
                core = refusal_core(core, refusal, parents)
        header = Header.parse(seal(core, parents).raw)
        self.headers[header.ref], self.bodies[header.ref] = header, case.body
        if core.kind in kinds.STEPS and self.ruling.quorum:
            for approval in self.ruling.quorum.approvals:
                self.marks[SPENT, approval.ref.id.hex()] = header
        if core.kind in kinds.STEPS - {kinds.APPROVAL} and header.under:
            self.marks.setdefault((HOLDER, core.lineage), header)
        if core.kind == kinds.MUTATION:
            self.marks[STATE, core.mutation.field] = header
        if core.kind in (kinds.REPLY, kinds.CLOSE):
            self.marks[CLOSED, core.lineage] = header
        return header

    def admit(self, *args, **rest):
        header = self.commit(*args, **rest)
        assert list(header.core.refusal.failures) == []
        return header

    def failed(self, *args, **rest):
        return [failure.rule for failure in self.commit(*args, **rest).core.refusal.failures]


@pytest.fixture
def new_partition():
    return MemoryPartition


@pytest.fixture
def bank():
    return MemoryPartition("bank.example")


@pytest.fixture
def vendor():
    return MemoryPartition("vendor.example")
