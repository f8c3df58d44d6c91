"""A caller that keeps no state is refused, waits, and repeats its step."""

from concurrent.futures import ThreadPoolExecutor

import pytest

LARGE = {"amount": 5000}


@pytest.mark.parametrize("key", [None, "k"])
def test_an_approval_admits_one_repeat(agent, approver, lineage, key):
    refused = agent.step(lineage, "wire", LARGE, key=key).expect(403, "refused")
    ref = refused["ref"]
    assert refused["approvable"]
    assert refused["message"].endswith("needs an approval. It waits for an approval.")
    assert agent.step(lineage, "wire", LARGE, key=key).expect(403, "refused")["ref"] == ref
    agent.get(f"approvals/{ref}?wait=0.05").expect(409, "still-waiting")
    assert [row["ref"] for row in approver.nodes(f"lineage={lineage}&pending=waiting")] == [ref]
    agent.post("approvals", refusal=ref).expect(403, "forbidden")

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(agent.get, f"approvals/{ref}?wait=30")
        approval = approver.post("approvals", refusal=ref, note="Known").expect(201)["ref"]
        assert waiting.result().expect(200) == {"approved": True, "approvers": ["treasurer"]}
    assert approver.node(approval)["fields"] == {"note": "Known"}
    approver.post("approvals", refusal=ref).expect(409, "already-recorded")

    agent.step(lineage, "wire", {"amount": 5001}).expect(403, "refused")
    retry = agent.step(lineage, "wire", LARGE, key=key).expect(201)["ref"]
    assert approval in agent.node(retry)["parents"]
    agent.get(f"approvals/{ref}").expect(409, "already-recorded")
    assert agent.step(lineage, "wire", LARGE).expect(403, "refused")["ref"] != ref
    if key:
        outcome = agent.post("outcomes", lineage=lineage, key=key).expect(201)["ref"]
        (found,) = agent.nodes(f"lineage={lineage}&key={key}")
        assert (found["ref"], found["outcome"]["ref"]) == (retry, outcome)


def test_racing_repeats_spend_an_approval_once(agent, approver, lineage):
    ref = agent.step(lineage, "wire", LARGE).expect(403)["ref"]
    approver.post("approvals", refusal=ref).expect(201)
    with ThreadPoolExecutor(6) as pool:
        replies = pool.map(lambda _: agent.step(lineage, "wire", LARGE), range(6))
        assert sorted(reply.status for reply in replies) == [201, *[403] * 5]


def test_a_denial_reaches_the_wait_and_each_repeat(agent, approver, lineage):
    ref = agent.step(lineage, "wire", LARGE).expect(403)["ref"]
    approver.post("denials", refusal=ref, note="Unknown payee").expect(201)
    for reply in (agent.get(f"approvals/{ref}?wait=30"), agent.step(lineage, "wire", LARGE)):
        told = reply.expect(403, "refused")
        assert (told["ref"], told["approvable"]) == (ref, False)
        assert (told["denied_by"], told["note"]) == ("treasurer", "Unknown payee")
        assert told["message"].endswith("Denied by treasurer: Unknown payee")
    approver.post("approvals", refusal=ref).expect(409, "already-recorded")


def test_a_refused_approval_is_no_success(caller, agent, lineage):
    ref = agent.step(lineage, "wire", LARGE).expect(403)["ref"]
    refused = caller("approver", "intern").post("approvals", refusal=ref).expect(403, "refused")
    assert refused["rules"] == ["no-interns"]
    agent.get(f"approvals/{ref}").expect(409, "still-waiting")


def test_a_wait_that_cannot_end_is_an_error(agent, approver, lineage):
    read = agent.ran(lineage, "read", ["pii"])
    final = agent.step(lineage, "mail").expect(403)["ref"]
    for ref in (final, read):
        agent.get(f"approvals/{ref}?wait=30").expect(400, "invalid-input")
        approver.post("denials", refusal=ref).expect(400, "invalid-input")
    waiting = agent.step(lineage, "wire", LARGE).expect(403)["ref"]
    agent.post("steps", lineage=lineage, kind="close", name="close").expect(201)
    agent.get(f"approvals/{waiting}?wait=30").expect(409, "run-ended")
