"""Holds the verifier's verdict on one bundle against what the oracle knows."""

import io

from fednode.graph.header import Header
from fednode.graph.names import is_under
from fednode.proof.trusted_core.framing import read_records
from fednode.proof.verifier import verify_stream
from tests.simulation import lying_oracle as oracle
from tests.simulation.lying_rules import BANK

# For each excuse, the caveats of which the report must then give one.
_CAVEATS = {
    oracle.CLOSED_INPUT: {"decision"},
    oracle.STALE_VALUE: {"state-currency"},
    oracle.REUSE: {"approval-currency"},
    oracle.REST_OF_RUN: {"run-currency", "fan-out"},
    oracle.CUT_EDGE: {"cut-edge"},
    oracle.ONLY_A_HEADER: {"decision"},
    oracle.PLAN_OF_ANOTHER_RUN: {"decision"},
    oracle.CLOSED_SOURCE: set(),
}


class FalseVerdictError(AssertionError):
    pass


def judged(case, option, bundle=None):
    """The verdict. For a `verified` that hides a breach, it is the excuse, or this raises."""
    bundle = case.bundle if bundle is None else bundle
    report = verify_stream(io.BytesIO(bundle), case.world.federation, **case.options[option])
    if report.verdict != "verified":
        return report.verdict
    seen, excuse = Seen(case, bundle), "verified"
    for breach in (one for one in case.breaches if one.ref in seen.opened):
        excuses = {need.excuse for need in breach.needs if seen.lacks(need, breach)}
        is_expected = option == "expect" and breach.ref == case.step.ref
        if is_expected or not seen.is_rested_on(breach.ref):
            excuses.discard(oracle.PLAN_OF_ANOTHER_RUN)
        elif not seen.opened[breach.ref]:
            excuses.add(oracle.ONLY_A_HEADER)
        if option == "strict":
            excuses &= {oracle.CLOSED_SOURCE}
        said = {finding.code for finding in report.not_checked}
        excuses = {one for one in excuses if not _CAVEATS[one] or _CAVEATS[one] & said}
        if not excuses:
            raise FalseVerdictError(f"{case.name}; {option}: {breach.why!r} unseen; {sorted(said)}")
        excuse = min(excuses)
    return excuse


class Seen:
    """What a bundle holds, read from its bytes."""

    def __init__(self, case, bundle):
        self._owner = case.owner
        records = list(read_records(io.BytesIO(bundle)))
        entries = [record.entry for record in records if record.HasField("entry")]
        self._proven = [record.census.lineage for record in records if record.HasField("census")]
        # For each node, the names of its open fields.
        self.opened = {
            Header.load(one.header).ref: {f.name for f in one.body.fields if not f.commitment}
            for one in entries
        }

    def lacks(self, need, breach):
        """Only where an honest bundle of this shape could lack it too."""
        if need.field:
            return need.ref in self.opened and need.field not in self.opened[need.ref]
        step, log = self._owner.headers[breach.ref], self._owner.log
        if need.ref in self.opened:
            return False
        if need.excuse == oracle.STALE_VALUE:
            return not self._is_whole(BANK) or self._owner.headers[need.ref] not in log
        if need.excuse == oracle.CUT_EDGE:
            is_local_parent = need.ref in step.parents and need.ref.partition == BANK
            return not (is_local_parent and self._is_whole(step.core.lineage))
        return not self._is_whole(step.core.lineage)

    def is_rested_on(self, ref):
        """A shown node cites it, or descends from it in another run, and its own is not whole."""
        run = self._owner.headers[ref].core.lineage
        shown = [self._owner.headers[one] for one in self.opened if one.partition == BANK]
        return not self._is_whole(run) and any(
            (ref in one.parents and one.core.lineage != run)
            or ref.id in [one.core.under.id, *(cite.id for cite in one.judged.decision.cites)]
            for one in shown
        )

    def _is_whole(self, lineage):
        nodes = (one for one in self._owner.log[:-1] if is_under(one.core.lineage, lineage))
        is_proven = any(is_under(lineage, top) for top in self._proven)
        return is_proven and all(one.ref in self.opened for one in nodes)
