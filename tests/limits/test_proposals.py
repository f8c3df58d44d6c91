"""The rows of docs/reference/limits.md that bound a node or a request, through the Python API."""

import os
from itertools import repeat
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fednode
from fednode.graph.envelope import seal
from fednode.graph.fields.values import encode_fields
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.peer.directory import PeerDirectory, init_directory
from fednode.sdk.run.results.storing import output_result
from fednode.trust.drafting import draft_version
from fednode.v1.node_pb2 import Core, Envelope
from tests.limits.capped import MIB, cli
from tests.support.peers import BANK
from tests.support.trust import make_key, make_party, signed
from tests.support.witnesses import identity_of

RUN = f"{BANK}/run"


def step(**parts):
    return fednode.Proposal(**{"kind": "tool", "lineage": RUN, "name": "work"} | parts)


def numbered(count, start="n"):
    return [f"{start}{number}" for number in range(count)]


def nested(depth, width=1):
    value = 0
    for _ in range(depth):
        value = [value] * width
    return value


def delegation(**record):
    return step(kind="delegation", record={"to": BANK, **record})


def inheriting(peer, count, **parts):
    """A child of parents that are each within the limits."""
    made = [
        step(lineage=f"{BANK}/p{n}", **{k: v(n) for k, v in parts.items()}) for n in range(count)
    ]
    return [step(parents=peer.commit_many(made))]


def wide_header(peer):
    names = numbered(1000, "n" * 500)
    made = [step(lineage=f"{BANK}/p{n}", fields=dict.fromkeys(names, 0)) for n in range(40)]
    return [step(parents=[fednode.Parent(one, names) for one in peer.commit_many(made)])]


LONG = 8 * MIB
PAST = {
    "lineage": (lambda _: [step(lineage=f"{RUN}/" + "a" * LONG)], "1024 characters"),
    "segments": (lambda _: [step(lineage=RUN + "/a" * 31)], "32 segments"),
    "name": (lambda _: [step(name="a" * LONG)], "limit is 512"),
    "actor": (lambda _: [step(actor="a" * LONG)], "limit is 512"),
    "zone": (lambda _: [step(zone="a" * LONG)], "limit is 512"),
    "label": (lambda _: [step(labels=["a" * LONG])], "limit is 512"),
    "field name": (lambda _: [step(fields={"a" * LONG: 1})], "limit is 512"),
    "key": (lambda _: [step(key="a" * LONG)], "4,096 characters"),
    "fields": (lambda _: [step(fields=dict.fromkeys(numbered(50_000)))], "4,096 fields"),
    "bytes": (lambda _: [step(fields={"a": bytes(600 * MIB)})], "64 MiB"),
    "one byte over": (lambda _: [step(fields={"a": bytes(64 * MIB + 1)})], "64 MiB"),
    "one value in many fields": (
        lambda _: [step(fields=dict.fromkeys(numbered(4000), bytes(LONG)))],
        "64 MiB",
    ),
    "one text in many places": (lambda _: [step(fields={"a": ["a" * MIB] * 10_000})], "64 MiB"),
    "one list in many places": (lambda _: [step(fields={"a": nested(100, width=2)})], "64 MiB"),
    "parents": (lambda _: [step(parents=repeat("key"))], "100,000"),
    "header": (wide_header, "16 MiB"),
    "labels": (lambda _: [step(labels=numbered(50_000))], "1,024"),
    "inherited labels": (
        lambda peer: inheriting(peer, 2, labels=lambda n: numbered(1000, f"{n}-")),
        "1,024",
    ),
    "inherited zones": (lambda peer: inheriting(peer, 1025, zone=lambda n: f"z{n}"), "1,024"),
    "takes": (
        lambda _: [step(parents=[fednode.Parent("key", numbered(1025))])],
        "names may have at most 1,024",
    ),
    "clears": (lambda _: [step(clears=numbered(1025))], "names may have at most 1,024"),
    "evidence": (
        lambda peer: [
            step(
                kind="verification",
                parents=[peer.commit(step(lineage=f"{BANK}/p"))],
                record={"evidence": numbered(1025)},
            )
        ],
        "names may have at most 1,024",
    ),
    "values": (
        lambda _: [step(fields=dict.fromkeys("ab", [[0] * 999] * 2000))],
        "4,000,000 JSON values",
    ),
    "scope": (lambda _: [delegation(scope=numbered(50_000))], "1,024"),
    "record": (lambda _: [delegation(actor="a" * LONG)], "1,048,576 characters"),
    "proposals": (lambda _: repeat(step()), "100,000 proposals"),
    "request": (lambda _: repeat(step(fields={"a": bytes(MIB)})), "128 MiB"),
}


def commit_past(name):
    with fednode.open("bank") as peer:
        peer.commit_many(PAST[name][0](peer))


@pytest.mark.parametrize("name", PAST)
def test_a_proposal_past_a_limit_is_refused(capped, name):
    printed = capped(commit_past, name)
    assert "error[limit-exceeded]" in printed and PAST[name][1] in printed


def share_widely():
    with fednode.open("bank") as peer:
        peer.commit(step(share_with=repeat(BANK)))


def test_an_endless_audience(capped):
    printed = capped(share_widely)
    assert "error[limit-exceeded]" in printed and "share_with may have at most" in printed


def commit_at_limits():
    with fednode.open("bank") as peer:
        name, fields = "a" * 512, dict.fromkeys([*numbered(4095), "f" * 512])
        lineage = (RUN + "/a" * 30).ljust(1024, "a")
        texts = {"name": name, "actor": name, "zone": name, "key": "k" * 4096}
        parent = peer.commit(step(lineage=lineage, fields=fields, labels=numbered(1024), **texts))
        peer.commit(step(lineage=lineage, parents=[fednode.Parent(parent, numbered(1024))]))
        # The outer list, and then each inner one with its items.
        peer.commit(step(fields={"a": [[0] * 1332] * 3000 + [0] * 999}))
        peer.commit(step(fields={"text": "," * 5_000_000, "bytes": b"," * 5_000_000}))


def test_a_proposal_at_the_limits_is_taken(capped):
    capped(commit_at_limits, code=0)


def run_with_dense_result():
    with fednode.open("bank") as peer:
        with peer.run(RUN, actor="agent").step("tool", "work") as work:
            output_result(work, [[0] * 1000] * 4000)
        (outcome,) = peer.query(RUN, kind="outcome")
        print(outcome.record["status"], *outcome.fields.values())


def test_a_result_of_too_many_values_does_not_cost_a_step_its_outcome(capped):
    assert capped(run_with_dense_result, code=0) == "ok <a list too large to store>\n"


def share_with(count):
    """One member owns the other partitions, so that one signature adds them all."""
    admin = make_key("others")
    others = [make_party(name, admin=admin) for name in numbered(count, "others/n")]
    identities = [identity_of(Path("bank")), *(one.identity for one in others)]
    draft = draft_version(None, identities, witnesses={one.prefix: () for one in identities})
    directory = PeerDirectory.load("bank")
    directory.install(signed(draft, admin, *directory.admin_signers()).finished())
    with fednode.open("bank") as peer:
        audience = [one.prefix for one in others]
        print(
            len(
                peer.commit(step(lineage=f"{BANK}/p", share_with=audience[1:])).header.core.audience
            )
        )
        peer.commit(step(share_with=audience))


def test_partitions_in_an_audience(capped):
    printed = capped(share_with, 1025)
    assert printed.startswith("1024\nerror[limit-exceeded]") and "at most 1,024" in printed


def descend_from(count):
    """Each parent's ancestry is of one partition, and the child's own makes one more."""
    parents = [
        Header(b"", Core(), Envelope(partitions=[name]), Ref(BANK, bytes(32)))
        for name in numbered(count - 1)
    ]
    print(len(seal(Core(partition=BANK, body=bytes(32)), parents).envelope.partitions))


def test_partitions_in_an_ancestry(capped):
    assert capped(descend_from, 1024, code=0) == "1024\n"
    printed = capped(descend_from, 1025)
    assert "error[limit-exceeded]" in printed and "1,024 each of zones, partitions" in printed


def extend_anchors(count):
    with fednode.open("bank") as peer:
        for number in range(count):
            peer.commit(step(lineage=f"{BANK}/p"))
            anchor = peer.anchor()
            Path(f"n{number}").write_bytes(anchor.note)
        peer.disclose(f"{BANK}/p", out="out.fedproof", since=numbered(count))


def test_older_anchors_of_a_disclosure(capped):
    printed = capped(extend_anchors, 101)
    assert "error[limit-exceeded]" in printed and "100 older anchors" in printed
    assert not (capped.folder / "out.fedproof").exists()
    capped(extend_anchors, 100, code=0)


def commit_nested(depth):
    with fednode.open("bank") as peer:
        peer.commit(step(fields={"a": nested(depth)}))


def test_nesting(capped):
    for depth in 201, 50_000:
        printed = capped(commit_nested, depth)
        assert "error[unencodable-field]" in printed and "200 deep" in printed
    capped(commit_nested, 200, code=0)


@pytest.mark.parametrize("prefix", ["a" * 100_000, "a/" * 16 + "a"], ids=["long", "deep"])
def test_a_prefix(capped, prefix):
    assert "200 characters and 16 segments" in capped(init_directory, "other", prefix)
    assert not (capped.folder / "other").exists()


def disclose(targets):
    with fednode.open("bank") as peer:
        peer.disclose(*numbered(targets, f"{RUN}/"), out="out.fedproof")


def test_targets_of_a_disclosure(capped):
    printed = capped(disclose, 200_000)
    assert "error[limit-exceeded]" in printed and "100,000" in printed
    assert not (capped.folder / "out.fedproof").exists()


def commit_largest(bodies):
    with fednode.open("bank") as peer:
        scan = os.urandom(MIB) * 63 + bytes(MIB - 1024)
        peer.commit_many(repeat(step(fields={"scan": scan}), bodies))


def verify_largest():
    report = fednode.verify("out.fedproof", trust="bank/federation.txt")
    print([len(node.fields["scan"]) for node in report.nodes if node.lineage == RUN])


def test_the_largest_bodies_in_the_largest_request_fit(capped):
    capped(commit_largest, 2, code=0)
    disclosing = "disclose", RUN, "--reveal", "scan", "--out", "out.fedproof", "-C", "bank"
    capped(cli, *disclosing, code=0)
    assert capped(verify_largest, code=0) == f"{[64 * MIB - 1024] * 2}\n"


def containers(items):
    return st.lists(items) | st.dictionaries(st.text(), items)


@given(st.recursive(st.none() | st.integers() | st.text(), containers))
def test_a_value_that_fits_is_never_refused_on_an_estimate(value):
    (field,) = encode_fields({"a": value})
    with patch("fednode.graph.fields.values.MAX_BODY_BYTES", len(field.value)):
        assert encode_fields({"a": value}) == [field]
