"""A label holds for every later step of its run, whoever makes that step."""

import asyncio
import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

import fednode
from fednode import Proposal
from fednode.errors import Forbidden, KeyConflict, NotFound
from fednode.partition.auth.caller import Caller
from fednode.peer.directory import init_directory
from fednode.report.why.explanation import explain_from_peer
from fednode.store.transaction import Transaction
from fednode.v1.api_pb2 import LabelResultRequest
from tests.support.governed import governing, policy, refusal  # noqa: F401
from tests.support.peers import BANK, cli

PII = f"{BANK}:pii"


def read(run, name="read", **options):
    with run.step("tool", name, **options) as step:
        step.label("pii")
    return step


def redact(run, **options):
    return run.call("tool", "redact", lambda: None, clears=["pii"], **options)


def publish(run, **options):
    return run.commit("tool", "publish", **options)


def elsewhere(work, *args, **options):
    """In a thread whose steps its creator never hears of."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work, *args, **options).result()


def is_held(run):
    return PII in elsewhere(run.commit, "tool", "probe", key=f"{random.random()}").envelope.labels


def test_the_parent_that_carries_the_label_is_added(bank, run):
    plan = run.commit("prompt", "plan")
    source = elsewhere(read, run)
    refused = refusal(publish, run, by="no-pii-out")
    assert refused.parents == [plan.ref, source.outcome.ref]
    (label,) = explain_from_peer(bank, refused.ref)["labels"]
    assert [origin["ref"] for origin in label["from"]] == [source.outcome.ref]


def test_it_holds_from_admission_and_not_from_a_refusal_or_an_observed_node(bank, run):
    refusal(run.commit, "tool", "wire", {"amount": 5000}, labels=["pii"])
    bank.commit(Proposal("tool", run.lineage, "seen", labels=["pii"], observed=True))
    publish(run)
    elsewhere(run.commit, "tool", "read", labels=["pii"])
    refusal(publish, run, by="no-pii-out")
    refusal(bank.commit, Proposal("tool", run.lineage, "publish"), by="no-pii-out")
    refusal(run.enqueue, "tool", "publish", by="no-pii-out")
    assert bank.commit(Proposal("tool", run.lineage, "later", observed=True)).parents == []


def test_a_users_own_parents_and_an_earlier_client_are_judged_by_their_parents(bank, run):
    plan = run.commit("prompt", "plan")
    read(run)
    assert publish(run, parents=[plan]).envelope.labels == []
    wire = Proposal("tool", run.lineage, "publish").encode()
    wire.ClearField("run_labels")
    assert not bank.send([wire])[0].is_refusal


def test_where_a_parent_would_change_a_built_in_rule_the_label_is_the_steps_own(bank, run):
    entered = run.transition("payments")
    read(bank.run(run.lineage, actor="agent"), parents=[])
    step = elsewhere(run.commit, "tool", "note")
    assert (step.parents, step.zone, step.envelope.labels) == ([entered.ref], "payments", [PII])
    order = run.delegate("screen")
    assert (order.parents, order.envelope.labels) == ([entered.ref], [PII])

    edges = {"start": [], "read": ["start"], "other": ["start"], "end": ["read", "other"]}
    topology = {"nodes": list(edges), "parentEdges": edges, "terminalNode": "end"}
    bound = bank.run(f"{run.lineage}-bound", topology=topology)
    start = bound.commit("tool", "start")
    elsewhere(read, bound)
    other = bound.commit("tool", "other")
    assert (other.parents, other.envelope.labels) == ([start.ref], [PII])


def test_a_clear_frees_the_run_once_it_has_ended_ok(run):
    run.commit("prompt", "plan")
    for name in "ab":
        elsewhere(read, run, name)
    with suppress(ZeroDivisionError), run.step("tool", "redact", clears=["pii"]):
        raise ZeroDivisionError
    refusal(publish, run, by="no-pii-out")
    with run.step("tool", "redact", clears=["pii"]):
        refusal(publish, run, by="no-pii-out")
    assert publish(run).envelope.labels == [] and not is_held(run)


def test_a_clear_frees_it_only_of_its_ancestors(run):
    first, second = (elsewhere(read, run, name) for name in "ab")
    redact(run, parents=[first])
    refusal(publish, run, by="no-pii-out")
    redact(run)
    publish(run)
    refusal(publish, run, parents=[second], by="no-pii-out")


def test_work_that_outlasts_a_clear_brings_the_label_back(run):
    slow = run.step("tool", "read", labels=["pii"])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(slow.__enter__).result()
        redact(run)
        pool.submit(slow.end).result()
    refusal(publish, run, by="no-pii-out")


def test_what_a_block_hands_off_reaches_its_outcome(bank, run):
    with run.step("tool", "research") as research:
        elsewhere(read, run)
    refusal(publish, bank.run(f"{run.lineage}-next"), parents=[research], by="no-pii-out")


def test_a_retry_keeps_what_its_refusal_was_given(bank, run):
    run.commit("prompt", "plan")
    elsewhere(read, run, "a")
    refused = refusal(run.commit, "tool", "wire", {"amount": 5000})
    elsewhere(read, run, "b")
    approval = bank.approve(refused, actor="treasurer")
    assert run.commit("tool", "wire", {"amount": 5000}).parents == [*refused.parents, approval.ref]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_label_gained_since_the_refusal_makes_a_new_attempt(bank, lineage, restarts):
    run = bank.run(lineage, actor="agent")

    def pay():
        return (bank.run(lineage, actor="agent") if restarts else run).commit(
            "tool", "wire", {"amount": 5000}
        )

    first = refusal(pay)
    bank.approve(first, actor="treasurer")
    read(bank.run(lineage, actor="agent"), key="read")
    second = refusal(pay)
    assert second != first and second.envelope.labels == [PII]
    approval = bank.approve(second, actor="treasurer")
    wire = pay()
    assert (wire.parents[-1], wire.envelope.labels) == (approval.ref, [PII])
    assert not restarts or pay() == wire


def test_a_resend_is_no_conflict_and_other_content_still_is(bank, run):
    plan, other = run.commit("prompt", "plan"), run.commit("prompt", "other")
    read(run)
    for zone in None, "payments":
        note = Proposal("tool", run.lineage, "note", key=f"note {zone}", zone=zone)
        sent = bank.commit(note)
        redact(run)
        assert sent.envelope.labels == [PII] and bank.commit(note) == sent
        read(run)
    both = {"key": "both", "run_labels": True}
    bank.commit(Proposal("tool", run.lineage, "note", [plan, other], **both))
    with pytest.raises(KeyConflict, match="parents"):
        bank.commit(Proposal("tool", run.lineage, "note", [plan], **both))


def test_a_resumed_program_still_diverges_where_it_differs(bank, lineage):
    def program(last):
        run = bank.run(lineage, actor="agent")
        run.call("prompt", "plan", lambda: 1)
        elsewhere(run.call, "tool", "read", lambda: 2, labels=["pii"], key="read")
        return run.commit("tool", last)

    assert program("note") == program("note")
    with pytest.raises(fednode.Diverged):
        program("another")


def in_task(work):
    async def task():
        return work()

    async def main():
        return await asyncio.wait_for(asyncio.create_task(task()), 60)

    return asyncio.run(main())


def gathered(work):
    async def main():
        return (await asyncio.gather(asyncio.to_thread(work)))[0]

    return asyncio.run(main())


WAYS = [
    lambda work: work(),
    in_task,
    gathered,
    elsewhere,
    lambda work: elsewhere(fednode.carry(work)),
]


class Restart(Exception):
    pass


@pytest.mark.parametrize("seed", range(12))
def test_no_mix_of_tasks_threads_pauses_and_restarts_loses_a_label(site, bank, lineage, seed):
    chance = random.Random(seed)
    moves = ["read", "declare", "redact", "fail", "note", "note", "pause", "restart"]
    script = [(chance.choice(moves), chance.choice(WAYS)) for _ in range(25)]
    ran, restarted = [], set()

    def program(run):
        held = False
        for number, (move, way) in enumerate(script):
            key = f"step {number}"
            if move == "restart" and number not in restarted:
                restarted.add(number)
                raise Restart
            way(lambda: act(run, move, key))  # noqa: B023
            node = max(
                bank.query(lineage, kind="tool"),
                key=lambda one: one.key.startswith(key + "/") or one.key == key,
            )
            if held and move not in ("redact", "fail"):
                assert PII in node.envelope.labels, (number, script)
            held = move in ("read", "declare") or (held and move != "redact")
        return held

    def act(run, move, key):
        def work(**_):
            ran.append(key)
            if move == "read":
                run.call("tool", "inner", lambda: None, labels=["pii"], key=f"inner of {key}")
            if move == "fail":
                raise ZeroDivisionError

        name = {"pause": "wire", "fail": "redact"}.get(move, move)
        options = {"labels": ["pii"] * (move == "declare"), "clears": ["pii"] * (name == "redact")}
        with suppress(ZeroDivisionError):
            try:
                run.call("tool", name, work, {"amount": 5000}, key=key, **options)
            except fednode.Refused as refused:
                if refused.refusal in bank.waiting(lineage):
                    bank.approve(refused.refusal, actor="treasurer")
                run.call("tool", name, work, {"amount": 5000}, key=key, **options)

    while True:
        with suppress(Restart), bank.run(lineage, actor="agent") as run:
            held = program(run)
            break
    assert len(ran) == len(set(ran)) == len(script)
    assert is_held(run) or not held


def test_the_marks_are_those_that_the_log_gives_and_an_earlier_store_gets_them(tmp_path):
    cli("init", tmp_path, "--prefix", BANK)
    with fednode.open(tmp_path) as peer:
        peer.set_policy('[[clear]]\nlabel = "pii"\nrequire = "true"')
        held, freed = peer.run(f"{BANK}/held"), peer.run(f"{BANK}/freed")
        for run in held, freed:
            for name in "ab":
                elsewhere(read, run, name)
        redact(freed)
    cli("fsck", "-C", tmp_path)
    with closing(sqlite3.connect(tmp_path / "store.sqlite")) as database, database:
        assert database.execute("DELETE FROM marks WHERE role LIKE 'label-%'").rowcount
    cli("fsck", "-C", tmp_path, expect=1)
    with closing(sqlite3.connect(tmp_path / "store.sqlite")) as database, database:
        database.execute("DELETE FROM meta WHERE name = 'labels-tracked'")
    with fednode.open(tmp_path) as peer:
        later = [peer.commit(Proposal("tool", run.lineage, "note")) for run in (held, freed)]
    assert [node.envelope.labels for node in later] == [[PII], []]
    cli("fsck", "-C", tmp_path)


def test_a_cancelled_step_leaves_its_label_and_stays_in_doubt(bank, run):
    async def cancelled():
        async with run.step("tool", "read") as step:
            step.label("pii")
            asyncio.current_task().cancel()
            await asyncio.Event().wait()

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancelled())
    refusal(publish, run, by="no-pii-out")
    with pytest.raises(fednode.InDoubt):
        read(bank.run(run.lineage, actor=run.actor))
    redact(run)
    assert not is_held(run)


@pytest.mark.parametrize("status", ["ok", "failed", "retry"])
def test_an_operators_outcome_has_the_labels_of_a_step_that_never_ended(bank, run, status):
    step = run.step("tool", "read")
    step.begin()
    step.label("pii")
    asyncio.run(step.alabel("web"))
    outcome = bank.resolve(step.ref, status)
    assert list(outcome.header.core.labels) == ["pii", "web"]
    refusal(publish, bank.run(run.lineage, actor=run.actor), by="no-pii-out")
    with pytest.raises(fednode.errors.AlreadyRecorded):
        step.label("late")


@pytest.mark.parametrize(
    "caller",
    [Caller("agent", "other"), Caller("approver", "clerk"), Caller("agent", "clerk", f"{BANK}/x")],
)
def test_only_a_steps_runner_labels_its_result(tmp_path, caller):
    init_directory(tmp_path, BANK)
    with fednode.open(tmp_path) as peer:
        step = peer.commit(Proposal("tool", f"{BANK}/run", "read", actor="clerk"))
        request = LabelResultRequest(step=step.ref, labels=["pii"])
        with pytest.raises((Forbidden, NotFound)):
            peer.endpoint._api.label_result(caller, request)
        assert peer.resolve(step, "ok").envelope.labels == []


def test_a_divergence_from_a_step_whose_label_was_cleared_does_not_bring_it_back(bank, run):
    run.call("tool", "read", lambda: 1, labels=["pii"])
    redact(run)
    with pytest.raises(fednode.Diverged):
        bank.run(run.lineage, actor=run.actor).commit("tool", "read", {"other": 1})
    assert not is_held(run)


def test_a_transition_or_a_mutation_clears_as_it_is_admitted(run):
    read(run)
    run.mutate(f"field of {run.lineage}", 1, name="redact", clears=["pii"])
    assert not is_held(run)
    read(run)
    assert is_held(run)
    run.transition("payments", name="redact", clears=["pii"])
    assert PII not in elsewhere(publish, run).envelope.labels


def test_a_clear_reads_no_more_for_the_carriers_of_other_labels(embedded, lineage, monkeypatch):
    run = embedded.bank.run(lineage)
    read_back = []
    between = Transaction.marked_between

    def counting(*args):
        read_back.extend(found := between(*args))
        return found

    monkeypatch.setattr(Transaction, "marked_between", counting)
    run.call("tool", "web", lambda: 1, labels=["web"])
    counts = []
    with governing(embedded.bank):
        for batch in range(3):
            for branch in range(10):
                elsewhere(run.commit, "tool", "work", key=f"{batch}-{branch}")
            read(run)
            read_back.clear()
            redact(run)
            counts.append(len(read_back))
    assert counts[0] == counts[2] > 0
