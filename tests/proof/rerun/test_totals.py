"""Each lie that an owner could tell about a total, and what a bundle proves of an honest one."""

from decimal import Decimal

import pytest

from fednode.graph import kinds
from fednode.graph.times import SECOND
from fednode.report.verdict_remarks import established
from fednode.v1 import node_pb2 as pb
from tests.support.logs import COMMITTED_AT, RUN, check, codes, outcome

BANK = "bank.example"
OTHER = f"{BANK}/payments/run-43"
DAY = 86_400 * SECOND
YESTERDAY, TOMORROW = COMMITTED_AT - DAY, COMMITTED_AT + DAY


def cap(more='window = "day"', when='node.name == "wire"'):
    return f"""
[[total]]
name = "paid"
when = '{when}'
add = "fields.amount"
{more}

[[rule]]
name = "cap"
when = 'node.name == "wire"'
require = "totals.paid <= 1000"
"""


def wire(bank, amount, parents=(), **details):
    return bank.step("wire", parents, fields={"amount": amount}, **details)


def whole(bank, **options):
    bank.anchor()
    return check(bank.world, bank.section(bank.log[:-1], lineages=[BANK], **options))


def part(bank, *nodes, **options):
    bank.anchor()
    policies = bank.runs[f"{BANK}/_policy"]
    return check(bank.world, bank.section([*policies, *nodes], **options))


def one_run(bank, *more, **options):
    return part(bank, *bank.runs[RUN], *more, lineages=[RUN], **options)


def sums(report):
    assert report.verdict == "verified", report.findings
    return [(one.sum, one.proven) for one in report.totals]


def doubts(report):
    return " ".join(one.message for one in report.not_checked if one.code == "total")


def with_tally(**changes):
    def edit(core):
        judged = core.refusal.candidate if core.kind == kinds.REFUSAL else core
        for name, value in changes.items():
            setattr(judged.decision.tallies[0], name, value)

    return edit


def pretend(bank, sum):
    """The next step cites the right node, and adds to another sum than that left."""
    id, window, _ = bank.sums["paid", ""]
    bank.sums["paid", ""] = id, window, Decimal(sum)


@pytest.fixture
def capped(bank):
    bank.set_policy(cap())
    return bank


def test_a_whole_partition_proves_a_total_with_no_sum_open(capped):
    wire(capped, 900, time=YESTERDAY)
    for amount in (0.1, 0.2, Decimal("600.05")):
        wire(capped, amount, lineage=OTHER)
    assert wire(capped, 500).core.kind == kinds.REFUSAL
    assert wire(capped, "no number").core.kind == kinds.REFUSAL
    capped.step("read")
    report = whole(capped)
    assert sums(report) == [(900, True), (Decimal("600.35"), True)]
    assert (report.rechecked, report.decisions, report.not_checked) == (7, 7, [])
    last = report.to_json()["totals"][1]
    assert (last["name"], last["sum"], last["steps"], last["proven"]) == ("paid", "600.35", 3, True)
    [said] = [one.text() for one in established(report) if one.label == "total"]
    assert said.startswith("paid of bank.example is proven in all 2 sums shown.")


def test_with_less_the_rule_is_run_on_an_open_sum_which_is_the_owners_word(capped):
    wire(capped, 600, lineage=OTHER)
    shown = wire(capped, 300)
    closed, opened = one_run(capped), one_run(capped, sums=["paid"])
    assert (sums(closed), closed.rechecked) == ([(None, False)], 0)
    assert codes(closed.not_checked) == {"decision", "total"}
    assert (sums(opened), opened.rechecked) == ([(900, False)], 1)
    assert codes(opened.not_checked) == {"total"}
    assert "only bank.example's word" in doubts(opened)
    assert opened.checks_of(str(shown.ref))["sums"] == {"paid": "900"}
    assert not [one for one in established(opened) if one.label == "total"]


def test_a_first_sum_is_not_proven_by_its_run_alone(capped):
    wire(capped, 300)
    wire(capped, 600, lineage=OTHER)
    assert sums(one_run(capped)) == [(300, False)]


def test_a_whole_run_proves_its_own_total(bank):
    bank.set_policy(cap('per = "run"'))
    steps = [wire(bank, 400), wire(bank, 900, lineage=OTHER), wire(bank, 500)]
    assert sums(one_run(bank)) == [(900, True)]
    assert sums(part(bank, steps[0], steps[2])) == [(900, False)]


def test_a_total_goes_on_through_a_new_policy_or_starts_again(capped):
    wire(capped, 400)
    capped.set_policy(cap().replace("1000", "2000"))
    wire(capped, 700)
    capped.set_policy(cap('window = "month"'))
    wire(capped, 5)
    report = whole(capped)
    assert sums(report) == [(1100, True), (5, True)]
    said = [one.text() for one in established(report) if one.label == "total"]
    assert ["started it again at zero" in one for one in said] == [False, True]


def test_a_clock_that_goes_back_stays_in_the_newest_window(capped):
    wire(capped, 400)
    late = wire(capped, 100, time=YESTERDAY, lineage=OTHER)
    assert sums(whole(capped)) == [(500, True)]
    assert sums(part(capped, late)) == [(None, False)]


def test_an_opening_must_be_the_committed_one(capped):
    wire(capped, 400)
    capped.anchor()
    for change in ({"value": b"4"}, {"name": "other"}, {"value": b"4e2"}, {"commitment": b"x"}):
        records = capped.section(sums=["paid"])
        records[2].entry.sums[0].MergeFrom(pb.Field(**change))
        assert outcome(check(capped.world, records)) == ("invalid", {"field"})


def test_a_false_sum_that_stays_closed_cannot_admit_a_step(capped):
    wire(capped, 900)
    pretend(capped, 0)
    assert wire(capped, 900).core.kind == kinds.TOOL
    assert outcome(whole(capped)) == ("invalid", {"decision"})


@pytest.mark.parametrize("withhold", [(), ["amount"]])
def test_a_step_that_matches_must_cite_a_sum(bank, withhold):
    bank.set_policy(cap().partition("[[rule]]")[0])
    step = wire(bank, 900, edit=lambda core: core.decision.ClearField("tallies"))
    assert outcome(part(bank, step, withhold=withhold)) == ("invalid", {"decision"})


@pytest.mark.parametrize("shows_cited", [True, False])
@pytest.mark.parametrize("amount", [1, 5000], ids=["step", "refusal"])
def test_nothing_cites_a_sum_that_a_step_has_added_to(capped, shows_cited, amount):
    first = wire(capped, 100)
    before = dict(capped.sums)
    second = wire(capped, 100)
    capped.sums = before
    shown = [second, wire(capped, amount), *[first] * shows_cited]
    assert outcome(part(capped, *shown)) == ("invalid", {"stale-sum"})


def test_a_refusal_that_cites_a_sum_proves_that_there_was_one(capped):
    wire(capped, 900)
    refusal = wire(capped, 900)
    capped.sums.clear()
    assert outcome(part(capped, refusal, wire(capped, 900))) == ("invalid", {"stale-sum"})


@pytest.mark.parametrize("which", ["no sum", "refusal", "other holder", "other window"])
def test_previous_is_a_sum_of_that_total_holder_and_window(bank, which):
    bank.set_policy(cap('per = "actor"\nwindow = "day"'))
    cited = {
        "other window": wire(bank, 1, time=YESTERDAY),
        "no sum": bank.step("read"),
        "refusal": wire(bank, 5000),
        "other holder": wire(bank, 1, actor="other"),
    }[which]
    step = wire(bank, 1, edit=with_tally(previous=cited.ref.id))
    assert outcome(part(bank, cited, step)) == ("invalid", {"tally"})


def test_previous_does_not_come_later(capped):
    first, second = wire(capped, 1), wire(capped, 1, lineage=OTHER)
    capped.log[-2:] = second, first
    assert "tally" in codes(part(capped, first, second).findings)


def test_an_absent_sum_is_of_one_holder(bank):
    bank.set_policy(cap('per = "actor"'))
    edit = with_tally(previous=wire(bank, 1).ref.id)
    steps = [wire(bank, 1, actor=actor, edit=edit) for actor in ("agent", "other")]
    assert outcome(part(bank, *steps)) == ("invalid", {"tally"})


def test_previous_exists_where_all_is_shown(bank):
    bank.set_policy(cap('per = "run"'))
    wire(bank, 1, edit=with_tally(previous=bytes(32)))
    # It could be an operator's setting, which lies in another lineage.
    assert sums(one_run(bank)) == [(None, False)]
    assert outcome(whole(bank)) == ("invalid", {"no-such-node"})


@pytest.mark.parametrize("sum", [99, 101])
@pytest.mark.parametrize("amount", [1, 5000], ids=["step", "refusal"])
def test_a_wrong_addition(capped, amount, sum):
    wire(capped, 5)
    first = wire(capped, 95)
    pretend(capped, sum)
    report = part(capped, first, wire(capped, amount), sums=["paid"])
    assert outcome(report) == ("invalid", {"wrong-sum"})


def test_a_sum_is_at_least_what_the_shown_amounts_make(capped):
    wire(capped, 5)
    first = wire(capped, 900)
    capped.openings[first.ref] = []
    pretend(capped, 0)
    report = part(capped, first, wire(capped, 50), sums=["paid"])
    assert outcome(report) == ("invalid", {"wrong-sum"})


def test_a_sum_may_fall_across_what_is_not_shown_unless_no_setting_is_left_out(capped):
    first = wire(capped, 900)
    wire(capped, 5)
    pretend(capped, 0)
    shown = first, wire(capped, 50)
    assert sums(part(capped, *shown, sums=["paid"])) == [(50, False)]
    report = part(capped, *shown, sums=["paid"], lineages=[f"{BANK}/_total"])
    assert outcome(report) == ("invalid", {"wrong-sum"})


def test_a_wrong_addition_by_another_engine_version_is_no_proof_of_a_lie(capped):
    def older(core):
        core.decision.engines[:] = [core.decision.engines[0].partition("/")[0] + "/0.0"]

    wire(capped, 5)
    pretend(capped, 0)
    wire(capped, 5, edit=older)
    report = whole(capped, sums=["paid"])
    assert outcome(report) == ("insufficient", {"engine-version"})
    assert not report.totals[0].proven


@pytest.mark.parametrize("change", [{"since": bytes(32)}, {"per": "run"}, {"window": "hour"}])
@pytest.mark.parametrize("is_setting", [False, True])
def test_a_tally_is_of_the_policys_total(capped, change, is_setting):
    capped.totals["paid"].MergeFrom(pb.Total(**change))
    node = capped.set_total("paid", 1) if is_setting else wire(capped, 1)
    assert outcome(part(capped, node, lineages=[f"{BANK}/_policy"])) == ("invalid", {"tally"})


LABEL = '[[label]]\nname = "web"\n'
TERMS = '[[rule]]\nname = "two"\nrequire = "approved"\napprovals = 2\n'


@pytest.mark.parametrize(
    ("source", "outline"),
    [
        *((source, None) for source in (cap(), LABEL, TERMS)),
        (cap(), pb.PolicyOutline(totals=[pb.Total(name="paid", per="run", window="day")])),
        (LABEL, pb.PolicyOutline(labels=["other"])),
        ("rule = []", pb.PolicyOutline(labels=["web"])),
    ],
)
def test_an_outline_is_that_of_the_tables(bank, source, outline):
    bank.set_policy(source)
    assert whole(bank).verdict == "verified"
    bank.set_policy(source, edit=lambda _: outline)
    assert outcome(whole(bank)) == ("invalid", {"policy-outline"})


@pytest.mark.parametrize("since", [b"", bytes(32)])
def test_a_new_policy_cannot_quietly_start_a_total_again(capped, since):
    def restart(outline):
        outline.totals[0].since = since
        return outline

    wire(capped, 900)
    capped.set_policy(cap(), edit=restart)
    step = wire(capped, 900)
    assert outcome(part(capped, step, withhold=True)) == ("invalid", {"policy-outline"})


def test_a_window_is_not_before_the_steps_time(capped):
    step = wire(capped, 1, time=YESTERDAY, edit=lambda core: setattr(core, "time", COMMITTED_AT))
    assert outcome(part(capped, step)) == ("invalid", {"window"})


@pytest.mark.parametrize("is_setting", [False, True])
def test_a_window_is_not_reopened_even_for_another_holder(bank, is_setting):
    bank.set_policy(cap('per = "actor"\nwindow = "day"'))
    first = wire(bank, 1, actor="other")
    bank.windows.clear()
    if is_setting:
        late = bank.set_total("paid", 1, holder="agent", time=YESTERDAY)
    else:
        late = wire(bank, 1, time=YESTERDAY)
    assert outcome(part(bank, first, late)) == ("invalid", {"window"})


def test_a_later_window_needs_a_node_that_reached_it(bank):
    bank.set_policy(cap('per = "run"\nwindow = "day"'))
    wire(bank, 900, time=YESTERDAY)
    for amount in (900, 1):
        wire(bank, amount, edit=lambda core: setattr(core, "time", YESTERDAY))
    assert sums(one_run(bank)) == [(900, True), (901, False)]
    assert outcome(whole(bank)) == ("invalid", {"window"})


def test_a_window_after_the_witnesses_time_is_not_proven(capped):
    wire(capped, 900)
    wire(capped, 900, time=TOMORROW)
    capped.anchor()
    early = capped.section(capped.log[:-1], lineages=[BANK])
    report = check(capped.world, early)
    assert sums(report) == [(900, True), (900, False)]
    assert "after the time of its anchor" in doubts(report)
    capped.anchor()
    late = capped.section(capped.log[:-1], lineages=[BANK], at=TOMORROW // SECOND)
    assert sums(check(capped.world, late, early)) == sums(report)


def test_a_window_that_had_ended_before_an_earlier_anchor_is_not_proven(capped):
    wire(capped, 1, time=COMMITTED_AT - 2 * DAY)
    capped.anchor()
    early = capped.section(capped.log[:-1], lineages=[BANK])
    wire(capped, 900, time=YESTERDAY)
    wire(capped, 900)
    capped.anchor()
    report = check(capped.world, capped.section(capped.log[:-1], lineages=[BANK]), early)
    assert sums(report) == [(1, True), (900, False), (900, True)]
    assert "an anchor that lacks the step" in doubts(report)


def test_nothing_is_proven_past_an_amount_that_is_closed(capped):
    closed = wire(capped, 100)
    capped.bodies[closed.ref] = None
    wire(capped, 100)
    assert sums(whole(capped, sums=["paid"])) == [(200, False)]


def test_nothing_is_proven_past_a_step_that_may_have_counted(bank):
    bank.set_policy(cap(when='node.name == "wire" || fields.pays'))
    wire(bank, 100)
    bank.step("other", fields={"pays": False})
    assert sums(whole(bank)) == [(100, True)]
    assert sums(whole(bank, withhold=["pays"])) == [(100, False)]


def test_a_closed_refusal_leaves_the_total_proven(capped):
    wire(capped, 100)
    capped.bodies[wire(capped, 5000).ref] = None
    wire(capped, 100)
    assert sums(whole(capped)) == [(200, True)]


@pytest.mark.parametrize("when", ['!("free" in labels)', "!has(state.free)"])
def test_nothing_is_proven_on_labels_or_state_that_are_only_claimed(bank, when):
    bank.set_policy(cap('per = "run"', f'node.name == "wire" && {when}'))
    parent = bank.step("read", [bank.step("start", lineage=OTHER)])
    wire(bank, 100, [parent], lineage=RUN)
    assert sums(one_run(bank, parent)) == [(100, False)]
    assert sums(whole(bank)) == [(100, True)]


def test_nothing_is_proven_on_a_setting_and_the_gap_names_who_made_it(capped):
    wire(capped, 900, time=YESTERDAY)
    wire(capped, 900)
    capped.set_total("paid", 10, actor="olga")
    wire(capped, 900)
    report = whole(capped, sums=["paid"])
    assert sums(report) == [(900, True), (910, False)]
    assert "'olga' set it by hand" in doubts(report)
    assert report.rechecked == 3


def test_a_step_cannot_ignore_a_setting(capped):
    wire(capped, 1)
    before = dict(capped.sums)
    capped.set_total("paid", 1000)
    capped.sums = before
    wire(capped, 900)
    assert outcome(whole(capped)) == ("invalid", {"stale-sum"})


def test_nothing_is_proven_without_the_list_of_policies(bank):
    bank.set_policy(cap('per = "run"'))
    wire(bank, 1)
    report = one_run(bank, currency=False)
    assert outcome(report) == ("insufficient", {"policy-currency"})
    assert not report.totals[0].proven


def test_nothing_is_proven_across_lost_entries_until_a_total_starts_again(capped):
    wire(capped, 100)
    wire(capped, 900)
    generation = capped.world[BANK].next_generation()
    bank = capped.copy(2, world=capped.world.change(generation, heads=[capped.head()]))
    bank.record(kinds.RECOVERY, "generation 2", lineage=f"{BANK}/_recovery")
    bank.totals, bank.windows = capped.totals, capped.windows
    bank.sums["paid", ""] = bank.log[1].ref.id, capped.sums["paid", ""][1], Decimal(100)
    bank.set_policy(cap())
    bank.set_total("paid", None, actor="olga")
    wire(bank, 900, lineage=OTHER)
    bank.set_policy(cap('window = "month"'))
    wire(bank, 5, lineage=OTHER)
    bank.anchor()
    records = bank.section(bank.log[:-1], lineages=[BANK])
    report = check(bank.world, records, allow="generation-gap")
    assert sums(report) == [(1000, False), (5, True)]
    assert "a recovery lost" in doubts(report)
    assert "'olga' accepted" in doubts(report)


def test_an_accepted_window_is_not_proven_though_no_witness_saw_a_loss(capped):
    for days in (3, 2):
        wire(capped, days, time=COMMITTED_AT - days * DAY)
    capped.set_total("paid", None, actor="olga", time=YESTERDAY)
    wire(capped, 1, time=YESTERDAY)
    wire(capped, 0)
    report = whole(capped)
    assert sums(report) == [(3, True), (2, False), (1, False), (0, True)]
    assert "'olga' accepted" in doubts(report)


def test_a_refusals_open_sum_tells_the_sum_that_the_next_step_adds_to(capped):
    wire(capped, 900)
    refusal = wire(capped, 500)
    pretend(capped, 0)
    report = part(capped, refusal, wire(capped, 500), sums=["paid"])
    assert outcome(report) == ("invalid", {"wrong-sum"})


def test_a_step_that_another_engine_did_not_count_ends_the_proof(bank):
    def uncounted(core):
        core.decision.tallies[0].counted = False
        core.decision.engines[:] = [core.decision.engines[0].partition("/")[0] + "/0.0"]

    bank.set_policy(cap().partition("[[rule]]")[0])
    wire(bank, 5)
    wire(bank, 900, edit=uncounted)
    report = whole(bank)
    assert outcome(report) == ("insufficient", {"engine-version"})
    assert [(one.sum, one.proven) for one in report.totals] == [(5, False)]


@pytest.mark.parametrize("read", ["totals.paid", "state.exposure"])
def test_a_step_with_no_parent_shown_need_not_cite_what_only_a_retry_reads(bank, read):
    ceiling = f"[[rule]]\nname = 'ceiling'\nwhen = 'approved'\nrequire = '{read} <= 5000'\n"
    bank.set_policy(cap() + ceiling)
    exposure = bank.mutate("exposure", 1, lineage=OTHER)
    report = part(bank, exposure, bank.step("read", [bank.step("start")]))
    assert (report.verdict, report.rechecked) == ("verified", 1)


def test_a_step_that_cites_no_sum_does_not_thereby_pass_for_a_retry(bank):
    bank.set_policy(
        cap(when="false").replace("""when = 'node.name == "wire"'""", "when = '!approved'")
    )
    step = wire(
        bank, 1, [bank.step("start")], edit=lambda core: core.decision.ClearField("tallies")
    )
    assert outcome(part(bank, step)) == ("insufficient", {"citation"})


@pytest.mark.parametrize("hides", ["the step", "its parent"])
def test_nothing_is_proven_on_a_label_that_the_policy_may_have_given(bank, hides):
    label = "[[label]]\nname = 'abroad'\nwhen = 'has(fields.to) && fields.to != \"home\"'\n"
    bank.set_policy(cap(when='node.name == "wire" && "abroad" in labels') + label)
    wire(bank, 900, labels=["abroad"])
    if hides == "the step":
        bank.step("wire", fields={"amount": 900, "to": "home"})
    else:
        wire(bank, 900, [bank.step("choose", fields={"to": "home"})])
    assert sums(whole(bank)) == [(900, True)]
    assert sums(whole(bank, withhold=["to"])) == [(900, False)]
