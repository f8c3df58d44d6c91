"""Limits that would take long to reach through a proxy's process."""

from contextlib import closing

import pytest
import trio

from fednode.errors import NoAnswer
from fednode.graph.fields import values
from fednode.integrations.proxy import peer_access
from fednode.integrations.proxy.calls import ending_of
from fednode.integrations.proxy.gate import ProxySettings, open_gate
from fednode.integrations.proxy.http import exchange
from fednode.integrations.proxy.peer_access import PeerAccess
from fednode.integrations.proxy.relay import Relay, Requests
from fednode.sdk.client.endpoint import Remote
from tests.integrations.proxy.support import new_run, outcome_of, request, steps_in


@pytest.fixture
def with_gate(token):
    async def opened(work):
        with closing(PeerAccess(token.parent, token)) as peer:
            async with open_gate(ProxySettings(peer, "files", None, 0)) as gate:
                await work(gate)

    return lambda work: trio.run(opened, work)


def test_a_failure_that_is_too_large_to_record_keeps_its_type(with_gate, bank, monkeypatch):
    run = new_run()
    monkeypatch.setattr(values, "MAX_BODY_BYTES", 1000)

    async def work(gate):
        step = await gate.admit(run, "echo", {}, trio.CancelScope())
        gate.end(step, ending_of({"result": {"content": ["x" * 2000], "isError": True}}))

    with_gate(work)
    fields = outcome_of(bank, run).fields
    assert fields["error_type"] == "ToolFailed" and "too large" in fields["error"]


def test_calls_whose_streams_nobody_resumes_do_not_pile_up(with_gate, bank, monkeypatch):
    run = new_run()
    monkeypatch.setattr(exchange, "_MOST_CUT_OFF", 1)

    async def work(gate):
        session = exchange.HttpSession(Relay(gate, run), None)
        for _ in range(2):
            asked = session.relay.accept(request("resources/read", uri="a"), Requests(), None)
            await session.relay.judge(*asked)
            session.keep_for_resuming(asked)

    with_gate(work)
    first, second = steps_in(bank, run)
    assert (first.outcome["status"], second.outcome) == ("failed", None)


def test_a_commit_whose_quick_answer_comes_too_late_is_stored_once(with_gate, bank, monkeypatch):
    run, late, call_within = new_run(), [], Remote.call_within

    def answer_late(*given):
        late.append(call_within(*given))
        raise NoAnswer("too late")

    monkeypatch.setattr(peer_access, "_HASTY_SECONDS", 600)
    monkeypatch.setattr(Remote, "call_within", answer_late)

    async def work(gate):
        for _ in range(2):
            step = await gate.admit(run, "echo", {}, trio.CancelScope())
            assert await gate.end(step, ending_of({"result": {"content": []}})).succeeded()

    with_gate(work)
    assert len(late) == 3
    assert [one.outcome["status"] for one in steps_in(bank, run)] == ["ok", "ok"]
