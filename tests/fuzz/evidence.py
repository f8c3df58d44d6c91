"""Seeds and properties of headers, bodies and bundles."""

import json
import tempfile
from functools import cache

from google.protobuf.message import DecodeError

import fednode
from fednode.cli.output import report_lines
from fednode.errors import FednodeError, Malformed
from fednode.graph.body import withholding
from fednode.graph.commitments import check_opening
from fednode.graph.envelope import seal
from fednode.graph.fields.values import check_encoded, decode_value, encode_fields
from fednode.graph.header import Header, parents_of
from fednode.graph.node import Node
from fednode.graph.wire import _count_parts, parse_exact
from fednode.proof.forks import fork_proof
from fednode.rpc import chunks
from fednode.v1 import bundle_pb2 as bundle
from fednode.v1 import node_pb2 as pb
from fednode.v1.chunk_pb2 import CallRequest
from tests.fuzz.samples import BANK, VENDOR, owners, worlds
from tests.support.logs import RUN, Owner, summary, to_bytes


def headers():
    return [header.raw for owner in owners() for header in owner.log]


def check_header(data):
    header = Header.parse(data)
    # Fields may come in any order, but nothing else can be hidden in the bytes.
    again = Header.seal(header.core, header.core.SerializeToString(), header.envelope)
    assert sorted(again.raw) == sorted(data)
    assert (Header.parse(again.raw).ref == header.ref) == (again.raw == data)
    json.dumps(Node(header, [], index=0).to_json())


def records():
    entries = zip(headers(), bodies(), strict=False)
    return [
        bundle.Record(
            entry=bundle.Entry(header=raw, body=pb.Body.FromString(body))
        ).SerializeToString()
        for raw, body in entries
    ]


def check_counted_parts(data):
    """The counter skips small input, so it is called directly."""
    try:
        counted, _ = _count_parts(bundle.Record.DESCRIPTOR, data)
        record = bundle.Record.FromString(data)
    except (DecodeError, IndexError, KeyError):
        return
    assert counted >= _messages_in(record)


def _messages_in(message):
    return sum(
        1 + _messages_in(inner)
        for field, value in message.ListFields()
        if field.message_type
        for inner in (value if field.is_repeated else [value])
    )


def chunk_streams():
    parts = [CallRequest(data=b"first", more=True), CallRequest(data=b"last"), CallRequest()]
    return [b"\xff".join(part.SerializeToString() for part in parts)]


def check_chunks(data):
    parts = data.split(b"\xff")
    messages = list(chunks.join(parts, CallRequest, 32))
    sent = list(map(CallRequest.FromString, parts))
    assert b"".join(messages) == b"".join(chunk.data for chunk in sent)
    assert len(messages) == sum(not chunk.more for chunk in sent)
    assert max(map(len, messages)) <= 32


def bodies():
    bank, _ = owners()
    body = bank.bodies[bank.log[1].ref]
    hidden = withholding(body, bank.algorithm, lambda name: name != "text")
    return [body.SerializeToString(), hidden.SerializeToString()]


def check_body(data):
    body, (bank, _) = parse_exact(pb.Body, data), owners()
    opened = [field for field in body.fields if not field.commitment]
    check_encoded(opened)
    for field in opened:
        (again,) = encode_fields({"value": decode_value(field)})
        assert encode_fields({"value": decode_value(again)}) == [again]
    check_opening(body, bank.log[1].core.body)
    assert all(field in bank.bodies[bank.log[1].ref].fields for field in opened)


def bundles():
    bank, vendor = owners()
    later = bank.copy()
    later.step("later", lineage=f"{BANK}/other")
    rival = bank.copy(2)
    rival.step("rival")
    versions = [bundle.Record(manifest=note) for note in worlds()[1].federation.notes_after(1)]
    return [
        to_bytes(whole(bank), bank.histories(), whole(vendor)),
        to_bytes(versions, bank.section(bank.log[:2], withhold=["scan", "text"])),
        to_bytes(bank.section([], lineages=[RUN, f"{BANK}/none"]), bank.prefix_proof(3)),
        to_bytes(bank.section(bank.log[:1], bare=True), later.consistency(len(bank.log))),
        to_bytes([bundle.Record(fork=fork_proof(bank.head(3), rival.head(), b"", []))]),
    ]


def whole(owner):
    return owner.section(lineages=[owner.prefix], withhold=["scan"])


def verified(data, **options):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        report = fednode.verify(file.name, trust=worlds()[0].federation, **options)
    json.dumps(report.to_json())
    report_lines(report)
    return report


def check_bundle(data):
    """Leaving things out may keep a bundle valid. Whatever it then shows must be true."""
    report = verified(data)
    assert report.convicted in (None, worlds()[0][BANK].origin)
    if report.verdict in ("invalid", "untrusted"):
        assert not report.nodes and not report.listed
    true = true_nodes()
    for node in report.nodes:
        assert node.index == true[node.ref].index
        assert all(true[node.ref].fields[name] == value for name, value in node.fields.items())
    runs = {name: run for owner in owners() for name, run in owner.runs.items()}
    shown = {node.header.ref for node in report.nodes}
    for lineage, listed in report.listed.items():
        assert listed == summary(runs[lineage])
    for lineage in report.runs:
        assert shown >= {header.ref for header in runs[lineage]}
    for top in report.listed_under:
        hidden = {name for name in runs if f"{name}/".startswith(f"{top}/")} - {*report.listed}
        assert hidden <= {f"{BANK}/_census", f"{VENDOR}/_census"}
    # One seed has no census, and so cannot say which policy was in force.
    if not report.convicted and {one.code for one in report.findings} - {"policy-currency"}:
        raise FednodeError(f"{report.verdict}: {report.findings}")


@cache
def true_nodes():
    return {
        str(header.ref): Node(header, owner.bodies[header.ref].fields, index=index)
        for owner in owners()
        for index, header in enumerate(owner.log)
    }


def cores():
    return [bytes([at]) + header.core_bytes for at, header in enumerate(owners()[0].log[:-1])]


def check_signed_core(data):
    """The owner replaces one core, links its log up again, and has that anchored.

    Every hash and signature holds, so the checks of links, decisions and governance are reached.
    """
    honest, vendor = owners()
    bank, renamed = Owner(honest.world, BANK), {}
    for at, header in enumerate(honest.log[:-1]):
        raw = data[1:] if data[:1] == bytes([at]) else header.core_bytes
        for old, new in renamed.items():
            raw = raw.replace(old, new)
        try:
            core = pb.Core.FromString(raw)
        except DecodeError:
            raise Malformed("no core") from None
        known = honest.headers | bank.headers
        sealed = seal(core, [known[ref] for ref in parents_of(core) if ref in known])
        bank.append(Header.parse(sealed.raw), honest.bodies[header.ref])
        renamed[header.ref.id] = sealed.ref.id
    bank.anchor()
    expected = {"expect": RUN, "expect_governance": str(bank.log[-2].ref)}
    report = verified(to_bytes(whole(bank), whole(vendor)), **expected)
    if not report:
        raise FednodeError(f"{report.verdict}: {report.findings}")
    assert {node.header.ref for node in report.nodes} >= {one.ref for one in bank.log[:-1]}
