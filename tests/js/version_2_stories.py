"""Stories of totals, labels from the policy, and a refusal's several answers.

A total with no `when` and no `add` counts every step, and so needs nothing evaluated.
"""

from decimal import Decimal

from fednode.admission.policy_fields import policy_values
from fednode.graph import kinds
from fednode.graph.times import SECOND
from fednode.v1 import node_pb2 as pb
from tests.js.stories import (
    MADE_UP,
    OTHER_RUN,
    POLICIES,
    both,
    citing,
    gives,
    manifests,
    recovered,
    whole,
)
from tests.support.logs import COMMITTED_AT, RUN
from tests.support.peers import BANK, VENDOR

DAY = 86_400 * SECOND
YESTERDAY, TOMORROW = COMMITTED_AT - DAY, COMMITTED_AT + DAY
LABEL = "[[label]]\nname = 'agent'\n"
TWO = "[[rule]]\nname = 'two'\nrequire = 'approved'\napprovals = 2\n"
COMMENTED = """\
[[total]]
name = "paid"
when = 'node.name == "a//b" // not refunds'
add = 'fields.amount // in euros'
per = "actor"
[[label]]
name = "web"
when = 'tool_call // not a node of the graph'
[[rule]]
name = "large"
require = "totals.paid < 9 || approved"
approver = '"risk" in approver.roles // since May'
approval_expires = "1h"
"""


def count(per="partition", window="day", name="steps"):
    table = f"[[total]]\nname = '{name}'\nper = '{per}'\n"
    return table + (f"window = '{window}'\n" if window else "")


def partition(bank, **options):
    return [whole(bank, bank.log[:], [BANK], **options)]


def part(bank, *nodes, **options):
    return [whole(bank, [*bank.runs[POLICIES], *nodes], **options)]


def with_tally(**changes):
    def edit(core):
        judged = core.refusal.candidate if core.kind == kinds.REFUSAL else core
        for name, value in changes.items():
            setattr(judged.decision.tallies[0], name, value)

    return edit


def pretend(bank, sum):
    id, window, _ = bank.sums["steps", ""]
    bank.sums["steps", ""] = id, window, Decimal(sum)


def refused(bank, **details):
    return bank.step("scrub", clears=["pii"], **details)


def counted(bank, **total):
    bank.set_policy(count(**total))
    return bank.step("plan")


@gives("verified")
def totals_of_a_whole_partition(bank, _):
    bank.set_policy(count() + count("actor", "month", "by-actor") + count("run", "", "by-run"))
    bank.step("plan", time=YESTERDAY)
    bank.step("read", actor="other", lineage=OTHER_RUN)
    refused(bank)
    bank.step("late", time=YESTERDAY)
    return partition(bank, sums=["steps"])


@gives("verified")
def a_total_of_a_whole_run(bank, _):
    counted(bank, per="run")
    bank.step("wire")


@gives("verified", "total")
def a_sum_that_is_the_owners_word(bank, _):
    bank.set_policy(count())
    bank.step("other", lineage=OTHER_RUN)
    return part(bank, bank.step("wire"), sums=["steps"])


@gives("verified")
def a_total_that_goes_on_and_one_that_starts_again(bank, _):
    for window in ("day", "hour", "day"):
        bank.set_policy(count() + count(window=window, name="other"))
        bank.step("wire")
    return partition(bank)


@gives("insufficient", "rule-text")
def a_closed_total(bank, _):
    counted(bank)
    return partition(bank, withhold=["source", "fednode:table/0"])


@gives("verified")
def a_bare_no_is_neither_counted_nor_labelled(bank, vendor):
    vendor.set_policy(count() + LABEL)
    order = bank.delegate(VENDOR)
    vendor.reply(order, [order], reply=pb.Reply(status="refused"))
    return both(bank, vendor)


@gives("invalid", "field")
def a_sum_opened_to_another_value(bank, _):
    bank.openings[counted(bank).ref][0].value = b"0"
    return partition(bank, sums=["steps"])


@gives("invalid", "decision")
def a_step_with_no_tally(bank, _):
    bank.set_policy(count())
    bank.step("wire", edit=lambda core: core.decision.ClearField("tallies"))


@gives("invalid", "decision")
def a_step_that_is_not_counted_under_a_closed_total(bank, _):
    bank.set_policy(count())
    bank.step("wire", edit=with_tally(counted=False))
    return partition(bank, withhold=["source", "fednode:table/0"])


@gives("invalid", "stale-sum")
def two_steps_that_add_to_one_sum(bank, _):
    counted(bank)
    bank.sums.clear()
    bank.step("wire")


@gives("invalid", "stale-sum")
def a_sum_ignored_that_a_refusal_cited(bank, _):
    counted(bank)
    refusal = refused(bank)
    bank.sums.clear()
    return part(bank, refusal, bank.step("wire"))


@gives("invalid", "tally")
def the_sum_of_another_holder(bank, _):
    plan = counted(bank, per="actor")
    bank.step("wire", actor="other", edit=with_tally(previous=plan.ref.id))


@gives("invalid", "tally")
def an_absent_sum_of_two_holders(bank, _):
    bank.set_policy(count("actor"))
    for actor in ("agent", "other"):
        bank.step("wire", actor=actor, edit=with_tally(previous=MADE_UP))


@gives("invalid", "tally")
def a_tally_of_another_total(bank, _):
    bank.set_policy(count())
    bank.totals["steps"].since = MADE_UP
    bank.step("wire")


@gives("verified", "total")
def a_sum_that_could_be_a_setting(bank, _):
    bank.set_policy(count("run"))
    bank.step("wire", edit=with_tally(previous=MADE_UP))


@gives("invalid", "no-such-node")
def a_made_up_sum_in_a_whole_partition(bank, vendor):
    a_sum_that_could_be_a_setting(bank, vendor)
    return partition(bank)


@gives("invalid", "wrong-sum")
def a_wrong_addition(bank, _):
    counted(bank)
    pretend(bank, "1.5")
    bank.step("wire")
    return partition(bank, sums=["steps"])


@gives("verified", "total")
def a_sum_that_falls_across_what_is_not_shown(bank, _, lineages=(RUN,)):
    plan = counted(bank)
    bank.step("other", lineage=OTHER_RUN)
    pretend(bank, 0)
    return part(bank, plan, bank.step("wire"), sums=["steps"], lineages=lineages)


@gives("invalid", "wrong-sum")
def a_sum_that_falls_with_no_setting(bank, vendor):
    return a_sum_that_falls_across_what_is_not_shown(bank, vendor, [RUN, f"{BANK}/_total"])


@gives("invalid", "window")
def a_window_reopened_for_another_holder(bank, _):
    counted(bank, per="actor")
    bank.windows.clear()
    bank.step("wire", actor="other", time=YESTERDAY)


@gives("verified", "total")
def a_window_that_no_shown_node_reached(bank, _):
    bank.set_policy(count("run"))
    bank.step("wire", edit=lambda core: setattr(core, "time", YESTERDAY))


@gives("invalid", "window")
def a_window_that_no_node_reached(bank, vendor):
    a_window_that_no_shown_node_reached(bank, vendor)
    return partition(bank)


@gives("verified", "total")
def a_window_after_the_witnesses_time(bank, _):
    counted(bank)
    bank.step("wire", time=TOMORROW)
    return partition(bank)


@gives("verified", "total")
def a_window_that_ended_before_an_earlier_anchor(bank, _):
    bank.set_policy(count())
    earlier = whole(bank)
    bank.step("wire", time=YESTERDAY)
    return [earlier, *partition(bank)]


@gives("verified", "total")
def a_sum_set_by_hand(bank, _):
    counted(bank)
    bank.set_total("steps", "0.25")
    bank.step("wire")
    return partition(bank, sums=["steps"])


@gives("verified", "total")
def sums_accepted_as_they_are(bank, _):
    counted(bank)
    bank.set_total("steps", None)
    bank.step("wire")
    return partition(bank)


@gives("verified", "total")
def sums_accepted_by_a_setting_that_is_dated_back(bank, _):
    counted(bank)
    bank.set_total("steps", None, time=YESTERDAY)
    bank.step("wire")
    return partition(bank)


@gives("invalid", "stale-sum")
def a_setting_ignored(bank, _):
    counted(bank)
    before = dict(bank.sums)
    bank.set_total("steps", 1000)
    bank.sums = before
    bank.step("wire")


@gives("verified", "total")
def a_total_across_lost_entries(bank, _):
    bank.set_policy(count())
    bank.step("lost", lineage=OTHER_RUN)
    later = recovered(bank, 1)
    later.totals = bank.totals
    later.set_policy(count() + count(name="new"))
    later.step("wire")
    return [manifests(later.world), *partition(later)]


@gives("verified", expect=(POLICIES,))
def a_source_with_comments_in_totals_labels_and_terms(bank, _):
    bank.set_policy(COMMENTED)
    return [whole(bank, lineages=[POLICIES])]


@gives("invalid", "policy-outline")
def a_total_left_out_of_the_outline(bank, _):
    bank.set_policy(count() + LABEL, edit=lambda _: pb.PolicyOutline(labels=["agent"]))


@gives("invalid", "policy-outline")
def terms_with_no_outline(bank, _):
    bank.set_policy(TWO, edit=lambda _: None)


@gives("invalid", "policy-outline")
def a_total_with_no_parts_and_no_outline(bank, _):
    bank.set_policy(count(), {"source": count()}, edit=lambda _: None)


@gives("invalid", "policy-source")
def a_source_with_another_window(bank, _):
    bank.set_policy(count(), policy_values(count()) | {"source": count(window="hour")})


@gives("invalid", "policy-outline")
def a_total_quietly_started_again(bank, _):
    counted(bank)
    bank.totals = {}
    bank.set_policy(count())
    return [whole(bank, withhold=True)]


@gives("verified")
def a_label_from_the_policy(bank, _):
    bank.set_policy(LABEL)
    bank.step("wire", labels=["agent"])
    bank.step("unlabelled")
    return [whole(bank, withhold=["source", "fednode:table/0"])]


@gives("invalid", "decision")
def a_label_from_the_policy_left_off(bank, _):
    bank.set_policy(LABEL)
    bank.step("wire", admit=True)


def quorum(bank, *actors, policy=TWO):
    bank.set_policy(policy)
    refusal = bank.step("wire")
    return refusal, [bank.approve(refusal, actor, ["risk"]) for actor in actors]


def without_the_rule(bank):
    """Its text would have to be evaluated."""
    return [whole(bank, withhold=["source", "fednode:table/0"])]


@gives("insufficient", "rule-text")
def two_approvals_of_a_counted_step(bank, _):
    refusal, approvals = quorum(bank, "ada", "bob", policy=TWO + count("run"))
    for given in (approvals[:1], approvals, approvals):
        bank.retry(refusal, *given)
    return without_the_rule(bank)


@gives("insufficient", "rule-text")
def a_denial(bank, _):
    refusal, approvals = quorum(bank, "ada", "bob")
    bank.deny(refusal)
    bank.retry(refusal, *approvals)
    return without_the_rule(bank)


@gives("invalid", "recorded-twice")
def a_second_approval_under_a_policy_with_no_outline(bank, _):
    quorum(bank, "ada", "bob", policy=TWO.replace("2", "1"))


@gives("invalid", "approval-spent")
def two_retries_with_approvals_of_their_own(bank, _):
    refusal, approvals = quorum(bank, "ada", "bob", "cy", "di")
    bank.retry(refusal, *approvals[:2])
    bank.retry(refusal, *approvals[2:])


@gives("invalid", "denied")
def a_retry_that_ignores_a_denial(bank, _):
    refusal, approvals = quorum(bank, "ada", "bob")
    bank.deny(refusal)
    bank.marks.clear()
    bank.retry(refusal, *approvals)


@gives("invalid", "denied")
def an_approval_after_a_denial(bank, _):
    refusal, _ = quorum(bank)
    bank.deny(refusal)
    bank.approve(refusal)


@gives("invalid", "recorded-twice")
def a_denial_after_the_retry(bank, _):
    refusal, approvals = quorum(bank, "ada", "bob")
    bank.retry(refusal, *approvals)
    bank.deny(refusal)


@gives("invalid", "subject")
def a_denial_of_what_no_approval_would_admit(bank, _):
    bank.deny(refused(bank))


@gives("invalid", "subject")
def a_denial_that_drops_its_delegation(bank, vendor):
    vendor.set_policy(TWO)
    order = bank.delegate(VENDOR)
    vendor.deny(vendor.step("wire", [order], under=order), under=None)
    return both(bank, vendor)


@gives("invalid", "decision")
def the_denial_of_another_refusal(bank, _):
    refusal, approvals = quorum(bank, "ada", "bob")
    denial = bank.deny(bank.step("other"))
    bank.retry(refusal, *approvals, edit=citing("denied", denial.ref.id, refusal.ref.id.hex()))
