"""A client that speaks gRPC itself can tell a refusal without reading a header."""

from fednode import Proposal
from fednode.v1 import api_pb2 as api
from tests.support.audited import only_served
from tests.support.governed import policy  # noqa: F401


@only_served
def test_a_receipt_has_its_verdict(bank, lineage):
    proposals = [
        Proposal("tool", lineage, "wire", fields={"amount": 5}, key="small"),
        Proposal("tool", lineage, "wire", fields={"amount": 5000}),
        Proposal("outcome", lineage, "wire", ["small"]),
        Proposal("tool", lineage, "wire", observed=True),
    ]
    request = api.CommitRequest(proposals=[one.encode() for one in proposals])
    receipts = bank.endpoint.call(request, api.CommitResponse).receipts
    assert [one.verdict for one in receipts] == ["admitted", "refused", "recorded", "recorded"]
    assert [one.ref for one in receipts] == [node.ref for node in bank.query(lineage)]
    refused = receipts[1]
    assert (refused.rules, refused.approvable) == (["large-wires"], True) and refused.reason
