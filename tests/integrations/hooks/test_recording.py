"""What a conversation leaves in the log, and what the host is told."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import fednode
from fednode.graph.fields.exact_json import exact_fields, write_json
from fednode.graph.names import check_lineage, is_reserved
from fednode.integrations.hooks import hosts
from fednode.integrations.hooks.events import escaped
from tests.integrations.hooks.conversations import POLICY
from tests.support.peers import eventually


@pytest.mark.parametrize("host", hosts.HOSTS)
def test_a_conversation_is_a_run_that_verifies(talk_by_process, bank, host, tmp_path):
    chat, is_cursor = talk_by_process(host), host == "cursor"
    assert chat.send(hosts.PROMPT, prompt="Go").json == ({"continue": True} if is_cursor else {})
    assert chat.call("browse", "a").json == ({"permission": "allow"} if is_cursor else {})
    assert chat.result("browse", "a").json == {}
    refused = chat.call("mail", expect=2)
    assert "No mail after a web page." in refused.err
    assert refused.json["permission"] == "deny" if is_cursor else refused.out == ""
    chat.call("declined by the user")
    chat.send(hosts.TURN_END, last_assistant_message="Done")
    assert chat.steps() == [
        ("user-prompt", "ok"),
        ("browse", "ok"),
        ("declined by the user", "interrupted"),
    ]
    assert chat.nodes("outcome")[0].fields == {"result": "out"}
    bank.peer.disclose(chat.lineage, out=tmp_path / "proof", reveal_all=True)
    report = fednode.verify(tmp_path / "proof", trust=bank.directory / "federation.txt")
    assert report.verdict == "verified"


@pytest.mark.parametrize("host", ["claude-code", "gemini"])
def test_an_approval_admits_one_repeat_under_a_new_id(talk, bank, host):
    chat = talk(host)
    told = chat.call("deploy", expect=2).err
    assert "A person decides that." in told and "repeat this call exactly" in told
    bank.peer.approve(re.search(r"fednode approve (\S+)`", told)[1], actor="lead")
    chat.call("deploy", "second")
    chat.call("deploy", "second", expect=2)
    chat.result("deploy", "second")
    chat.call("deploy", "second", expect=2)
    assert chat.steps() == [("deploy", "ok")]


@pytest.mark.parametrize(("answer", "status"), [("approve", 0), ("deny", 2)])
def test_a_call_can_wait_for_its_answer(talk, bank, answer, status):
    chat = talk()
    chat.options += ["--wait", "100"]
    with ThreadPoolExecutor() as pool:
        held = pool.submit(chat.call, "deploy", expect=status)
        getattr(bank.peer, answer)(eventually(lambda: chat.nodes("refusal"))[0], actor="lead")
        assert ("Denied by lead" in held.result().err) == (answer == "deny")


def test_a_wait_that_ends_says_how_to_go_on(talk):
    chat = talk()
    chat.options += ["--wait=0.05"]
    assert "fednode approve" in chat.call("deploy", expect=2).err


def test_numbers_keep_every_digit_and_still_match_their_step(talk):
    chat, numbers = (
        talk("gemini"),
        '{"a":0.10000000000000000001,"b":123456789012345678901234567890}',
    )
    for meaning in (hosts.CALL, hosts.RESULT):
        event = chat.event(meaning, tool_name="pay", tool_input="?", tool_response={"error": "no"})
        chat.send_text(event.replace('"?"', numbers))
    (step,) = chat.nodes("tool")
    assert re.sub(rb"\s", b"", write_json(exact_fields(step))) == numbers.encode()
    assert step.outcome["status"] == "failed"


def test_calls_with_no_id_are_matched_by_their_fields(talk):
    chat = talk("gemini")
    for command in ("one", "two", "one"):
        chat.call(command)
    chat.result("one")
    assert chat.steps() == [("one", None), ("two", None), ("one", "ok")]


def test_an_id_that_was_used_before_is_judged_again(talk):
    chat = talk()
    chat.call("mail", "0")
    chat.call("mail", "0")
    chat.call("browse", "0")
    chat.result("browse", "0")
    chat.call("mail", "0", expect=2)
    assert chat.steps() == [("mail", None), ("mail", None), ("browse", "ok")]


def test_failures_and_declined_calls_end_their_steps(talk):
    chat = talk()
    chat.call("fails", "a")
    chat.tool(hosts.FAILURE, "fails", "a", error="Exit code 3")
    chat.call("declined", "b")
    chat.tool(hosts.DECLINED, "declined", "b", reason="No")
    chat.call("forbidden", "c", expect=2)
    chat.tool(hosts.FAILURE, "forbidden", "c", error="Blocked by a hook")
    assert chat.steps() == [("fails", "failed"), ("declined", "refused")]
    assert chat.nodes("outcome")[0].fields == {"error": "Exit code 3"}


@pytest.mark.parametrize("was_admitted", [True, False])
@pytest.mark.parametrize(("ran", "status"), [("browse", 0), ("browse forbidden", 2)])
def test_what_really_ran_is_judged_and_labels_the_run(talk, was_admitted, ran, status):
    chat = talk()
    if was_admitted:
        chat.call("harmless", "a")
    chat.result(ran, "a", expect=status)
    steps = {node.fields["command"]: node for node in chat.nodes("tool")}
    assert steps[ran].outcome["status"] == "ok"
    assert steps[ran].observed == bool(status) == bool(chat.nodes("refusal"))
    assert "bank.example:ran-unjudged" in steps[ran].envelope.labels
    assert not was_admitted or steps["harmless"].outcome["status"] == "interrupted"
    assert "No mail" in chat.call("mail", expect=2).err
    chat.call("anything else")


def test_a_result_that_comes_after_its_turn_is_kept(talk):
    chat = talk("codex")
    chat.call("slow", "a")
    chat.send(hosts.TURN_END)
    chat.result("slow", "a", output="late")
    assert chat.nodes("outcome")[-1].fields == {"result": "late"}


def test_a_turns_end_leaves_a_working_sub_agent_alone(talk):
    chat, agent = talk(), {"agent_id": "x", "agent_type": "helper"}
    chat.send(hosts.AGENT_START, **agent)
    chat.call("slow", "a")
    chat.send(hosts.TURN_END)
    chat.result("slow", "a")
    chat.send(hosts.AGENT_END, **agent, last_assistant_message="Found it")
    assert chat.steps() == [("sub-agent", "ok"), ("slow", "ok")]


@pytest.mark.parametrize("end_is_lost", [False, True])
def test_labels_cross_to_and_from_a_sub_agent_with_an_id_of_its_own(talk, end_is_lost):
    parent, first, second = talk("cursor"), talk("cursor"), talk("cursor")
    parent.send(hosts.PROMPT, prompt="Go")
    parent.send(hosts.AGENT_START, subagent_id="1\n1", parent_conversation_id=parent.id)
    first.call("browse")
    if not end_is_lost:
        parent.send(hosts.AGENT_END, subagent_id="1\n1")
    parent.call("mail", expect=2)
    parent.send(hosts.AGENT_START, subagent_id="2")
    second.call("mail", expect=2)
    for agent in ("1\n1", "2"):
        parent.send(hosts.AGENT_END, subagent_id=agent)
    talk("cursor").call("mail")


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("fork", '{"forkedFrom": {"sessionId": "%s"}}'),
        ("clear", '{"content": "The plan. Or read the full transcript at: /a b/%s.jsonl\\n"}'),
    ],
)
def test_a_run_has_the_labels_of_the_one_that_its_transcript_names(talk, tmp_path, source, line):
    origin, fork, transcript = talk(), talk(), tmp_path / "transcript.jsonl"
    origin.call("browse")
    transcript.write_text(line % origin.id)
    fork.send(hosts.SESSION, source=source)
    for _ in range(2):
        fork.tool(hosts.CALL, "mail", expect=2, transcript_path=str(transcript))
    (link,) = (node for node in fork.nodes("prompt") if node.name == "carry-labels")
    assert link.parents == [origin.nodes()[0].ref]


@pytest.mark.parametrize("host", ["claude-code", "cursor"])
def test_a_refused_carry_blocks_every_time(talk, bank, tmp_path, host):
    origin, heir, transcript = talk(host), talk(host), tmp_path / "transcript.jsonl"
    origin.call("browse")
    origin.send(hosts.AGENT_START, agent_id="a")
    transcript.write_text(json.dumps({"sessionId": origin.id}))
    if host != "cursor":
        heir.send(hosts.SESSION, source="fork")
    bank.peer.set_policy(
        f"""{POLICY}[[rule]]\nname = "x"\nrequire = 'node.name != "carry-labels"'"""
    )
    try:
        for _ in range(2):
            heir.tool(hosts.CALL, "mail", expect=2, transcript_path=str(transcript))
    finally:
        bank.peer.set_policy(POLICY)
        origin.send(hosts.AGENT_END, agent_id="a")


@pytest.mark.parametrize("is_fork", [False, True])
def test_an_unjudged_call_labels_a_run_that_may_not_carry(talk, bank, tmp_path, is_fork):
    origin, chat, transcript = talk(), talk(), tmp_path / "transcript.jsonl"
    origin.call("browse")
    transcript.write_text(json.dumps({"sessionId": origin.id}) * is_fork)
    bank.peer.set_policy(
        f"""{POLICY}[[rule]]\nname = "x"\nrequire = 'node.name != "carry-labels"'"""
    )
    try:
        ran = "forbidden" if is_fork else "forbidden browse"
        told = chat.tool(hosts.RESULT, ran, expect=2, transcript_path=str(transcript))
        assert "ran without being admitted" in told.err
        assert "No mail" in chat.call("mail", expect=2).err
        chat.call("first")
        chat.call("second")
        assert "No mail" in chat.call("mail", expect=2).err
    finally:
        bank.peer.set_policy(POLICY)
    declared = [node.header.core.labels[:] for node in chat.nodes("tool") if not node.observed]
    assert declared == [["ran-unjudged", "web"], []]


@pytest.mark.parametrize("only_ends", [False, True])
def test_a_sub_agent_that_outlives_a_clear_brings_its_labels(talk, only_ends):
    old, new = talk(), talk()
    old.send(hosts.AGENT_START, agent_id=old.id)
    old.tool(hosts.CALL, "browse", agent_id=old.id)
    new.send(hosts.SESSION, source="clear")
    new.call("mail")
    if not only_ends:
        new.tool(hosts.CALL, "mail", expect=2, agent_id=old.id)
    new.send(hosts.AGENT_END, agent_id=old.id)
    new.call("mail", expect=2)
    assert old.steps()[0] == ("sub-agent", "ok")


@pytest.mark.parametrize(
    ("given", "fields"),
    [
        ("text", {"input": "text"}),
        ([1], {"input": [1]}),
        (None, {}),
        (OURS := dict.fromkeys(["labels", "parents", "observed", "key", "lineage"], "a"), OURS),
    ],
)
def test_any_input_is_only_fields(talk, given, fields):
    chat = talk()
    chat.call("browse")
    for meaning in (hosts.CALL, hosts.RESULT):
        chat.send(meaning, tool_name="odd", tool_input=given)
    _, step = chat.nodes("tool")
    assert (step.fields, step.outcome["status"]) == (fields, "ok")
    assert [*step.envelope.labels] == ["bank.example:web"]


def test_a_resumed_conversation_is_the_same_run(talk):
    chat = talk("gemini")
    chat.call("browse")
    chat.send(hosts.SESSION, source="resume")
    chat.call("mail", expect=2)
    assert chat.steps() == [("browse", None)]


def test_a_past_that_cannot_be_found_is_a_label(talk):
    chat = talk()
    chat.send(hosts.SESSION, source="fork")
    chat.call("anything")
    assert "bank.example:unknown-history" in chat.nodes("tool")[0].envelope.labels


def test_no_two_ids_share_a_run():
    ids = ["a", "A", "a/b", "a=2Fb", "..", ".", "_log", "=5Flog", "é", "\ud800", "a b", "a\0"]
    lineages = {check_lineage(f"bank.example/{escaped(one)}") for one in ids}
    assert len(lineages) == len(ids)
    assert all(one.count("/") == 1 and not is_reserved(one) for one in lineages)


def test_cursor_is_understood_when_it_runs_claude_codes_hooks(talk_by_process):
    cursor, claude = talk_by_process("cursor"), talk_by_process()
    event = cursor.event(hosts.CALL, tool_name="MCP:t", tool_input='{"a":1}', cursor_version="3")
    assert claude.send_text(event).json == {"permission": "allow"}
    assert cursor.nodes()[0].fields == {"a": 1}
