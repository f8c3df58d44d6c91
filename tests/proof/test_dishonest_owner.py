"""An owner who holds the real keys, and whose witnesses cosign whatever tree it grows."""

import pytest

from fednode.graph.envelope import envelope_of
from fednode.graph.header import Header
from fednode.proof.editing import merge
from fednode.proof.verifier import verify
from tests.support.logs import RUN, check, outcome, summary, to_bytes


@pytest.fixture
def run(bank):
    plan = bank.step("plan", labels=["secret"])
    refusal = bank.step("export", [plan], zone="other")
    assert refusal.core.kind == "refusal"
    return [plan, refusal, bank.step("wire", [plan], fields={"amount": 900})]


def test_the_truth_passes(world, bank, run):
    bank.anchor()
    assert outcome(check(world, bank.section(lineages=[RUN]), expect=RUN)) == ("verified", set())


def test_a_refusal_dropped_from_the_bundle(world, bank, run):
    bank.anchor()
    report = check(world, bank.section(run[::2], lineages=[RUN]), expect=RUN)
    assert outcome(report) == ("insufficient", {"incomplete-run"})


def test_a_refusal_dropped_from_the_middle_of_the_census(world, bank, run):
    bank.anchor(claim={RUN: summary(run[::2])})
    report = check(world, bank.section(run[::2], lineages=[RUN]), expect=RUN)
    assert outcome(report) == ("invalid", {"false-census"})


def test_two_files_that_pass_alone_prove_the_lie_together(world, bank, run, tmp_path):
    bank.anchor(claim={RUN: summary(run[:2])})
    paths = [tmp_path / "run", tmp_path / "node"]
    paths[0].write_bytes(to_bytes(bank.section(run[:2], lineages=[RUN])))
    paths[1].write_bytes(to_bytes(bank.section(run[2:])))
    assert all(verify(path, trust=world.federation) for path in paths)
    merge(paths, tmp_path / "lie")
    report = verify(tmp_path / "lie", trust=world.federation)
    assert outcome(report) == ("invalid", {"false-census"})
    assert report.findings[0].ref == str(run[2].ref)


def test_a_census_that_is_not_the_last_entry(world, bank, run):
    early = bank.anchor()
    bank.step("hidden")
    records = bank.section(run)
    assert outcome(check(world, records)) == ("invalid", {"census"})
    records[0].head.census = early.raw
    assert outcome(check(world, records)) == ("invalid", {"inclusion"})


def test_a_swapped_field(world, bank, run):
    bank.anchor()
    records = bank.section(run[2:])
    records[1].entry.body.fields[0].value = b"9"
    assert outcome(check(world, records)) == ("invalid", {"field"})


def test_a_false_envelope_over_disclosed_parents(world, bank, run):
    core, body = bank.draft("dispatch", "dispatch", run[2:])
    raw = core.SerializeToString()
    envelope = envelope_of(core, raw, run[2:])
    envelope.ClearField("labels")
    bank.append(Header.seal(core, raw, envelope), body)
    bank.anchor()
    assert outcome(check(world, bank.section())) == ("invalid", {"envelope"})


def test_a_node_under_anothers_prefix(world, bank, vendor):
    forged = vendor.step("advice")
    bank.append(forged, vendor.bodies[forged.ref])
    assert outcome(check(world, bank.section(bare=True))) == ("invalid", {"not-owned"})


def test_a_witness_counted_twice(world, bank, run):
    bank.anchor()
    text, _, lines = bank.head().partition(b"\n\n")
    own, first, *_ = lines.splitlines(keepends=True)
    assert check(world, bank.section()).anchors[0].quorum == 2
    report = check(world, bank.section(note=text + b"\n\n" + own + first * 2))
    assert outcome(report) == ("invalid", {"head"})
    report = check(world, bank.section(note=text + b"\n\n" + own + first))
    assert outcome(report) == ("insufficient", {"no-quorum"})


def test_an_empty_bundle(world, bank, run):
    bank.anchor()
    for records in [], bank.section([]):
        for options in {}, {"expect_absent": RUN}, {"expect_runs": RUN}:
            assert outcome(check(world, records, **options)) == ("invalid", {"proves-nothing"})
