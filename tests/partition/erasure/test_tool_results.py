"""Whole results of tools: their format is no copy, their keys are, and a late one may be."""

from importlib.resources import files

import pytest

import fednode
from fednode.integrations.hooks import setup
from fednode.integrations.proxy.calls import DEFINITION, SERVER
from fednode.peer.directory import init_directory
from tests.support.audited import only_served
from tests.support.peers import BANK, VENDOR, cli

IBAN, KEY, PASSWORD = "NL91ABNA0417164300", "sk-live-REAL998877", "pw hunter2-SECRET-991"
RUN, OTHER = f"{BANK}/run", f"{BANK}/other"
DIGEST = "sha256:" + "658bc8c7" * 8
SCHEMA = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {"file_path": {"type": "string"}, "content": {"type": "string"}},
    "required": ["file_path", "content"],
}


@pytest.fixture
def folder(tmp_path):
    return init_directory(tmp_path / "bank", BANK).path


@pytest.fixture
def alone(folder):
    with fednode.open(folder) as peer:
        yield peer


@pytest.fixture
def out(tmp_path):
    return tmp_path / "bundle"


def start(peer, lineage, name, **fields):
    return peer.commit(fednode.Proposal("tool", lineage, name, fields=fields))


def end(peer, step, **fields):
    return peer.commit(
        fednode.Proposal("outcome", step.lineage, step.name, parents=[step], fields=fields)
    )


def read_through_proxy(peer, lineage, path, text):
    tools = [{"name": "read_file", "description": "Reads a file.", "inputSchema": SCHEMA}]
    listing = {"tools": tools, "definitions": {"read_file": DIGEST}, SERVER: "filesystem"}
    end(peer, start(peer, lineage, "tools/list", **listing))
    step = start(peer, lineage, "read_file", path=path, **{DEFINITION: DIGEST})
    end(peer, step, content=[{"type": "text", "text": text}], structuredContent={"content": text})


def test_a_format_closes_no_policy_and_no_other_run(alone, out):
    alone.set_policy((files(setup) / "starter-policy.toml").read_text())
    for lineage, path, text in (RUN, "a/one.txt", f"{PASSWORD}\n"), (OTHER, "b/two.txt", "tea\n"):
        read_through_proxy(alone, lineage, path, text)
        step = start(alone, lineage, "Write", mode="content")
        end(alone, step, result={"type": "create", "role": "assistant"})
    called = {"type": "tool_use", "name": "WebFetch", "input": {"sort": "include_pattern"}}
    end(alone, start(alone, RUN, "ask", chat=[called]))
    end(alone, start(alone, RUN, "echo", message=PASSWORD))
    left = alone.disclose(RUN, out=out, reveal_all=True, withhold=["content", "chat", "name"])
    assert left.lacking == [] and PASSWORD.encode() not in out.read_bytes()
    erased = alone.erase(RUN, all_fields=True, with_copies=True)
    assert ({one.run for one in erased.erased}, erased.complete) == ({RUN}, True)
    left = alone.disclose(OTHER, out=out, reveal_all=True)
    assert (left.withheld, left.lacking) == ([], [])


def test_a_key_inside_a_result_is_sought(alone, out):
    file = {"content": f"DEBUG=1\nKEY={KEY}\n", "numLines": 2}
    read = end(alone, start(alone, RUN, "Read"), result={"type": "text", "file": file})
    end(alone, start(alone, RUN, "Bash", command=f"echo {KEY} > copy", cwd="/somewhere"))
    terms = {"out": out, "reveal_all": True}
    assert alone.disclose(RUN, withhold=["result"], **terms).opened == ["cwd"]
    assert alone.erase(read, ["result"], with_copies=True).complete
    assert alone.disclose(RUN, **terms).opened == ["cwd"]


@pytest.mark.parametrize(
    ("text", "is_needed"),
    [
        (f"require = 'node.name != \"{IBAN}\"'", True),
        (f"require = 'true'\nreason = 'Not to {IBAN}.'", True),
        (f"require = 'true' # {IBAN}", False),
    ],
)
def test_a_value_that_closes_a_policy_is_named_and_asked_about(folder, out, text, is_needed):
    with fednode.open(folder) as peer:
        policy = peer.set_policy(f"[[rule]]\nname = 'r'\n{text}")
        end(peer, start(peer, RUN, "wire", memo=f"rent to {IBAN}", payee="Erika Mustermann"))
        listed = peer.erase(RUN, all_fields=True, preview=True)
    assert (listed.still_held, listed.in_policies) == ([policy.ref], ["memo"] * is_needed)
    withheld = ("--withhold", "memo", "--withhold", "payee", "--preview", "-C", folder)
    said = cli("disclose", RUN, *withheld).out
    assert ("a policy's text (it has the value of memo)" in said) == is_needed
    assert ("are insufficient" in said) == is_needed
    said = cli("erase", RUN, "--all-fields", "-C", folder, stdin=b"", expect=3 - is_needed).out
    assert ("A policy's text has the value of memo." in said) == is_needed


def test_a_result_that_comes_after_an_erasure_stays_closed(folder, out):
    erase = ("erase", RUN, "--field", "account", "-C", folder)
    with fednode.open(folder) as peer:
        end(peer, start(peer, RUN, "wire", account=IBAN), receipt="early")
        steps = start(peer, RUN, "find", account=IBAN), start(peer, OTHER, "ask", text=IBAN)
    said = cli(*erase, "--with-copies", "--yes").out
    assert f"may repeat it:\n  {steps[0].ref}\n  {steps[1].ref}\n" in said
    with fednode.open(folder) as peer:
        late = [end(peer, step, receipt=f"found {IBAN}") for step in steps]
        assert peer.create_grant(RUN, out=out, reveal_all=True).copies == ["receipt"]
    said = cli("disclose", RUN, OTHER, "--reveal-all", "--out", out, "-C", folder).out
    assert IBAN.encode() not in out.read_bytes()
    assert "opened in some nodes and withheld in others: receipt" in said
    assert cli(*erase, expect=3).out.count("the field receipt. It came after the erasure") == 2
    erased = cli(*erase, "--with-copies", "--yes", "--json").json["erased"]
    assert [row["ref"] for row in erased] == [one.ref for one in late]
    assert "Nothing was left to erase." in cli(*erase).out


@only_served
def test_a_reply_that_comes_after_an_erasure_stays_closed(site, bank, run, out):
    account = f"NL91-{run.lineage[::-1]}"
    order = run.delegate("screen", to=VENDOR, fields={"account": account})
    job = site.vendor.accept(order, actor="screener")
    given = job.request.fields["account"]
    bank.erase(order, ["account"])
    reply = job.reply(echo=given)
    run.receive(reply.ref)
    bank.disclose(run.lineage, out=out, reveal_all=True)
    assert account.encode() not in out.read_bytes()
    assert reply.ref in bank.erase(order, ["account"]).still_held
