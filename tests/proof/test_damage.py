"""A failed inclusion proof names what was altered, and never blames a sound node."""

import time

import pytest

from fednode.v1 import bundle_pb2 as pb
from tests.support.logs import RUN, check


@pytest.fixture
def steps(bank):
    """Entries 1 to 3. Entry 0 is of another run, and entry 4 is the census."""
    bank.step("other", lineage="bank.example/other")
    plan = bank.step("lookup", fields={"account": "DE02"})
    wire = bank.step("wireout", [plan])
    notify = bank.step("notify", [wire])
    bank.anchor()
    return plan, wire, notify


def altered(records, old, new):
    changed = [pb.Record.FromString(one.SerializeToString().replace(old, new)) for one in records]
    assert changed != records
    return changed


def finding(world, *sections):
    report = check(world, *sections)
    assert report.verdict == "invalid"
    (found,) = report.findings
    return found


def blames(found, header, index):
    assert (found.code, found.ref) == ("inclusion", str(header.ref)), found
    assert f"the header of entry {index:,} " in found.message


def test_any_change_to_a_parent(world, bank, steps):
    blames(finding(world, altered(bank.section(steps), b"wireout", b"nothing")), steps[1], 2)


@pytest.mark.parametrize("name", [b"notifx", b"Motify", b"notif7"])
def test_one_byte_of_a_node_that_nothing_names(world, bank, steps, name):
    blames(finding(world, altered(bank.section(steps), b"notify", name)), steps[2], 3)


def test_a_cited_policy(world, bank):
    policy = bank.set_policy("")
    bank.step("wire")
    bank.anchor()
    false = altered(bank.section(), policy.raw, policy.raw.replace(b"agent", b"other"))
    blames(finding(world, false), policy, 0)


def test_a_node_that_another_section_names(world, bank, vendor):
    advice = vendor.step("advice", audience=[bank.prefix])
    bank.step("use", [advice])
    bank.anchor()
    false = altered(vendor.section(bare=True), b"advice", b"gossip")
    blames(finding(world, false, bank.section()), advice, 0)
    blames(finding(world, bank.section(), false), advice, 0)


def test_each_byte_of_each_header_is_traced_to_its_entry(world, bank, steps):
    records = bank.section(steps, lineages=[RUN])
    for index, header in enumerate(bank.log[1:], 1):
        for at, byte in enumerate(raw := header.raw):
            changed = raw[:at] + bytes([byte ^ 1 << at % 8]) + raw[at + 1 :]
            found = finding(world, altered(records, raw, changed))
            assert f"entry {index}" in found.message, found
            assert ("the anchor's census" in found.message) == (index == 4), found
            assert found.ref == (None if found.code == "malformed" else str(header.ref)), found


def test_what_cannot_be_told_is_only_a_hint(world, bank, steps):
    found = finding(world, altered(bank.section(steps), b"notify", b"forget"))
    assert found.ref is None
    assert "may be entry 3, entry 4 (the anchor's census), or the proof itself" in found.message


def test_a_changed_proof_head_or_index_blames_no_node(world, bank, steps):
    records = bank.section(steps, lineages=[RUN])
    (given,) = (one for record in records for one in record.inclusion.hashes)
    root = bank.head().split(b"\n")[2]
    for old, new, message in (
        (given, bytes([given[0] ^ 4]) + given[1:], "a hash in the inclusion proof"),
        (given, bytes(32), "the proof itself"),
        (root, (b"B" if root[:1] == b"A" else b"A") + root[1:], "the root in the head"),
    ):
        found = finding(world, altered(records, old, new))
        assert (found.code, found.ref) == ("inclusion", None)
        assert message in found.message
    records[1].entry.index = 0
    assert finding(world, records).ref is None


def test_many_runs_are_narrowed_by_their_roots_and_the_work_is_bounded(world, bank):
    for number in range(2000):
        lineage = f"{RUN}/{number}"
        last = bank.step(f"last-{number}.", [bank.step("first", lineage=lineage)])
    bank.anchor()
    listed = bank.section(lineages=[RUN])
    blames(finding(world, altered(listed, b"last-1999.", b"last-1999!")), last, 3999)
    hopeless = altered(bank.section(), b"last-1999.", b"0123456789")
    began = time.process_time()
    found = finding(world, hopeless)
    assert time.process_time() - began < 5
    assert found.ref is None
    assert "one of their headers" in found.message
