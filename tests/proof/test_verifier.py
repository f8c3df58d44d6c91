import io
import json
import pickle
import subprocess
import sys
from itertools import accumulate
from types import SimpleNamespace

import pytest

from fednode.errors import FednodeError, NewerFormat
from fednode.proof.bundle import encode
from fednode.proof.trusted_core.completeness import under
from fednode.proof.trusted_core.framing import MAGIC, read_records
from fednode.proof.verifier import verify, verify_stream
from fednode.trust.federation import Federation
from tests.support.logs import RUN, Owner, check, codes, to_bytes

RUNS_OF_SMALL = ["bank.example/other", RUN]


@pytest.fixture
def story(bank, vendor):
    bank.set_policy("[[rule]]\nname='a'\nrequire='node.name != \"wire\" || fields.amount < 1000'")
    order = bank.delegate("vendor.example", fields={"payee": "Acme"})
    reply = vendor.reply(order, [order], fields={"verdict": "clear"})
    result = bank.outcome(order, reply)
    wire = bank.step("wire", [result], fields={"amount": 900, "account": "DE02-1203"})
    bank.anchor()
    vendor.anchor()
    return SimpleNamespace(order=order, reply=reply, result=result, wire=wire)


def test_a_decision_across_two_partitions(world, bank, vendor, story, tmp_path):
    work = story.reply.core.lineage
    delegated = vendor.section(lineages=[work])
    data = to_bytes(bank.section(lineages=[RUN], withhold=["account"]), delegated)
    assert b"DE02-1203" not in data
    (path := tmp_path / "decision.fedproof").write_bytes(data)
    (trust := tmp_path / "federation.txt").write_bytes(world.federation.to_bytes())
    report = verify(path, trust=trust, expect=[str(story.wire.ref), RUN])
    path.write_bytes(bytes(len(data)))

    assert (report.verdict, report.exit_code, report.findings) == ("verified", 0, [])
    assert (report.rechecked, report.missing, report.runs) == (3, set(), [RUN, work])
    _, order, reply, result, wire = report.nodes
    assert (reply.fields, wire.fields) == ({"verdict": "clear"}, {"amount": 900})
    assert wire.withheld == ["account"]
    assert (order.outcome, wire.outcome) == ({"ref": result.ref, "status": "ok"}, None)
    shown = json.loads(json.dumps(report.to_json()))
    assert shown["as_of"] == "2027-01-15T08:00:00Z"
    assert [anchor["partition"] for anchor in shown["anchors"]] == [bank.prefix, vendor.prefix]


def test_merged_sections_unite_their_fields(world, bank, story):
    hidden = [True, ["amount"], ["account"], ["amount", "account"]]
    report = check(world, *(bank.section([story.wire], withhold=names) for names in hidden))
    assert [node.fields for node in report.nodes] == [{"amount": 900, "account": "DE02-1203"}]
    assert len(report.anchors) == 1


def test_every_body_of_a_long_section_is_checked(world, bank):
    """They are read a few at a time, and none may be lost where one page meets the next."""
    values = [b"%02d" % number * 10_000 for number in range(12)]
    for value in values:
        bank.step("load", fields={"blob": value})
    bank.anchor()
    data = to_bytes(bank.section())
    report = verify_stream(io.BytesIO(data), world.federation)
    assert [node.fields["blob"] for node in report.nodes] == values
    for node, value in zip(report.nodes, values, strict=True):
        changed = io.BytesIO(data.replace(value, value[:-1] + b"!"))
        findings = verify_stream(changed, world.federation).findings
        assert [(one.code, one.ref) for one in findings] == [("field", node.ref)]


def test_what_was_not_checked_is_grouped(world, bank):
    hidden = bank.step("hidden")
    shown = [bank.step("step", [hidden]) for _ in range(200)]
    bank.anchor()
    report = check(world, bank.section(shown))
    assert len(report.not_checked) == len(codes(report.not_checked)) == 4
    refs = tuple(str(step.ref) for step in shown)
    assert all(item.refs == refs for item in report.not_checked)
    assert all(report.caveats(ref) == report.not_checked for ref in refs)


_PEAK_OF_VERIFYING = """
import pathlib, re, sys
from fednode.proof.verifier import verify
assert verify(sys.argv[1], trust=sys.argv[2])
print(re.search(r"VmHWM:\\s*(\\d+) kB", pathlib.Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_does_not_grow_with_bodies(world, tmp_path):
    """By the whole process, since `tracemalloc` does not see what protobuf holds."""
    (trust := tmp_path / "federation.txt").write_bytes(world.federation.to_bytes())
    path, peaks = tmp_path / "all.fedproof", []
    for size in (1, 2**20):
        bank = Owner(world, "bank.example")
        for number in range(40):
            bank.step("load", fields={"blob": bytes([number]) * size})
        bank.anchor()
        path.write_bytes(to_bytes(bank.section()))
        kilobytes = subprocess.check_output([sys.executable, "-c", _PEAK_OF_VERIFYING, path, trust])
        peaks.append(int(kilobytes) * 1024)
    assert peaks[1] - peaks[0] < 16 * 2**20
    report = verify(path, trust=trust)
    assert report.nodes[7].fields == {"blob": b"\7" * 2**20}


def test_unreadable_files_are_errors(world, tmp_path):
    (path := tmp_path / "empty").touch()
    for bundle, trust in (
        (tmp_path / "x", world.federation),
        (tmp_path, world.federation),
        (path, path),
    ):
        with pytest.raises(FednodeError):
            verify(bundle, trust=trust)
    assert verify(path, trust=world.federation).exit_code == 1


def test_the_verifier_loads_no_network_code():
    code = "import sys, fednode.proof.verifier; print({'grpc', 'trio'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.fixture(scope="module")
def small(world):
    """Has a section of each sort, and every record but a manifest, a fork and a timestamp."""
    bank, vendor = Owner(world, "bank.example"), Owner(world, "vendor.example")
    advice = vendor.step("advice", audience=["bank.example"], fields={"risk": 0})
    stored = vendor.section(bare=True, cosigners=[])
    vendor.anchor()
    bank.step("other", lineage="bank.example/other")
    policy = bank.set_policy("")
    limit = bank.mutate("limit", 1)
    order = bank.delegate("vendor.example", [limit])
    wire = bank.step("wire", [advice, order], fields={"amount": 900, "account": "DE02"})
    erasure = bank.erase(wire, "account")
    bank.anchor()
    own = bank.section(
        [policy, order, wire, erasure], lineages=[RUN, "bank.example/absent"], withhold=["account"]
    )
    return to_bytes(stored, vendor.consistency(1), own, bank.prefix_proof(2), bank.histories())


def test_a_truncation_is_invalid(world, small):
    ends = set(accumulate(map(len, encode(read_records(io.BytesIO(small))))))
    near_an_end = {end + step for end in ends for step in range(-2, 3)}
    for size in sorted({*range(0, len(small), 11), *near_an_end} & {*range(len(small))}):
        assert verify_stream(io.BytesIO(small[:size]), world.federation).verdict == "invalid"


def proven(report):
    nodes = {json.dumps(node.to_json()) for node in report.nodes}
    heads = {(h.checkpoint, *line) for h in report.heads for line in h.cosigned.items()}
    events = {(ref, *behind) for ref, behind in report.governance.items()}
    # A changed name can be absent too, so what counts is that no run is denied.
    denied = {("denied", top) for top in report.absent if under(RUNS_OF_SMALL, top)}
    return {*nodes, *heads, *events, *denied, *report.runs, *report.listed.items(), report.as_of}


def test_no_changed_byte_adds_to_what_is_proven(world, small, monkeypatch):
    # Most changes leave the heads alone, and their signatures take most of the time.
    check_head = Federation.check_head
    heads = {}

    def remembering(federation, note, **proof):
        key = note, repr(proof)
        if key not in heads:
            heads[key] = check_head(federation, note, **proof)
        return heads[key]

    monkeypatch.setattr(Federation, "check_head", remembering)
    original = verify_stream(io.BytesIO(small), world.federation)
    assert (original.verdict, len(original.nodes)) == ("verified", 5)
    assert len(original.governance) == 2
    before = proven(original)
    for at, byte in enumerate(small):
        changed = small[:at] + bytes([byte ^ 1 << at % 8]) + small[at + 1 :]
        try:
            report = verify_stream(io.BytesIO(changed), world.federation)
        except NewerFormat:
            assert at == len(MAGIC) - 2
            continue
        assert proven(report) - {None} <= before, at


@pytest.fixture
def long_run(world, tmp_path):
    bank = Owner(world, "bank.example")
    made = [bank.step(f"load-{number}", fields={"n": number}) for number in range(600)]
    bank.anchor()
    (path := tmp_path / "long.fedproof").write_bytes(to_bytes(bank.section()))
    return path, made


def test_nodes_are_read_back_from_the_verifiers_own_copy(world, long_run, monkeypatch):
    monkeypatch.setattr("fednode.proof.trusted_core.spool._PARSED_HEADERS", 64)
    path, made = long_run
    report = verify(path, trust=world.federation)
    path.write_bytes(b"changed")
    steps = [node for node in report.nodes if node.name.startswith("load-")]
    assert [node.header.raw for node in steps] == [header.raw for header in made]
    assert [node.fields["n"] for node in steps] == list(range(600))
    assert report.rechecked_refs == {node.ref for node in steps}
    # The first header was let go of meanwhile, and is parsed anew.
    core = steps[0].header.core
    assert len({node.name for node in steps}) == 600
    assert steps[0].header.core == core and steps[0].header.core is not core


def test_nodes_read_as_a_list_does(world, long_run):
    nodes = verify(long_run[0], trust=world.federation).nodes
    plain = list(nodes)
    assert nodes == plain and plain == nodes and nodes != plain[1:]
    assert (nodes[-1], nodes[2:5], nodes.index(plain[3])) == (plain[-1], plain[2:5], 3)
    assert nodes + plain[:1] == [*plain, plain[0]] and plain[:1] + nodes == [plain[0], *plain]
    copied = pickle.loads(pickle.dumps(nodes))
    assert [one.to_json() for one in copied] == [one.to_json() for one in plain]


def test_sections_are_read_back_from_the_file_between_writes(world, long_run, monkeypatch):
    path, _ = long_run
    plain = verify(path, trust=world.federation).to_json()
    with path.open("rb") as stream:
        records = list(read_records(stream))
    path.write_bytes(b"".join(encode(records * 2)))
    monkeypatch.setattr("fednode.proof.trusted_core.spool._IN_MEMORY_BYTES", 1000)
    assert verify(path, trust=world.federation).to_json() == plain
