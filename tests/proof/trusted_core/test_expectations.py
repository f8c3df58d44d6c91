import pytest

from fednode.cli.output import report_lines
from fednode.errors import InvalidInput
from fednode.graph.names import delegated_lineage
from tests.support.logs import RUN, Owner, check, codes, outcome
from tests.support.trust import make_federation

TOP, NOTHING = "bank.example/payments", "bank.example/loans"


def printed(report):
    return "\n".join(report_lines(report))


def test_a_list_needs_no_node(world, bank):
    bank.step("wire", [bank.step("plan")])
    bank.anchor()
    records = bank.section([], lineages=[TOP])
    for report in check(world, records), check(world, records, expect_runs=TOP):
        assert (report.verdict, report.listed_under, report.absent) == ("verified", [TOP], [])
        assert f"listed run: {RUN} (2 nodes)" in printed(report)
    assert outcome(check(world, records, expect_absent=TOP)) == ("insufficient", {"not-absent"})
    assert check(world, records, expect_absent=f"{TOP}/x").absent == [f"{TOP}/x"]
    assert outcome(check(world, records, expect_runs=NOTHING)) == ("insufficient", {"no-census"})


@pytest.mark.parametrize("options", [{}, {"expect_runs": NOTHING}, {"expect_absent": [NOTHING]}])
def test_an_absence_is_an_answer(world, bank, options):
    bank.step("wire")
    bank.anchor()
    report = check(world, bank.section([], lineages=[NOTHING]), **options)
    assert (report.verdict, report.absent) == ("verified", [NOTHING])
    when = f"as of {report.as_of:%Y-%m-%d %H:%M:%S} UTC"
    assert f"{when}, nothing had been recorded at or under {NOTHING}" in printed(report)
    unwitnessed = check(world, bank.section([], lineages=[NOTHING], cosigners=[]), **options)
    assert (unwitnessed.verdict, unwitnessed.absent) == ("insufficient", [])


def test_an_old_absence_does_not_outlast_a_shown_node(world, bank):
    bank.anchor()
    old = bank.section([], lineages=[TOP])
    bank.step("wire")
    bank.anchor()
    both = old, bank.section()
    assert check(world, *both).absent == []
    assert outcome(check(world, *both, expect_absent=TOP)) == ("insufficient", {"not-absent"})
    assert outcome(check(world, *both, expect_runs=TOP)) == ("insufficient", {"incomplete-list"})


def test_a_parent_cannot_speak_for_a_partition_under_it():
    eu = "bank.example/eu"
    world = make_federation("bank.example", eu, "third.example")
    bank, branch = Owner(world, "bank.example"), Owner(world, eu)
    branch.step("wire")
    bank.anchor()
    branch.anchor()
    for lineage in eu, "bank.example":
        own = bank.section([], lineages=[lineage])
        for options in {}, {"expect_absent": lineage}, {"expect_runs": lineage}:
            report = check(world, own, **options)
            assert (*outcome(report), report.absent) == ("insufficient", {"no-census"}, [])
    report = check(world, own, branch.section([], lineages=[eu]), expect_runs="bank.example")
    assert (report.verdict, list(report.listed)) == ("verified", [f"{eu}/payments/run-42"])


def test_a_run_is_open_or_closed(world, bank):
    def shown():
        bank.anchor()
        return printed(check(world, bank.section(lineages=[RUN])))

    first, second = bank.step("plan"), bank.step("wire")
    assert "still open, with no outcome" in shown()
    bank.outcome(first)
    bank.outcome(second, status="failed")
    assert "still open; its last outcome is failed" in shown()
    bank.close()
    assert f"whole run: {RUN} (5 nodes), closed with the outcome ok" in shown()


def test_a_delegated_run_is_absent_or_short(world, bank, vendor):
    order = bank.delegate("vendor.example")
    work = delegated_lineage("vendor.example", order.ref.id)
    bank.anchor()
    vendor.anchor()
    own = bank.section(lineages=[RUN])
    report = check(world, own, vendor.section([], lineages=[work]), expect=RUN)
    assert (report.verdict, report.not_started) == ("verified", [work])
    assert "delegation-not-followed" not in codes(report.not_checked)
    assert "not started" in printed(report)
    first, _ = (vendor.step("look", [order], under=order) for _ in range(2))
    vendor.anchor()
    report = check(world, own, vendor.section([first], lineages=[work]), expect=RUN)
    assert outcome(report) == ("insufficient", {"incomplete-run"})


def test_only_what_answers_no_question_is_a_selection(world, bank):
    policy = bank.set_policy("")
    wire = bank.step("wire")
    done = bank.outcome(wire)
    other = bank.step("other", lineage=NOTHING)
    bank.anchor()

    def selected(nodes, lineages=(), **options):
        report = check(world, bank.section(nodes, lineages=lineages), **options)
        return [item.ref for item in report.not_checked if item.code == "selection"]

    assert selected([wire]) == [str(wire.ref)]
    assert selected([policy, wire, done], [RUN]) == []
    assert selected([policy, wire, done], expect=str(wire.ref)) == []
    assert selected([policy, wire, done, other], [RUN]) == [str(other.ref)]


@pytest.mark.parametrize(
    "options",
    [
        {"expect_runs": "a@sha256:" + "0" * 64},
        {"expect_absent": "a//b"},
        {"expect_governance": RUN},
    ],
)
def test_a_target_of_the_wrong_sort(world, options):
    with pytest.raises(InvalidInput):
        check(world, **options)


def test_a_census_older_than_a_delegation_says_nothing_of_its_work(world, bank, vendor):
    vendor.anchor()
    order = bank.delegate("vendor.example", time=2**52)
    bank.anchor()
    stale = vendor.section([], lineages=[delegated_lineage("vendor.example", order.ref.id)])
    report = check(world, bank.section(lineages=[RUN]), stale, expect=RUN)
    assert report.not_started == []
    assert "delegation-not-followed" in codes(report.findings)


def test_a_run_beneath_delegated_work_is_followed_too(world, bank, vendor):
    order = bank.delegate("vendor.example")
    work = delegated_lineage("vendor.example", order.ref.id)
    looked = vendor.step("look", [order], under=order)
    assert vendor.step("stray", lineage=f"{work}/sub").core.kind == "refusal"
    bank.anchor()
    vendor.anchor()
    sections = bank.section(lineages=[RUN]), vendor.section([looked], lineages=[work])
    assert outcome(check(world, *sections, expect=RUN)) == ("insufficient", {"incomplete-run"})


def test_an_expected_step_with_no_outcome_is_noted(world, bank):
    wire = bank.step("wire")
    done = bank.outcome(wire)
    bank.anchor()
    for nodes, noted in (([wire], True), ([wire, done], False)):
        report = check(world, bank.section(nodes), expect=str(wire.ref))
        assert ("outcome" in codes(report.not_checked)) == noted
