import pytest

from tests.support.logs import RUN, check, outcome


def closed(report, header):
    assert report, report.findings
    (node,) = (node for node in report.nodes if node.header.ref == header.ref)
    return node.erased, node.withheld


def test_only_a_shown_erasure_says_erased(world, bank):
    policy = bank.set_policy("[[rule]]\nname='a'\nrequire='fields.amount < 1000'")
    wire = bank.step("wire", fields={"amount": 900, "account": "DE02"})
    bank.erase(wire, "amount")
    bank.anchor()
    names = ["amount", "account"]
    report = check(world, bank.section(withhold=names))
    assert closed(report, wire) == (["amount"], ["account"])
    assert any("'amount' was erased" in item.message for item in report.not_checked)
    report = check(world, bank.section([policy, wire], withhold=names))
    assert closed(report, wire) == ([], ["account", "amount"])
    assert not any("erased" in item.message for item in report.not_checked)


def test_erased_state_is_named(world, bank):
    bank.set_policy("")
    limit = bank.mutate("limit", 5)
    bank.set_policy("[[rule]]\nname='a'\nrequire='state.limit > 1'")
    bank.step("wire")
    bank.erase(limit, "value")
    bank.anchor()
    report = check(world, bank.section(withhold=["value"]))
    assert any("'limit' was erased" in item.message for item in report.not_checked)


def test_a_receiver_speaks_only_for_its_copy(world, bank, vendor):
    order = bank.delegate("vendor.example", fields={"payee": "Acme"})
    copy = bank.section(bare=True, withhold=["payee"])
    vendor.erase(order, "payee")
    vendor.anchor()
    bank.anchor()
    assert closed(check(world, copy, vendor.section()), order) == (["payee"], [])
    own = bank.section(withhold=["payee"])
    assert closed(check(world, own, vendor.section()), order) == ([], ["payee"])


def test_a_bystander_erases_nothing(world, bank, vendor):
    audience = ["third.example", "vendor.example"]
    order = bank.delegate("third.example", fields={"payee": "Acme"}, audience=audience)
    vendor.erase(order, "payee")
    vendor.anchor()
    report = check(world, bank.section(bare=True, withhold=["payee"]), vendor.section())
    assert closed(report, order) == ([], ["payee"])


@pytest.mark.parametrize(("name", "lineage"), [("other", RUN), ("amount", "bank.example/x")])
def test_an_erasure_that_does_not_fit(world, bank, name, lineage):
    bank.erase(bank.step("wire", fields={"amount": 900}), name, lineage=lineage)
    bank.anchor()
    assert outcome(check(world, bank.section())) == ("invalid", {"subject"})
