"""Both verifiers take a signed-in person's answers: withheld, revealed and erased."""

import fednode
from fednode.daemon.local import LocalFederation
from fednode.graph.fields.values import SIGNED_IN_FIELD
from fednode.partition.auth.caller import Caller
from tests.js.comparison import Case, agreed
from tests.support.peers import BANK

RUN = f"{BANK}/run"
POLICY = "[[rule]]\nname = 'ask'\nwhen = 'node.name == \"wire\"'\nrequire = 'approved'"


def test_a_name_and_a_note_leave_no_decision_unchecked(node, tmp_path, monkeypatch):
    directory, cases = LocalFederation(tmp_path, [BANK])[BANK], []

    def disclose(name, **how):
        bank.disclose(RUN, out=tmp_path / name, **how)
        pin = (directory / "federation.txt").read_bytes()
        cases.append(Case(name, (tmp_path / name).read_bytes(), pin, (RUN,), ("engine",)))

    with fednode.open(directory) as bank:
        bank.set_policy(POLICY)
        refusal = bank.commit_many([fednode.Proposal("tool", RUN, "wire")])[0]
        with monkeypatch.context() as patch:
            patch.setattr("fednode.peer.embedded.THE_OWNER", Caller("approver", "p", person="Ada"))
            approval = bank.approve(refusal, fields={"person": "Ada"}, note="Invoice checked")
        assert SIGNED_IN_FIELD in {one.name for one in bank.get(approval).encoded_fields}
        bank.commit(fednode.Proposal("tool", RUN, "wire", [approval]))
        disclose("withheld")
        disclose("revealed", reveal_all=True)
        bank.erase(approval, ["person", "note"])
        disclose("erased", reveal_all=True)
    for answer in agreed(node, tmp_path, cases).values():
        assert (answer["verdict"], answer["javascript"]["verdict"]) == ("verified", "verified")
        assert "decision" not in {code for code, _ in answer["not_checked"]}
