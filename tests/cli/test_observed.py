"""A node that passed no policy never looks like one that did."""

import fednode
from tests.support.peers import BANK, cli

RUN = f"{BANK}/run"


def test_every_listing_marks_an_observed_node(bank, lines):
    proposals = lines(
        {"name": "judged", "key": "a"}, {"name": "seen", "key": "b", "observed": True}
    )
    judged, seen = cli("commit", "-", "-C", bank, stdin=proposals).out.splitlines()
    assert "observed tool" in seen
    assert "observed" not in judged
    rows = cli("commit", "-", "-C", bank, "--json", stdin=proposals).rows
    assert [row.get("observed") for row in rows] == [None, True]
    for command in (
        ["query"],
        ["disclose", RUN, "--preview"],
        ["export", "graph", RUN, "--format", "csv"],
    ):
        listed = cli(*command, "-C", bank).out.splitlines()
        marks = {
            name: "observed" in line
            for name in ("judged", "seen")
            for line in listed
            if name in line
        }
        assert marks == {"judged": False, "seen": True}, command
    assert "2 nodes (1 observed)" in cli("runs", "-C", bank).out
    with fednode.open(bank) as peer:
        node = peer.get(rows[1]["ref"])
        assert node.to_json()["observed"]
        assert "observed tool" in repr(node)
        child = peer.commit(fednode.Proposal("tool", RUN, "next", [node]))
    assert "observed tool seen" in cli("why", child.ref, "-C", bank).out
