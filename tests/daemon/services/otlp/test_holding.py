"""The receiver's work on a request, in this process."""

from contextlib import closing

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from fednode import Proposal
from fednode.daemon.services.otlp import holding
from fednode.daemon.services.otlp.holding import Holding
from fednode.daemon.services.otlp.service import TraceService
from fednode.graph.fields import values
from fednode.graph.fields.values import MAX_BODY_BYTES
from fednode.graph.limits import json_values
from fednode.integrations.importing import import_file
from fednode.partition.auth.caller import AGENT, Caller
from fednode.partition.erasure.search import Search
from fednode.peer.config import OtlpConfig
from fednode.peer.directory import init_directory
from fednode.peer.directory_lock import EMBEDDED
from fednode.peer.embedded import Embedded
from fednode.peer.open import OpenPeer
from fednode.sdk.peer import Peer
from tests.support.peers import BANK, configure

MIB = 2**20
RUNS = f"{BANK}/traces"
RUN = f"{RUNS}/{'ab' * 16}"


class Site:
    def __init__(self, opened):
        self.coordinator, self.peer = opened.coordinator, Peer(Embedded(opened))

    def send(self, request, lineage=RUNS, **bounds):
        service = TraceService(Holding(self.coordinator, OtlpConfig(**bounds)))
        return service.export(Caller(AGENT, "shipper", lineage), request).partial_success

    def steps(self, lineage=RUNS):
        return {int(node.name): node for node in self.peer.query(lineage, kind="tool")}


@pytest.fixture
def site(tmp_path, request):
    path = init_directory(tmp_path / "bank", BANK).path
    if getattr(request, "param", "") == "postgresql":
        configure(path, request.getfixturevalue("postgres"))
    made = Site(OpenPeer(path, EMBEDDED))
    with closing(made.peer):
        yield made


def request(parents, resource=""):
    """`parents` maps each span's number to its parent's, or to 0."""
    made = ExportTraceServiceRequest()
    group = made.resource_spans.add()
    group.resource.attributes.add(key="shared").value.string_value = resource
    spans = group.scope_spans.add().spans
    for number, parent in parents.items():
        ids = {"span_id": number.to_bytes(8), "parent_span_id": parent.to_bytes(8)}
        spans.add(trace_id=b"\xab" * 16, name=str(number), **ids)
    return made


def made_by(module, monkeypatch, note):
    """Calls `note` for each span that `module` turns into proposals."""
    real = module.proposals_for

    def noting(*arguments):
        note()
        return real(*arguments)

    monkeypatch.setattr(module, "proposals_for", noting)


def test_a_shared_resource_is_not_copied_for_every_span_at_once(site, monkeypatch):
    store, stored_before = site.coordinator.partition.store, []
    made_by(holding, monkeypatch, lambda: stored_before.append(store.size))
    # Children first, with no room to wait: each must still find its parent.
    chain = request({number: number - 1 for number in range(30, 0, -1)}, "x" * MIB)
    assert not site.send(chain, hold_spans=0).rejected_spans
    assert max(map(stored_before.count, stored_before)) <= 10
    steps = site.steps()
    assert all(steps[number].parents == [steps[number - 1].ref] for number in range(2, 31))


def test_a_span_whose_outcome_cannot_be_stored_is_not_acknowledged(site):
    child = request({2: 1})
    attributes = child.resource_spans[0].scope_spans[0].spans[0].attributes
    attributes.add(key="output.value").value.string_value = "x" * MAX_BODY_BYTES
    assert "64 MiB" in site.send(child).error_message


def test_texts_with_too_many_values_between_them_stay_text(site, monkeypatch):
    for module in json_values, values:
        monkeypatch.setattr(module, "MAX_JSON_VALUES", 1000)
    span, text = request({1: 0}), f"[{'0,' * 600}0]"
    attributes = span.resource_spans[0].scope_spans[0].spans[0].attributes
    for key in ("output.value", "gen_ai.retrieval.documents"):
        attributes.add(key=key).value.string_value = text
    attributes.add(key="gen_ai.operation.name").value.string_value = "retrieval"
    assert not site.send(span).rejected_spans
    (outcome,) = site.peer.query(RUN, kind="outcome")
    assert (outcome.fields["output"], outcome.fields["documents"]) == (text, text)


def test_a_span_that_was_erased_while_held_can_be_imported(site, tmp_path):
    site.send(request({2: 1}))
    site.peer.erase(RUN, ["span"])
    site.send(request({1: 0}))
    (tmp_path / "spans").write_bytes(request({2: 1, 1: 0}).SerializeToString())
    imported = import_file(site.peer, tmp_path / "spans", RUNS, actor="shipper")
    assert (len(imported.nodes), imported.replayed) == (4, True)
    assert site.steps()[2].fields == {}


def test_a_value_erased_from_a_held_span_goes_from_its_other_fields(site):
    waiting = request({2: 1})
    attributes = waiting.resource_spans[0].scope_spans[0].spans[0].attributes
    for key, text in ("input.value", "DE89 3704 0044"), ("output.value", "Paid DE89 3704 0044"):
        attributes.add(key=key).value.string_value = text
    site.send(waiting)
    site.peer.erase(RUN, ["input"])
    site.send(request({1: 0}))
    stored = [node.fields for node in site.peer.query(RUN) if node.name == "2"]
    assert [sorted(fields) for fields in stored] == [["span"], ["span"]]


@pytest.mark.parametrize("released", [False, True])
def test_a_copy_in_another_runs_held_span_is_listed_and_followed_into_the_log(site, released):
    waiting, value = request({2: 1}), "DE89 3704 0044"
    attributes = waiting.resource_spans[0].scope_spans[0].spans[0].attributes
    attributes.add(key="output.value").value.string_value = f"Paid {value}"
    site.send(waiting)
    wire = site.peer.commit(Proposal("tool", f"{BANK}/pay", "wire", fields={"account": value}))
    (copy,) = site.peer.erase(wire, ["account"]).remaining
    assert (copy.ref, copy.run, copy.field, int(copy.span, 16)) == ("", RUN, "output", 2)
    if released:
        site.send(request({1: 0}))
    erased = site.peer.erase(wire, ["account"], with_copies=True)
    assert (erased.complete, len(erased.erased), len(erased.records)) == (True, 1, released)
    site.send(request({1: 0}))
    assert value not in str([node.fields for node in site.peer.query(RUN)])


def test_a_held_span_that_enters_the_log_during_the_search_is_erased_there(site, monkeypatch):
    site.send(request({2: 1}))
    catch_up = Search.catch_up

    def with_a_release(search, tables):
        site.send(request({1: 0}))
        catch_up(search, tables)

    monkeypatch.setattr(Search, "catch_up", with_a_release)
    site.peer.erase(RUN, ["span"])
    assert site.steps()[2].erased == ["span"]


def test_a_second_span_with_one_id_is_rejected_and_a_ring_is_kept(site):
    twins = request({1: 0, 2: 3, 3: 2})
    spans = twins.resource_spans[0].scope_spans[0].spans
    spans.add().CopyFrom(spans[0])
    spans[-1].name = "4"
    assert site.send(twins, hold_spans=0).rejected_spans == 1
    assert sorted(site.steps()) == [1, 2, 3]


def test_a_token_reaches_only_its_own_lineage(site):
    other = f"{BANK}/other"
    site.send(request({2: 1}))
    site.send(request({1: 0}), other)
    assert (list(site.steps(other)), site.steps()) == ([1], {})
    for lineage in ("vendor.example/traces", f"{BANK}/_reserved"):
        assert site.send(request({1: 0, 3: 4}), lineage).rejected_spans == 2
