from datetime import UTC, datetime

import pytest

from fednode.errors import FednodeError
from fednode.tlog.merkle import EMPTY_ROOT
from fednode.tlog.note import Note
from fednode.tlog.signing import cosign
from tests.support.logs import RUN, Owner, check, codes, to_bytes
from tests.support.peers import cli
from tests.support.trust import NOW, make_federation

ABSENT = "bank.example/absent"


def outcome(report):
    return report.verdict, *sorted(codes(report.findings))


def work(owner, steps=2):
    for _ in range(steps):
        owner.step("wire", fields={"amount": 1})
    owner.anchor()
    return owner


def recovered(owner, held=None):
    """The next generation, which holds the first `held` entries of the old."""
    world = owner.world.change(owner.world[owner.prefix].next_generation(), heads=[owner.head()])
    return owner.copy(held, world=world)


def at(seconds):
    return datetime.fromtimestamp(seconds, UTC)


def test_since_needs_the_proof(world, bank):
    kept = [work(bank).head()]
    assert check(world, bank.section(), since=kept)
    work(bank)
    assert check(world, bank.section(), bank.prefix_proof(3), since=kept)
    assert check(world, bank.section(), since=[world.head(bank.prefix, 0, EMPTY_ROOT)])
    for parts in (
        [bank.section()],
        [bank.section(), bank.prefix_proof(2)],
        [bank.section(bare=True)],
    ):
        report = check(world, *parts, since=kept, allow="policy-currency")
        assert outcome(report) == ("insufficient", "not-extended")
    report = check(world, bank.section(size=3), since=[bank.head()])
    assert outcome(report) == ("insufficient", "too-old")


def test_since_on_another_history(world, bank):
    kept, rival = [work(bank).head()], work(bank.copy(1), 1)
    assert outcome(check(world, rival.section(), since=kept)) == ("invalid", "fork")
    work(rival), work(bank)
    report = check(world, rival.section(), rival.prefix_proof(3), since=kept)
    assert outcome(report) == ("invalid", "fork")
    report = check(world, rival.section(), bank.prefix_proof(3), since=kept)
    assert outcome(report) == ("invalid", "consistency")
    report = check(world, rival.section([]), rival.prefix_proof(3), bank.section([], size=3))
    assert outcome(report) == ("invalid", "fork")


def test_since_is_not_dodged_by_a_section_with_no_census(world, bank, vendor):
    kept, rival = [work(bank).head()], work(bank.copy(1), 3)
    foreign = rival.step("advice", lineage="bank.example/other", audience=[vendor.prefix])
    parts = bank.section(), rival.section([foreign], bare=True)
    report = check(world, *parts, since=kept, allow="policy-currency")
    assert outcome(report) == ("insufficient", "not-extended")
    vendor.step("use", [foreign], lineage="vendor.example/run")
    report = check(world, *parts, work(vendor, 0).section(), since=kept)
    assert report and "not-extended" in codes(report.not_checked)


def test_a_kept_anchor_must_itself_be_good(world, bank):
    stranger = work(Owner(make_federation("else.example"), "else.example"))
    with pytest.raises(FednodeError, match="the anchor to extend"):
        check(world, work(bank).section(), since=[stranger.head()])


def test_since_across_generations(bank):
    kept, old = [work(bank).head()], bank.section()
    new = work(recovered(bank))
    assert check(new.world, new.section(), new.prefix_proof(3), since=kept)
    report = check(new.world, new.section(), since=kept)
    assert outcome(report) == ("insufficient", "generation-gap", "not-extended")
    assert outcome(check(new.world, old, since=[new.head()])) == ("insufficient", "too-old")
    short, long = work(recovered(bank, 1), 0), work(recovered(bank, 1), 4)
    for parts in [short.section()], [long.section(), long.prefix_proof(3)]:
        assert outcome(check(new.world, *parts, since=kept)) == ("insufficient", "generation-gap")


def test_not_before(world, bank):
    section = work(bank).section()
    assert check(world, section, not_before=at(NOW))
    assert outcome(check(world, section, not_before=at(NOW + 1))) == ("insufficient", "too-old")
    assert "too-old" in outcome(check(world, bank.section(cosigners=[]), not_before=at(0)))
    stale = bank.section(cosigners=[])
    fresh = work(bank).consistency(3, at=NOW + 9000)
    assert outcome(check(world, stale, fresh, not_before=at(NOW))) == ("insufficient", "too-old")


def test_a_future_dated_witness_makes_nothing_fresh(world, bank):
    assert world.federation.entry(bank.prefix).quorum == 2
    note = Note.parse(work(bank).head(cosigners=["vendor.example"]))
    for future in NOW + 10**6, 2**63 - 1:
        lie = cosign(note.text, world["third.example"].witness, future)
        section = bank.section(note=note.with_lines([lie]).to_bytes())
        report = check(world, section, not_before=at(NOW + 1))
        assert (*outcome(report), report.as_of) == ("insufficient", "too-old", at(NOW))


def test_the_command_line_takes_since_and_max_age(world, bank, tmp_path):
    (tmp_path / "kept").write_bytes(work(bank).head())
    (tmp_path / "trust").write_bytes(world.federation.to_bytes())
    (tmp_path / "bundle").write_bytes(to_bytes(work(bank).section(at=10**9)))
    command = "verify", "bundle", "--trust", "trust", "--json", "--max-age"
    found = cli(*command, "1h", "--since", "kept", expect=3, cwd=tmp_path).json["findings"]
    assert {finding["code"] for finding in found} == {"not-extended", "too-old"}
    cli(*command, "36500d", cwd=tmp_path)
    assert "not a duration" in cli(*command, "soon", expect=2, cwd=tmp_path).err


def test_a_generation_that_holds_the_old_gives_whole_runs(bank):
    old = work(bank).section(lineages=[RUN])
    new = work(recovered(bank))
    parts = new.section(lineages=[RUN, ABSENT]), new.prefix_proof(3)
    for bundle in parts, (old, *parts), [old]:
        report = check(new.world, *bundle, expect=RUN)
        assert (report.verdict, report.runs) == ("verified", [RUN])
    assert outcome(check(new.world, *parts, expect=ABSENT)) == ("insufficient", "no-such-run")
    assert outcome(check(new.world, parts[0], expect=RUN)) == ("insufficient", "generation-gap")


@pytest.mark.parametrize("target", [RUN, ABSENT, "bank.example"])
def test_a_gap_proves_neither_a_run_nor_its_absence(bank, target):
    old = work(bank).section(lineages=[target])
    second = work(recovered(bank, 1), 3)
    third = work(recovered(second))
    after = [*second.section(lineages=[target]), *second.prefix_proof(3)]
    later = [*third.section(lineages=[target]), *third.prefix_proof(3), *third.prefix_proof(5)]
    for parts in [after], [later], [old, after], [after, old], [old, second.section()]:
        report = check(third.world, *parts, expect=target)
        assert report.verdict == "insufficient" and "generation-gap" in outcome(report)
        assert (report.runs, report.listed_under, report.absent) == ([], [], [])
    allowed = check(third.world, after, expect=target, allow="generation-gap")
    assert (bool(allowed), allowed.allowed) == (target != ABSENT, ["generation-gap"])


def test_an_old_census_does_not_make_a_grown_run_whole(bank):
    old = work(bank).section(lineages=[RUN])
    new = recovered(bank)
    _, last = new.step("hidden"), new.step("last")
    new.anchor()
    for newer in new.section([last], bare=True), new.section([last]) + new.prefix_proof(3):
        report = check(new.world, old, newer, expect=RUN, allow="policy-currency")
        assert (*outcome(report), report.runs) == ("insufficient", "no-census", [])
