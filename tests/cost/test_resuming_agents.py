"""An agent's framework takes up old work without reading what came since. No label is lost."""

import os
from contextlib import ExitStack
from itertools import pairwise
from typing import TypedDict
from uuid import uuid4

import pytest

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
pytest.importorskip("agents")
pytest.importorskip("langgraph")

from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, interrupt
from pydantic import SecretStr

import fednode
from benchmarks.growth import BOUND
from benchmarks.shapes import POLICY, RUN, store
from fednode import Proposal
from fednode.daemon.local import LocalFederation
from fednode.errors import Ungovernable
from fednode.graph.fields.secret_places import MOST_STEPS
from fednode.integrations.langgraph import current_run, govern
from fednode.integrations.langgraph.recording import earlier_work, masks
from fednode.integrations.openai_agents import paused_turn
from fednode.sdk.client.client import ask
from fednode.sdk.client.governance import MOST_TRACED
from tests.cost.test_recovering import PII, peer  # noqa: F401
from tests.integrations.openai_agents.test_pauses import Desk, wires
from tests.support.peers import BANK, VENDOR, configure
from tests.support.sites import NEVER

CLEARS = '[[clear]]\nlabel = "pii"\nrequire = "true"\n'
ABOVE, _, THREAD = RUN.rpartition("/")
CONFIG = {"configurable": {"thread_id": THREAD}}


class Crash(BaseException):
    """No gate records an outcome for it."""


class Chat(TypedDict):
    turn: int


def newest(peer):  # noqa: F811
    return ask(peer, lineage=RUN, newest=1)[0]


def go_on(peer, size):  # noqa: F811
    """Later requests with keys of their own, which follow the run's newest node."""
    keys = [newest(peer).ref, *(f"request-{number}" for number in range(size))]
    return store(peer, (Proposal("tool", RUN, "turn", [a], key=b) for a, b in pairwise(keys)))


def clear(peer):  # noqa: F811
    scrub = peer.commit(Proposal("tool", RUN, "scrub", [newest(peer)], clears=["pii"]))
    assert PII not in peer.commit(Proposal("outcome", RUN, "scrub", [scrub])).envelope.labels


def assert_bounded(prepare, size, folder, counting, vendor=False):
    """It counts the peer's steps in SQLite, since a framework works in threads of its own."""
    steps = []
    for history in (size, 10 * size):
        with ExitStack() as stack:
            members = [BANK, VENDOR] if vendor else [BANK]
            peers = stack.enter_context(LocalFederation(folder / str(history), members))
            others = []
            if vendor:
                peers.start(VENDOR, anchor_every=NEVER)
                others.append(stack.enter_context(fednode.connect(peers[VENDOR])))
            bank = stack.enter_context(fednode.open(peers[BANK]))
            bank.set_policy(POLICY + CLEARS)
            operation = prepare(bank, history, *others)
            with counting() as work:
                operation()
        steps.append(work["steps"])
    assert 0 < steps[1] <= BOUND * steps[0], steps


def crashed(peer, work):  # noqa: F811
    """A graph whose node has done that work and died. It does none of it again."""
    left = [work]

    def node(state):
        if left:
            left.pop()()
            raise Crash
        return {"turn": 1}

    builder = StateGraph(Chat).add_node("work", node).add_edge(START, "work")
    graph = govern(builder.compile(InMemorySaver()), peer, lineage=ABOVE, actor="agent")
    with pytest.raises(Crash):
        graph.invoke({"turn": 0}, CONFIG)
    return graph


def test_a_crashed_task_does_not_read_what_followed_its_steps(tmp_path, counting):
    def prepare(bank, size):
        graph = crashed(bank, lambda: current_run().call("tool", "read", int, labels=["pii"]))
        go_on(bank, size)
        clear(bank)

        def resume():
            assert graph.invoke(None, CONFIG) == {"turn": 1}
            assert (newest(bank).name, newest(bank).envelope.labels) == ("work", [PII])

        return resume

    assert_bounded(prepare, MOST_TRACED + 10, tmp_path, counting)


@pytest.fixture
def few_traced(monkeypatch):
    monkeypatch.setattr(earlier_work, "MOST_TRACED", 5)


@pytest.fixture
def federated(tmp_path):
    with LocalFederation(tmp_path, [BANK, VENDOR]) as peers:
        peers.start(VENDOR, anchor_every=NEVER)
        with fednode.connect(peers[VENDOR]) as vendor, fednode.open(peers[BANK]) as bank:
            yield bank, vendor


def resuming(bank, graph, labels):
    def resume():
        assert graph.invoke(None, CONFIG) == {"turn": 1}
        outcome = newest(bank)
        assert (outcome.name, outcome.envelope.labels) == ("work", labels)
        assert outcome.zone == bank.get(outcome.parents[0]).zone

    return resume


def read_and_scrub():
    current_run().call("tool", "read", int, labels=["pii"])
    current_run().call("tool", "scrub", int, clears=["pii"])


@pytest.mark.usefixtures("few_traced")
@pytest.mark.parametrize("after", ["a graph", "siblings", "its clear"])
def test_a_crashed_task_reads_little_of_what_may_be_inside_it(tmp_path, counting, after):
    def prepare(bank, size):
        def read():
            current_run().call("tool", "read", int, labels=["pii"])

        graph = crashed(bank, read_and_scrub if after == "its clear" else read)
        if after == "a graph":
            builder = StateGraph(Chat).add_node("turn", lambda state: {"turn": state["turn"] + 1})
            builder.add_conditional_edges("turn", lambda s: "turn" if s["turn"] < size else END)
            later = govern(builder.add_edge(START, "turn").compile(), bank)
            with bank.run(RUN, actor="agent") as run:
                run.cursor.move_to(newest(bank))
                later.invoke({"turn": 0}, {"recursion_limit": 2 * size})
        elif after == "siblings":
            store(bank, [Proposal("tool", RUN, "turn", [newest(bank)])] * size)
        else:
            go_on(bank, size)
        return resuming(bank, graph, [PII])

    assert_bounded(prepare, 20, tmp_path, counting)


@pytest.mark.usefixtures("few_traced")
def test_a_crashed_task_takes_the_labels_of_another_zone_and_stays_in_its_own(tmp_path, counting):
    def prepare(bank, size, vendor):
        graph = crashed(bank, lambda: current_run().call("tool", "read", int))
        go_on(bank, size)
        far = Proposal("tool", RUN, "use", [shared_by(vendor)], zone="far", labels=["pii"])
        bank.commit(far)
        return resuming(bank, graph, [f"{BANK}:from:{VENDOR}", PII, f"{VENDOR}:pii"])

    assert_bounded(prepare, 20, tmp_path, counting, vendor=True)


@pytest.mark.usefixtures("few_traced")
def test_a_new_task_of_a_crashed_caller_takes_a_label_from_another_zone(peer):  # noqa: F811
    crashes = [Crash]

    @task
    def part():
        return 1

    @entrypoint(InMemorySaver())
    def main(_):
        if crashes:
            go_on(peer, 20)
            far = peer.commit(Proposal("tool", RUN, "enter", zone="far"))
            peer.commit(Proposal("tool", RUN, "read", [far], labels=["pii"]))
            raise crashes.pop()
        return part().result()

    peer.set_policy(CLEARS)
    graph = govern(main, peer, lineage=ABOVE, actor="agent")
    with pytest.raises(Crash):
        graph.invoke(1, CONFIG)
    clear(peer)
    graph.invoke(None, CONFIG)
    assert ask(peer, lineage=RUN, kind="tool", name="part")[0].envelope.labels == [PII]


@pytest.mark.usefixtures("few_traced")
def test_a_foreign_label_that_only_another_zone_has_refuses_the_new_task(federated):
    (bank, vendor), ran, crashes = federated, [], [Crash]

    @task
    def part():
        ran.append(1)

    @entrypoint(InMemorySaver())
    def main(_):
        if crashes:
            go_on(bank, 20)
            far = bank.commit(
                Proposal("tool", f"{BANK}/far", "use", [shared_by(vendor)], zone="far")
            )
            bank.commit(Proposal("tool", RUN, "use", [far], run_labels=False))
            raise crashes.pop()
        return part().result()

    graph = govern(main, bank, lineage=ABOVE, actor="agent")
    with pytest.raises(Crash):
        graph.invoke(1, CONFIG)
    with pytest.raises(fednode.Refused, match="zone") as refused:
        graph.invoke(None, CONFIG)
    assert not ran
    assert (newest(bank).name, newest(bank).kind) == ("main", "outcome")
    for node in (refused.value.refusal, newest(bank)):
        assert f"{VENDOR}:pii" in node.envelope.labels


@pytest.mark.usefixtures("few_traced")
def test_an_approval_in_a_run_below_hides_no_foreign_label(federated):
    bank, vendor = federated
    bank.set_policy(
        "[[rule]]\nname = 'ask'\nwhen = 'node.name == \"wire\"'\nrequire = 'approved'\n"
    )

    def work():
        parents = [go_on(bank, 20)[-1], shared_by(vendor)]
        use = bank.commit(Proposal("tool", f"{RUN}/below", "use", parents))
        (refusal,) = bank.commit_many([Proposal("tool", use.lineage, "wire", [use], actor="agent")])
        bank.approve(refusal, actor="boss")

    resuming(bank, crashed(bank, work), [f"{BANK}:from:{VENDOR}", f"{VENDOR}:pii"])()


@pytest.mark.parametrize("cleared_by", ["a later step", "itself"])
def test_a_new_task_after_a_repeated_step_has_the_label_of_a_saved_task(peer, cleared_by):  # noqa: F811
    crashes = [Crash]

    @task
    def read():
        return current_run().call("tool", "fetch", int, labels=["pii"])

    @task
    def send(_):
        return 1

    @entrypoint(InMemorySaver())
    def main(_):
        current_run().call("tool", "note", int)
        found = read().result()
        if crashes:
            raise crashes.pop()
        if cleared_by == "itself":
            current_run().call("tool", "scrub", int, clears=["pii"])
        return send(found).result()

    peer.set_policy(CLEARS)
    graph = govern(main, peer, lineage=ABOVE, actor="agent")
    with pytest.raises(Crash):
        graph.invoke(1, CONFIG)
    if cleared_by != "itself":
        clear(peer)
    graph.invoke(None, CONFIG)
    (sent,) = ask(peer, lineage=RUN, kind="tool", name="send")
    assert sent.envelope.labels == ([] if cleared_by == "itself" else [PII])


def test_a_crashed_task_keeps_the_label_of_a_far_step_with_its_own_key(peer):  # noqa: F811
    def work():
        go_on(peer, MOST_TRACED + 10)
        peer.commit(Proposal("tool", RUN, "read", [newest(peer)], labels=["pii"]))

    peer.set_policy(CLEARS)
    graph = crashed(peer, work)
    clear(peer)
    graph.invoke(None, CONFIG)
    assert (newest(peer).name, newest(peer).envelope.labels) == ("work", [PII])


@pytest.mark.parametrize("later", [0, MOST_TRACED + 10])
def test_a_later_clear_takes_no_label_from_a_crashed_task(peer, later):  # noqa: F811
    peer.set_policy(CLEARS)
    graph = crashed(peer, lambda: current_run().call("tool", "read", int, labels=["pii"]))
    clear(peer)
    go_on(peer, later)
    graph.invoke(None, CONFIG)
    assert (newest(peer).name, newest(peer).envelope.labels) == ("work", [PII])


def test_a_long_crashed_task_still_follows_all_that_it_did(peer):  # noqa: F811
    ran, crashes = [], [Crash]

    @task
    def part(number):
        ran.append(number)
        if number % 10 == 0:
            current_run().call("tool", "note", int)

    @entrypoint(InMemorySaver())
    def main(count):
        for number in range(count):
            part(number).result()
        if crashes:
            raise crashes.pop()

    graph = govern(main, peer, lineage=ABOVE, actor="agent")
    with pytest.raises(Crash):
        graph.invoke(MOST_TRACED + 10, CONFIG)
    done = {node.ref for node in peer.query(RUN)}
    graph.invoke(None, CONFIG)
    assert ran == [*range(MOST_TRACED + 10)]
    assert done <= {node.ref for node in peer.query(ancestors_of=newest(peer))}


@pytest.mark.parametrize("shape", ["plain", "hand-off", "hand-off in as-tool"])
def test_a_paused_agent_does_not_read_what_came_since(tmp_path, counting, shape):
    def prepare(bank, size):
        desk = Desk(bank, RUN, shape, wires(2000))
        saved = desk.go()
        desk.approve(2000)
        store(bank, [Proposal("prompt", RUN, "other")] * size)

        def resume():
            assert (desk.go(saved), desk.sent) == (None, [2000])

        return resume

    assert_bounded(prepare, 60, tmp_path, counting)


@pytest.mark.parametrize("how", ["held", "cleared", "gained below"])
def test_a_label_from_early_in_a_long_pause_reaches_the_delegate(peer, how):  # noqa: F811
    peer.set_policy(POLICY + CLEARS)
    desk = Desk(peer, RUN, "hand-off", wires(2000))
    saved = desk.go()
    desk.approve(2000)
    parents = [newest(peer)] if how != "held" else []
    peer.commit(Proposal("tool", RUN, "read", parents, labels=["pii"]))
    if how != "held":
        clear(peer)
    if how == "gained below":
        peer.commit(Proposal("tool", f"{RUN}/below", "read", [newest(peer)], labels=["pii"]))
    store(peer, [Proposal("tool", RUN, "apart", run_labels=False)] * 40)
    desk.go(saved)
    assert (desk.sent, desk.nodes("refusal")[-1].envelope.labels) == ([], [PII])


def shared_by(vendor):
    return vendor.run(f"{VENDOR}/run").commit("tool", "read", labels=["pii"], share_with=[BANK]).ref


def test_another_partitions_label_from_a_long_pause_reaches_the_delegate(tmp_path, counting):
    def prepare(bank, size, vendor):
        desk = Desk(bank, RUN, "hand-off", wires(2000))
        saved = desk.go()
        store(bank, [Proposal("prompt", RUN, "other")] * size)
        bank.commit(Proposal("tool", RUN, "use", [shared_by(vendor)]))
        last = go_on(bank, size)[-1]
        # This is now the label's newest gain, and its source.
        apart = bank.commit(Proposal("tool", RUN, "apart", run_labels=False))
        bank.commit(Proposal("tool", RUN, "join", [last, apart], labels=["web"]))
        desk.approve(2000)

        def resume():
            desk.go(saved)
            assert not desk.sent
            (refusal,) = ask(bank, lineage=lineages[-1], kind="refusal", newest=1)
            assert f"{VENDOR}:pii" in refusal.envelope.labels

        lineages = desk.lineages()
        return resume

    assert_bounded(prepare, 40, tmp_path, counting, vendor=True)


def test_the_search_for_a_state_that_names_no_answer_ends(tmp_path, counting, monkeypatch):
    monkeypatch.setattr(paused_turn, "_MOST_SEARCHED", 50)

    def prepare(bank, size):
        desk = Desk(bank, RUN, "plain", wires(2000))
        saved = desk.go()
        desk.approve(2000)
        store(bank, [Proposal("prompt", RUN, "other")] * size)

        def resume():
            with pytest.raises(Ungovernable, match="too long to search"):
                desk.go(saved.replace("fednode_answer", "unknown"))
            assert not desk.sent

        return resume

    assert_bounded(prepare, 60, tmp_path, counting)


def called(name):
    arguments = {"pin": "4711-0815", "code": "4711-0816", "card": {"cvc": "4711-0817"}, "door": 7}
    return {"messages": [{"name": name, "args": arguments}]}


def said(peer, name, lineage=RUN):  # noqa: F811
    prompt = peer.get(peer.commit(Proposal("prompt", lineage, "ask", fields=called(name))))
    assert "4711-" not in str(prompt.fields)
    return prompt.fields["messages"][0]["args"]


def test_an_unknown_tool_reads_one_of_its_many_alike_steps(tmp_path, counting):
    def prepare(bank, size):
        name, plain = f"open-{size}", {"pin": None, "code": None, "card": None, "door": 1}
        secret = SecretStr("another")
        store(bank, [Proposal("tool", RUN, name, fields=plain | {"pin": secret})] * size)
        for rare in ({"code": secret}, {"card": {"cvc": secret}}):
            bank.commit(Proposal("tool", RUN, name, fields=plain | rare))

        def say():
            assert said(bank, name)["door"] == 7

        return say

    assert_bounded(prepare, 20, tmp_path, counting)


def test_an_erased_step_does_not_stand_for_the_others(peer):  # noqa: F811
    fields = {"pin": SecretStr("another"), "door": 1}
    first, _ = store(peer, [Proposal("tool", RUN, "open-erased", fields=fields)] * 2)
    peer.erase(first.ref, ["pin"])
    assert said(peer, "open-erased")["door"] == 7


@pytest.mark.parametrize("how", ["nested", "erased", "varied"])
def test_an_unknown_tool_hides_what_its_unread_steps_may_have_hidden(tmp_path, counting, how):
    def prepare(bank, size):
        name, secret = f"{how}-{size}", SecretStr("another")
        usual = {"pin": secret, "code": secret, "card": {"cvc": "plain", "key": secret}, "door": 1}
        if how == "erased":
            usual["card"] = secret
        more = ({f"extra{number}": 1} if how == "varied" else {} for number in range(size))
        store(bank, (Proposal("tool", RUN, name, fields=usual | one) for one in more))
        bank.commit(Proposal("tool", RUN, name, fields=usual | {"card": {"cvc": secret}}))
        if how == "erased":
            bank.erase(RUN, ["pin", "code", "card"])

        def say():
            assert (said(bank, name)["door"] == 7) == (how != "varied")

        return say

    assert_bounded(prepare, MOST_STEPS if how == "varied" else 8, tmp_path, counting)


@pytest.fixture
def any_store(tmp_path, store_url):
    directory = LocalFederation(tmp_path, [BANK])[BANK]
    configure(directory, store=store_url)
    with fednode.open(directory) as opened:
        yield opened


def test_more_calls_of_an_unknown_tool_do_not_change_how_it_is_masked(any_store):
    """Or a new process would take a step on record for another, and might run it again."""
    secret, name = SecretStr("another"), f"pay-{uuid4()}"
    usual = {"pin": secret, "code": secret, "card": {"cvc": None, "key": secret}, "door": 1}
    first, *_ = store(any_store, [Proposal("tool", RUN, name, fields=usual)] * (MOST_STEPS + 1))
    any_store.commit(Proposal("tool", RUN, name, fields=usual | {"card": {"cvc": secret}}))
    any_store.erase(first.ref, ["card"])
    assert len(ask(any_store, lineage=RUN, secrets_of=[name])) == 2
    masked = said(any_store, name)
    assert (list(masked["card"]), masked["door"]) == (["cvc"], 7)


def test_a_nested_secret_in_a_long_value_is_still_learnt(peer):  # noqa: F811
    secret = SecretStr("another")
    for card in ({"cvc": None, "key": secret}, {"cvc": secret, "key": None}):
        fields = {"pin": secret, "code": secret, "card": card | {"note": "x" * 2**15}, "door": 1}
        peer.commit(Proposal("tool", RUN, "pay-long", fields=fields))
    assert said(peer, "pay-long")["door"] == 7


def test_what_one_run_says_of_an_unknown_tool_does_not_stand_for_another(any_store):
    secret, name = SecretStr("another"), f"pay-{uuid4()}"
    fields = {"pin": secret, "code": None, "card": secret, "door": 1}
    for lineage, code in ((f"{BANK}/one", None), (f"{BANK}/two", secret)):
        any_store.commit(Proposal("tool", lineage, name, fields=fields | {"code": code}))
    any_store.commit(Proposal("prompt", f"{BANK}/one", "ask", fields=called(name)))
    assert said(any_store, name, f"{BANK}/two")["door"] == 7


def test_a_run_named_as_its_partition_is_given_only_the_steps_with_secrets(peer):  # noqa: F811
    peer.commit(Proposal("tool", BANK, "open"))
    step = peer.commit(Proposal("tool", RUN, "open", fields={"pin": SecretStr("another")}))
    assert ask(peer, lineage=BANK, secrets_of=["open"]) == [step]


def test_a_tool_that_is_met_later_shows_its_plain_arguments_again(peer):  # noqa: F811
    @tool
    def unbolt(pin: SecretStr, code: SecretStr, card: SecretStr, door: int) -> None:
        """Opens a door."""

    step = peer.commit(Proposal("tool", RUN, "unbolt", fields={"pin": SecretStr("a"), "door": 1}))
    peer.erase(step.ref, ["pin", "door"])
    assert said(peer, "unbolt")["door"] != 7
    masks.learn(unbolt)
    assert said(peer, "unbolt")["door"] == 7


def read_far_away(peer, **options):  # noqa: F811
    go_on(peer, MOST_TRACED + 10)
    return peer.commit(Proposal("tool", RUN, "read", [newest(peer)], labels=["pii"], **options))


def cleared_and_read_again(peer):  # noqa: F811
    current_run().call("tool", "read", int, labels=["pii"])
    current_run().call("tool", "scrub", int, clears=["pii"])
    read_far_away(peer)


def joined_by_another_clear(peer):  # noqa: F811
    read = read_far_away(peer)
    web = peer.commit(Proposal("tool", RUN, "browse", labels=["web"], run_labels=False))
    peer.commit(Proposal("tool", RUN, "vet", [read, web], clears=["web"]))


def gained_by_a_clear(peer):  # noqa: F811
    vet = Proposal("tool", RUN, "vet", [newest(peer)], key="own", labels=["pii"], clears=["web"])
    peer.commit(vet)


@pytest.mark.parametrize(
    "how", [cleared_and_read_again, joined_by_another_clear, gained_by_a_clear]
)
def test_no_clear_hides_what_a_crashed_task_gained_besides(peer, how):  # noqa: F811
    peer.set_policy(CLEARS + CLEARS.replace("pii", "web"))
    graph = crashed(peer, lambda: how(peer))
    clear(peer)
    graph.invoke(None, CONFIG)
    assert newest(peer).name == "work"
    assert PII in newest(peer).envelope.labels


def test_a_clear_during_a_pause_takes_no_label_from_the_task(peer):  # noqa: F811
    read = []

    def node(state):
        if not read:
            current_run().call("tool", "read", int, labels=["pii"])
            read.append(newest(peer))
        return {"turn": interrupt("Go on?")}

    peer.set_policy(CLEARS)
    builder = StateGraph(Chat).add_node("work", node).add_edge(START, "work")
    graph = govern(builder.compile(InMemorySaver()), peer, lineage=ABOVE, actor="agent")
    graph.invoke({"turn": 0}, CONFIG)
    scrub = peer.commit(Proposal("tool", RUN, "scrub", [*read, newest(peer)], clears=["pii"]))
    peer.commit(Proposal("outcome", RUN, "scrub", [scrub]))
    graph.invoke(Command(resume=1), CONFIG)
    assert (newest(peer).name, newest(peer).envelope.labels) == ("work", [PII])
