"""An auditor's own rules pass a step only on what the bundle shows."""

import pytest

import fednode
from fednode.graph import kinds
from fednode.v1 import node_pb2 as pb
from tests.support.logs import COMMITTED_AT, RUN, to_bytes

BANK = "bank.example"
DAY = 86_400_000_000
NAMES = ["tainted", "web"]


def rule(name, require, when='node.name == "wire"', more=""):
    selector = f"when = '{when}'\n" if when else ""
    return f"[[rule]]\nname = '{name}'\n{selector}require = '{require}'\n{more}\n"


@pytest.fixture
def audit(world, tmp_path):
    def run(rules, *sections, **options):
        file, bundle = tmp_path / "mine.toml", tmp_path / "b.fedproof"
        file.write_text(rules)
        bundle.write_bytes(to_bytes(*sections))
        return fednode.audit(bundle, trust=world.federation, rules=file, **options)

    return run


def results(found):
    return [(row.node.name, one.rule, one.result) for row in found.rows for one in row.checks]


def whole(bank, **options):
    bank.anchor()
    return bank.section(lineages=[RUN], **options)


def test_steps_that_ran_are_judged_and_refusals_are_not(bank, audit):
    bank.set_policy(rule("theirs", "fields.amount < 9000"))
    for amount in (10, 5000, 9999):
        bank.step("wire", fields={"amount": amount})
    bank.record(kinds.TOOL, "wire", fields={"amount": 7000}, observed=True, labels=["observed"])
    rules = rule("cap", "fields.amount < 1000") + rule("typo", "false", 'node.name == "wier"')
    found = audit(rules, whole(bank))
    assert [row.node.fields["amount"] for row in found.rows] == [5000, 7000]
    assert (found.steps, found.applied, found.exit_code) == (3, {"cap": 3, "typo": 0}, 1)
    assert not found


def test_a_withheld_field_leaves_the_other_rules_judged_and_an_absent_one_fails(bank, audit):
    bank.step("wire", fields={"amount": 5, "account": "DE89"})
    section = whole(bank, withhold=["account"])
    hidden = rule("german", 'fields.account.startsWith("DE")')
    assert audit(rule("cap", "fields.amount < 9"), section)
    assert audit(hidden, section).exit_code == 3
    found = audit(hidden + rule("memo", 'fields.memo != ""'), section)
    assert results(found) == [("wire", "memo", "failed"), ("wire", "german", "not-judged")]
    assert found.exit_code == 1


def test_a_warning_is_a_row_and_no_failure(bank, audit):
    bank.step("wire")
    found = audit(rule("note", "false", more="warn = true"), whole(bank))
    assert (results(found), found.exit_code) == ([("wire", "note", "warned")], 0)


def test_a_bundle_that_falls_short_is_never_a_pass(bank, audit):
    bank.step("wire")
    section, anything = whole(bank), rule("any", "true")
    assert audit(anything, section, expect=f"{BANK}/other").exit_code == 3
    assert audit(anything, bank.section([], lineages=[RUN])).exit_code == 3
    broken = audit(rule("none", "false"), section[:-1] + section[:1])
    assert (broken.report.verdict, broken.steps, broken.exit_code) == ("invalid", 0, 1)
    with pytest.raises(fednode.FednodeError, match="no rule"):
        audit("# nothing\n", section)


def test_an_approval_counts_for_its_one_retry_whatever_the_rule_is_called(bank, audit):
    bank.set_policy(rule("theirs", "approved"))
    refusal = bank.step("wire", labels=["web"])
    approval = bank.approve(refusal)
    bank.retry(refusal, approval, labels=["web"])
    mine = rule("mine", '!("web" in labels) || approved', when="")
    assert audit(mine, whole(bank))
    approver = rule("cfo", 'node.actor == "cfo"', 'node.kind == "approval"')
    assert results(audit(approver, whole(bank))) == [("approve", "cfo", "failed")]

    bank.set_policy("")
    again = bank.retry(refusal, approval, labels=["web"])
    other = bank.step("mail", [approval])
    failed = [row.node.header.ref for row in audit(mine, whole(bank)).rows]
    assert failed == [again.ref, other.ref]


def test_a_missing_parent_makes_labels_and_approval_a_claim(bank, audit):
    first = bank.step("browse", labels=["web"])
    middle = bank.step("think", [first])
    wire = bank.step("wire", [middle])
    bank.anchor()
    clean = rule("clean", '!("pii" in labels)')
    assert audit(clean, bank.section([first, middle, wire]))
    for shown in ([wire], [middle, wire]):
        assert results(audit(clean, bank.section(shown))) == [("wire", "clean", "not-judged")]
    rules = rule("web", '!("web" in labels)') + rule("ok", "approved")
    assert results(audit(rules + rule("one", "size(parents) == 1"), bank.section([wire]))) == [
        ("wire", "web", "failed"),
        ("wire", "ok", "not-judged"),
        ("wire", "one", "not-judged"),
    ]


def test_state_is_known_from_a_citation_or_a_whole_partition(bank, audit):
    bank.set_policy("")
    bank.step("wire")
    bank.mutate("frozen", True)
    uncited = bank.step("wire")
    bank.set_policy(rule("reads", "has(state.frozen)"))
    cited = bank.step("wire")
    thawed = rule("thawed", "!has(state.frozen)")
    found = audit(thawed, whole(bank))
    assert [row.result for row in found.rows] == ["not-judged", "not-judged", "failed"]
    found = audit(thawed, bank.section(lineages=[BANK], nodes=bank.log[:-1]))
    assert [(row.node.header.ref, row.result) for row in found.rows] == [
        (uncited.ref, "failed"),
        (cited.ref, "failed"),
    ]


def test_gates_clearances_and_zones_apply_only_if_the_file_has_them(bank, audit):
    bank.set_policy("[[gate]]\nfrom='*'\nto='*'\n[[clear]]\nlabel='pii'\nrequire='true'\n")
    start = bank.step("read", labels=["pii"])
    bank.step("redact", [start], clears=["pii"])
    move = pb.ZoneTransition(source="default", destination="pay")
    bank.step("enter", [start], kind=kinds.ZONE_TRANSITION, zone="pay", zone_transition=move)
    bank.delegate("vendor.example", [start])
    section = whole(bank)
    assert audit(rule("any", "true", when=""), section).applied == {"any": 4}
    for tables, expected in {
        "[[gate]]\nfrom='default'\nto='pay'": [],
        "[[gate]]\nfrom='default'\nto='hr'": [("enter", "builtin:gate", "failed")],
        "[[gate]]\nfrom='*'\nto='*'\nrequire='false'": [("enter", "gate:*->*", "failed")],
        "[[clear]]\nlabel='web'\nrequire='true'": [("redact", "builtin:clear", "failed")],
        "[[zone]]\nname='default'\nfan_out=1": [],
        "[[zone]]\nname='*'\nfan_out=0": [("screen", "zone:*", "failed")],
    }.items():
        assert results(audit(tables, section)) == expected


@pytest.mark.parametrize(
    ("terms", "exit_code"),
    [
        ("approver = 'approver.actor == \"ada\"'\napproval_expires = '2h'", 0),
        ("approvals = 2", 1),
        ("approver = '\"risk\" in approver.roles'", 1),
        ("approval_expires = '1h'", 1),
        ("approver = 'fields.memo == approver.actor'", 3),
    ],
)
def test_an_approval_counts_only_on_the_auditors_own_terms(bank, audit, terms, exit_code):
    bank.set_policy(rule("theirs", "approved"))
    refusal = bank.step("wire", fields={"memo": "ada"})
    bank.retry(refusal, bank.approve(refusal, "ada"), time=refusal.core.time + 3600 * 10**6)
    section = whole(bank, withhold=["memo"])
    assert audit(rule("mine", "approved", more=terms), section).exit_code == exit_code


def total(more=""):
    table = f"[[total]]\nname = 'paid'\nwhen = 'node.name == \"wire\"'\n{more}\n"
    return table + "add = 'fields.amount'\n" + rule("cap", "totals.paid <= 1000")


def partition(bank, **options):
    bank.anchor()
    return bank.section(bank.log[:-1], lineages=[BANK], **options)


def test_an_auditors_total_is_added_up_over_the_steps_that_ran(bank, audit):
    bank.set_policy(total().replace("fields.amount", "1") + rule("own", "fields.amount < 9000"))
    bank.step("wire", fields={"amount": 900}, time=COMMITTED_AT - DAY)
    bank.step("wire", fields={"amount": 600}, lineage=f"{RUN}-other")
    bank.step("wire", fields={"amount": 9999})
    bank.step("wire", fields={"amount": 400})
    bank.step("wire", fields={"amount": 0.5}, time=COMMITTED_AT - DAY)
    found = audit(total("window = 'day'"), partition(bank))
    assert [(row.node.fields["amount"], row.rules) for row in found.rows] == [(0.5, ["cap"])]
    assert (found.applied, found.exit_code) == ({"cap": 4, "total:paid": 4}, 1)


def test_a_run_is_enough_only_for_a_total_of_runs(bank, audit):
    bank.step("wire", fields={"amount": 600}, lineage=f"{RUN}-other")
    step = bank.step("wire", fields={"amount": 600})
    bank.anchor()
    run = bank.section([step], lineages=[RUN])
    assert results(audit(total(), run)) == [("wire", "cap", "not-judged")]
    assert audit(total("per = 'run'"), run)
    assert results(audit(total("per = 'run'"), bank.section([step]))) == [
        ("wire", "cap", "not-judged")
    ]


@pytest.mark.parametrize(("withheld", "result"), [(True, "not-judged"), (False, "failed")])
def test_no_sum_is_judged_past_an_amount_that_is_not_known(bank, audit, withheld, result):
    first = bank.step("wire", fields={"amount": "many"})
    if withheld:
        bank.bodies[first.ref] = None
    bank.step("wire", fields={"amount": 1})
    found = results(audit(total(), partition(bank)))
    assert found == [("wire", "total:paid", result), *[("wire", "cap", "not-judged")] * 2]


def test_no_sum_is_judged_in_a_window_that_is_yet_to_come(bank, audit):
    bank.step("wire", fields={"amount": 1}, time=COMMITTED_AT + DAY)
    assert results(audit(total("window = 'day'"), partition(bank))) == [
        ("wire", "cap", "not-judged")
    ]


LABELS = """
[[label]]
name = "tainted"
when = '"web" in labels'

[[label]]
name = "web"
when = 'node.name == "browse" && fields.outside'
""" + rule("no-web", '!("tainted" in labels)')


def test_an_auditors_label_reaches_descendants_until_it_is_cleared(bank, audit):
    bank.set_policy("".join(f"[[clear]]\nlabel = '{n}'\nrequire = 'true'\n" for n in NAMES))
    inside, outside = (bank.step("browse", fields={"outside": one}) for one in (False, True))
    bank.step("wire", [inside])
    result = bank.outcome(outside)
    bank.step("wire", [bank.step("review", [result], clears=NAMES)])
    tainted = bank.step("wire", [result])
    section = whole(bank)
    found = audit(LABELS, section)
    assert [(row.node.ref, row.rules) for row in found.rows] == [(str(tainted.ref), ["no-web"])]
    assert found.applied["label:web"] == 1

    closed = results(audit(LABELS, bank.section(lineages=[RUN], withhold=["outside"])))
    assert {result for _, _, result in closed} == {"not-judged"}
    assert closed.count(("wire", "no-web", "not-judged")) == 2


def test_a_label_that_a_step_already_has_counts_where_its_table_is_for_the_step(bank, audit):
    for outside in (False, True):
        bank.step("browse", fields={"outside": outside}, labels=["web"])
    assert audit(LABELS, whole(bank)).applied["label:web"] == 1


def test_an_absent_ancestor_may_have_had_an_auditors_label(bank, audit):
    step = bank.step("wire", [bank.step("browse", fields={"outside": True})])
    bank.anchor()
    rules = LABELS.replace('!("tainted" in labels)', '"web" in labels')
    assert ("wire", "no-web", "not-judged") in results(audit(rules, bank.section([step])))
