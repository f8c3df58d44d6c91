"""A span that was acknowledged enters the log, whatever happens to its run while it waits."""

from contextlib import closing

import pytest

import fednode
from fednode import Proposal
from fednode.daemon.services.otlp.holding import Holding
from fednode.errors import Frozen, InvalidInput, StorageFailure
from fednode.partition.commit.commit import Committer
from fednode.partition.restore.lost_history import begin_generation
from fednode.peer.config import OtlpConfig
from fednode.peer.directory_lock import EMBEDDED
from fednode.peer.open import OpenPeer
from tests.daemon.services.otlp.test_holding import RUN, RUNS, Site, request, site  # noqa: F401
from tests.support.peers import BANK, cli

# ruff: noqa: F811

TOPOLOGY = {"nodes": ["a"], "parentEdges": {"a": []}, "terminalNode": "a"}
on_both_stores = pytest.mark.parametrize("site", ["sqlite", "postgresql"], indirect=True)


def sweep(site):
    Holding(site.coordinator, OtlpConfig(hold_seconds=1e-6)).release_overdue()


def waiting(site):
    with site.coordinator.partition.store.reading() as tables:
        return [int(one.span, 16) for one in tables.held_spans.under(BANK)]


def recorded(site, lineage=BANK):
    """The run of each span that has both its nodes."""
    ends = site.peer.query(lineage, kind="outcome")
    return {int(node.name): node.lineage for node in ends if node.name.isdigit()}


def behind_its_back(site, change):
    """As the first release did, which did not look for held spans."""
    store = site.coordinator.partition.store
    with store.reading() as tables:
        rows = tables.session.all("SELECT * FROM held_spans")
    store.write(lambda tables: tables.session.run("DELETE FROM held_spans"))
    change()
    insert = "INSERT INTO held_spans VALUES (?, ?, ?, ?, ?, ?, ?)"
    store.write(lambda tables: tables.session.run_many(insert, rows))


def assert_sound(tmp_path):
    cli("fsck", "-C", tmp_path / "bank")


@on_both_stores
def test_a_close_takes_in_the_spans_of_its_run_only(site, tmp_path):
    site.send(request({1: 0, 3: 2, 4: 3, 6: 5}))
    site.send(request({8: 7}), f"{BANK}/other")
    site.peer.run(RUN).close()
    assert (recorded(site), waiting(site)) == (dict.fromkeys([1, 3, 4, 6], RUN), [8])
    assert [node.kind for node in site.peer.query(RUN)][-1] == "close"
    steps = site.steps()
    assert steps[4].parents == [steps[3].ref]
    assert "parent-span-missing" in steps[3].header.core.labels
    for _ in range(2):
        assert not site.send(request({1: 0, 10: 9})).rejected_spans
        assert not site.send(request({9: 0})).rejected_spans
    late = {number: run for number, run in recorded(site).items() if run != RUN}
    assert late == dict.fromkeys([9, 10], f"{RUN}/late")
    bundle = tmp_path / "run.fedproof"
    site.peer.disclose(RUN, out=bundle)
    cli("verify", bundle, "--trust", tmp_path / "bank/federation.txt", "--expect", RUN)


def test_a_close_that_fails_leaves_them_waiting(site):
    site.send(request({2: 1}))
    with pytest.raises(fednode.errors.UnresolvedParent):
        site.peer.commit(Proposal("close", RUN, "close", ["absent"]))
    assert (recorded(site), waiting(site)) == ({}, [2])


def test_a_run_that_can_be_replied_to_holds_no_span(site):
    asked = site.peer.run(f"{BANK}/asker").delegate("ask", to=BANK)
    with site.peer.accept(asked.ref) as job:
        assert site.send(request({2: 1}), job.lineage).rejected_spans == 1
        job.reply(done=True)
    assert waiting(site) == []


def test_a_reply_takes_them_in_before_it_is_judged(site):
    site.send(request({2: 1}))
    asked = site.peer.commit(Proposal("delegation", f"{BANK}/asker", "ask"))
    with pytest.raises(fednode.Refused):
        site.peer.commit(Proposal("reply", RUN, "answer", [asked.ref]))
    assert (recorded(site), waiting(site)) == ({2: RUN}, [])


def test_a_binding_and_a_hand_over_are_refused(site):
    site.send(request({2: 1}))
    with pytest.raises(InvalidInput, match="spans wait"):
        site.peer.run(RUN, topology=TOPOLOGY)
    with pytest.raises(InvalidInput, match="spans wait"):
        site.peer.hand_over(RUNS)
    site.send(request({1: 0}))
    assert recorded(site) == {1: RUN, 2: RUN}


@on_both_stores
@pytest.mark.parametrize("shut", ["closed", "bound", "handed over"])
def test_spans_of_a_run_that_was_shut_earlier_go_beside_it(site, shut, tmp_path):
    site.send(request({2: 1, 3: 2}))
    change, expected = {
        "closed": (lambda: site.peer.run(RUN).close(), f"{RUN}/late"),
        "bound": (lambda: site.peer.run(RUN, topology=TOPOLOGY), f"{RUN}/late"),
        "handed over": (lambda: site.peer.hand_over(RUNS), f"{BANK}/late-"),
    }[shut]
    behind_its_back(site, change)
    sweep(site)
    runs, steps = recorded(site), site.steps(BANK)
    assert runs[2] == runs[3] and runs[2].startswith(expected)
    assert (steps[3].parents, waiting(site)) == ([steps[2].ref], [])
    assert_sound(tmp_path)


def test_a_run_that_a_recovery_cut_gives_way_to_a_late_one(site):
    site.send(request({1: 0, 3: 2}))
    partition = site.coordinator.partition
    partition.store.write(lambda tables: begin_generation(tables, partition.events, 2, gap=True))
    site.peer.run(f"{RUN}/late").close()
    sweep(site)
    assert recorded(site)[3].startswith(f"{RUN}/late-")


@on_both_stores
@pytest.mark.parametrize("taken", ["", ":end"])
def test_a_span_whose_key_was_taken_is_stored_whole_and_once(site, taken, tmp_path):
    site.send(request({2: 1}))
    site.peer.commit(Proposal("prompt", RUN, "other", key=f"otel:{2:016x}{taken}"))
    assert not site.send(request({1: 0})).rejected_spans
    assert recorded(site) == {1: RUN, 2: f"{RUN}/late"}
    assert [node.name for node in site.peer.query(RUN, kind="tool")] == ["1", "2"]
    assert_sound(tmp_path)


def test_a_span_that_cannot_have_its_parent_enters_without(site):
    site.send(request({2: 1}))
    site.peer.commit(Proposal("delegation", RUN, "ask", key=f"otel:{1:016x}"))
    sweep(site)
    assert recorded(site) == {2: RUN}


def test_an_erasure_follows_a_copy_into_the_late_run(site):
    held, value = request({2: 1}), "DE89 3704 0044"
    attributes = held.resource_spans[0].scope_spans[0].spans[0].attributes
    attributes.add(key="output.value").value.string_value = f"Paid {value}"
    site.send(held)
    wire = site.peer.commit(Proposal("tool", f"{BANK}/pay", "wire", fields={"account": value}))
    assert site.peer.erase(wire, ["account"]).remaining
    behind_its_back(site, site.peer.run(RUN).close)
    sweep(site)
    assert value in str([node.fields for node in site.peer.query(RUN)])
    assert site.peer.erase(wire, ["account"], with_copies=True).complete
    assert value not in str([node.fields for node in site.peer.query(RUN)])
    site.peer.erase(RUN, ["span"])
    assert site.steps()[2].erased == ["span"]


def test_a_span_that_no_run_takes_stays_and_holds_up_no_other(site):
    site.send(request({2: 1, 3: 2, 5: 4}))

    def spoil(tables):
        span = tables.held_spans.get(RUN, f"{2:016x}")
        pair = tables.held_spans.proposals(span)
        pair.proposals[1].name = ""
        tables.held_spans.put(span, pair)

    site.coordinator.partition.store.write(spoil)
    sweep(site)
    assert not site.send(request({7: 6}), hold_spans=0).rejected_spans
    site.peer.run(RUN).close()
    assert (sorted(site.steps()), waiting(site)) == ([3, 5, 7], [2])


def test_a_failure_of_the_store_leaves_them_waiting(site, monkeypatch):
    def fail(*_):
        raise StorageFailure("the disk is full")

    site.send(request({2: 1}))
    with monkeypatch.context() as patch, pytest.raises(StorageFailure):
        patch.setattr(Committer, "commit", fail)
        sweep(site)
    assert waiting(site) == [2]
    sweep(site)
    assert recorded(site) == {2: RUN}


def test_a_frozen_peer_and_its_backup_keep_them(site, tmp_path):
    site.send(request({2: 1}))
    site.coordinator.signer.freeze("a witness holds a later head")
    with pytest.raises(Frozen):
        sweep(site)
    cli("backup", "--out", tmp_path / "copy", "-C", tmp_path / "bank")
    copy = Site(OpenPeer(tmp_path / "copy", EMBEDDED))
    with closing(copy.peer):
        assert waiting(site) == waiting(copy) == [2]
