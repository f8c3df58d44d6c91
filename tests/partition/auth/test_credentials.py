import json
from contextlib import ExitStack

import pytest

import fednode
from fednode import Proposal
from tests.support.peers import BANK, VENDOR
from tests.support.sites import rejected


@pytest.fixture
def holder(served, tmp_path):
    with ExitStack() as stack:

        def connect(scope, actor, lineage=None):
            served.bank.create_token(scope, actor, lineage=lineage, out=tmp_path / "token")
            return stack.enter_context(fednode.connect(tmp_path / "token"))

        yield connect


@pytest.mark.parametrize("scope", ["agent", "approver"])
def test_only_an_operator_operates(served, holder, scope, tmp_path):
    peer, out = holder(scope, "ada"), tmp_path / "out"
    for call in (
        lambda: peer.set_policy(""),
        peer.anchor,
        lambda: peer.disclose(BANK, out=out),
        lambda: peer.create_token("operator", "ada", out=out),
        lambda: peer.create_grant(BANK, out=out),
        lambda: peer.join(served.peers.manifest),
    ):
        with rejected(served.bank, "forbidden"):
            call()
    assert not out.exists()


@pytest.mark.parametrize(
    ("scope", "kind"), [("approver", "tool"), ("operator", "tool"), ("agent", "approval")]
)
def test_a_scope_limits_the_kinds(served, holder, lineage, scope, kind):
    peer = holder(scope, "ada")
    with rejected(served.bank, "forbidden", scope):
        peer.commit(Proposal(kind, lineage, "a"))


def test_a_token_binds_its_actor(served, holder, lineage):
    ada, bob = holder("agent", "ada"), holder("agent", "bob")
    step = ada.run(lineage).commit("tool", "a")
    assert step.actor == "ada"
    with rejected(served.bank, "forbidden", "'ada'"):
        ada.run(lineage, actor="bob").commit("tool", "b")
    with rejected(served.bank, "forbidden", "only 'ada'"):
        bob.commit(Proposal("outcome", lineage, "a", [step]))
    ada.commit(Proposal("outcome", lineage, "a", [step]))
    with rejected(served.bank, "already-recorded"):
        ada.commit(Proposal("outcome", lineage, "a", [step]))


def test_a_token_binds_its_lineage(served, holder, lineage):
    ada = holder("agent", "ada", f"{lineage}/mine")
    other = served.bank.commit(Proposal("tool", lineage, "other", key="k"))
    own = served.bank.commit(Proposal("tool", f"{lineage}/mine/sub", "own", [other]))
    assert list(ada.query()) == list(ada.query(BANK)) == [own]
    assert list(ada.query(ancestors_of=own)) == list(ada.query(lineage, key="k")) == []
    for code, call in (
        ("forbidden", lambda: ada.commit(Proposal("tool", f"{lineage}/mine2", "a"))),
        ("forbidden", lambda: ada.query(f"{lineage}/mine2")),
        ("not-found", lambda: ada.get(other)),
        ("not-found", lambda: ada.query(descendants_of=other)),
    ):
        with rejected(served.bank, code):
            call()


def test_a_bound_agent_still_receives_its_replies(served, holder, lineage):
    run = holder("agent", "ada", lineage).run(lineage)
    order = run.delegate("screen", to=VENDOR)
    served.vendor.accept(order, actor="screener").reply(verdict="clear")
    assert run.receive(order).fields == {"verdict": "clear"}


def test_a_bound_operator_cannot_widen_its_reach(served, holder, lineage, tmp_path):
    operator, out = holder("operator", "olga", lineage), tmp_path / "out"
    for code, call in (
        ("forbidden", lambda: operator.create_token("agent", "ada", out=out)),
        ("forbidden", lambda: operator.create_grant(BANK, out=out)),
        ("forbidden", lambda: operator.set_policy("")),
        ("not-found", lambda: operator.disclose(BANK, out=out)),
    ):
        with rejected(served.bank, code):
            call()
    operator.create_token("agent", "ada", lineage=f"{lineage}/sub", out=out)
    assert json.loads(out.read_text())["lineage"] == f"{lineage}/sub"


def test_a_missing_or_unknown_token(served, lineage, tmp_path):
    path = tmp_path / "token"
    with rejected(served.bank, "bad-file", "token"):
        fednode.connect(path)
    served.bank.create_token("agent", "ada", out=path)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"secret": "unknown"}))
    with fednode.connect(path) as peer, rejected(served.bank, "unauthenticated"):
        peer.commit(Proposal("tool", lineage, "a"))


def test_a_bound_operator_learns_no_name_from_outside_its_lineage(served, holder, lineage):
    served.bank.commit(Proposal("tool", f"{lineage}/other", "secret-merger"))
    served.bank.commit(Proposal("tool", f"{lineage}/mine", "work"))
    draft = "[[rule]]\nname = 'r'\nrequire = 'node.name != \"secret-merge\"'"
    (warning,) = holder("operator", "olga", f"{lineage}/mine").test_policy(draft).warnings
    assert "merger" not in warning
    assert "merger" in served.bank.test_policy(draft, lineage=lineage).warnings[0]
