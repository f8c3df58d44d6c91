"""A served peer under the cap, sent what its own client would have refused to send."""

import resource
import sys

import pytest

import fednode
from fednode.daemon.local import LocalFederation
from fednode.errors import LimitExceeded
from fednode.v1 import api_pb2 as api
from tests.limits.capped import MEMORY_BYTES, MIB
from tests.support.peers import BANK

RUN = f"{BANK}/run"


def request(size, count=1):
    field = {"name": "scan", "encoding": 1, "value": bytes(size)}
    proposal = api.Proposal(kind="tool", lineage=RUN, name="work", fields=[field])
    return api.CommitRequest(proposals=[proposal] * count)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux, for prlimit")
def test_a_peer_refuses_what_is_too_large_and_then_takes_the_largest_body(tmp_path):
    with LocalFederation(tmp_path, [BANK]) as peers:
        peers.start(anchor_every=3600)
        # Each of gRPC's threads reserves address space that it never uses.
        resource.prlimit(peers.processes[BANK].pid, resource.RLIMIT_DATA, (MEMORY_BYTES,) * 2)
        with fednode.connect(peers[BANK]) as peer:
            for size, count in (65 * MIB, 1), (0, 100_001), (50 * MIB, 3):
                with pytest.raises(LimitExceeded):
                    peer.endpoint.call(request(size, count), api.CommitResponse)
            assert list(peer.query(RUN)) == []
            (stored,) = peer.send(request(64 * MIB - 1024).proposals)
            assert len(peer.get(stored.node).fields["scan"]) == 64 * MIB - 1024
        assert "Traceback" not in peers.log(BANK).read_text()
