"""Log records, in whatever order they and their spans come."""

import json
import zlib
from collections import Counter
from contextlib import closing
from dataclasses import replace
from itertools import permutations

import pytest

from fednode import Proposal
from fednode.daemon.services.otlp.holding import Holding
from fednode.errors import LimitExceeded
from fednode.graph.fields.values import decode_fields
from fednode.integrations.otlp import files
from fednode.integrations.otlp.importing import import_traces
from fednode.integrations.otlp.mapping import proposals_for
from fednode.integrations.otlp.spans import LogRecord, Span, joined
from fednode.integrations.otlp.split_calls import with_whole_calls
from fednode.integrations.otlp.stored_spans import Values
from fednode.partition.erasure.search import Search
from fednode.peer.config import OtlpConfig
from fednode.peer.directory import init_directory
from fednode.peer.directory_lock import EMBEDDED
from fednode.peer.open import OpenPeer
from fednode.store.tables.spans import HeldSpans
from tests.daemon.services.otlp.test_holding import RUN, RUNS, Site, site  # noqa: F401
from tests.daemon.services.otlp.test_keeping import assert_sound, on_both_stores, sweep
from tests.released import receiving
from tests.released.versions import RELEASES, installed
from tests.support.audited import files_holding
from tests.support.peers import BANK, cli

# ruff: noqa: F811

TRACE, SECRET = "ab" * 16, "DE89 3704 0044"


def span(number, parent=0):
    ids = (TRACE, f"{number:016x}", f"{parent:016x}" if parent else "")
    return Span(*ids, str(number), 1, 9, "ok", "", {"gen_ai.operation.name": "chat"}, [], {})


def said(text, number=2, time=5):
    body = {"content": text}
    return LogRecord(TRACE, f"{number:016x}", "gen_ai.user.message", time, body, {}, {})


def send(site, *sent, actor="shipper", lineage=RUNS, **bounds):
    holding = Holding(site.coordinator, OtlpConfig(**bounds))
    take = holding.take if isinstance(sent[0], Span) else holding.take_records
    return take(sent, lineage, actor)


def imported(site, spans, records, actor="shipper"):
    spans, records = joined(spans, records)
    file = files.TraceFile(with_whole_calls(spans), records, Counter())
    return import_traces(site.peer, file, RUNS, actor, lambda *_: None)


def steps(site, lineage=RUN):
    return [node for node in site.peer.query(lineage) if node.kind in ("prompt", "tool")]


def step(site, number):
    return next(node for node in steps(site) if node.key == f"otel:{number:016x}")


def children(site):
    return [node for node in steps(site) if node.key.startswith("otel:log-")]


def texts(*nodes):
    messages = (message for node in nodes for message in node.fields.get("messages", ()))
    return [part["content"] for message in messages for part in message["parts"]]


def held(site):
    with site.coordinator.partition.store.reading() as tables:
        return tables.held_spans.totals()[0]


def everything(site):
    """With the sources of what is held, which are compressed."""
    with site.coordinator.partition.store.reading() as tables:
        rows = [tables.held_spans.contents(one) for one in tables.held_spans.under(BANK)]
    waiting = [(row.pair, row.source and zlib.decompress(row.source)) for row in rows]
    return f"{waiting} {[node.fields for node in site.peer.query(RUNS)]}"


@pytest.mark.parametrize("order", [*permutations(["records", "span", "root"])], ids=" ".join)
def test_in_any_order_each_message_is_kept_once(site, order):
    records = [said("yes"), said("yes"), said("no"), said("first", time=4)]
    requests = {"records": records, "span": [span(2, 1)], "root": [span(1)]}
    for name in (order[0], *order[:2], *order, *order):
        assert send(site, *requests[name]) == []
    assert held(site) == 0
    if order[-1] == "records":
        assert texts(*children(site)) == ["first", "yes", "yes", "no"]
        assert all(child.parents == [step(site, 2).ref] for child in children(site))
    else:
        (whole,), _ = joined([span(2, 1)], records)
        for proposal in proposals_for(whole, RUNS, "shipper").proposals:
            (node,) = site.peer.query(RUN, key=proposal.key)
            assert node.fields == decode_fields(proposal.fields)
        assert (texts(step(site, 2)), children(site)) == (["first", "yes", "yes", "no"], [])


@on_both_stores
def test_a_close_joins_what_it_can_and_loses_nothing(site, tmp_path):
    send(site, span(2, 1))
    send(site, said("joins"), said("alone", 3))
    site.peer.run(RUN).close()
    assert send(site, said("joins"), said("after", time=6)) == []
    assert texts(step(site, 2)) == ["joins"]
    alone, after = children(site)
    assert (texts(alone), alone.parents, alone.lineage) == (["alone"], [], RUN)
    assert "parent-span-missing" in alone.header.core.labels
    assert (after.parents, after.lineage) == ([step(site, 2).ref], f"{RUN}/late")
    site.peer.disclose(RUN, out=tmp_path / "run.fedproof")
    cli("verify", tmp_path / "run.fedproof", "--trust", tmp_path / "bank/federation.txt")
    assert_sound(tmp_path)


@pytest.mark.parametrize("bounds", [{"hold_spans": 2}, {"hold_bytes": 25_000}])
def test_a_full_hold_gives_up_the_oldest_records(site, bounds):
    records = [said(str(number) * 10_000) for number in range(5)]
    send(site, *records, **bounds)
    assert (held(site), [text[0] for text in texts(*children(site))]) == (2, ["0", "1", "2"])
    sweep(site)
    assert send(site, *records) == []
    assert (held(site), len(children(site))) == (0, 5)


def test_a_record_that_names_no_span_is_rejected(site):
    rejected = send(site, replace(said("a"), span=""), replace(said("b"), trace=""), said("c"))
    assert len(rejected) == 2 and "names no span" in rejected[0]
    assert held(site) == 1


def test_no_other_actor_or_lineage_adds_to_a_span(site):
    send(site, said("early"), actor="other")
    send(site, said("elsewhere"), lineage=f"{BANK}/other")
    send(site, span(2, 1))
    assert "another actor" in send(site, said("held"), actor="other")[0]
    send(site, span(1))
    assert "another actor" in send(site, said("late"), actor="other")[0]
    (early,) = children(site)
    assert (texts(step(site, 2)), early.actor, early.parents) == ([], "other", [])


@on_both_stores
@pytest.mark.parametrize("state", ["held", "joined", "child"])
def test_an_erased_message_does_not_come_back(site, state, tmp_path):
    requests = [[said(SECRET)], [span(2)]]
    for request in {"held": requests[:1], "joined": requests, "child": requests[::-1]}[state]:
        send(site, *request)
    with site.coordinator.partition.store.reading() as tables:
        _, key = tables.held_spans.arrivals_key(None)
    assert SECRET in everything(site)
    assert site.peer.erase(RUN, ["messages"]).complete
    assert files_holding(tmp_path / "bank", [SECRET.encode(), key]) == []
    for record, its_span in [requests] * 2:
        assert "before an erasure" in send(site, *record)[0]
        assert send(site, *its_span) == []
        assert SECRET not in everything(site)
    # A right guess and a wrong one fare alike.
    right, wrong = (send(site, said(guess), said("new", time=7)) for guess in (SECRET, "DE00"))
    assert right == wrong and "before an erasure" in right[0]
    assert texts(*steps(site)) == ["new"]


@pytest.mark.parametrize("time", [0, 5])
def test_after_an_erasure_elsewhere_a_new_record_is_kept_or_its_sender_is_told(site, time):
    send(site, span(9), lineage=f"{BANK}/other")
    send(site, said("one", time=time))
    site.peer.erase(f"{BANK}/other", ["span"])
    assert "before an erasure" in send(site, said("two", time=time))[0]
    assert send(site, replace(said("three", time=time), name="gen_ai.system.message")) == []
    send(site, span(2))
    assert sorted(texts(*steps(site))) == ["one", "three"]


@pytest.mark.parametrize("way", ["joined", "child", "child of a received span"])
def test_an_imported_record_is_not_doubled_or_brought_back(site, way):
    records = [said(SECRET, time=4), said("yes"), said("yes")]
    if way == "child":
        imported(site, [span(2)], [])
    elif way != "joined":
        send(site, span(2))
    imported(site, [span(2)] if way == "joined" else [], records)
    for _ in range(2):
        assert send(site, *records[1:], said("yes"), said("no")) == []
    assert sorted(texts(*steps(site))) == [SECRET, "no", "yes", "yes", "yes"]
    imported(site, [span(3)], [said(SECRET, 3)])
    site.peer.erase(RUN, ["messages"])
    assert len(send(site, records[0], said(SECRET, 3))) == 2
    assert SECRET not in everything(site)


@pytest.mark.parametrize("erased", [False, True])
@pytest.mark.parametrize("first", ["nothing", "spans", "waiting span", "record"])
def test_an_imported_record_is_known_in_a_span_that_it_does_not_name(site, first, erased):
    call = {"tool_use_id": "t1", "tool_name": "Bash"}
    spans = [span(1), replace(span(2, 1), name="claude_code.tool", attributes=call)]
    record = LogRecord(
        TRACE, spans[0].id, "tool_result", 5, None, call | {"tool_input": SECRET}, {}
    )
    if early := {"spans": spans, "waiting span": spans[1:], "record": [record]}.get(first):
        send(site, *early)
    imported(site, spans, [record])
    sweep(site)
    (holder,) = [node for node in site.peer.query(RUNS) if SECRET in str(node.fields)]
    if erased:
        site.peer.erase(holder, list(holder.fields))
    assert len(send(site, record)) == erased
    assert everything(site).count(SECRET) == (not erased)
    if not erased:
        assert send(site, replace(record, time=6)) == []
        assert everything(site).count(SECRET) == 2


def test_too_many_records_for_stored_spans_are_refused_whole(site, monkeypatch):
    monkeypatch.setattr("fednode.integrations.otlp.importing.MAX_LATE_RECORDS", 1)
    imported(site, [span(2)], [])
    with pytest.raises(LimitExceeded, match="at most 1 log records"):
        imported(site, [], [said("yes"), said("no")])
    imported(site, [], [said("yes")])
    assert texts(*steps(site)) == ["yes"]


@pytest.mark.parametrize("way", ["received", "imported", "imported while it waits"])
def test_a_call_that_messages_filled_is_the_same_when_it_comes_again(site, way, tmp_path):
    def chat(number, side, part):
        messages = json.dumps([{"role": "any", "parts": [part | {"id": "c1"}]}])
        own = span(number).attributes | {f"gen_ai.{side}.messages": messages}
        return replace(span(number, 1), attributes=own, start=number * 1000)

    ran = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "pay"}
    spans = [
        chat(2, "output", {"type": "tool_call", "name": "pay", "arguments": {"to": SECRET}}),
        replace(span(3, 1), attributes=ran | {"gen_ai.tool.call.id": "c1"}, start=3000),
        chat(4, "input", {"type": "tool_call_response", "response": "paid"}),
        replace(span(1), attributes={}),
    ]
    if way != "imported":
        send(site, *(spans if way == "received" else spans[:3]))
    imported(site, spans, [])
    sweep(site)
    assert send(site, *spans) == []
    assert len(steps(site, RUNS)) == 4
    (outcome,) = site.peer.query(RUN, key=f"{step(site, 3).key}:end")
    assert (step(site, 3).fields["input"], outcome.fields["output"]) == ({"to": SECRET}, "paid")
    site.peer.erase(RUN, ["messages"])
    assert (send(site, *spans), imported(site, spans, []).summary.new_nodes) == ([], 0)
    assert SECRET not in everything(site)
    site.peer.disclose(RUN, out=tmp_path / "run.fedproof")
    cli("verify", tmp_path / "run.fedproof", "--trust", tmp_path / "bank/federation.txt")


@pytest.mark.parametrize("has_left", [False, True])
def test_a_span_that_was_imported_while_it_waited_keeps_its_erasure(site, has_left):
    send(site, span(2, 1))
    imported(site, [span(1), span(2, 1)], [said(SECRET)])
    if has_left:
        sweep(site)
    site.peer.erase(step(site, 2), ["messages"])
    assert len(send(site, said(SECRET))) == 1
    assert SECRET not in everything(site)


@on_both_stores
@pytest.mark.parametrize("actor", ["shipper", None])
def test_what_is_imported_while_it_waits_is_stored_once(site, actor):
    send(site, span(2, 1), replace(span(3, 1), attributes={"user.id": "only here"}))
    send(site, said("both"), said("received"), said("both", time=6), said("alone", 4))
    spans = [span(1), span(2, 1), span(3, 1), span(4)]
    imported(site, spans, [said("both"), said("alone", 4)], actor)
    sweep(site)
    assert sorted(texts(*steps(site))) == ["alone", "both", "both", "received"]
    assert [node.key for node in steps(site, f"{RUN}/late")] == [f"otel:{3:016x}"]
    assert held(site) == 0


def test_a_span_that_went_to_another_run_does_not_bring_back_its_erased_value(site):
    sent = replace(span(2, 1), attributes=span(2).attributes | {"gen_ai.prompt": SECRET})
    site.peer.commit(Proposal("tool", f"{RUN}/late", "own"))
    site.peer.run(f"{RUN}/late").close()
    send(site, sent)
    site.peer.commit(Proposal("tool", RUN, "own", key=f"otel:{sent.id}:end"))
    sweep(site)
    site.peer.erase(step(site, 2), ["messages"])
    assert send(site, sent) == []
    assert SECRET not in everything(site)


def test_a_copy_in_a_held_record_stays_closed_and_can_be_erased(site, tmp_path):
    send(site, said(f"Pay {SECRET}"), said("other", time=6))
    wire = site.peer.commit(Proposal("tool", f"{BANK}/pay", "wire", fields={"account": SECRET}))
    (copy,) = site.peer.erase(wire, ["account"]).remaining
    assert (copy.run, copy.field) == (RUN, "messages")
    send(site, span(2))
    assert texts(step(site, 2)) == ["other"]
    assert site.peer.erase(wire, ["account"], with_copies=True).complete
    assert SECRET not in everything(site)


def test_a_record_whose_span_comes_during_the_search_is_erased(site, monkeypatch):
    send(site, said(SECRET))
    catch_up = Search.catch_up

    def with_its_span(search, tables):
        send(site, span(2))
        catch_up(search, tables)

    monkeypatch.setattr(Search, "catch_up", with_its_span)
    site.peer.erase(RUN, ["messages"])
    assert SECRET not in everything(site)


def test_a_migrated_store_and_a_backup_join_them_and_know_a_resend(tmp_path, postgres):
    def opened(name):
        return Site(OpenPeer(tmp_path / name, EMBEDDED))

    init_directory(tmp_path / "bank", BANK)
    with closing((first := opened("bank")).peer):
        send(first, said("kept"))
    cli("migrate", "--to", postgres, "-C", tmp_path / "bank")
    cli("backup", "--out", tmp_path / "copy", "-C", tmp_path / "bank")
    with closing((copy := opened("copy")).peer):
        copy.peer.confirm()
        assert send(copy, said("kept")) == send(copy, span(2)) == []
        assert [texts(node) for node in steps(copy)] == [["kept"]]


def test_a_flood_for_one_span_reads_each_record_once(site, monkeypatch):
    send(site, span(2, 1))
    read, contents = [], HeldSpans.contents
    monkeypatch.setattr(HeldSpans, "contents", lambda *given: read.append(1) or contents(*given))
    for first in range(0, 500, 50):
        send(site, *(said(str(number)) for number in range(first, first + 50)))
    send(site, span(1))
    assert texts(step(site, 2)) == [str(number) for number in range(500)]
    assert len(read) < 550


def test_spans_that_the_first_release_stored_or_held_stay_as_they_are(tmp_path):
    old, bank, file = installed(RELEASES[0]), tmp_path / "bank", tmp_path / "export.json"
    chat = [{"key": "gen_ai.operation.name", "value": {"stringValue": "chat"}}]
    alike = {"traceId": TRACE, "startTimeUnixNano": 1, "endTimeUnixNano": 9, "attributes": chat}
    spans = [
        alike | {"spanId": one.id, "parentSpanId": one.parent, "name": one.name}
        for one in (span(2, 1), span(3))
    ]
    file.write_text(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}))
    old.cli("init", bank, "--prefix", BANK)
    old.run(receiving.__file__, bank, RUNS, file)
    waiting, stored = files.read(file).spans
    with closing((site := Site(OpenPeer(bank, EMBEDDED))).peer):
        assert held(site) == 1
        for request in [waiting, stored], [said("a"), said("b", 3)], [span(1)], [waiting, stored]:
            assert send(site, *request) == []
        assert (len(steps(site)), texts(*children(site)), held(site)) == (5, ["b", "a"], 0)
        assert "mapping" not in step(site, 2).fields["span"]
        more = waiting.attributes | {"user.id": "other"}
        for change in {"end": 10}, {"attributes": more}, {"attributes": {}}:
            assert "differs" in send(site, replace(waiting, **change))[0]
    assert_sound(tmp_path)


@pytest.mark.parametrize("together", [False, True])
def test_a_call_gets_its_parts_failure_and_the_record_that_names_its_turn(site, together):
    def claude(number, name, **more):
        own = {"tool_name": "wire", "tool_use_id": "c"} if number > 1 else {}
        return replace(span(number, number - 1), name=f"claude_code.{name}", attributes=own, **more)

    result = {"tool_use_id": "c", "tool_input": '{"amount": 5}'}
    send(site, LogRecord(TRACE, f"{1:016x}", "tool_result", 5, None, result, {}))
    spans = [
        claude(3, "tool.execution", status="error"),
        claude(2, "tool"),
        claude(1, "interaction"),
    ]
    for request in [spans] if together else [[one] for one in spans]:
        assert send(site, *request) == []
    assert [step(site, number).outcome["status"] for number in (1, 2)] == ["ok", "failed"]
    assert step(site, 2).fields["input"] == {"amount": 5}
    assert (everything(site).count("amount"), held(site), children(site)) == (1, 0, [])


def test_after_an_erasure_no_sample_that_is_sent_again_adds_a_node(site, shared):
    paths = sorted((shared / "samples/traces").rglob("*.json"))
    read = (files.read(path) for path in paths if ".truth" not in path.name)
    spans = [one for file in read if file for one in file.spans]
    records = [record for one in spans for record in one.records]
    requests = [records, [replace(one, records=(), failed_part="") for one in spans]]
    assert records and [send(site, *request) for request in requests] == [[], []]
    sweep(site)
    site.peer.erase(steps(site, RUNS)[0], ["span"])
    size = site.coordinator.partition.store.size
    assert [len(send(site, *request)) for request in requests] == [len(records), 0]
    assert (site.coordinator.partition.store.size, held(site)) == (size, 0)


def test_a_text_that_one_mapping_left_quoted_is_the_same_text():
    assert Values.of({"output": '"sent"'}) == Values.of({"output": "sent"})
