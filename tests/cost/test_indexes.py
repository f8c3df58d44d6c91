"""What is read through marks, counts and pages is what reading everything would give."""

import shutil
import sqlite3
from contextlib import closing
from random import Random

import pytest

import fednode
from benchmarks.shapes import POLICY
from fednode import Proposal
from fednode.daemon.local import LocalFederation
from fednode.graph import kinds
from fednode.graph.names import is_under
from fednode.sdk.client.client import as_needed, ask, in_run
from fednode.store.tables import backlog
from fednode.store.tables.refusals import FIRST_REFUSAL
from fednode.store.tables.runs import LAST_WORK
from fednode.store.upgrade import index_history
from tests.support.peers import BANK, cli, configure

RUNS = [BANK + name for name in ("", "/a", "/a/b", "/a/b/c", "/a/d", "/a-b", "/e/f", "/e/g")]
LINEAGES = ["", *RUNS, f"{BANK}/e", f"{BANK}/none"]
DERIVED = [*backlog.ROLES, backlog.CLAIMABLE, backlog.EXPIRING, backlog.UNUSED, LAST_WORK]
DERIVED += [FIRST_REFUSAL]
DERIVED += [backlog.BY_TRAITS + role for role in backlog.ROLES]


def fill(peer):
    """Runs that interleave, with every sort of pending work and every way for it to end."""
    random, nodes = Random(1), []
    peer.set_policy(POLICY)
    for number in range(160):
        run = random.choice(RUNS)
        own = [one for one in nodes if one.lineage == run and one.kind in ("tool", "outcome")]
        parents = random.sample(own, min(len(own), 2))
        proposal = random.choice(
            [
                Proposal("tool", run, "work", parents),
                Proposal("tool", run, "job", queued=True),
                Proposal("tool", run, "wire", parents, {"amount": 5000}),
                Proposal("delegation", run, "help", parents, record={"to": BANK}),
            ]
        )
        (node,) = peer.commit_many([proposal])
        nodes.append(node)
        if number % 3:
            continue
        if node.kind == "refusal":
            peer.approve(node, actor="boss")
        elif node.name == "job" and number % 2:
            peer.claim(node)
        elif node.kind == "tool":
            nodes.append(peer.resolve(node, "ok"))
    peer.erase(peer.run(RUNS[1]).enqueue("tool", "job", {"n": 1}), ["n"])
    with peer.accept(peer.run(RUNS[1]).delegate("late", to=BANK).ref) as job:
        job.enqueue("tool", "job")
        job.reply(done=True)
    with peer.accept(peer.run(RUNS[1]).delegate("soon", to=BANK, expires="1d").ref) as job:
        job.enqueue("tool", "job")
        peer.claim(job.enqueue("tool", "job"))
    peer.run(RUNS[2]).close()
    peer.commit_many([Proposal("tool", RUNS[2], "wire", [], {"amount": 5000})])


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def peer(request, tmp_path_factory):
    directory = LocalFederation(tmp_path_factory.mktemp("filled"), [BANK])[BANK]
    if request.param == "postgresql":
        configure(directory, store=request.getfixturevalue("postgres_server").new_store())
    with fednode.open(directory) as peer:
        fill(peer)
        yield peer
    cli("fsck", "-C", directory)


@pytest.fixture(scope="module")
def nodes(peer):
    nodes = list(peer.query(headers_only=True))
    assert [node.index for node in nodes] == list(range(peer.status()["size"]))
    return nodes


def store_of(peer):
    return peer.endpoint._peer.coordinator.partition.store


def under(nodes, lineage):
    return [node for node in nodes if not lineage or is_under(node.lineage, lineage)]


def pending(nodes, sort):
    answered = {(one.kind, one.parents[0]) for one in nodes if one.parents}
    closed = {one.lineage for one in nodes if one.kind == "close"}
    if sort == "waiting":
        refusals = (one for one in nodes if one.kind == "refusal" and one.lineage not in closed)
        return [one for one in refusals if ("approval", one.ref) not in answered]
    jobs = (one for one in nodes if (one.kind, one.name, one.outcome) == ("tool", "job", None))
    return [one for one in jobs if (("dispatch", one.ref) in answered) == (sort == "running")]


@pytest.mark.parametrize("kind", ["", "tool", "refusal"])
def test_pages_add_up_to_the_list(peer, nodes, kind):
    for lineage in LINEAGES:
        for at in (len(nodes), 131):
            asked = {"lineage": lineage, "kind": kind, "at": at, "headers_only": True}
            expected = [one for one in under(nodes[:at], lineage) if kind in ("", one.kind)]
            assert ask(peer, **asked) == expected
            assert ask(peer, limit=7, **asked) == expected[:7]
            assert list(as_needed(peer, **asked)) == expected
            assert ask(peer, after=nodes[70].ref, **asked) == [n for n in expected if n.index > 70]


@pytest.mark.parametrize("sort", ["waiting", "queued", "running"])
def test_pending_work_is_listed_and_counted(peer, nodes, sort):
    expected = pending(nodes, sort)
    assert peer.status()[sort] == len(expected) > 1
    for lineage in LINEAGES:
        assert list(as_needed(peer, lineage=lineage, pending=sort)) == under(expected, lineage)
    for run in RUNS:
        assert in_run(peer, run, pending=sort) == [one for one in expected if one.lineage == run]
    below = set(peer.query(descendants_of=nodes[1]))
    found = list(peer.query(descendants_of=nodes[1], pending=sort))
    assert found == [one for one in expected if one in below]


def test_overdue_steps_are_counted_to_the_microsecond(peer, nodes):
    times = [one.header.core.time for one in pending(nodes, "queued")]
    with store_of(peer).reading() as tables:
        for cutoff in [-1, 0, 2**62, *(time + off for time in times for off in (0, 1, 2**20))]:
            assert tables.backlog.queued_before(cutoff) == sum(time < cutoff for time in times)


def test_a_runs_ends_are_found_at_every_size(peer, nodes):
    for at in range(0, len(nodes) + 1, 7):
        for run in RUNS:
            own = [one for one in nodes[:at] if one.lineage == run]
            work = [one for one in own if one.kind in kinds.WORK]
            assert set(in_run(peer, run, run_ends=True, at=at)) == {*own[-1:], *work[-1:]}
            assert in_run(peer, run, newest=3, at=at) == own[-3:]


def test_children_are_listed(peer, nodes):
    for parent in nodes[:40]:
        expected = [one for one in nodes if parent.ref in one.parents]
        assert list(as_needed(peer, children_of=parent.ref)) == expected


def test_a_request_that_fails_changes_no_count(peer):
    before, queued = peer.status()["queued"], Proposal("tool", RUNS[1], "job", queued=True)
    with pytest.raises(fednode.FednodeError, match="no earlier proposal"):
        peer.commit_many([queued, Proposal("tool", RUNS[1], "orphan", ["absent"])])
    store_of(peer).write(lambda transaction: None)
    assert peer.status()["queued"] == before


def test_the_migration_gives_what_the_writer_keeps(peer, nodes):
    def derived(session):
        return [sorted(session.all(f"SELECT * FROM {table}")) for table in ("marks", "counts")]

    def migrate(transaction):
        session = transaction.session
        kept = derived(session)
        session.run("DROP INDEX nodes_by_kind")
        session.run("DELETE FROM counts")
        for role in DERIVED:
            session.run("DELETE FROM marks WHERE role = ?", (role,))
        # As format 1 had them, where a close ended no wait.
        still_open = [one for one in nodes if one.kind != "close"]
        for role, sort in zip(backlog.ROLES, ("waiting", "queued", "running"), strict=True):
            for node in pending(still_open, sort):
                if node.kind != "refusal" or node.record["approvable"]:
                    mark = (role, node.header.ref.id.hex(), node.index)
                    session.run("INSERT INTO marks VALUES (?, ?, ?)", mark)
        index_history(session, BANK)
        assert derived(session) == kept

    store_of(peer).write(migrate)


@pytest.fixture(scope="module")
def closed_store(tmp_path_factory):
    directory = LocalFederation(tmp_path_factory.mktemp("closed"), [BANK])[BANK]
    with fednode.open(directory) as peer:
        fill(peer)
    return directory


def test_fsck_checks_each_mark_and_count(closed_store, tmp_path):
    folder = shutil.copytree(closed_store, tmp_path / "copy")
    with closing(sqlite3.connect(folder / "store.sqlite")) as database, database:
        for role in DERIVED:
            first = "SELECT min(name) FROM marks WHERE role = ?1"
            database.execute(f"DELETE FROM marks WHERE role = ?1 AND name = ({first})", (role,))
        database.execute("UPDATE counts SET total = total + 1 WHERE name = 'waiting'")
        last = "SELECT max(name) FROM counts WHERE name LIKE 'delegations %'"
        database.execute(f"DELETE FROM counts WHERE name = ({last})")
        database.execute("UPDATE counts SET total = 999 WHERE name LIKE 'refused % day % '")
    said = cli("fsck", "-C", folder, expect=1).out
    assert "count 'refused " in said
    for wrong in [*(f"mark {role!r}" for role in DERIVED), "count 'waiting'", "count 'delegations"]:
        assert wrong in said


def test_a_worker_passes_lapsed_steps_but_not_those_held_up_by_a_revocation(tmp_path):
    with fednode.open(LocalFederation(tmp_path, [BANK])[BANK]) as peer:
        policy, run = peer.set_policy(POLICY), peer.run(RUNS[1])
        lapsed, *jobs = (run.enqueue("tool", "job", {"n": number}) for number in range(3))
        peer.erase(lapsed, ["n"])
        peer.revoke_policy(policy)
        assert peer.claim_next() is None
        peer.set_policy(POLICY)
        assert [peer.claim_next().node for _ in jobs] == jobs
        assert peer.claim_next() is None


@pytest.mark.parametrize("approved", [0, 5, 11])
def test_any_of_many_refusals_of_a_step_can_be_approved(tmp_path, approved):
    def refusal(run):
        with pytest.raises(fednode.Refused) as raised:
            run.commit("tool", "wire", {"amount": 5000})
        return raised.value.refusal

    with fednode.open(LocalFederation(tmp_path, [BANK])[BANK]) as peer:
        peer.set_policy(POLICY)
        run = peer.run(RUNS[1], actor="agent")
        refusals = [refusal(run) for _ in range(12)]
        approval = peer.approve(refusals[approved], actor="boss")
        assert approval.ref in run.commit("tool", "wire", {"amount": 5000}).parents
        refusal(run)


def test_an_erasure_reaches_the_attempts_of_a_step_that_only_a_repeat_leads_to(tmp_path):
    def wire(key, amount):
        return Proposal("tool", RUNS[1], "wire", [], {"amount": amount, "to": "x"}, key)

    with fednode.open(LocalFederation(tmp_path, [BANK])[BANK]) as peer:
        peer.set_policy(POLICY)
        keys = {"k": 5000, "k/2": 5000, "k/3": 1, "k/3/retry": 1, "k/other": 1, "k2": 1}
        nodes = peer.commit_many(wire(*one) for one in keys.items())
        peer.erase(nodes[1], ["to"])
        assert [one.key for one in map(peer.get, nodes) if not one.erased] == ["k/other", "k2"]
