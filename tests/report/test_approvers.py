"""Each report says who approved and who denied."""

import csv
import io
import json
from types import SimpleNamespace

import pytest

import fednode
from fednode import Proposal
from fednode.daemon.local import LocalFederation
from fednode.report.why.explanation import explain_from_bundle, explain_from_peer
from fednode.report.why.prose import in_words
from tests.support.governed import refusal
from tests.support.peers import BANK, cli

RUN = f"{BANK}/pay"
POLICY = """\
[[rule]]
name = "large-wires"
when = 'node.name == "wire"'
require = 'approved'
approvals = 2
"""


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("approvers")
    peers = LocalFederation(folder, [BANK])
    with fednode.open(peers[BANK]) as peer:
        peer.set_policy(POLICY)

        def wire(amount, *parents):
            return peer.commit(Proposal("tool", RUN, "wire", parents, {"amount": amount}))

        paid, denied, short = (refusal(wire, amount) for amount in (1, 2, 3))
        for no in (paid, denied, short):
            peer.approve(no, actor="ada")
        retry = wire(1, peer.approve(paid, actor="bob"))
        peer.commit(Proposal("denial", RUN, "deny", [denied], {"note": "Who?"}, actor="risk"))
        peer.disclose(RUN, out=folder / "run.fedproof", reveal_all=True)
        report = fednode.verify(folder / "run.fedproof", trust=peers.manifest)
        words = {
            (node.ref, source): "\n".join(in_words(explain(of, node.ref)))
            for node in (paid, retry, denied, short)
            for source, explain, of in [
                ("peer", explain_from_peer, peer),
                ("bundle", explain_from_bundle, report),
            ]
        }
    nodes = {"paid": paid, "retry": retry, "denied": denied, "short": short}
    return SimpleNamespace(home=peers[BANK], words=words, **nodes)


@pytest.mark.parametrize("source", ["peer", "bundle"])
def test_why(bank, source):
    assert f"ada of {BANK} and bob of {BANK} approved it" in bank.words[bank.retry.ref, source]
    assert bank.words[bank.paid.ref, source].count("its retry") == 1
    assert f"denied by risk of {BANK}" in bank.words[bank.denied.ref, source]
    assert 'note: "Who?"' in bank.words[bank.denied.ref, source]
    assert ("it waits for another" in bank.words[bank.short.ref, source]) == (source == "peer")


def test_the_table(bank):
    text = cli("export", "graph", RUN, "--format", "csv", "-C", bank.home).out
    rows = csv.DictReader(io.StringIO(text.removeprefix("\ufeff"), newline=""))
    said = {
        row["ref"]: (row["approvers"].split(), row["denied_by"], row["denial_note"]) for row in rows
    }
    assert said[bank.retry.ref] == (["ada", "bob"], "", "")
    assert said[bank.denied.ref] == (["ada"], "risk", "Who?")


def test_the_drawing(bank):
    text = cli("show", RUN, "-C", bank.home).out
    assert "denied by risk in" in text
    assert "DENIED" in text


def test_the_list_says_how_many_approvals_are_lacking(bank):
    assert "approved by 'ada', and still needs 1 approval" in cli("approve", "-C", bank.home).out
    row = json.loads(cli("approve", "--json", "-C", bank.home).out)
    assert (row["ref"], row["approvals_lacking"], row["approved_by"]) == (
        bank.short.ref,
        1,
        ["ada"],
    )


def test_the_list_says_which_rule_is_unmet_and_who_counts(tmp_path):
    home, who = LocalFederation(tmp_path, [BANK])[BANK], 'approver.actor == "cfo"'
    with fednode.open(home) as peer:
        peer.set_policy(f"{POLICY}[[rule]]\nname = 'cfo'\nrequire = 'approved'\napprover = '{who}'")
        with pytest.raises(fednode.Refused):
            peer.commit(Proposal("tool", RUN, "wire"))
        (no,) = peer.waiting()
    said = cli("approve", no.ref, "--actor", "ada", "-C", home).out
    assert "large-wires has 1 of 2 approvals\n" in said
    cli("approve", no.ref, "--actor", "bob", "-C", home)
    said = cli("approve", "-C", home).out
    assert f"cfo has 0 of 1 approval, and counts an approver only if: {who}" in said
    assert "large-wires has" not in said
