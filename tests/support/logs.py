"""A partition's owner in memory, with its real keys. It admits honestly unless told to lie.

world = make_federation("bank.example", "vendor.example", "third.example")
bank = Owner(world, "bank.example")
wire = bank.step("wire", fields={"amount": 900})
bank.anchor()
report = check(world, bank.section(lineages=[RUN]), expect=RUN)
"""

import io
import random
from decimal import Decimal

from fednode.admission.case import Case
from fednode.admission.decide import decide, refusal_core
from fednode.admission.policy import EMPTY_POLICY, parse_policy
from fednode.admission.policy_fields import policy_values
from fednode.admission.state import CLOSED, DENIED, HOLDER, REVOCATION, SPENT, STATE
from fednode.graph import hashing, kinds
from fednode.graph.body import salt_fields, withholding
from fednode.graph.commitments import body_commitment, field_commitment
from fednode.graph.envelope import is_governance_event, seal
from fednode.graph.fields.values import encode_fields
from fednode.graph.hashing import algorithm_named
from fednode.graph.names import delegated_lineage, own_lineage
from fednode.graph.tallies import carried_over, holder_of, plus, sum_field, totals_in_force
from fednode.graph.times import SECOND, window_start
from fednode.graph.validate import version_for
from fednode.proof import census
from fednode.proof.bundle import encode
from fednode.proof.trusted_core.census_proofs import RunSummary
from fednode.proof.verifier import verify_stream
from fednode.tlog.merkle import leaf_hash, memory_reader, root_of
from fednode.tlog.proving import consistency_proof, multi_proof
from fednode.v1 import bundle_pb2 as bundle
from fednode.v1 import node_pb2 as pb
from tests.support.trust import NOW

RUN = "bank.example/payments/run-42"
COMMITTED_AT = (NOW - 60) * SECOND


def to_bytes(*sections):
    return b"".join(encode(record for section in sections for record in section))


def check(world, *sections, **options):
    return verify_stream(io.BytesIO(to_bytes(*sections)), world.federation, **options)


def codes(findings):
    return {finding.code for finding in findings}


def outcome(report):
    return report.verdict, codes(report.findings)


def summary(headers):
    return RunSummary(len(headers), root_of([leaf_hash(h.ref.id) for h in headers]))


class Owner:
    def __init__(self, world, prefix, *, seed=0):
        self.world = world
        self.prefix = prefix
        self.algorithm = algorithm_named(world[prefix].algorithm)
        self.log = []
        self.runs = {}
        # These hold the foreign nodes that it took, too.
        self.headers = {}
        self.bodies = {}
        # What admission is told. A test edits these to have it act on stale facts.
        self.marks = {}
        self.policy = b"", EMPTY_POLICY
        self.siblings = 0
        # The totals in force. By total and holder, the newest sum: its node's id, window and value.
        self.totals = {}
        self.sums = {}
        self.windows = {}
        # By ref, the openings of a node's sums.
        self.openings = {}
        self._census_records = {}
        self._random = random.Random(f"{prefix} {seed}").randbytes

    def draft(self, kind, name, parents=(), *, fields=None, body=None, under=None, **details):
        """A core and its body. `details` are the core's own fields."""
        if body is None:
            encoded = fields if isinstance(fields, list) else encode_fields(fields or {})
            body = salt_fields(encoded, self.algorithm, self._random)
        local = [parent.core for parent in parents if parent.ref.partition == self.prefix]
        lineage = local[0].lineage if local else f"{self.prefix}/payments/run-42"
        if under is not None:
            details["under"] = under.ref.link(self.prefix)
            lineage = delegated_lineage(self.prefix, under.ref.id)
        lineage = details.setdefault("lineage", lineage)
        defaults = {
            "version": 1,
            "partition": self.prefix,
            "seq": len(self.runs.get(lineage, ())),
            "actor": "agent",
            "zone": local[0].zone if local else "default",
            "time": COMMITTED_AT,
            "parents": [parent.ref.link(self.prefix) for parent in parents],
            "body": body_commitment(body, self.algorithm),
        }
        self.headers.update((parent.ref, parent) for parent in parents)
        return pb.Core(kind=kind, name=name, **defaults | details), body

    def append(self, header, body=None):
        self.log.append(header)
        self.runs.setdefault(header.core.lineage, []).append(header)
        self.headers[header.ref], self.bodies[header.ref] = header, body
        return header

    def record(self, kind, name, parents=(), **details):
        """Commits with no admission."""
        core, body = self.draft(kind, name, parents, **details)
        core.version = version_for(core)
        return self.append(seal(core, parents), body)

    def step(self, name, parents=(), *, kind=kinds.TOOL, admit=False, edit=None, **details):
        """The step or its refusal. `admit` overrules a refusal; `edit` alters the final core."""
        core, body = self.draft(kind, name, parents, **details)
        facts = _Facts(self, core.lineage)
        ruling = decide(Case(core, parents, body, facts))
        core.decision.CopyFrom(ruling.decision)
        openings = [
            self._commit_sum(tally, facts.sum(core, name, lambda name=name: ruling.amounts[name]))
            for tally in core.decision.tallies
            for name in [tally.total.name]
        ]
        core.version = version_for(core)
        if ruling.failures and not admit:
            refusal = pb.Refusal(failures=ruling.failures, approvable=ruling.approvable)
            core = refusal_core(core, refusal, parents)
        if edit:
            edit(core)
            if core.version <= 2 and (openings or core.decision.tallies):
                core.version = version_for(core)
        header = self.append(seal(core, parents), body)
        self._keep_sums(header, core.decision.tallies, openings)
        if core.kind != kinds.REFUSAL:
            self._mark(header, ruling)
        return header

    def outcome(self, step, *others, status="ok", **details):
        record = pb.Outcome(status=status, step_kind=step.core.kind)
        under = step.under and self.headers[step.under]
        details = {"outcome": record, "under": under} | details
        return self.record(kinds.OUTCOME, step.core.name, [step, *others], **details)

    def delegate(self, to, parents=(), *, scope=("*",), actor="", expires=0, **details):
        terms = pb.Delegation(to=to, scope=scope, actor=actor, expires=expires)
        details = {"audience": [to]} | details
        return self.step("screen", parents, kind=kinds.DELEGATION, delegation=terms, **details)

    def reply(self, order, parents, **details):
        details = {"audience": [order.ref.partition], "reply": pb.Reply(status="done")} | details
        return self.step("reply", parents, kind=kinds.REPLY, under=order, **details)

    def mutate(self, field, value, **details):
        prior = self.marks.get((STATE, field))
        change = pb.Mutation(field=field, prior=prior and prior.ref.id, policy=self.policy[0])
        fields = {"value": value}
        return self.step("set", kind=kinds.MUTATION, mutation=change, fields=fields, **details)

    def approve(self, refusal, actor="approver", roles=(), **details):
        if roles:
            details["approval"] = pb.Approver(roles=roles)
        return self.step("approve", [refusal], kind=kinds.APPROVAL, actor=actor, **details)

    def deny(self, refusal, actor="approver", **details):
        header = self.record(kinds.DENIAL, "deny", [refusal], actor=actor, **details)
        self.marks[DENIED, refusal.ref.id.hex()] = header
        return header

    def retry(self, refusal, *approvals, **details):
        parents = [*(self.headers[ref] for ref in refusal.parents), *approvals]
        return self.step(refusal.core.name, parents, body=self.bodies[refusal.ref], **details)

    def close(self, lineage=RUN):
        header = self.record(kinds.CLOSE, "close", lineage=lineage, close=pb.Close(status="ok"))
        self.marks[CLOSED, lineage] = header
        return header

    def erase(self, subject, *names, **details):
        """Records an erasure. The body stays, so a test chooses what its sections withhold."""
        core, body = self.draft(kinds.ERASURE, "erasure", [subject], **details)
        core.parents[0].takes.extend(sorted(names))
        return self.append(seal(core, [subject]), body)

    def histories(self):
        """Records that open every history digest made in this log."""
        records = []
        for header in self.log:
            inherited = {self.headers[ref].envelope.history for ref in header.parents} - {b""}
            event = b""
            if is_governance_event(header.core):
                event = self.algorithm.digest(hashing.CORE + header.core_bytes)
            if event or len(inherited) > 1:
                opening = bundle.History(
                    algorithm=self.algorithm.name, inherited=sorted(inherited), event=event
                )
                records.append(bundle.Record(history=opening))
        return records

    def set_policy(self, source, fields=None, edit=None):
        """`fields` are stored in place of the source's own. `edit` gives another outline."""
        lineage = own_lineage(self.prefix, "policy")
        fields = fields or policy_values(source)
        policy = parse_policy(source)
        if (outline := policy.outline()) is not None:
            totals = carried_over(outline.totals, self.totals)
            outline = pb.PolicyOutline(totals=totals, labels=outline.labels)
        outline = edit(outline) if edit else outline
        header = self.record(kinds.POLICY, "policy", lineage=lineage, fields=fields, policy=outline)
        self.policy = header.ref.id, policy
        self.totals = totals_in_force(header.core, header.ref.id)
        return header

    def set_total(self, name, value, *, holder="", time=COMMITTED_AT, **details):
        """An operator's setting. With no value, it accepts the sums as they are."""
        total = self.totals[name]
        tally = pb.Tally(total=total, start=window_start(total.window, time))
        tally.counted = value is not None
        openings = [self._commit_sum(tally, Decimal(value))] if tally.counted else []
        details |= {"total": pb.TotalSetting(tally=tally, holder=holder), "time": time}
        header = self.record(
            kinds.TOTAL, name, lineage=own_lineage(self.prefix, "total"), **details
        )
        self._keep_sums(header, [tally], openings)
        return header

    def _commit_sum(self, tally, sum):
        opening = sum_field(tally.total.name, sum, self._random(self.algorithm.salt_size))
        tally.sum = field_commitment(opening, self.algorithm)
        return opening

    def _keep_sums(self, header, tallies, openings):
        self.openings[header.ref] = openings
        values = {one.name: Decimal(one.value.decode()) for one in openings}
        for tally in tallies:
            if tally.counted and (name := tally.total.name) in values:
                key = name, holder_of(tally.total.per, header.core)
                self.sums[key] = header.ref.id, (tally.total.since, tally.start), values[name]
                self.windows[name, tally.total.since] = tally.start

    def revoke(self, policy):
        header = self.record(kinds.REVOCATION, "revocation", [policy])
        self.marks[REVOCATION, policy.ref.id.hex()] = header
        return header

    def anchor(self, *, claim=None, size=None, **details):
        """Appends a census. `claim` maps lineages to false summaries, or to None to hide them."""
        runs = {lineage: summary(run) for lineage, run in self.runs.items()} | (claim or {})
        runs = {lineage: run for lineage, run in runs.items() if run is not None}
        root, records = census.update(None, census.EMPTY_CENSUS, self.prefix, runs)
        self._census_records |= records
        record = pb.Census(root=root, size=len(self.log) if size is None else size)
        details = {"lineage": own_lineage(self.prefix, "census")} | details
        return self.record(kinds.CENSUS, "census", census=record, **details)

    def head(self, size=None, **signing):
        leaves = self._leaves(size)
        return self.world.head(self.prefix, len(leaves), root_of(leaves), **signing)

    def section(
        self,
        nodes=None,
        *,
        size=None,
        lineages=(),
        withhold=(),
        sums=(),
        bare=False,
        currency=True,
        note=None,
        **signing,
    ):
        """Shows `nodes`, or all but the censuses. `withhold` is field names, or True for bodies.

        `sums` names the totals whose sums are opened.
        With `currency`, a decision comes with the census of the policies.
        """
        leaves = self._leaves(size)
        last = self.log[len(leaves) - 1]
        chosen = None if nodes is None else {node.ref for node in nodes}
        entries = [
            bundle.Entry(
                index=index,
                header=header.raw,
                body=self._opening(header, withhold),
                sums=[one for one in self.openings.get(header.ref, ()) if one.name in sums],
            )
            for index, header in enumerate(self.log[: len(leaves)])
            if (header.core.kind != kinds.CENSUS if chosen is None else header.ref in chosen)
        ]
        decides = any(self.log[one.index].judged.HasField("decision") for one in entries)
        policies = own_lineage(self.prefix, "policy")
        is_anchor = last.core.kind == kinds.CENSUS and not bare
        if currency and decides and is_anchor and not {self.prefix, policies} & {*lineages}:
            lineages = [*lineages, policies]
        indexes = [entry.index for entry in entries] + ([] if bare else [len(leaves) - 1])
        hashes = multi_proof(indexes, len(leaves), memory_reader(leaves))
        head = bundle.Head(
            note=note or self.head(size, **signing), census=b"" if bare else last.raw
        )
        return [
            bundle.Record(head=head),
            *(bundle.Record(entry=entry) for entry in entries),
            bundle.Record(inclusion=bundle.Inclusion(hashes=hashes)),
            *(bundle.Record(census=self.census_proof(last, lineage)) for lineage in lineages),
        ]

    def census_proof(self, anchor, lineage):
        read = self._census_records.__getitem__
        return census.prove(read, anchor.core.census.root, self.prefix, lineage)

    def consistency(self, old_size, **signing):
        """Records that lead from `old_size` to the present head."""
        hashes = consistency_proof(old_size, len(self.log), memory_reader(self._leaves(None)))
        proof = bundle.Consistency(note=self.head(**signing), hashes=hashes)
        return [bundle.Record(consistency=proof)]

    def prefix_proof(self, size):
        """Records that give the present tree's root at an earlier size."""
        hashes = consistency_proof(size, len(self.log), memory_reader(self._leaves(None)))
        proof = bundle.Prefix(size=size, root=root_of(self._leaves(size)), hashes=hashes)
        return [bundle.Record(prefix=proof)]

    def copy(self, size=None, *, world=None):
        """An owner that holds the first `size` entries, and goes its own way from there."""
        other = Owner(world or self.world, self.prefix, seed=self._random(8).hex())
        for header in self.log[:size]:
            other.append(header, self.bodies[header.ref])
        return other

    def _leaves(self, size):
        return [leaf_hash(header.ref.id) for header in self.log[:size]]

    def _opening(self, header, withhold):
        body = self.bodies[header.ref]
        if body is None or withhold is True:
            return None
        return withholding(body, self.algorithm, lambda name: name not in withhold)

    def _mark(self, header, ruling):
        core = header.core
        for approval in ruling.quorum.approvals if ruling.quorum else ():
            self.marks[SPENT, approval.ref.id.hex()] = header
        if core.kind == kinds.MUTATION:
            self.marks[STATE, core.mutation.field] = header
        if core.kind == kinds.REPLY:
            self.marks[CLOSED, core.lineage] = header
        if header.under and core.kind != kinds.APPROVAL:
            self.marks.setdefault((HOLDER, core.lineage), header)


class _Facts:
    def __init__(self, owner, lineage):
        self._owner = owner
        self._names = {CLOSED: lineage, HOLDER: lineage, REVOCATION: owner.policy[0].hex()}
        self.header = owner.headers.__getitem__
        self.body = owner.bodies.__getitem__

    def policy(self):
        return self._owner.policy

    def lookup(self, role, name):
        return self._owner.marks.get((role, self._names.get(role, name)))

    def state_names(self):
        return [name for role, name in self._owner.marks if role == STATE]

    def siblings(self):
        return self._owner.siblings

    def tally(self, core, name):
        return self._standing(core, name)[0]

    def sum(self, core, name, amount):
        return plus(self._standing(core, name)[1], amount())

    def _standing(self, core, name):
        owner, total = self._owner, self._owner.totals[name]
        start = max(
            window_start(total.window, core.time), owner.windows.get((name, total.since), 0)
        )
        id, window, sum = owner.sums.get((name, holder_of(total.per, core)), (b"", None, 0))
        if window != (total.since, start):
            id, sum = b"", 0
        return pb.Tally(total=total, start=start, previous=id), Decimal(sum)
