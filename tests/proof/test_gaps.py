"""What is owed makes a bundle insufficient, what is chosen does not, and a lie makes it invalid."""

import re
from pathlib import Path

import pytest

import fednode
from fednode.admission.policy import EMPTY_POLICY
from fednode.admission.policy_fields import policy_values
from fednode.errors import InvalidInput
from fednode.graph.envelope import seal
from fednode.proof.editing import narrow
from fednode.proof.trusted_core.findings import GAP_KINDS, Findings
from fednode.proof.wording import FAILURES, GAPS
from tests.support.logs import RUN, check, codes, outcome, to_bytes

LIMIT = """\
[[rule]]
name = "limit"
when = 'node.name == "wire"'
require = 'fields.amount <= 1000 || approved'
"""
BY_STATE = LIMIT.replace("1000", "state.limit")
HUGE = {"amount": 1_000_000}
OTHER = "bank.example/other"
GHOST = b"\7" * 32


def citing(role, name=""):
    return lambda core: core.decision.cites.add(role=role, name=name, id=GHOST)


def verdicts(bank, nodes=None):
    """Of the nodes alone, of their whole run, and of the whole partition."""
    bank.anchor()
    whole = bank.section(bank.log[:-1], lineages=["bank.example"])
    sections = bank.section(nodes), bank.section(nodes, lineages=[RUN]), whole
    return [outcome(check(bank.world, section)) for section in sections]


def test_nothing_is_reported_without_its_words_and_its_kind():
    with pytest.raises(KeyError):
        Findings().gap("unsorted", None)
    source = "".join(
        path.read_text() for path in Path(fednode.__file__).parent.glob("proof/**/*.py")
    )
    gaps = re.findall(r'\.gap\(\s*"([\w-]+)"|_gap\(node, "([\w-]+)"', source)
    assert {"".join(pair) for pair in gaps} <= GAPS.keys() == GAP_KINDS.keys()
    failures = re.findall(
        r'(?:\.invalid|\.untrusted|\.insufficient|Fault|_failing)\(\s*"([\w-]+)"', source
    )
    assert len(failures) > 40 and set(failures) <= FAILURES.keys()
    for words in (*FAILURES.values(), *GAPS.values()):
        assert re.search(r"\b[Aa]sk\b", words) and words.count(". ") >= 1, words


@pytest.mark.parametrize("role", ["binding", "state", "holder", "spent", "closed", "revocation"])
def test_a_made_up_citation_hides_no_breach(bank, role):
    bank.set_policy(LIMIT)
    bank.step("wire", fields=HUGE, admit=True, edit=citing(role))
    assert [verdict for verdict, _ in verdicts(bank)] == ["invalid"] * 3


def test_a_made_up_value_is_owed_until_the_partition_shows_that_there_is_none(bank):
    bank.set_policy(BY_STATE)
    bank.step("wire", fields=HUGE, admit=True, edit=citing("state", "limit"))
    alone, run, whole = verdicts(bank)
    assert alone == run == ("insufficient", {"citation"})
    assert whole == ("invalid", {"no-such-node", "stale-state"})


def test_a_made_up_parent_stands_for_no_approval(bank):
    bank.set_policy(LIMIT)
    bank.step("wire", fields=HUGE, admit=True, edit=lambda core: core.parents.add(id=GHOST))
    assert verdicts(bank) == [
        ("insufficient", {"citation"}),
        ("insufficient", {"citation", "missing-parent"}),
        ("invalid", {"no-such-node"}),
    ]


def test_an_absent_parent_drops_no_label_of_a_shown_one(bank):
    web = bank.step("browse", labels=["web"])
    core, body = bank.draft("tool", "mail", [web, bank.step("hidden")], decision={})
    mail = bank.append(seal(core, [bank.log[1]]), body)
    bank.anchor()
    assert outcome(check(bank.world, bank.section([web, mail]))) == ("invalid", {"envelope"})


def test_citing_no_policy_needs_the_proof_that_there_was_none(bank):
    bank.set_policy(LIMIT)
    bank.policy = b"", EMPTY_POLICY
    wire = bank.step("wire", fields=HUGE)
    bank.anchor()
    for currency in True, False:
        section = bank.section([wire], lineages=[RUN], currency=currency)
        assert outcome(check(bank.world, section)) == ("insufficient", {"policy-currency"})
    assert outcome(check(bank.world, bank.section())) == ("invalid", {"stale-policy"})


def test_allow_accepts_one_kind_and_strict_accepts_none(bank):
    bank.set_policy(LIMIT)
    bank.step("wire", fields={"amount": 1})
    bank.anchor()
    bare = bank.section(lineages=[RUN], currency=False, withhold=["amount"])
    assert not check(bank.world, bare, allow="rule-text")
    allowed = check(bank.world, bare, allow=["policy-currency"])
    assert (allowed.verdict, allowed.allowed) == ("verified", ["policy-currency"])
    assert codes(allowed.not_checked) == {"policy-currency", "decision"}
    strict = check(bank.world, bare, allow="policy-currency", strict=True)
    assert outcome(strict) == ("insufficient", {"decision"})
    assert check(bank.world, bare, allow="Policy-Currency, decision", strict=True)
    assert check(bank.world, bank.section(lineages=[RUN]), strict=True)
    for code in "policy-curency", "no-quorum", "":
        with pytest.raises(InvalidInput, match="no kind of missing evidence"):
            check(bank.world, bare, allow=[code])


def test_the_expected_node_itself_cannot_be_allowed_away(bank):
    plan, wire = bank.step("plan"), bank.step("wire")
    bank.anchor()
    report = check(bank.world, bank.section([plan]), expect=str(wire.ref), allow="missing-node")
    assert outcome(report) == ("insufficient", {"missing-node"})


@pytest.mark.parametrize(
    "narrowing", [{"withhold": "source"}, {"keep": RUN}, {"keep": RUN, "withhold": "source"}]
)
@pytest.mark.parametrize("in_parts", [True, False])
def test_no_narrowing_makes_a_breach_verify(bank, tmp_path, narrowing, in_parts):
    bank.set_policy(LIMIT, None if in_parts else {"source": LIMIT})
    bank.step("wire", fields=HUGE, admit=True)
    bank.anchor()
    (path := tmp_path / "file").write_bytes(to_bytes(bank.section(lineages=["bank.example"])))
    narrow(path, path, **narrowing)
    expected = (
        ("insufficient", {"rule-text"}) if "withhold" in narrowing else ("invalid", {"decision"})
    )
    assert outcome(fednode.verify(path, trust=bank.world.federation)) == expected


@pytest.mark.parametrize("told", [LIMIT.replace("1000", "10"), LIMIT.replace("wire", "pay"), ""])
def test_a_source_that_disagrees_with_its_parts(bank, told):
    bank.set_policy(LIMIT, policy_values(LIMIT) | {"source": told})
    bank.anchor()
    assert outcome(check(bank.world, bank.section())) == ("invalid", {"policy-source"})
    assert check(bank.world, bank.section(withhold=["source"]))


def test_a_refusal_cannot_excuse_its_approval_from_a_rule(bank):
    only_cfo = (
        "[[rule]]\nname='cfo'\nwhen='node.kind == \"approval\"'\nrequire='node.actor == \"cfo\"'"
    )
    bank.set_policy(LIMIT + only_cfo)
    refusal = bank.step(
        "wire", fields=HUGE, edit=lambda core: core.refusal.failures.add(rule="cfo")
    )
    assert bank.approve(refusal).core.kind == "approval"
    bank.anchor()
    report = check(bank.world, bank.section(withhold=["amount"]))
    assert outcome(report) == ("invalid", {"decision"})


def test_a_cited_node_owes_no_past_of_its_own(bank):
    policy = bank.set_policy(BY_STATE)
    bank.mutate("limit", 5, lineage=OTHER)
    limit = bank.mutate("limit", 9, lineage=OTHER)
    wire = bank.step("wire", fields={"amount": 7})
    bank.anchor()
    closed = bank.section([policy, limit, wire], lineages=[RUN], withhold=["value"])
    report = check(bank.world, closed, expect=RUN)
    assert report.verdict == "verified"
    assert codes(report.caveats(str(wire.ref))) == {"state-currency", "decision"}
    expected = check(bank.world, closed, expect=str(limit.ref))
    assert outcome(expected) == ("insufficient", {"citation"})


def test_another_partitions_inside_is_owed_only_once_it_is_expected(bank, vendor):
    order = bank.delegate("vendor.example")
    reply = vendor.reply(order, [order])
    result = bank.outcome(order, reply)
    bank.anchor()
    parts = vendor.section(bare=True), bank.section(lineages=[RUN])
    report = check(bank.world, *parts)
    assert (report.verdict, codes(report.not_checked)) == ("verified", {"other-partition"})
    for target, code in (RUN, "delegation-not-followed"), (str(result.ref), "second-hand"):
        report = check(bank.world, *parts, expect=target)
        assert outcome(report) == ("insufficient", {code})
        assert "Ask vendor.example for a grant" in report.findings[0].message


def test_a_recovery_is_owed_for_what_began_before_it(bank):
    bank.set_policy(LIMIT)
    bank.step("plan")
    bank.step("lost")
    world = bank.world.change(bank.world[bank.prefix].next_generation(), heads=[bank.head()])
    new = bank.copy(2, world=world)
    new.policy = bank.policy
    marker = new.record("recovery", "generation 2", lineage="bank.example/_recovery")

    def whole(lineage, *beside):
        new.step("wire", fields={"amount": 1}, lineage=lineage)
        new.anchor()
        nodes = [*beside, *new.runs["bank.example/_policy"], *new.runs[lineage]]
        return check(world, new.section(nodes, lineages=[lineage]), expect=lineage)

    assert outcome(whole(OTHER, marker)) == ("insufficient", {"policy-before-recovery"})
    new.set_policy(LIMIT)
    assert outcome(whole(RUN, marker)) == ("insufficient", {"generation-gap"})
    later = whole(f"{OTHER}2", marker)
    assert (later.verdict, codes(later.not_checked)) == ("verified", {"recovered"})
    assert later.runs == [f"{OTHER}2"]
    assert outcome(whole(f"{OTHER}3")) == ("insufficient", {"generation-gap"})


def test_an_erasure_excuses_no_rule_while_a_field_is_open(bank):
    fields = {"amount": 900, "fednode:predicate": "false"}
    wire = bank.step("wire", fields=fields, predicate="cel", admit=True)
    bank.erase(wire, *fields)
    bank.anchor()
    report = check(bank.world, bank.section(withhold=["fednode:predicate"]))
    assert outcome(report) == ("insufficient", {"rule-text"})
    assert check(bank.world, bank.section(withhold=fields))


def test_a_whole_partition_with_its_last_census_leaves_nothing_unchecked(bank):
    bank.set_policy(BY_STATE)
    bank.mutate("limit", 5, lineage=OTHER)
    bank.step("wire", fields={"amount": 1})
    bank.anchor()
    whole = bank.section(bank.log, lineages=["bank.example"])
    assert check(bank.world, whole, expect="bank.example", strict=True)
    with pytest.raises(InvalidInput, match="start of a ref"):
        check(bank.world, whole, expect="715e3c70")
