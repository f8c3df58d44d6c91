"""Follows each total through a log: checks every tally, and adds up what the bundle shows.

Invariant: a sum is proven only if it is the verifier's own addition of every step that counts.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from decimal import Decimal

from fednode.admission.replay import PolicyCache
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.limits.meter import check_time
from fednode.graph.names import own_lineage
from fednode.graph.refs import Ref
from fednode.graph.tallies import TotalKey, holder_of, plus, totals_in_force
from fednode.graph.times import to_datetime, window_start
from fednode.proof.rerun.amounts import Added, StepAmounts, has_due_labels
from fednode.proof.rerun.bundle_inputs import BundleInputs
from fednode.proof.rerun.policy_outlines import check_outline
from fednode.proof.rerun.reach import LOST, LogReach
from fednode.proof.trusted_core.completeness import Completeness
from fednode.proof.trusted_core.evidence import Log, ProvenFacts, Shown
from fednode.proof.trusted_core.findings import Findings
from fednode.proof.verification_report import RunningSum
from fednode.v1 import node_pb2 as pb

_ZERO = Decimal(0)


@dataclass
class AddedUp:
    # For each decision, the sums of its tallies that are open, or that follow from what is.
    known: dict[Ref, dict[str, Decimal]] = field(default_factory=dict)
    # For each decision, why each of its sums that is not proven is not.
    doubts: dict[Ref, list[str]] = field(default_factory=dict)
    sums: list[RunningSum] = field(default_factory=list)


def check_totals(
    evidence: ProvenFacts,
    runs: Completeness,
    inputs: BundleInputs,
    policies: PolicyCache,
    findings: Findings,
) -> AddedUp:
    added = AddedUp(known=inputs.sums)
    for log in evidence.logs.values():
        ledger = _LogTotals(log, evidence, runs, inputs, policies, findings, added)
        for index in sorted(log.entries):
            check_time()
            if node := evidence.nodes.get(log.entries[index].ref):
                ledger.add(node, index)
        if not evidence.is_superseded(log):
            added.sums += ledger.sums()
    return added


@dataclass(eq=False, slots=True)
class _Chain:
    """One total's sums for one holder and window, up to the node being checked."""

    total: pb.Total
    holder: str
    start: int
    # The node that left the newest sum known, shown or only cited, and those that came before.
    newest: bytes = b""
    replaced: set[bytes] = field(default_factory=set)
    # That sum, if it is known, and the least that it can be.
    value: Decimal | None = _ZERO
    least: Decimal = _ZERO
    steps: int = 0
    is_shown: bool = False
    doubt: str = ""

    def move_to(self, id: bytes) -> None:
        self.replaced.add(self.newest)
        self.newest = id


class _LogTotals:
    def __init__(
        self,
        log: Log,
        evidence: ProvenFacts,
        runs: Completeness,
        inputs: BundleInputs,
        policies: PolicyCache,
        findings: Findings,
        added: AddedUp,
    ) -> None:
        self._log = log
        self._evidence = evidence
        self._inputs = inputs
        self._policies = policies
        self._findings = findings
        self._added = added
        self._reach = LogReach(log, evidence, runs)
        self._resumed_at = runs.resumed_at.get(log)
        self._in_force: dict[str, pb.Total] = {}
        self._outlines: dict[bytes, dict[str, pb.Total]] = {b"": {}}
        self._chains: dict[tuple[TotalKey, str, int], _Chain] = {}
        # Where each absent node was first cited. It left one sum of a total, so fits no other.
        self._cited_in: dict[tuple[str, bytes], _Chain] = {}
        # The newest window that a sum lies in, and the newest that a node's own time gave.
        self._reached: dict[TotalKey, int] = {}
        self._timed: dict[TotalKey, int] = {}
        # To accept a total is to say that steps may be lost, even if no witness saw them.
        # Who last did and up to which window, and each window that was the newest at such a time.
        self._accepted: dict[TotalKey, tuple[str, int]] = {}
        self._interrupted: set[tuple[TotalKey, int]] = set()
        of_policies = (one.core.policy for one in log.entries.values() if one.kind == kinds.POLICY)
        self._has_totals = any(policy.totals for policy in of_policies)
        # The nodes with an ancestor that is not shown, or whose labels may not be the policy's.
        self._cut: set[Ref] = set()

    def add(self, node: Shown, index: int) -> None:
        header = node.header
        if any(ref in self._cut or ref not in self._evidence.nodes for ref in node.parents):
            self._cut.add(header.ref)
        if header.kind == kinds.POLICY:
            is_next = self._has_every_policy(node, index)
            check_outline(node, self._in_force if is_next else None, self._findings)
            self._in_force = totals_in_force(header.core, header.ref.id)
        elif header.kind == kinds.TOTAL:
            self._add_setting(node, index)
        elif header.policy is not None:
            self._add_decision(node, index)

    def sums(self) -> list[RunningSum]:
        partition = self._log.partition
        return [
            RunningSum(
                partition,
                chain.total.name,
                str(Ref(partition, chain.total.since)),
                chain.total.per,
                chain.holder,
                chain.total.window,
                to_datetime(chain.start) if chain.total.window else None,
                chain.value,
                chain.steps,
                proven=not chain.doubt and (key, start) not in self._interrupted,
            )
            for (key, _, start), chain in self._chains.items()
            if chain.is_shown
        ]

    def _has_every_policy(self, node: Shown, index: int) -> bool:
        lineage = own_lineage(self._log.partition, kinds.POLICY)
        return index < self._reach.shown_below(lineage, node.witnessed)

    def _totals_of(self, policy: bytes) -> dict[str, pb.Total] | None:
        if policy not in self._outlines:
            header = self._evidence.header(Ref(self._log.partition, policy))
            if header is None:
                return None
            self._outlines[policy] = totals_in_force(header.core, policy)
        return self._outlines[policy]

    def _add_setting(self, node: Shown, index: int) -> None:
        core, ref = node.header.core, node.header.ref
        tally, operator = core.total.tally, f"{core.actor!r:.100}" if core.actor else "its owner"
        name = tally.total.name
        if self._has_every_policy(node, index) and self._in_force.get(name) != tally.total:
            self._findings.invalid("tally", ref, f"the policy has no such total as {name!r:.100}")
        if not tally.counted:
            key, reached = _key(tally.total), self._reached_by(tally.total)
            # However the setting is dated, the next steps may go on in the newest window.
            up_to = max(tally.start, reached, self._accepted.get(key, ("", 0))[1])
            self._accepted[key] = operator, up_to
            self._interrupted.add((key, reached))
            return
        self._check_window(node, index, tally)
        chain = self._chain(tally.total, core, tally.start)
        self._leave(chain, node)
        chain.value = node.sums.get(name)
        chain.least, chain.doubt = chain.value or _ZERO, f"{operator} set it by hand"

    def _add_decision(self, node: Shown, index: int) -> None:
        header = node.header
        if not (self._has_totals or header.traits.has_tallies):
            return
        core, is_refusal = header.judged, header.kind == kinds.REFUSAL
        totals, claimed = self._totals_of(core.decision.policy), []
        if index >= self._reach.shown_below(self._log.partition) or self._resumed_at is not None:
            claimed.append("state")
        if header.ref in self._cut or self._may_lack_label(header, claimed):
            self._cut.add(header.ref)
            claimed += ["labels", "envelope", "parents"]
        amounts = StepAmounts(header, self._inputs, self._policies, claimed)
        tallies = {tally.total.name: tally for tally in core.decision.tallies[:]}
        for name, tally in tallies.items():
            if totals is not None and totals.get(name) != tally.total:
                message = f"a decision's policy has no such total as {name!r:.100}"
                self._findings.invalid("tally", header.ref, message)
            self._add_tally(node, index, tally, amounts)
        for name, total in () if is_refusal else (totals or {}).items():
            if name not in tallies and (doubt := amounts.added(name, counted=False).doubt):
                start = max(window_start(total.window, core.time), self._reached_by(total))
                chain = self._chain(total, core, start)
                chain.doubt = chain.doubt or doubt

    def _may_lack_label(self, header: Header, claimed: list[str]) -> bool:
        if not (cited := header.judged.decision.policy):
            return False
        policy = self._evidence.header(header.local(cited))
        if policy is not None and not policy.core.policy.labels:
            return False
        return not has_due_labels(header, self._inputs, self._policies, claimed)

    def _add_tally(self, node: Shown, index: int, tally: pb.Tally, amounts: StepAmounts) -> None:
        header, name = node.header, tally.total.name
        is_refusal = header.core.kind == kinds.REFUSAL
        chain = self._chain(tally.total, header.judged, tally.start)
        self._check_window(node, index, tally)
        self._follow(chain, node, index, tally.previous)
        added = Added(_ZERO)
        if tally.counted or not is_refusal:
            added = amounts.added(name, counted=tally.counted)
        value = self._checked_sum(chain, node, added.amount, amounts)
        # An operator may since have accepted the loss, and is then named.
        standing = "" if chain.doubt == LOST else chain.doubt
        doubt = standing or self._doubt(chain, node, index) or added.doubt
        if node.log is self._log:
            if value is not None:
                self._added.known.setdefault(header.ref, {})[name] = value
            if doubt:
                self._added.doubts.setdefault(header.ref, []).append(f"{name!r:.100}: {doubt}")
        if tally.counted and not is_refusal:
            self._leave(chain, node)
            chain.steps += 1
            chain.value = value
            chain.least = plus(chain.least, added.amount or _ZERO) if value is None else value
        elif chain.value is None and value is not None and added.amount is not None:
            chain.value = chain.least = plus(value, added.amount.copy_negate())
        if not is_refusal:
            chain.doubt = doubt

    def _chain(self, total: pb.Total, core: pb.Core, start: int) -> _Chain:
        key = _key(total), holder_of(total.per, core), start
        if key not in self._chains:
            self._chains[key] = _Chain(total, key[1], start)
        return self._chains[key]

    def _reached_by(self, total: pb.Total) -> int:
        return self._reached.get(_key(total), 0)

    def _leave(self, chain: _Chain, node: Shown) -> None:
        key = _key(chain.total)
        chain.move_to(node.header.ref.id)
        chain.is_shown = True
        self._reached[key] = max(chain.start, self._reached_by(chain.total))
        if chain.start == window_start(chain.total.window, node.header.core.time):
            self._timed[key] = chain.start

    def _check_window(self, node: Shown, index: int, tally: pb.Tally) -> None:
        total = tally.total
        due = max(window_start(total.window, node.header.judged.time), self._reached_by(total))
        if tally.start < due:
            fault = "a window that had ended"
        elif tally.start > due and index < self._reach.shown_below(self._log.partition):
            fault = "a window that had not begun"
        else:
            return
        message = f"a sum of the total {total.name!r:.100} lies in {fault}"
        self._findings.invalid("window", node.header.ref, message)

    def _follow(self, chain: _Chain, node: Shown, index: int, cited: bytes) -> None:
        if cited == chain.newest:
            return
        ref, name, partition = node.header.ref, chain.total.name, self._log.partition
        is_per_run = chain.total.per == kinds.PER_RUN
        # An operator's setting may lie between any two sums, and may lower them.
        has_settings = index < self._reach.shown_below(own_lineage(partition, kinds.TOTAL))
        if cited in chain.replaced:
            message = f"a decision ignores the newest sum of the total {name!r:.100}"
            self._findings.invalid("stale-sum", ref, message)
        elif (
            cited in self._log.index_of
            or self._cited_in.setdefault((name, cited), chain) is not chain
        ):
            message = f"a decision cites no earlier sum of {name!r:.100} for its holder and window"
            self._findings.invalid("tally", ref, message)
        elif has_settings and index < self._reach.shown_below(
            chain.holder if is_per_run else partition
        ):
            message = f"it cites a sum of the total {name!r:.100}, and no node left that"
            self._findings.invalid("no-such-node", ref, message)
        chain.move_to(cited)
        chain.value, chain.least = None, chain.least if has_settings else _ZERO
        lacking = self._doubt(chain, node, index) or "it follows a sum that is not shown"
        chain.doubt = chain.doubt or lacking

    def _checked_sum(
        self, chain: _Chain, node: Shown, amount: Decimal | None, amounts: StepAmounts
    ) -> Decimal | None:
        name, ref = chain.total.name, node.header.ref
        own = None if chain.value is None or amount is None else plus(chain.value, amount)
        if (opened := node.sums.get(name)) is None:
            return own
        if own not in (None, opened) or opened < plus(chain.least, amount or _ZERO):
            message = f"a sum of the total {name!r:.100} is not what its amounts make"
            if amounts.by_other_engine:
                self._findings.gap("engine-version", ref, message)
            else:
                self._findings.invalid("wrong-sum", ref, message)
            chain.doubt = chain.doubt or "an addition comes out otherwise here"
        return opened

    def _doubt(self, chain: _Chain, node: Shown, index: int) -> str:
        total, core, key = chain.total, node.header.judged, _key(chain.total)
        began = self._log.index_of.get(total.since, -1)
        accepter, accepted_up_to = self._accepted.get(key, ("", -1))
        if chain.start <= accepted_up_to:
            return f"steps may have been lost, and {accepter} accepted what was left"
        if self._resumed_at is not None and began < self._resumed_at:
            return LOST
        if doubt := self._reach.doubt(index, total.per, core.lineage, total.window, chain.start):
            return doubt
        if not self._has_every_policy(node, index):
            return "the list of policies is not shown"
        if chain.start not in (window_start(total.window, core.time), self._timed.get(key)):
            return "no step that is shown has a time in its window"
        return ""


def _key(total: pb.Total) -> TotalKey:
    return total.since, total.name
