import pytest

import fednode
from fednode.admission.missing_inputs import Unavailable
from fednode.admission.variables import Variables


def test_a_missing_input_refuses_and_keeps_the_built_in_failures(embedded, lineage, monkeypatch):
    def lacking(*_, **__):
        raise Unavailable("a value is not open")

    run = embedded.bank.run(lineage)
    monkeypatch.setattr(Variables, "read_by", lacking)
    with pytest.raises(fednode.Refused) as alone:
        run.commit("tool", "a")
    closed = run.close()
    with pytest.raises(fednode.Refused) as both:
        run.commit("tool", "b")
    assert [rule.rpartition(":")[2] for rule in alone.value.rules] == ["input"]
    assert [rule.rpartition(":")[2] for rule in both.value.rules] == ["closed", "input"]
    assert [cite["ref"] for cite in both.value.refusal.decision["cites"]] == [closed.ref]
    assert not both.value.approvable
