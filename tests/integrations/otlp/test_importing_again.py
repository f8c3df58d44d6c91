"""Importing over what a run already has: from a stopped import, a release, or before an erasure."""

import json
import shlex

import pytest

import fednode
from fednode.errors import InvalidInput, KeyConflict, LimitExceeded
from fednode.integrations.importing import import_file
from fednode.integrations.otlp import importing, mapping
from tests.integrations.otlp.test_import import RUN, TRACE, request, span
from tests.released.versions import RELEASES, installed
from tests.support.peers import BANK, cli

SECRET = "DE89 3704 0044 0532"
CHAT = {"gen_ai.operation.name": "chat"}


def wire(number, arguments):
    tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "wire"}
    return span(number, 0, tool | {"gen_ai.tool.call.arguments": json.dumps(arguments)})


def logs(*said):
    records = [
        {"traceId": TRACE, "spanId": f"{number:016x}", "eventName": "gen_ai.user.message"}
        | {"body": {"stringValue": text}}
        for number, text in said
    ]
    return {"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}


def stored(peer):
    return str([node.fields for node in peer.query(RUN)])


def test_the_summary_counts_the_file_and_its_command_draws_it(peer, shared, tmp_path):
    peer.close()
    bank = (tmp_path / "bank").rename(tmp_path / "the bank")
    command = ("import", shared / "samples/traces/claude-code.json", "--lineage", RUN, "-C", bank)
    said = cli(*command).out
    assert "2 runs, 9 prompts, 9 tool calls and 1 failure" in said and "Bash (5)" in said
    assert "ToolSearch" in cli(*shlex.split(said.rpartition("with: fednode")[2])).out
    row = cli(*command, "--json").json
    assert (row["valid"], row["lineage"], row["nodes"], row["replayed"]) == (True, RUN, 404, True)
    assert (row["tools"]["Bash"], row["failures"], row["already_stored"]) == (5, 1, 202)


def test_a_late_record_becomes_a_child_once(peer, take):
    chat = request(span(1, 0, CHAT))
    take(chat | logs((1, "joined")))
    late = logs((1, "joined"), (1, "late"), (2, "lost"), (0, "loose"))
    summary = take(late).summary
    assert (summary.records_as_children, sorted(summary.skipped.values())) == (1, [1, 1, 1])
    assert all(take(same).replayed for same in (late, chat, chat | late))
    assert take(chat | logs((1, "later"))).summary.records_as_children == 1
    parent, *children = (node for node in peer.query(RUN) if node.kind != "outcome")
    assert [child.parents for child in children] == [[parent.ref]] * 2
    assert [stored(peer).count(f"'{text}'") for text in ("joined", "late", "later")] == [1, 1, 1]


def test_what_the_release_stored_stays_as_it_is(shared, tmp_path):
    released, bank = installed(RELEASES[0]), tmp_path / "bank"
    released.cli("init", bank, "--prefix", BANK)
    names = ("openai-content-in-logs", "adk-tools-on-spans", "strands-span-events", "claude-code")
    files = [shared / f"samples/traces/{name}.json" for name in names]
    files += (shared / "samples/otlp-openinference-langchain-rag.json", tmp_path / "wire.json")
    files[-1].write_text(json.dumps(request(wire(1, {"from": "a", "to": "b"}))))
    each = "import_file(peer, file, sys.argv[2]) for file in sys.argv[3:]"
    imports = "import sys, fednode; from fednode.integrations.importing import import_file"
    program = f"{imports}\nwith fednode.open(sys.argv[1]) as peer: [{each}]"
    released.run("-c", program, bank, RUN, *files)
    with fednode.open(bank) as peer:
        before = list(peer.query(RUN))
        summaries = [import_file(peer, file, RUN).summary for file in files]
        assert sum(one.earlier_mapping for one in summaries) == len(before) / 2
        assert summaries[0].skipped == {"log records of spans that an earlier mapping stored": 8}
        files[-1].write_text(json.dumps(request(wire(1, {"from": "b", "to": "a"}))))
        with pytest.raises(KeyConflict):
            import_file(peer, files[-1], RUN)
        assert list(peer.query(RUN)) == before
    assert "new lineage" in cli("import", files[0], "--lineage", RUN, "-C", bank).out


def test_a_later_mapping_is_no_conflict_either(take, monkeypatch):
    file = request(span(1, 0, CHAT), wire(2, {"amount": 5})) | logs((1, "hello"))
    first = take(file)
    monkeypatch.setattr(mapping, "VERSION", mapping.VERSION + 1)
    monkeypatch.setattr(mapping, "_name", lambda *_: "renamed")
    again = take([file, logs((1, "late"))])
    assert (again.nodes, again.replayed, again.summary.earlier_mapping) == (first.nodes, True, 2)


@pytest.mark.parametrize(
    "other",
    [
        wire(1, {"amount": 7, "fee": 7}),
        wire(1, {"amount": 5}),
        wire(1, {"amount": 5, "fee": 7, "to": "x"}),
        wire(1, {"amount": 5, "fee": 7}) | {"status": {"code": 2}},
    ],
)
def test_a_span_that_differs_is_a_conflict(peer, take, other):
    first = take(request(wire(1, {"amount": 5, "fee": 7})))
    with pytest.raises(KeyConflict):
        take(request(span(2), other))
    assert list(peer.query(RUN)) == first.nodes


def test_nothing_erased_comes_back_through_a_record_or_a_call(peer, take):
    call = {"type": "tool_call", "id": "c1", "name": "pay", "arguments": {"iban": SECRET}}
    result = {"type": "tool_call_response", "id": "c1", "response": "paid"}

    def chat(number, side, part):
        messages = {f"gen_ai.{side}.messages": json.dumps([{"role": "tool", "parts": [part]}])}
        times = {"startTimeUnixNano": number * 10**9, "endTimeUnixNano": number * 10**9 + 5000}
        return span(number, 0, CHAT | messages, **times)

    first = request(chat(1, "output", call)) | logs((1, SECRET))
    take(first)
    peer.erase(RUN, ["messages"])
    summary = take([first, request(chat(2, "input", result))]).summary
    assert (summary.erased, summary.new_nodes, summary.skipped.total()) == (1, 2, 2)
    assert take(logs((2, SECRET))).replayed
    assert SECRET not in stored(peer)
    peer.erase(RUN, ["log_records", "span"])
    assert take(first).summary.erased == 1


def test_a_stopped_import_says_so_and_is_finished_by_the_next(peer, shared, monkeypatch, capsys):
    from fednode.cli.import_report import watched

    def graph(lineage):
        nodes = {node.ref: node for node in peer.query(lineage)}
        return {one.key: [nodes[ref].key for ref in one.parents] for one in nodes.values()}

    monkeypatch.setattr(importing, "_BATCH_NODES", 2)
    file = shared / "samples/traces/openai-content-in-logs.json"
    whole = import_file(peer, file, RUN)
    for nodes in range(2, len(whole.nodes), 2):
        with pytest.raises(KeyboardInterrupt), watched() as tell:

            def stop(stage, done, total, nodes=nodes):
                tell(stage, done, total)
                if (stage, done) == (importing.STORING, nodes):
                    raise KeyboardInterrupt

            import_file(peer, file, f"{BANK}/{nodes}", progress=stop)
        assert f"at least {nodes} of 8 new nodes" in capsys.readouterr().err
        assert import_file(peer, file, f"{BANK}/{nodes}").summary.tools == whole.summary.tools
        assert graph(f"{BANK}/{nodes}") == graph(RUN)


def test_what_would_stop_an_import_is_found_before_its_first_batch(peer, take, monkeypatch):
    monkeypatch.setattr(importing, "_BATCH_NODES", 2)
    peer.run(f"{RUN}/{TRACE}").close()
    before = list(peer.query(RUN))
    with pytest.raises(InvalidInput, match="closed"):
        take(request(span(1, traceId="01" * 16), span(2)))
    vast = request(*map(span, range(1, 200)))
    vast["resourceSpans"][0]["resource"] = span(1, 0, {"large": "x" * 2**20})
    with pytest.raises(LimitExceeded, match="resource"):
        take(vast)
    assert list(peer.query(RUN)) == before
