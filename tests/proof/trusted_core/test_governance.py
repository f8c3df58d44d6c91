from types import SimpleNamespace

import pytest

from fednode.cli.output import report_lines
from fednode.graph.envelope import envelope_of
from fednode.graph.header import Header
from fednode.proof.editing import merge, narrow
from fednode.proof.trusted_core.governance import digest_of, event_hash
from fednode.proof.verifier import verify
from fednode.v1 import bundle_pb2 as bundle
from tests.support.logs import check, codes, outcome, to_bytes


@pytest.fixture
def story(bank, vendor):
    policy = bank.set_policy("")
    limit = bank.mutate("limit", 5)
    order = bank.delegate("vendor.example", [bank.step("plan", [limit])])
    onward = vendor.delegate("third.example", [order], under=order)
    reply = vendor.reply(order, [onward])
    cap = bank.mutate("cap", 1)
    wire = bank.step("wire", [bank.outcome(order, reply), cap])
    bank.anchor()
    vendor.anchor()
    return SimpleNamespace(
        wire=wire,
        limit=limit,
        order=order,
        ref=str(wire.ref),
        events=[str(one.ref) for one in (limit, cap, order, onward)],
        own=bank.section([policy, limit, order, cap, wire]) + bank.histories(),
        theirs=vendor.section([onward, reply]) + vendor.histories(),
    )


def test_events_across_partitions_and_algorithms(world, story, tmp_path):
    for name in "own", "theirs":
        (tmp_path / name).write_bytes(to_bytes(getattr(story, name)))
    merge([tmp_path / "own", tmp_path / "theirs"], tmp_path / "both")
    narrow(tmp_path / "both", tmp_path / "less", keep=story.ref)
    for name in "both", "less":
        report = verify(tmp_path / name, trust=world.federation, expect_governance=story.ref)
        assert (report.verdict, report.governance[story.ref]) == ("verified", story.events)
        assert report.to_json()["governance"] == {story.ref: story.events}
        assert report.not_checked[0].code == "governance"
        assert "cut-edge" not in codes(report.not_checked)
        assert "committed to at the time" in report_lines(report)[3]
    narrow(tmp_path / "both", tmp_path / "least", keep=str(story.order.ref))
    report = verify(tmp_path / "least", trust=world.federation)
    assert report.to_json()["governance"] == {str(story.order.ref): story.events[:1]}


def test_an_unopened_digest_or_a_hidden_event(world, bank, story):
    hidden = [one for one in story.own if one.HasField("history")]
    for sections in [story.own], [bank.section([bank.log[0], story.wire]), hidden, story.theirs]:
        report = check(world, *sections, expect_governance=story.ref, allow="citation")
        assert outcome(report) == ("insufficient", {"incomplete-history"})
        unasked = check(world, *sections, allow="citation")
        assert unasked and story.ref not in unasked.governance
        assert "partial-history" in codes(unasked.not_checked)
    report = check(world, bank.section([bank.log[0], story.limit]), expect_governance=story.ref)
    assert outcome(report) == ("insufficient", {"missing-node"})


def test_an_empty_history_needs_no_record(world, bank):
    wire = bank.step("wire", [bank.step("plan")])
    bank.anchor()
    report = check(world, bank.section([wire]), expect_governance=str(wire.ref))
    assert (report.verdict, report.governance) == ("verified", {str(wire.ref): []})


@pytest.mark.parametrize(
    ("wrong", "saying"),
    [
        ({"event": bytes(32)}, "behind no shown node"),
        ({"event": bytes(64)}, "not a hash"),
        ({"inherited": [bytes(32)]}, "no event"),
        ({"inherited": [bytes(32)] * 2}, "out of order"),
        ({"inherited": [b"", bytes(32)]}, "0 bytes"),
        ({"event": bytes(32), "algorithm": "md5"}, "not a hash algorithm"),
    ],
)
def test_a_stray_or_misspelt_record(world, story, wrong, saying):
    record = bundle.Record(history=bundle.History(**{"algorithm": "sha256"} | wrong))
    report = check(world, story.own, [record])
    assert outcome(report) == ("invalid", {"history"})
    assert saying in report.findings[0].message


def claiming(owner, parents, history):
    core, body = owner.draft("tool", "wire", parents)
    core.decision.SetInParent()
    raw = core.SerializeToString()
    envelope = envelope_of(core, raw, parents)
    envelope.history = history
    node = owner.append(Header.seal(core, raw, envelope), body)
    owner.anchor()
    return node


def test_an_event_cut_from_its_own_past(world, bank, story):
    record = bundle.History(algorithm="sha256", event=event_hash(story.order))
    node = claiming(bank, [story.wire], digest_of(record))
    report = check(world, bank.section([story.order, node]), [bundle.Record(history=record)])
    assert outcome(report) == ("invalid", {"history"})


def test_a_history_that_a_shown_parent_contradicts(world, bank, story):
    node = claiming(bank, [story.wire, story.limit], b"")
    assert outcome(check(world, bank.section([story.limit, node]))) == ("invalid", {"history"})
