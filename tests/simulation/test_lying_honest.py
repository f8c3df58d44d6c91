"""The rules that catch a liar cost an honest owner nothing: what it discloses is `verified`."""

import json
import random
from collections import Counter

import pytest

import fednode
from fednode.errors import NotFound
from fednode.graph.header import Header
from fednode.graph.names import is_under
from fednode.proof.editing import narrow
from fednode.proof.trusted_core.framing import read_records
from tests.simulation.lying import seeds
from tests.simulation.lying_programs import COMMENT, FIELDS, Program, could_apply
from tests.simulation.lying_rules import BANK, TOPOLOGY
from tests.support.sites import running_site

KINDS = ["tool", "refusal", "approval", "outcome", "mutation", "delegation", "zone_transition"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with running_site(tmp_path_factory.mktemp("honest"), "open") as site:
        yield site


def asks(program, chance):
    """The targets and options of a disclosure."""
    refs, runs = [node.ref for node in program.nodes], list(program.runs)
    for _ in range(10):
        fields = chance.choice([{}, {"reveal_all": True}, {"reveal": chance.sample(FIELDS, 2)}])
        ref, run = chance.choice(refs), chance.choice(runs)
        only = chance.choice([{"kinds": chance.sample(KINDS, 2)}, {"zones": ["default"]}])
        targets, options = chance.choice(
            [
                ([run], {}),
                ([ref], {}),
                ([ref, run], {}),
                ([program.top], {}),
                ([chance.choice([ref, run, program.top])], only),
                ([ref], {"show": "governance"}),
            ]
        )
        yield targets, options | fields


def keeps(report, targets, options, chance):
    """Only of what was asked for. A node that was merely brought along came without its past."""
    asked = [
        node
        for node in report.nodes
        if any(node.ref == one or is_under(node.lineage, one) for one in targets)
        and node.kind in options.get("kinds", [node.kind])
        and node.zone in options.get("zones", [node.zone])
    ]
    return [chance.choice(asked).ref, chance.choice(asked).lineage] if asked else []


def verified(site, path, what, **options):
    report = fednode.verify(path, trust=site.peers.manifest, **options)
    assert report.verdict == "verified", f"{what}: {report.findings}"
    return report


def tables_in(path):
    """Checks that each table in the file is for some node in it, and counts them."""
    assert COMMENT.encode() not in path.read_bytes()
    with path.open("rb") as stream:
        entries = [record.entry for record in read_records(stream) if record.HasField("entry")]
    nodes = [(Header.load(entry.header), entry.body) for entry in entries]
    count = 0
    for policy, body in nodes:
        fields = {field.name: field.value for field in body.fields if not field.commitment}
        judged = [one.judged for one, _ in nodes if one.judged.decision.policy == policy.ref.id]
        for number, selector in enumerate(json.loads(fields.get("fednode:selectors", "[]"))):
            if f"fednode:table/{number}" in fields:
                assert any(could_apply(selector, core) for core in judged), selector
                count += 1
    return count


@pytest.mark.parametrize("seed", seeds(4))
def test_every_disclosure_and_narrowing_is_verified(site, tmp_path, seed):
    program, chance = Program(site.bank, seed, plain=False), random.Random(seed)
    out, narrowed = tmp_path / "out", tmp_path / "narrowed"
    counts = Counter()
    for targets, options in asks(program, chance):
        try:
            site.bank.disclose(*targets, out=out, **options)
        except NotFound:
            assert "kinds" in options or "zones" in options
            continue
        report = verified(site, out, (targets, options))
        if not {"kinds", "zones", "show"} & options.keys():
            verified(site, out, (targets, options), expect=targets)
        counts["tables"] += tables_in(out)
        for keep in keeps(report, targets, options, chance):
            narrow(out, narrowed, keep=keep)
            kept = verified(site, narrowed, (targets, options, keep))
            counts["decisions"] += kept.decisions
            tables_in(narrowed)
    assert counts["tables"] > 3 and counts["decisions"] > 10


@pytest.mark.parametrize("seed", seeds(3))
def test_a_whole_open_run_leaves_nothing_unchecked(site, tmp_path, seed):
    program = Program(site.bank, f"plain-{seed}", plain=True)
    for run in program.runs.keys() & program.own_runs:
        site.bank.disclose(run, out=tmp_path / "out", reveal_all=True)
        report = verified(site, tmp_path / "out", run, expect=run, strict=True)
        assert (report.not_checked, report.rechecked) == ([], report.decisions)


def test_a_filter_keeps_the_erasure_of_a_plan(site, tmp_path):
    run = site.bank.run(f"{BANK}/erased", actor="agent", topology=TOPOLOGY)
    run.commit("tool", "plan", {"amount": 1})
    site.bank.erase(run.lineage, all_fields=True)
    site.bank.disclose(run.lineage, out=tmp_path / "out", kinds=["tool"])
    assert verified(site, tmp_path / "out", run.lineage).decisions == 1


def test_the_whole_partition_is_verified(site, tmp_path):
    Program(site.bank, "partition", plain=False)
    site.bank.disclose(BANK, out=tmp_path / "out")
    assert verified(site, tmp_path / "out", BANK, expect=BANK).decisions > 20
    assert tables_in(tmp_path / "out")
