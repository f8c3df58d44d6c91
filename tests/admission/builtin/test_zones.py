import pytest

from fednode.admission.first_parent import check_subject
from fednode.errors import InvalidInput


def gate(source, destination, require="true"):
    return f'[[gate]]\nfrom = "{source}"\nto = "{destination}"\nrequire = "{require}"\n'


def move(partition, source, destination, *parents, **rest):
    record = {"source": source, "destination": destination}
    rest = {"zone": destination, "zone_transition": record} | rest
    return partition.commit("zone_transition", "move", *parents, **rest)


def failed(header):
    return [failure.rule for failure in header.core.refusal.failures]


@pytest.fixture
def clean(bank):
    return bank.admit("prompt", "plan")


@pytest.fixture
def dirty(bank):
    return bank.admit("tool", "browse", zone="web")


def test_only_a_transition_changes_a_zone(bank, clean, dirty):
    refusal = bank.commit("tool", "wire", clean, zone="pay")
    assert (failed(refusal), refusal.core.zone) == (["builtin:zone"], "default")
    for zone in ("", "default", "web"):
        assert bank.failed("tool", "join", clean, dirty, zone=zone) == ["builtin:zone"]
    assert bank.failed("tool", "root", zone="") == ["builtin:zone"]


def test_a_foreign_parent_brings_no_zone(bank, vendor, clean):
    assert (
        bank.admit("tool", "a", clean, vendor.admit("tool", "b", zone="x")).core.zone == "default"
    )


def test_a_transition_needs_its_gate(bank, clean, dirty):
    assert failed(move(bank, "default", "pay", clean)) == ["builtin:gate"]
    bank.set_policy(gate("default", "pay", "node.actor == 'treasury'"))
    refusal = move(bank, "default", "pay", clean)
    assert failed(refusal) == ["gate:default->pay"]
    assert bank.failed("tool", "wire", refusal, zone="pay") == ["builtin:zone"]
    entered = move(bank, "default", "pay", clean, actor="treasury")
    assert bank.admit("tool", "wire", entered).core.zone == "pay"
    assert failed(move(bank, "default", "pay", dirty, actor="treasury")) == ["builtin:zone"]
    assert failed(move(bank, "default", "pay", clean, actor="treasury", zone="x")) == [
        "builtin:zone"
    ]


def test_a_wildcard_into_a_zone_does_not_open_a_way_out_of_another(bank, clean, dirty):
    bank.set_policy(gate("*", "pay") + gate("web", "*", "false"))
    assert failed(move(bank, "default", "pay", clean)) == []
    assert failed(move(bank, "web", "pay", dirty)) == ["gate:web->*"]


@pytest.mark.parametrize("through", ["parents", "refusal", "outcome"])
def test_a_join_passes_the_gate_of_every_zone_in_it(bank, clean, dirty, through):
    parents = [clean, dirty]
    if through == "refusal":
        parents = [bank.commit("tool", "again", bank.commit("tool", "join", *parents))]
    elif through == "outcome":
        record = {"status": "ok", "step_kind": "prompt"}
        parents = [bank.commit("outcome", "plan", *parents, outcome=record)]
    bank.set_policy(gate("default", "pay") + gate("other", "pay"))
    assert failed(move(bank, "default", "pay", *parents)) == ["builtin:gate"]
    bank.set_policy(gate("*", "pay") + gate("web", "pay", "node.actor == 'checker'"))
    assert failed(move(bank, "default", "pay", *parents)) == ["gate:web->pay"]
    assert failed(move(bank, "other", "pay", *parents, actor="checker")) == ["builtin:zone"]
    assert failed(move(bank, "default", "pay", *parents, actor="checker")) == []


def test_a_join_can_wait_for_an_approval(bank, clean, dirty):
    bank.set_policy(gate("web", "default", "approved"))
    refusal = move(bank, "web", "default", clean, dirty)
    approval = bank.admit("approval", "ok", refusal, actor="cfo")
    assert bank.failed("tool", "a", approval, zone="default") == ["builtin:zone"]
    retry = move(bank, "web", "default", clean, dirty, approval, body=bank.bodies[refusal.ref])
    assert (failed(retry), retry.core.zone) == ([], "default")


def test_an_outcome_must_fit_its_step(bank, clean, dirty):
    def check(*parents, name="plan", **rest):
        record = {"status": "ok", "step_kind": "prompt"}
        check_subject(bank.case("outcome", name, *parents, outcome=record, **rest).core, parents)

    check(clean)
    refusal = bank.commit("tool", "a", clean, zone="x")
    for parents, rest, cause in (
        ([clean], {"zone": "pay"}, "takes its zone"),
        ([clean, dirty], {"zone": "default"}, "takes its zone"),
        ([clean], {"name": "other"}, "misnames"),
        ([clean], {"lineage": "bank.example/other"}, "same lineage"),
        ([clean, refusal], {}, "may not cite a refusal"),
        ([refusal], {}, "has no outcome"),
    ):
        with pytest.raises(InvalidInput, match=cause):
            check(*parents, **rest)
