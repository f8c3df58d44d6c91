import math
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from fednode import Declined, Parent, Proposal, Refused, Unencodable
from fednode.graph.fields.values import MAX_FIELDS
from fednode.graph.proposal import MAX_KEY_CHARS
from tests.support.sites import rejected

either_loop = pytest.mark.parametrize("backend", ["asyncio", "trio"])


def test_a_step_is_stored_before_its_block_and_its_outcome_after(bank, run):
    with run.step("prompt", "plan", {"question": "Pay?"}) as plan:
        assert bank.get(plan.ref).outcome is None
        plan.output({"a b": 1}, answer="Yes")
    stored = bank.get(plan.ref)
    assert (stored.kind, stored.actor, stored.fields) == ("prompt", "agent", {"question": "Pay?"})
    assert stored.outcome == {"ref": plan.outcome.ref, "status": "ok"}
    assert bank.get(plan.outcome).fields == {"a b": 1, "answer": "Yes"}
    after = run.commit("tool", "note", actor=None)
    assert (after.parents, after.actor, after.seq) == ([plan.outcome.ref], "agent", 2)


@pytest.mark.parametrize("fields", [{"amount": 5000}, {}, {"amount": "lots"}])
def test_a_refusal_is_stored_and_the_block_never_runs(bank, run, fields):
    first = run.commit("prompt", "plan")
    with pytest.raises(Refused) as raised, run.step("tool", "wire", fields):
        pytest.fail("the block ran")
    assert raised.value.rules == ["small-wires"]
    stored = bank.get(raised.value.refusal)
    assert (stored.kind, stored.fields, stored.parents) == ("refusal", fields, [first.ref])
    assert run.commit("tool", "wire", {"amount": 9}).parents == [first.ref]


def test_an_exception_is_a_failed_outcome_and_is_raised_again(bank, run):
    error = OSError("the line \ud800 is down")
    with pytest.raises(OSError) as raised, run.step("tool", "call") as step:
        step.output(tries=2)
        raise error
    assert raised.value is error
    assert bank.get(step.ref).outcome["status"] == "failed"
    expected = {"tries": 2, "error": str(error), "error_type": "OSError"}
    assert bank.get(step.outcome).fields == expected


def test_a_failure_is_recorded_when_the_outputs_leave_no_room(bank, run):
    with pytest.raises(KeyError), run.step("tool", "call") as step:
        step.output({f"f{n}": n for n in range(MAX_FIELDS)})
        raise KeyError
    assert bank.get(step.ref).outcome["status"] == "failed"


def test_an_interrupt_leaves_the_outcome_unknown(bank, run):
    with pytest.raises(KeyboardInterrupt), run.step("tool", "call") as step:
        raise KeyboardInterrupt
    assert bank.get(step.ref).outcome is None


def test_an_inner_steps_labels_reach_the_outer_outcome(run):
    with run.step("prompt", "outer") as outer, run.step("tool", "inner") as inner:
        inner.label("secret")
    assert inner.node.parents == [outer.ref]
    assert outer.outcome.parents == [outer.ref, inner.outcome.ref]
    assert "bank.example:secret" in outer.outcome.envelope.labels


def test_a_step_given_as_a_parent_stands_for_its_result(bank, run):
    with run.step("tool", "read") as read:
        read.output(text="x")
        read.label("secret")
    in_run = run.commit("tool", "use", parents=[Parent(read, takes=["text"])])
    in_another = bank.run(f"{run.lineage}/next", parents=[read]).commit("tool", "use")
    for child in (in_run, in_another):
        assert child.parents == [read.outcome.ref]
        assert "bank.example:secret" in child.envelope.labels


@pytest.mark.parametrize(
    ("name", "key"),
    [("call", "k" * MAX_KEY_CHARS), ("pull image@sha256:00ff", None)],
    ids=["longest key", "name like a ref"],
)
def test_any_valid_name_or_key_gets_its_outcome(bank, run, name, key):
    with run.step("tool", name, key=key) as outer, run.step("tool", "inner") as inner:
        pass
    assert [bank.get(step.ref).outcome["status"] for step in (outer, inner)] == ["ok", "ok"]


def test_a_closed_run_refuses_steps(run):
    run.commit("prompt", "plan")
    assert run.close() == run.close()
    with pytest.raises(Refused, match="closed"):
        run.commit("tool", "late")


def test_a_key_gives_the_same_node_or_a_conflict(bank, lineage):
    def proposal(**changes):
        given = {"kind": "tool", "name": "a", "fields": {"n": 1}, "key": "k"} | changes
        return Proposal(lineage=lineage, **given)

    first = bank.commit(proposal())
    assert bank.commit(proposal()) == first
    for change in (
        {"fields": {"n": 1.0}},
        {"name": "b"},
        {"kind": "prompt"},
        {"actor": "other"},
        {"labels": ["x"]},
        {"parents": [first]},
    ):
        with rejected(bank, "key-conflict", next(iter(change))):
            bank.commit(proposal(**change))
    assert list(bank.query(lineage)) == [first]
    assert bank.commit(proposal(key=None)) != bank.commit(proposal(key=None))


def test_a_key_gives_the_same_refusal(bank, lineage):
    wire = Proposal("tool", lineage, "wire", fields={"amount": 5000}, key="k")
    (refusal,) = bank.commit_many([wire])
    with pytest.raises(Refused) as raised:
        bank.commit(wire)
    assert list(bank.query(lineage)) == [refusal] == [raised.value.refusal]


def test_a_program_run_twice_does_not_repeat_an_effect(bank, run):
    with run.step("tool", "send"):
        pass
    again = bank.run(run.lineage, actor="agent")
    with rejected(bank, "already-recorded"), again.step("tool", "send"):
        pytest.fail("the block ran")


def test_commit_many_links_by_key_and_puts_a_refusal_in_place(bank, lineage):
    nodes = bank.commit_many(
        iter(
            [
                Proposal("prompt", lineage, "plan", key="a"),
                Proposal("tool", lineage, "wire", ["a"], {"amount": 5000}),
                Proposal("tool", lineage, "wire", ["a"], {"amount": 5}),
            ]
        )
    )
    assert [node.kind for node in nodes] == ["prompt", "refusal", "tool"]
    assert nodes[2].parents == [nodes[0].ref]
    assert list(bank.query(lineage)) == nodes
    assert bank.commit_many([]) == []


def test_each_thread_follows_its_own_last_step(run):
    root = run.commit("prompt", "plan")

    def branch(name):
        return [run.commit("tool", name) for _ in range(3)]

    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        futures = [one.submit(branch, "left"), other.submit(branch, "right")]
    for a, b, c in (future.result() for future in futures):
        assert [a.parents, b.parents, c.parents] == [[root.ref], [a.ref], [b.ref]]
    assert run.last == [root.ref]


@either_loop
def test_each_task_follows_its_own_last_step(run, backend):
    async def branch(name, root):
        async with run.step("tool", name) as step:
            await anyio.lowlevel.checkpoint()
        after = await run.acommit("tool", name)
        assert (step.node.parents, after.parents) == ([root.ref], [step.outcome.ref])

    async def main():
        root = await run.acommit("prompt", "plan")
        async with anyio.create_task_group() as tasks:
            for name in "abc":
                tasks.start_soon(branch, name, root)
        assert run.last == [root.ref]

    anyio.run(main, backend=backend)


@either_loop
def test_the_async_forms(bank, run, backend):
    async def main():
        with pytest.raises(Refused):
            async with run.step("tool", "wire", {"amount": 5000}):
                pytest.fail("the block ran")
        with pytest.raises(ValueError):
            async with run.step("tool", "call") as failed:
                raise ValueError
        assert (await bank.aget(failed.ref)).outcome["status"] == "failed"
        with anyio.CancelScope() as scope:
            async with run.step("tool", "slow") as cancelled:
                scope.cancel()
                await anyio.sleep_forever()
        assert (await bank.aget(cancelled.ref)).outcome is None

        order = await run.adelegate("screen")
        async with bank.accept(order, actor="screener") as job:
            await job.areply(verdict="clear")
        assert (await run.areceive(order)).fields == {"verdict": "clear"}
        order = await run.adelegate("screen")
        with pytest.raises(ValueError):
            async with bank.accept(order, actor="screener"):
                raise ValueError
        with pytest.raises(Declined):
            await run.areceive(order)

        await bank.acommit(Proposal("tool", run.lineage, "one"))
        await bank.acommit_many([Proposal("tool", run.lineage, "many")] * 40)
        closed = await run.aclose()
        nodes = [node async for node in bank.aquery(run.lineage)]
        assert nodes == list(bank.query(run.lineage))
        assert (len(nodes), nodes[-1]) == (50, closed)

    anyio.run(main, backend=backend)


def test_odd_values_come_back_as_they_went_in(bank, run):
    values = {
        "none": None,
        "flag": True,
        "one": 1.0,
        "minus zero": -0.0,
        "huge": 2**200,
        "infinite": -math.inf,
        "not a number": math.nan,
        "text": "\0\ufeff\r\n\U0001f600\ud800",
        "empty": "",
        "bytes": b"\xff\0",
        "no bytes": b"",
        "nested": {"z": [{}], "": [[]]},
        "名前/'\"": "x",
    }
    with run.step("tool", "odd\n'name' ✓", values) as step:
        step.output(values)
    for node in (step.node, bank.get(step.ref), bank.get(step.outcome), *bank.query(run.lineage)):
        assert repr(sorted(node.fields.items())) == repr(sorted(values.items()))


def cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize("value", [{1}, {1: 2}, [b"x"], 1j, cycle()], ids=repr)
def test_an_unencodable_input_is_an_error_and_an_output_is_its_repr(bank, run, value):
    with rejected(bank, "unencodable-field", "'v'"), run.step("tool", "call", {"v": value}):
        pytest.fail("the block ran")
    with run.step("tool", "call") as step:
        step.output(v=value)
    stored = bank.get(step.outcome).fields["v"]
    assert (type(stored), stored) == (Unencodable, repr(value))


def test_a_field_of_20_megabytes(bank, run):
    text = "0123456789" * 2_000_000
    node = run.commit("tool", "big", {"text": text})
    for stored in (bank.get(node), *bank.query(run.lineage)):
        assert stored.fields == {"text": text}


def test_a_join_of_10_000_parents(bank, lineage):
    leaves = bank.commit_many([Proposal("tool", lineage, "leaf")] * 10_000)
    join = bank.commit(Proposal("tool", lineage, "join", leaves))
    assert bank.get(join).parents == [leaf.ref for leaf in leaves]
    assert list(bank.query(ancestors_of=join)) == leaves
