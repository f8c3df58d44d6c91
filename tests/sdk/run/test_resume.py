import asyncio

import pytest

import fednode
from fednode.peer.directory import init_directory
from tests.support.governed import GONE, POLICY, governing, open_rigged, refusal
from tests.support.peers import BANK
from tests.support.sites import rejected


@pytest.fixture
def again(bank, lineage):
    return lambda **options: bank.run(lineage, actor="agent", **options)


def never(**_):
    pytest.fail("a recorded step ran again")


def interrupt():
    raise KeyboardInterrupt


def leave_in_doubt(bank, run, work=interrupt, **options):
    with pytest.raises(KeyboardInterrupt):
        run.call("tool", "pay", work, **options)
    return [node for node in bank.query(run.lineage, kind="tool") if node.name == "pay"][-1]


@pytest.mark.parametrize("value", [None, -0.0, 2**70, b"\0", {"b": (1, 2.0), "a": {}}])
def test_a_result_comes_back_bit_for_bit(again, value):
    first = again().call("tool", "get", lambda: value)
    assert repr(again().call("tool", "get", never)) == repr(first)
    assert first == ({"b": [1, 2.0], "a": {}} if isinstance(value, dict) else value)


def test_the_decorator_resumes_sync_and_async_functions(again):
    calls = []

    async def program(run):
        @run.recorded("tool")
        def add(a, b=2):
            calls.append(a)
            return a + b

        @run.recorded("tool")
        async def double(a):
            calls.append(a)
            return 2 * a

        return await double(add(add(1)))

    assert [asyncio.run(program(again())) for _ in range(2)] == [10, 10]
    assert calls == [1, 3, 5]


def test_a_failure_is_raised_again_as_its_own_type(again):
    with pytest.raises(ZeroDivisionError):
        again().call("tool", "divide", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError, match="division by zero") as raised:
        again().call("tool", "divide", never)
    assert isinstance(raised.value, fednode.StepFailed)


def test_a_refusal_stands_though_the_policy_has_changed(bank, again):
    refused = refusal(again().call, "tool", "wire", never, {"amount": 5000}, by="small-wires")
    with governing(bank):
        second = refusal(again().call, "tool", "wire", never, {"amount": 5000}, by="small-wires")
    assert second == refused


def test_a_refusal_for_an_absent_evaluator_is_attempted_again(tmp_path, lineage):
    directory = init_directory(tmp_path / "bank", BANK).path
    for _ in range(2):
        with open_rigged(directory, GONE) as peer, pytest.raises(fednode.Refused):
            peer.set_policy(POLICY)
            peer.run(lineage).call("tool", "pay", never)
    with fednode.open(directory) as peer:
        assert peer.run(lineage).call("tool", "pay", lambda: 1) == 1
        assert peer.run(lineage).call("tool", "pay", never) == 1


def test_a_step_in_doubt_runs_again_only_if_idempotent(bank, again):
    step = leave_in_doubt(bank, again(), idempotent=True)
    assert again().call("tool", "pay", lambda: 1, idempotent=True) == 1
    assert bank.get(step).outcome["status"] == "ok"


@pytest.mark.parametrize("status", ["ok", "failed", "retry"])
def test_resolving_a_step_in_doubt(bank, again, status):
    step = leave_in_doubt(bank, again())
    with rejected(bank, "in-doubt", step.ref):
        again().call("tool", "pay", never)
    for wrong in (None, "refused"):
        with rejected(bank, "invalid-input"):
            bank.resolve(step, wrong)
    assert bank.resolve(step, status, {"result": "TX"}).record["resolved"]
    with rejected(bank, "already-recorded"):
        bank.resolve(step, "ok")
    if status == "retry":
        assert again().call("tool", "pay", lambda: "TX") == "TX"
    if status == "failed":
        with pytest.raises(fednode.StepFailed):
            again().call("tool", "pay", never)
    else:
        assert again().call("tool", "pay", never) == "TX"


@pytest.mark.parametrize("status", ["ok", "retry"])
def test_resolving_keeps_the_steps_inside_and_their_labels(bank, again, status):
    def pay(run, read, then):
        return lambda: [run.call("tool", "read", read, labels=["pii"]), then()]

    run = again()
    bank.resolve(leave_in_doubt(bank, run, pay(run, int, interrupt)), status, {"result": [0, ""]})
    for _ in range(2):
        run = again()
        assert run.call("tool", "pay", pay(run, never, str)) == [0, ""]
        assert run.commit("tool", "after").envelope.labels == [f"{BANK}:pii"]


@pytest.mark.parametrize("status", ["ok", "retry"])
def test_resolving_keeps_a_step_inside_that_has_its_own_key(bank, again, status):
    def pay(run, read, then):
        return lambda: [run.call("tool", "read", read, key="read", labels=["pii"]), then()]

    run = again()
    step = leave_in_doubt(bank, run, pay(run, int, interrupt))
    bank.resolve(step, status, {"result": [0, ""]})
    for _ in range(2):
        run = again()
        assert run.call("tool", "pay", pay(run, never, str)) == [0, ""]
        assert bank.get(run.last[0]).envelope.labels == [f"{BANK}:pii"]


def test_a_repr_cannot_be_resumed(bank, again):
    thing = object()
    assert again().call("tool", "get", lambda: thing) is thing
    with rejected(bank, "not-resumable"):
        again().call("tool", "get", never)


@pytest.mark.parametrize("kind", ["tool", "outcome"])
def test_an_erased_input_or_result_cannot_be_resumed(bank, again, lineage, kind):
    again().call("tool", "get", lambda whose: "private", {"whose": "ada"})
    bank.erase(next(bank.query(lineage, kind=kind)), all_fields=True)
    with rejected(bank, "erased"):
        again().call("tool", "get", never, {"whose": "ada"})


def test_typed_steps_return_their_recorded_nodes(bank, again):
    prior = bank.state("resumed")

    def program(run):
        nodes = [run.transition("payments"), run.mutate("resumed", 1, prior=prior)]
        order = run.delegate("job", expires="1h")
        with bank.accept(order, actor="worker") as job:
            reply = job.reply(answer=1)
        return [*nodes, order, reply, run.receive(order), run.enqueue("tool", "a"), run.close()]

    with governing(bank):
        first = program(again())
    assert program(again()) == first


CHANGES = {
    "fields": ("b", {"n": 2}, {}),
    "options": ("b", {"n": 1}, {"labels": ["new"]}),
    "name": ("other", {"n": 1}, {}),
    "order": ("c", {}, {}),
}


def three_steps(run, effects, middle=("b", {"n": 1}, {})):
    for name, fields, options in (("a", {}, {}), middle, ("c", {}, {})):
        run.call("tool", name, lambda name=name, **_: effects.append(name), fields, **options)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_divergence_is_recorded_once_and_stops_the_run(bank, lineage, again, change):
    effects = []
    three_steps(again(), effects)
    for _ in range(2):
        with pytest.raises(fednode.Diverged) as raised:
            three_steps(again(), effects, change)
        assert list(bank.query(lineage, kind="divergence")) == [raised.value.divergence]
    three_steps(again(), effects)
    assert effects == ["a", "b", "c"]


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_branch_runs_anew_and_resumes_in_its_turn(bank, lineage, again, change):
    effects = []
    three_steps(again(), effects)
    for _ in range(2):
        three_steps(again(on_divergence="branch"), effects, change)
    three_steps(again(), effects)
    assert effects == ["a", "b", "c", change[0], "c"]
    assert len(list(bank.query(lineage, kind="divergence"))) == 1


def test_another_program_adds_to_the_run(again):
    last = again().commit("tool", "first", labels=["pii"])
    added = again().commit("tool", "second")
    assert added.parents == [last.ref]
    assert again().commit("tool", "second") == added


def test_an_approval_after_an_absent_evaluator_resumes(tmp_path, lineage):
    def wire(run, send=never):
        return run.call("tool", "wire", send, {"amount": 5000})

    directory = init_directory(tmp_path / "bank", BANK).path
    with open_rigged(directory, GONE) as peer, pytest.raises(fednode.Refused):
        peer.set_policy(POLICY)
        wire(peer.run(lineage))
    with fednode.open(directory) as peer:
        run = peer.run(lineage)
        peer.approve(refusal(wire, run), actor="ada")
        assert wire(run, lambda amount: "TX") == "TX"
        run = peer.run(lineage)
        refusal(wire, run)
        assert wire(run) == "TX"


@pytest.mark.parametrize("crashes", [None, "after-wire", "after-note"])
def test_the_repeat_of_an_outer_step_commits_an_inner_retry_once(bank, again, lineage, crashes):
    sent, crash = [], [crashes]

    @fednode.governed
    def wire(amount):
        sent.append(amount)
        return "TX"

    @fednode.governed
    def pay(amount):
        receipt = wire(amount)
        if crash == ["after-wire"]:
            interrupt()
        fednode.governed(name="note")(lambda: sent.append("note"))()
        if crash == ["after-note"]:
            interrupt()
        return receipt

    def program():
        with again():
            for _ in range(2):
                with pytest.raises(fednode.Refused):
                    pay(5000)
            if not sent:
                bank.approve(next(bank.waiting(lineage)), actor="boss")
            assert pay(5000) == "TX"
            with pytest.raises(fednode.Refused):
                pay(5000)

    with governing(bank):
        if crashes:
            with pytest.raises(KeyboardInterrupt):
                program()
            crash.clear()
            (doubted,) = [node for node in bank.query(lineage, kind="tool") if not node.outcome]
            bank.resolve(doubted, "retry")
        program()
        size = len(list(bank.query(lineage)))
        program()
    assert (sent, len(list(bank.query(lineage)))) == ([5000, "note"], size)
