"""A wrong request gets a clear 4xx and stores nothing."""

import json
import logging
from typing import get_args

import pytest

import fednode
from fednode import errors
from fednode.graph.proposal import Proposal
from fednode.partition.auth.caller import PROPOSED_KINDS
from fednode.sdk.client import seen_secrets
from fednode.web.json_api.failures import status_for
from fednode.web.json_api.requests import NewStep, StepKind
from fednode.web.json_api.routes import answer
from tests.support.peers import BANK

START = b'{"lineage": "bank.example/wrong", "kind": "tool", "name": "n", '
WRONG_STEPS = {
    "empty": b"",
    "a list": b"[]",
    "cut short": START,
    "two objects": START + b'"key": "k"} {}',
    "UTF-16": (START + b'"key": "k"}').decode().encode("utf-16"),
    "Latin-1": START + b'"fields": {"a": "\xe9"}}',
    "no name": b'{"lineage": "bank.example/wrong", "kind": "tool"}',
    "kind": START.replace(b"tool", b"outcome") + b'"key": "k"}',
    "surrogate kind": START.replace(b"tool", b"\\ud800") + b'"key": "k"}',
    **{
        rest[:40].decode(): START + rest + b"}"
        for rest in (
            b'"lables": ["pii"]',
            b'"labels": "pii"',
            b'"labels": [1]',
            b'"labels": ["\\ud800"]',
            b'"\\ud800": 1',
            b'"name": "again"',
            b'"peer_places": false',
            b'"run_labels": 0',
            b'"key": ""',
            b'"key": "\\u0000"',
            b'"fields": [1]',
            b'"fields": {"": 1}',
            b'"fields": {"\\udc00": 1}',
            b'"fields": {"fednode:types": {}}',
            b'"fields": {"fednode:self": 1}',
            b'"fields": {"a": NaN}',
            b'"fields": {"a": {"b": 1, "b": 2}}',
            b'"fields": {"a": 1e99999}',
            b'"fields": {"a": [' + b"1e4000," * 20_000 + b"1]}",
            b'"fields": {"a": ' + b"9" * 5000 + b"}",
            b'"fields": {"deep": ' + b"[" * 300 + b"]" * 300 + b"}",
            b'"fields": {"deeper": ' + b"[" * 10**5 + b"]" * 10**5 + b"}",
            b'"fields": {"a": "?"}, "encodings": {"a": "base64"}',
            b'"encodings": {"absent": "base64"}',
            b'"record": {"a": 1.50}',
            b'"parents": ["absent"]',
            b'"parents": [{"ref": "\\ud800"}]',
            b'"under": "bank.example@sha256:00"',
            b'"predicate": ""',
            b'"share_with": ["nobody.example"]',
        )
    },
}


@pytest.mark.parametrize("body", WRONG_STEPS.values(), ids=WRONG_STEPS)
def test_a_wrong_step_is_rejected(agent, body):
    agent.post("steps", body).expect(400)
    assert agent.nodes(f"lineage={BANK}/wrong") == []


def test_what_a_step_may_hold(agent, lineage):
    fields = {"half": "\ud800", "nul": "\0", "deep": json.loads("[" * 200 + "]" * 200), "n": 1.5}
    step = {"lineage": lineage, "kind": "tool", "name": "n", "fields": fields}
    body = b"\xef\xbb\xbf" + json.dumps(step, indent=1).replace("\n", "\r\n").encode()
    assert agent.node(agent.post("steps", body).expect(201)["ref"])["fields"] == fields
    many = dict.fromkeys(map(str, range(5000)), 0)
    agent.step(lineage, "n", many).expect(413, "limit-exceeded")


def test_a_step_takes_each_key_and_kind_that_has_no_route_of_its_own():
    assert set(NewStep.__struct_fields__) == {
        *Proposal.__dataclass_fields__,
        "encodings",
        "sending",
    }
    others = {"outcome", "approval", "denial", "divergence"}
    assert set(get_args(StepKind)) == PROPOSED_KINDS - others


@pytest.mark.parametrize(
    ("method", "target", "status"),
    [
        ("GET", "/v1/step", 404),
        ("GET", "/v1/nodes/", 404),
        ("GET", "/v1/steps", 405),
        ("DELETE", "/v1/nodes/x", 405),
        ("POST", "/v1/openapi.json", 405),
        ("POST", "/v1/steps?labels=pii", 400),
        ("GET", "/v1/nodes/%ff", 400),
        ("GET", "/v1/nodes/x?ref=y", 400),
        ("GET", f"/v1/nodes/{BANK}/eu@sha256:{'0' * 64}", 404),
        ("GET", f"/v1/approvals/{BANK}@sha256:{'0' * 64}", 404),
        *(
            ("GET", f"/v1/approvals/{BANK}@sha256:{'0' * 64}?wait={wait}", 400)
            for wait in ("31", "-1", "nan", "inf", "1s", "")
        ),
    ],
)
def test_a_wrong_address(agent, method, target, status):
    agent.send(method, target, START + b'"key": "k"}' if method == "POST" else b"").expect(status)


@pytest.mark.parametrize("keys", [{}, {"key": "k"}, {"step": "s", "key": "k"}, {"lineage": BANK}])
def test_an_outcome_names_its_step_in_one_way(agent, keys):
    agent.post("outcomes", **keys).expect(400, "invalid-input")


def test_each_error_that_a_peer_can_answer_with_has_a_status():
    classes = [one for one in vars(errors).values() if isinstance(one, type)]
    statuses = {one: status_for(one("")) for one in classes if issubclass(one, Exception)}
    at_fault = {"error", "damaged", "malformed", "bad-file", "bad-manifest"}
    never_sent = {"not-a-peer", "directory-busy", "port-busy", "inherited", "in-doubt", "no-run"}
    never_sent |= {"step-failed", "unlinked", "payload-mismatch", "ungovernable"}
    assert {one.code for one in statuses if statuses[one] == 500} == at_fault | never_sent
    passing = {status for one, status in statuses.items() if one.retryable}
    assert passing == {409, 429, 503}


def test_a_fault_of_its_own_is_an_answer_and_logs_no_value(caplog):
    class Broken:
        partition = BANK

        def call(self, request, _reply):
            raise KeyError(request.proposals[0].fields[0].value)

    step = START + b'"fields": {"card": "4111-1111"}}'
    with caplog.at_level(logging.ERROR):
        status, body = answer(fednode.Peer(Broken()), "POST", "/v1/steps", step)
    assert (status, json.loads(body)["code"]) == (500, "error")
    assert "KeyError" in caplog.text
    assert "4111" not in caplog.text + body.decode()


def test_no_request_leaves_a_secret_in_the_process(json_site, lineage):
    """The SDK remembers a run's secrets, to mask them. No caller may plant one for another."""
    forged = f"fednode:unbound-secret:{'0' * 64}.{b'Mallory'.hex()}"
    for value in (forged, "Mallory"):
        step = {"lineage": lineage, "kind": "prompt", "name": "n", "fields": {"a": value}}
        assert answer(json_site.bank, "POST", "/v1/steps", json.dumps(step).encode())[0] == 201
    assert [node.fields["a"] for node in json_site.bank.query(lineage)] == [forged, "Mallory"]
    assert seen_secrets.known_in(lineage) == []
