"""Drawing a part of a run costs the same, however long the run is and however large its fields."""

import fednode
from benchmarks.growth import BOUND
from benchmarks.shapes import RUN, chain, store
from fednode import Proposal
from fednode.partition.auth.caller import THE_OWNER
from fednode.peer.directory import init_directory
from fednode.store.tables import nodes
from fednode.web.console.run_window import MOST_NODES, length_of, read_window
from tests.support.peers import BANK


def test_a_window_costs_what_it_shows(tmp_path, counting):
    init_directory(tmp_path / "bank", BANK)
    with fednode.open(tmp_path / "bank") as peer:
        costs = []
        for run, length in ((f"{RUN}-short", 600), (f"{RUN}-long", 4000)):
            store(peer, chain(run, length))
            with counting() as drawing:
                window = read_window(peer, THE_OWNER, run, 50, None)
            with counting() as looking:
                assert length_of(peer, run) == length
            assert window.end - window.start == MOST_NODES
            costs.append((drawing, looking))
    for short, long in zip(*costs, strict=True):
        assert all(long[unit] < BOUND * short[unit] for unit in ("calls", "steps"))


def test_large_fields_are_not_even_read(tmp_path, monkeypatch):
    init_directory(tmp_path / "bank", BANK)
    with fednode.open(tmp_path / "bank") as peer:
        for length in (700_000, 5, 3_000_000, 600_000):
            peer.commit(Proposal("tool", RUN, "read", fields={"text": "x" * length}))
        read, read_body = [], nodes.read_body
        monkeypatch.setattr(
            nodes, "read_body", lambda data, *rest: read.append(len(data)) or read_body(data, *rest)
        )
        rows = read_window(peer, THE_OWNER, RUN, None, None).drawing["rows"]
    assert [row["node"]["unsent_bytes"] // 100_000 for row in rows] == [7, 0, 30, 0]
    assert 600_000 < sum(read) < 700_000
