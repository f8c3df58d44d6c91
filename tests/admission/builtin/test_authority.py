import itertools
from fnmatch import fnmatchcase

import pytest

from fednode.admission.builtin.authority import in_scope, narrows
from fednode.admission.first_parent import check_subject
from fednode.admission.state import REVOCATION
from fednode.errors import InvalidInput

TERMS = {"to": "vendor.example", "actor": "agent", "scope": ["lookup-*"], "expires": 2_000}
DONE, NO = {"status": "done"}, {"status": "refused"}


@pytest.fixture
def order(bank):
    return bank.admit("delegation", "screen", delegation=TERMS)


@pytest.fixture
def work(vendor, order):
    return vendor.admit("tool", "lookup-payee", order, under=order)


@pytest.mark.parametrize(
    ("name", "change", "rules"),
    [
        ("lookup-more", {"time": 2_000}, []),
        ("wire", {}, ["builtin:scope"]),
        ("lookup-more", {"time": 2_001}, ["builtin:expiry"]),
        ("lookup-more", {"actor": "other"}, ["builtin:delegate"]),
        ("lookup-more", {"lineage": "vendor.example/elsewhere"}, ["builtin:authority"]),
    ],
)
def test_the_terms_bind_every_descendant(vendor, work, name, change, rules):
    assert vendor.failed("tool", name, work, **change) == rules


def test_the_terms_cannot_be_shed(vendor, work):
    assert vendor.failed("tool", "wire", lineage=work.core.lineage) == ["builtin:authority"]
    assert vendor.failed("tool", "wire", vendor.commit("tool", "wire", work)) == ["builtin:scope"]


def test_authority_cannot_be_borrowed(bank, vendor, order, work, new_partition):
    wider = bank.admit("delegation", "all", delegation=TERMS | {"scope": ["*"]})
    refusal = vendor.commit("tool", "wire", work, under=wider)
    assert [failure.rule for failure in refusal.core.refusal.failures] == ["builtin:authority"]
    assert vendor.failed("tool", "wire", refusal, under=wider) == ["builtin:authority"]
    third = new_partition("third.example")
    for parent in (order, work):
        assert third.failed("tool", "lookup-x", parent, under=order) == ["builtin:authority"]


def test_where_parents_disagree_a_step_names_its_delegation(bank, vendor, order, work):
    other = bank.admit("delegation", "other", delegation=TERMS)
    assert vendor.failed("tool", "lookup-x", work, other) == ["builtin:authority"]
    vendor.admit("tool", "lookup-x", work, other, under=order)


def test_the_first_to_act_takes_a_delegation_that_names_nobody(bank, vendor):
    order = bank.admit("delegation", "screen", delegation=TERMS | {"actor": ""})
    first = vendor.admit("tool", "lookup-a", order, under=order, actor="one")
    assert vendor.failed("tool", "lookup-b", order, under=order, actor="two") == [
        "builtin:delegate"
    ]
    (cite,) = vendor.admit("tool", "lookup-b", first, actor="one").core.decision.cites
    assert (cite.role, cite.id) == ("holder", first.ref.id)


def test_delegation_within_one_partition(bank):
    terms = TERMS | {"to": "bank.example", "actor": "helper"}
    order = bank.admit("delegation", "screen", delegation=terms)
    bank.admit("tool", "wire", order)
    assert bank.failed("tool", "wire", order, under=order, actor="helper") == ["builtin:scope"]
    reply = bank.admit("reply", "screen", order, under=order, actor="helper", reply=DONE)
    assert bank.admit("tool", "wire", order, reply).under is None


@pytest.mark.parametrize(
    ("change", "narrower"),
    [
        ({}, True),
        ({"scope": ["lookup-a?", "lookup-b*"], "expires": 1_500}, True),
        ({"scope": ["look*"]}, False),
        ({"scope": ["lookup-a", "wire"]}, False),
        ({"expires": 2_001}, False),
        ({"expires": 0}, False),
    ],
)
def test_delegating_onward_only_narrows(vendor, work, change, narrower):
    onward = TERMS | {"to": "third.example"} | change
    rules = vendor.failed("delegation", "sub", work, delegation=onward)
    assert rules == ([] if narrower else ["builtin:narrowing"])


def test_fan_out_is_bounded_per_step_and_zone(bank):
    bank.set_policy('[[zone]]\nname = "tight"\nfan_out = 2')
    for zone, bound in (("tight", 2), ("default", 64), ("tight", 2)):
        step = bank.admit("prompt", "plan", zone=zone)
        for number in range(bound):
            made = bank.admit("delegation", "d", step, delegation=TERMS)
            assert made.core.decision.siblings == number
        assert bank.failed("delegation", "d", step, delegation=TERMS) == ["builtin:fan-out"]


def test_a_reply_needs_a_delegation_and_ends_it(vendor, work):
    assert vendor.failed("reply", "r", reply=DONE) == ["builtin:authority"]
    assert vendor.failed("reply", "r", work, reply=NO, actor="other") == ["builtin:delegate"]
    vendor.admit("reply", "r", work, reply=DONE)
    assert vendor.failed("reply", "r", work, reply=NO) == ["builtin:closed"]


def test_a_delegate_can_always_say_no_and_nothing_more(vendor, work):
    vendor.set_policy(
        'rule = [{name = "never", require = "false"}]\nclear = [{label = "x", require = "true"}]'
    )
    vendor.marks[REVOCATION, ""] = work
    assert "builtin:expiry" in vendor.failed("reply", "r", work, reply=DONE, time=9_000)
    for more in ({"fields": {"leak": 1}}, {"clears": ["x"]}):
        assert vendor.failed("reply", "r", work, reply=NO, **more) == ["builtin:policy", "never"]
    vendor.admit("reply", "r", work, reply=NO, time=9_000)


def test_a_delegations_outcome_is_its_reply(bank, vendor, order, work):
    def check(status, *parents):
        record = {"status": status, "step_kind": "delegation"}
        check_subject(bank.case("outcome", "screen", *parents, outcome=record).core, parents)

    reply = vendor.admit("reply", "r", work, reply=NO)
    check("refused", order, reply)
    check("failed", order)
    with pytest.raises(InvalidInput, match="status of its reply"):
        check("ok", order, reply)
    with pytest.raises(InvalidInput, match="must be a parent"):
        check("ok", order, work)


def words(letters, longest):
    return ["".join(w) for n in range(longest + 1) for w in itertools.product(letters, repeat=n)]


def test_globs_agree_with_fnmatch_and_narrowing_never_widens():
    names, covered = words("ab*", 4), {}
    for glob in words("ab*?", 3):
        covered[glob] = {name for name in names if in_scope(name, [glob])}
        assert covered[glob] == {name for name in names if fnmatchcase(name, glob)}
        assert narrows([glob], [glob])
    for inner, outer in itertools.product(covered, repeat=2):
        assert not narrows([inner], [outer]) or covered[inner] <= covered[outer]
