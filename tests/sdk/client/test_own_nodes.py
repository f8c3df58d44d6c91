"""Whatever a program does to the nodes that it is given, the peer's own stay as they were."""

import copy
import pickle

import pytest

import fednode
from fednode import Proposal
from tests.support.governed import policy  # noqa: F401


def spoil(node):
    header = node.header
    del header.ancestry.labels[:], header.envelope.labels[:], node.envelope.labels[:]
    header.core.zone, header.core.refusal.approvable = "elsewhere", False
    header.ref = header.local(bytes(32))


@pytest.mark.parametrize("is_resent", [False, True])
def test_a_changed_node_changes_no_later_one(bank, lineage, is_resent):
    read = Proposal("tool", lineage, "read", key="read", labels=["pii"])
    if is_resent:
        bank.commit(read)
    given = bank.commit(read)
    stored = bank.get(given.ref)
    spoil(given)
    child = bank.commit(Proposal("tool", lineage, "send", ["read"]))
    assert (child.parents, child.zone) == ([stored.ref], stored.zone)
    assert child.envelope.labels == stored.envelope.labels != []


def test_a_changed_refusal_stays_as_it_was_judged(bank, lineage):
    wire = Proposal("tool", lineage, "wire", fields={"amount": 5000}, key="wire")
    spoil(bank.commit_many([wire])[0])
    with pytest.raises(fednode.Refused) as raised:
        bank.commit(wire)
    assert raised.value.approvable


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda node: pickle.loads(pickle.dumps(node))])
def test_a_committed_node_can_be_copied(bank, lineage, copied):
    node = bank.commit(Proposal("tool", lineage, "read", labels=["pii"]))
    assert copied(node).to_json() == node.to_json() == bank.get(node).to_json()
