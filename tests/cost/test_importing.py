"""Importing a few spans reads those spans, and not the run that they join."""

import json

import pytest

import fednode
from benchmarks.growth import BOUND
from fednode.daemon.local import LocalFederation
from fednode.integrations.importing import import_file
from tests.support.peers import BANK

TRACES = f"{BANK}/traces"


def imported(peer, folder, parents):
    """`parents` gives each span's, by number."""
    spans = [
        {
            "traceId": "ab" * 16,
            "spanId": f"{number:016x}",
            "parentSpanId": f"{parent:016x}",
            "name": f"s{number}",
            "attributes": [{"key": "n", "value": {"stringValue": "1"}}],
        }
        for number, parent in parents.items()
    ]
    path = folder / "spans.json"
    path.write_text(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}))
    return import_file(peer, path, TRACES).nodes


def test_an_import_does_not_read_the_run_that_it_adds_to(tmp_path, counting):
    def work(size):
        with fednode.open(LocalFederation(tmp_path / str(size), [BANK])[BANK]) as peer:
            imported(peer, tmp_path, {1: 0} | dict.fromkeys(range(2, size), 1))
            with counting() as counted:
                imported(peer, tmp_path, {size: 1})
        return counted

    small, large = work(20), work(200)
    assert all(large[sort] <= BOUND * small[sort] for sort in small), (small, large)


@pytest.mark.parametrize("others", [0, 60], ids=["read whole", "looked up"])
def test_spans_are_placed_the_same_in_a_short_run_and_a_long_one(tmp_path, others):
    def steps(parents):
        return {one.name: one for one in imported(peer, tmp_path, parents) if one.kind != "outcome"}

    with fednode.open(LocalFederation(tmp_path, [BANK])[BANK]) as peer:
        first = steps({1: 0, 2: 1, 3: 4} | dict.fromkeys(range(100, 100 + others), 1))
        peer.erase(first["s2"], list(first["s2"].fields))
        second = steps({2: 1, 3: 4, 4: 1, 5: 4, 6: 99})
        assert second["s2"].ref == first["s2"].ref and second["s2"].erased
        assert second["s3"].ref == first["s3"].ref
        assert second["s4"].parents == [first["s1"].ref]
        assert second["s5"].parents == [second["s4"].ref]
        assert second["s3"].parents == second["s6"].parents == []
