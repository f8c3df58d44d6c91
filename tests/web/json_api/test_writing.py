"""Steps, outcomes and delegations over JSON are those that Python makes."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal

import pytest

import fednode
from tests.support.json_callers import JsonCaller
from tests.support.peers import BANK, VENDOR, cli

PII = f"{BANK}:pii"


def test_a_run_is_the_same_as_in_python(json_site, agent, lineage):
    with json_site.bank.run(f"{lineage}/python", actor="clerk") as run:
        with run.step("tool", "read", {"path": "a", "n": 2.5}, labels=["web"]) as step:
            step.label("pii")
            step.output(text="b")
        run.commit("prompt", "plan", {"raw": b"\x00\xff"})
    mine = f"{lineage}/json"
    ref = agent.step(mine, "read", {"path": "a", "n": 2.5}, labels=["web"]).expect(201)["ref"]
    agent.post("outcomes", step=ref, fields={"text": "b"}, labels=["pii"]).expect(201)
    raw = {"fields": {"raw": "AP8="}, "encodings": {"raw": "base64"}}
    agent.post("steps", lineage=mine, kind="prompt", name="plan", **raw).expect(201)

    def told(name):
        nodes = [*json_site.bank.query(f"{lineage}/{name}")]
        refs = [node.ref for node in nodes]
        return [
            (n.kind, n.name, n.actor, n.fields, n.record, n.envelope.labels, n.types, parents)
            for n in nodes
            for parents in [[*map(refs.index, n.parents)]]
        ]

    assert told("json") == told("python")
    assert len(told("json")) == 3


def test_a_resend_stores_nothing_and_tells_of_the_outcome(agent, lineage):
    first = agent.step(lineage, "wire", {"amount": 5}, key="k").expect(201)
    assert (first["replayed"], first["outcome"]) == (False, None)
    agent.ran(lineage, "other", ["pii"])
    assert agent.step(lineage, "wire", {"amount": 5}, key="k").json == first | {"replayed": True}

    ended = {"status": "failed", "fields": {"error": "no funds"}}
    outcome = agent.post("outcomes", lineage=lineage, key="k", **ended).expect(201)
    assert agent.post("outcomes", step=first["ref"], **ended).expect(201) == outcome
    again = agent.step(lineage, "wire", {"amount": 5}, key="k").expect(201)
    assert again["outcome"] == outcome | {"status": "failed"}

    agent.step(lineage, "wire", {"amount": 6}, key="k").expect(409, "key-conflict")
    agent.post("outcomes", step=first["ref"]).expect(409, "key-conflict")
    agent.post("outcomes", lineage=lineage, key="unknown").expect(404, "not-found")
    assert len(agent.nodes(f"lineage={lineage}")) == 4


@pytest.mark.parametrize("keys", [{}, {"parents": None}, {"parents": []}, {"run_labels": None}])
def test_a_step_with_no_parents_has_its_runs_labels(agent, lineage, keys):
    read = agent.ran(lineage, "read", ["pii"])
    refused = agent.step(lineage, "mail", **keys).expect(403, "refused")
    assert (refused["rules"], refused["approvable"]) == (["no-mail-after-pii"], False)
    assert refused["message"] == "mail was refused. This run has read personal data."
    assert agent.node(refused["ref"])["parents"] == [read]
    agent.post("outcomes", step=refused["ref"]).expect(400, "invalid-input")


def test_a_resend_is_told_whether_it_was_the_one_admitted(agent, lineage):
    mine, other = ({"key": "k", "sending": letter * 16} for letter in "ab")
    assert "same_sending" not in agent.step(lineage, "read", **mine).expect(201)
    for _ in range(2):
        assert "same_sending" not in agent.step(lineage, "read", **other).expect(201)
    assert agent.step(lineage, "read", **mine).expect(201)["same_sending"]


@pytest.mark.parametrize("more", [[], ["web"]])
def test_a_running_steps_labels_reach_its_outcome(caller, agent, lineage, more):
    step = agent.step(lineage, "read").expect(201)["ref"]
    caller("agent", "other").post("labels", step=step, labels=["x"]).expect(403, "forbidden")
    agent.post("labels", step=step, labels=["pii"]).expect(201)
    outcome = agent.post("outcomes", step=step, labels=more).expect(201)
    assert agent.post("outcomes", step=step, labels=more).expect(201) == outcome
    assert len(agent.node(outcome["ref"])["envelope"]["labels"]) == 1 + len(more)
    agent.step(lineage, "mail").expect(403, "refused")
    agent.post("labels", step=step, labels=["late"]).expect(409, "already-recorded")


def test_only_a_choice_of_parents_keeps_a_label_away(agent, lineage):
    step = agent.step(lineage, "draft", key="d").expect(201)["ref"]
    draft = agent.post("outcomes", step=step, fields={"text": "hi"}).expect(201)["ref"]
    agent.ran(lineage, "read", ["pii"])
    sent = agent.step(lineage, "mail", parents=[{"ref": draft, "takes": ["text"]}]).expect(201)
    assert agent.node(sent["ref"])["takes"] == {draft: ["text"]}
    agent.step(lineage, "mail", parents=["d"], run_labels=True).expect(403, "refused")
    afresh = agent.step(lineage, "mail", run_labels=False).expect(201)
    assert agent.node(afresh["ref"])["parents"] == []


def test_an_outcome_has_the_labels_of_the_steps_inside(agent, lineage):
    outer = agent.step(lineage, "research").expect(201)["ref"]
    inner = agent.ran(lineage, "read", ["pii"])
    outcome = agent.post("outcomes", step=outer, inside=[inner]).expect(201)["ref"]
    agent.step(lineage, "mail", parents=[outcome]).expect(403, "refused")


def test_parallel_callers_on_one_run_lose_no_label(agent, lineage):
    def work(number):
        agent.ran(lineage, "read", [f"l{number}"])
        # Its own label is on record, whatever the others are doing.
        after = agent.step(lineage, "next").expect(201)["ref"]
        assert f"{BANK}:l{number}" in agent.node(after)["envelope"]["labels"]

    with ThreadPoolExecutor(8) as pool:
        [*pool.map(work, range(24))]
    last = agent.node(agent.step(lineage, "last").expect(201)["ref"])
    assert set(last["envelope"]["labels"]) == {f"{BANK}:l{number}" for number in range(24)}


def test_numbers_keep_every_digit(json_site, agent, lineage):
    numbers = "[10.50,0.1,1E3,123456789012345678901234567890,0.12345678901234567890123,-0.0]"
    body = f'{{"lineage":"{lineage}","kind":"tool","name":"sum","fields":{{"n":{numbers}}}}}'
    ref = agent.post("steps", body.encode()).expect(201)["ref"]
    assert numbers.encode() in agent.get(f"nodes/{ref}").raw
    over = body.replace('"sum"', '"wire"').replace('"n"', '"amount":1000.0000000000000000001,"n"')
    agent.post("steps", over.encode()).expect(403, "refused")

    fields = {"amount": Decimal("9.50"), "text": "9.50 \u00e9\x1b"}
    json_site.bank.run(lineage).commit("tool", "quote", fields, key="q")
    printed = cli("query", "--lineage", lineage, "--json", "-C", json_site.peers[BANK]).out
    rows = [json.loads(line, parse_float=Decimal) for line in printed.splitlines()]
    assert rows == agent.nodes(f"lineage={lineage}")
    assert r'{"amount":9.50,"text":"9.50 \u00e9\u001b"}' in printed


def test_a_closed_run_refuses_steps(agent, lineage):
    agent.ran(lineage, "read")
    agent.post("steps", lineage=lineage, kind="close", name="close").expect(201)
    assert agent.step(lineage, "read").expect(403, "refused")["rules"] == ["builtin:closed"]


def test_an_observed_step_can_have_an_outcome(agent, lineage):
    assert agent.node(agent.ran(lineage, "read", observed=True))["observed"]


def test_a_token_is_held_to_its_scope_actor_and_lineage(caller, agent, lineage):
    outside = agent.step(lineage, "read").expect(201)["ref"]
    narrow, reader = caller("agent", "other", lineage=f"{lineage}/own"), caller("reader", "r")
    narrow.step(lineage, "read").expect(403, "forbidden")
    narrow.step(f"{lineage}/own", "read", actor="clerk").expect(403, "forbidden")
    narrow.get(f"nodes/{outside}").expect(404, "not-found")
    narrow.post("outcomes", step=outside).expect(404, "not-found")
    assert narrow.nodes("") == []
    reader.step(lineage, "read").expect(403, "forbidden")
    reader.post("outcomes", step=outside).expect(403, "forbidden")
    agent.step(f"{VENDOR}/run", "read").expect(400, "lineage-not-owned")
    assert [row["ref"] for row in reader.nodes(f"lineage={lineage}")] == [outside]


def test_two_companies_delegate_and_an_auditor_verifies(
    json_site, agent, vendor, lineage, tmp_path
):
    agent.ran(lineage, "read", ["pii"])
    order = {"lineage": lineage, "name": "screen", "to": VENDOR, "key": "order"}
    order |= {"scope": ["screen", "lookup"], "expires": "1h", "fields": {"payee": "Acme"}}
    sent = agent.post("delegations", **order).expect(201)["ref"]
    assert agent.post("delegations", **order).expect(201)["ref"] == sent
    agent.post("results", ref=sent).expect(404, "not-found")

    job = vendor.post("jobs", delegation=sent).expect(200)
    assert job["request"]["fields"] == {"payee": "Acme"}
    assert vendor.step(job["lineage"], "wipe").expect(403, "refused")["rules"] == ["builtin:scope"]
    lookup = vendor.node(vendor.ran(job["lineage"], "lookup"))
    assert {PII, f"{VENDOR}:from:{BANK}"} <= set(lookup["envelope"]["labels"])
    vendor.post("replies", delegation=sent, fields={"secret": 1}).expect(403, "refused")
    answer = {"delegation": sent, "fields": {"risk": 0.25}, "key": "reply"}
    reply = vendor.post("replies", **answer).expect(201)["ref"]
    assert vendor.post("replies", **answer).expect(201)["ref"] == reply

    result = agent.post("results", ref=reply).expect(201)
    assert (result["record"]["status"], result["fields"]) == ("ok", {"risk": Decimal("0.25")})
    assert agent.post("results", ref=sent).expect(201)["ref"] == result["ref"]
    wire = agent.step(lineage, "wire", {"amount": 900}).expect(201)["ref"]

    grants = [tmp_path / "bank.grant", tmp_path / "vendor.grant"]
    json_site.bank.create_grant(BANK, out=grants[0], reveal_all=True)
    json_site.vendor.create_grant(VENDOR, out=grants[1], reveal_all=True)
    json_site.vendor.anchor()
    json_site.bank.anchor()
    trust, out = json_site.peers[BANK] / "federation.txt", tmp_path / "wire.fedproof"
    fednode.fetch(wire, grants=grants, trust=trust, out=out)
    report = fednode.verify(out, trust=trust, expect=[wire])
    assert report.verdict == "verified", report.findings
    assert {sent, lookup["ref"], reply, result["ref"]} <= {node.ref for node in report.nodes}


def test_a_late_reply_brings_its_labels_into_the_runs_new_zone(agent, vendor, lineage):
    sent = agent.post("delegations", lineage=lineage, name="ask", to=VENDOR).expect(201)["ref"]
    move = {"lineage": lineage, "kind": "zone_transition", "name": "move", "zone": "payments"}
    agent.post("steps", **move).expect(201)
    vendor.post("replies", delegation=sent, labels=["guess"]).expect(201)
    agent.post("results", ref=sent).expect(201)
    assert agent.step(lineage, "pay").expect(403, "refused")["rules"] == ["builtin:zone"]
    agent.post("steps", **move, record={"source": "default"}).expect(201)
    paid = agent.node(agent.step(lineage, "pay").expect(201)["ref"])
    assert f"{VENDOR}:guess" in paid["envelope"]["labels"]


def test_a_delegate_can_say_no_and_a_delegation_can_be_refused(agent, vendor, lineage):
    order = {"lineage": lineage, "name": "screen", "to": VENDOR}
    agent.post("delegations", fields={"secret": 1}, **order).expect(403, "refused")
    sent = agent.post("delegations", **order).expect(201)["ref"]
    agent.post("outcomes", step=sent).expect(400, "invalid-input")
    reply = vendor.post("replies", delegation=sent, status="refused").expect(201)["ref"]
    assert agent.post("results", ref=reply).expect(201)["record"]["status"] == "refused"
    agent.post("jobs", delegation=reply).expect(400, "invalid-input")


def test_delegated_work_is_by_the_named_delegate(json_site, agent, lineage):
    order = {"lineage": lineage, "name": "screen", "to": VENDOR, "delegate": "named"}
    sent = agent.post("delegations", **order).expect(201)["ref"]
    with closing(JsonCaller(json_site.peers[VENDOR] / "owner.token")) as owner:
        job = owner.post("jobs", delegation=sent).expect(200)
        owner.ran(job["lineage"], "lookup")
        owner.post("replies", delegation=sent).expect(201)
        assert [row["actor"] for row in owner.nodes(f"lineage={job['lineage']}")] == ["named"] * 3
