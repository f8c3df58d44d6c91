"""Nothing of one run reaches a token or a grant for another."""

import pytest

import fednode
from tests.support.peers import VENDOR
from tests.support.sites import rejected


@pytest.fixture
def answered(served, lineage):
    """A delegation from one run, and the vendor's reply to it."""
    run = served.bank.run(f"{lineage}/hr")
    order = run.delegate("check", to=VENDOR)
    with served.vendor.accept(order.ref, actor="checker") as job:
        reply = job.reply(finding="HR-SECRET")
    return order, reply, run.receive(reply.ref)


def confined(served, lineage, folder):
    served.bank.create_token("agent", "agent", lineage=lineage, out=folder / "token")
    return fednode.connect(folder / "token")


def test_a_token_cannot_name_what_it_may_not_read_as_a_parent(served, lineage, answered, tmp_path):
    with confined(served, f"{lineage}/pay", tmp_path) as agent:
        for parent in answered:
            with rejected(agent, "unresolved-parent"):
                agent.commit(fednode.Proposal("tool", f"{lineage}/pay", "x", [parent.ref]))


def test_a_token_sees_the_reply_among_its_own_ancestors(served, lineage, answered, tmp_path):
    order, reply, outcome = answered
    with confined(served, f"{lineage}/hr", tmp_path) as agent:
        assert list(agent.query(ancestors_of=outcome)) == [reply, order]


def test_a_grant_does_not_open_a_message_to_another_run(served, lineage, answered, tmp_path):
    served.bank.commit(fednode.Proposal("tool", f"{lineage}/pay", "x", [answered[1].ref]))
    served.bank.create_grant(f"{lineage}/pay", out=tmp_path / "grant", reveal_all=True)
    options = {"grants": [tmp_path / "grant"], "trust": served.peers.manifest}
    assert fednode.fetch(f"{lineage}/pay", out=tmp_path / "out", **options).report
    assert b"HR-SECRET" not in (tmp_path / "out").read_bytes()
    assert not fednode.verify(tmp_path / "out", trust=served.peers.manifest, expect=f"{lineage}/hr")

    served.bank.commit(fednode.Proposal("tool", f"{lineage}/pay", "newer"))
    gaps = fednode.fetch(f"{lineage}/pay", out=tmp_path / "out", **options).gaps
    assert "newer nodes" in gaps[0].reason


def test_a_disclosure_says_which_fields_it_opened(served, lineage, tmp_path):
    served.bank.commit(fednode.Proposal("tool", lineage, "x", fields={"amount": 1, "account": 2}))
    disclosed = served.bank.disclose(
        lineage, out=tmp_path / "out", reveal_all=True, withhold=["account"]
    )
    assert (disclosed.opened, disclosed.withheld) == (["amount"], ["account"])
