"""What a stranger's bundle may cost. A limit is an error that says how to raise it."""

import io
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

import fednode
from fednode.admission.policy_fields import policy_values
from fednode.daemon.local import LocalFederation
from fednode.errors import InvalidInput, LimitExceeded
from fednode.graph.limits import allowance, machine_memory
from fednode.graph.names import own_lineage
from fednode.proof import editing
from fednode.proof.trusted_core.framing import MAGIC, read_records
from fednode.sdk.client.fetch import Answer
from fednode.v1 import api_pb2 as api
from fednode.v1 import bundle_pb2 as pb
from fednode.v1.node_pb2 import Field
from tests.limits.capped import MIB, cli, endless, starved
from tests.limits.test_files import DENSE, framed
from tests.support.logs import RUN, Owner, to_bytes
from tests.support.peers import BANK
from tests.support.trust import make_federation

TRUST = "--trust trust.txt --allow policy-currency"
VERIFY = f"verify run.fedproof {TRUST}"
READERS = [
    VERIFY,
    f"report run.fedproof {TRUST} --out page.html",
    f"audit run.fedproof {TRUST} --rules rules.toml",
    f"show run.fedproof {TRUST}",
    f"export graph run.fedproof {TRUST} --format dot",
    f"policy log --bundle run.fedproof {TRUST}",
    "narrow run.fedproof --out less.fedproof",
    "merge run.fedproof run.fedproof --out both.fedproof",
]


def rule(require):
    return f'[[rule]]\nname = "r"\nrequire = \'{require}\'\nreason = "No."\n'


def owner(require="true"):
    bank = Owner(make_federation(BANK), BANK)
    bank.set_policy(rule(require))
    return bank


def lying_owner(require, steps=1, **fields):
    """It says that the rule admitted each step, and so spares itself the work."""
    bank = owner()
    lineage, values = own_lineage(BANK, "policy"), policy_values(rule(require))
    costly = bank.record("policy", "policy", lineage=lineage, fields=values)
    bank.policy = costly.ref.id, bank.policy[1]
    for _ in range(steps):
        bank.step("a", fields=fields)
    return bank


def write(bank, folder=Path(), more=()):
    bank.anchor()
    (folder / "run.fedproof").write_bytes(to_bytes(bank.section(lineages=[BANK]), more))
    (folder / "trust.txt").write_bytes(bank.world.federation.to_bytes())
    (folder / "rules.toml").write_text(rule("true"))
    return folder / "run.fedproof"


def run(command):
    cli(*command.split())


def refused(printed, limit):
    assert printed.startswith("error[limit-exceeded]") and f"--limit {limit}" in printed, printed


@pytest.mark.parametrize("command", READERS, ids=lambda command: command.split()[0])
def test_each_command_refuses_and_takes_the_limit_that_it_names(capped, command):
    bank = owner()
    bank.step("a", fields={"text": "x" * 3000})
    write(bank, capped.folder)
    for low, advised in ("memory=12K", "memory=48K"), ("bytes=4K", "bytes=16K"):
        refused(capped(run, f"{command} --limit {low}"), advised)
        capped(run, f"{command} --limit {advised}", code=0)


@pytest.mark.parametrize("limits", [{"nodes": 1}, {"memory": 0}, {"bytes": "1.5G"}])
def test_a_limit_that_is_none(tmp_path, limits):
    with pytest.raises(InvalidInput, match="is not a limit"):
        fednode.verify(write(owner(), tmp_path), trust=tmp_path / "trust.txt", limits=limits)


def verify_endless(record):
    bank = owner()
    write(bank)
    start = MAGIC + b"".join(map(framed, bank.section()))
    run(VERIFY.replace("run.fedproof", endless("pipe", start, framed(record) * 100)))


def test_endless_records(capped):
    stamp = pb.Record(timestamp=pb.Timestamp(token=bytes(20_000)))
    refused(capped(verify_endless, stamp), "memory=3G")


def test_too_many_nodes_are_refused_before_any_is_verified(tmp_path, monkeypatch):
    monkeypatch.setattr(machine_memory, "_physical", lambda: 1536 * MIB)
    bank = owner()
    path, entry = write(bank, tmp_path), pb.Record(entry=pb.Entry(header=bytes(4000)))
    path.write_bytes(MAGIC + framed(bank.section()[0]) + framed(entry) * 20_000)
    with pytest.raises(LimitExceeded, match="memory=768M"):
        fednode.verify(path, trust=bank.world.federation)
    monkeypatch.setattr(machine_memory, "_physical", lambda: 2048 * MIB)
    assert fednode.verify(path, trust=bank.world.federation).verdict == "invalid"


@pytest.mark.parametrize(
    "membership, caps, spare",
    [
        ("0::/a/b", {"a/b/memory.max": "max"}, 4096),
        ("0::/a/b", {"a/b/memory.max": 2048 * MIB, "a/memory.max": 1024 * MIB}, 768),
        ("0::/", {"memory.max": 512 * MIB}, 384),
        ("2:cpu:/\n1:memory:/unseen", {"memory/memory.limit_in_bytes": 512 * MIB}, 384),
        ("1:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, 4096),
    ],
)
def test_the_default_memory_fits_the_cgroup(tmp_path, monkeypatch, membership, caps, spare):
    for name, content in {"cgroup": membership, **caps}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(machine_memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(machine_memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine_memory, "_physical", lambda: 8192 * MIB)
    assert allowance.Limits().memory == spare * MIB


def test_a_command_grows_only_as_far_as_the_bundle_has_earned(monkeypatch):
    monkeypatch.setattr(machine_memory, "_physical", lambda: 4096 * MIB)
    monkeypatch.setattr(machine_memory, "_cgroup_caps", list)
    with allowance.limited() as unasked:
        for held, earned in (1, 768), (255, 1024), (1000, 2048):
            unasked.hold(held * MIB)
            assert unasked.earned.memory == earned * MIB
        unasked.start_over()
        assert unasked.earned.memory == 2048 * MIB
    with allowance.limited({"memory": "9G"}) as asked:
        assert asked.earned.memory == 9 * 1024 * MIB


def test_a_file_past_the_limit_is_refused_before_it_is_copied(tmp_path):
    path = write(owner(), tmp_path)
    with path.open("r+b") as file:
        file.truncate(2**32 + 1)
    with pytest.raises(LimitExceeded, match="bytes=4G"):
        fednode.verify(path, trust=tmp_path / "trust.txt")
    with pytest.raises(LimitExceeded, match="bytes=2M"), allowance.limited({"bytes": "2M"}):
        editing.narrow(path, tmp_path / "less.fedproof")


def test_fetch_counts_what_an_owner_sends(tmp_path):
    out = tmp_path / "run.fedproof"
    with LocalFederation(tmp_path / "peers", [BANK]) as peers:
        peers.start()
        with fednode.connect(peers[BANK]) as bank:
            bank.commit(fednode.Proposal("tool", RUN, "a", fields={"text": "x" * 9000}))
            bank.create_grant(lineage=RUN, out=tmp_path / "grant", reveal_all=True)
        given = {"grants": [tmp_path / "grant"], "trust": peers[BANK] / "federation.txt"}
        for name in "bytes", "memory":
            with pytest.raises(LimitExceeded, match=f"{name}=8K"):
                fednode.fetch(RUN, out=out, limits={name: "8K"}, **given)
        assert not out.exists()
        assert fednode.fetch(RUN, out=out, **given).report.verdict == "verified"


def test_fetch_counts_what_comes_beside_the_bundle():
    reply = api.FetchResponse(elsewhere=[f"{BANK}@sha256:{'0' * 64}"] * 100)
    answer = Answer(iter(lambda: reply, None), io.BytesIO())
    with pytest.raises(LimitExceeded, match="memory=1M"), allowance.limited({"memory": "1M"}):
        next(read_records(io.BufferedReader(answer)))


def write_dense(require, item, count):
    bank = owner(require)
    dense = Field(name="dense", value=b"[" + item * count + b"0]")
    bank.step("a", fields=[Field(name="amount", value=b"1"), dense])
    write(bank)


def test_values_that_no_rule_reads_are_never_held(capped):
    capped(write_dense, "fields.amount == 1", b'{"":[]},', 1_100_000, code=0)
    assert capped(starved, run, VERIFY, code=0).startswith("verified")
    for command in f"{VERIFY} --json", READERS[1]:
        refused(capped(run, command), "values=16000000")


def test_a_large_text_that_holds_json_verifies(tmp_path):
    bank = owner()
    bank.step("a", fields={"text": '{"rows": [1]}, ' * 100_000})
    report = fednode.verify(write(bank, tmp_path), trust=bank.world.federation)
    assert report.verdict == "verified"


def test_values_that_a_rule_reads_are_limited(capped):
    capped(write_dense, "has(fields.dense)", b"0,", 4_000_000, code=0)
    refused(capped(run, VERIFY), "values=16000000")
    assert capped(run, f"{VERIFY} --limit values=5000000", code=0).startswith("verified")


def test_the_values_of_a_node_count_together(tmp_path):
    bank = owner("size(fields) == 2")
    bank.step("a", fields={"a": [0] * 60, "b": [0] * 60})
    path = write(bank, tmp_path)
    assert fednode.verify(path, trust=bank.world.federation, limits={"values": 122})
    with pytest.raises(LimitExceeded, match="values=121"):
        fednode.verify(path, trust=bank.world.federation, limits={"values": 121})


def test_a_want_of_memory_in_a_rule_is_no_lie_of_the_owner(capped):
    capped(write_dense, "has(fields.dense)", DENSE, 1_000_000, code=0)
    printed = capped(starved, run, f"{VERIFY} --limit values=9000000")
    assert "error[limit-exceeded]" in printed and "more memory" in printed


@pytest.mark.parametrize("language", ["datalog", "wasm"])
def test_a_want_of_memory_in_another_language(language):
    module = {"datalog": "datalog.engine", "wasm": "wasm"}[language]
    engine = pytest.importorskip(f"fednode.admission.engines.{module}")
    if language == "datalog":
        predicate, allocates = engine.compile_datalog("allow if true;"), "facts_of"
    else:
        predicate, allocates = engine._WasmPredicate(None, (), None), "input_of"
    with (
        patch.object(engine, allocates, side_effect=MemoryError),
        pytest.raises(LimitExceeded, match="more memory"),
        allowance.limited(),
    ):
        predicate.evaluate({})


DOUBLING = f'["{"a" * 20_000}"]{".map(x, x + x)" * 22}.all(x, x.matches("b"))'
SCANNING = 'fields.list.all(x, !fields.text.matches("(a|b)*c" + string(x)))'


def test_a_rule_that_builds_without_end(capped):
    write(lying_owner(DOUBLING), capped.folder)
    assert "error[limit-exceeded]" in capped(run, VERIFY)
    # Well under the cap, so that the command stops itself as it would with no cap.
    refused(capped(run_with_little_room, f"{VERIFY} --limit memory=1M"), "memory=4M")


def run_with_little_room(command):
    with patch("fednode.cli.bundle_limits._BYTES_A_VALUE", 8):
        run(command)


def test_one_evaluation_that_would_take_minutes(capped):
    write(lying_owner(SCANNING, list=list(range(9000)), text="ab" * 2 * MIB), capped.folder)
    refused(capped(run, f"{VERIFY} --limit seconds=1"), "seconds=4")


@pytest.fixture
def slow_clock(monkeypatch):
    """Each look at it takes a second, so that the tests count turns and not time."""
    now = iter(range(10**9)).__next__
    monkeypatch.setattr(
        allowance, "time", SimpleNamespace(thread_time=now, monotonic=lambda: now() * 1e9)
    )


def many_rules(bank):
    bank.set_policy("".join(rule("true").replace('"r"', f'"r{n}"') for n in range(30)))
    for _ in range(30):
        bank.step("a")


def test_the_library_stops_between_evaluations(tmp_path, slow_clock):
    bank = owner()
    many_rules(bank)
    path, trust = write(bank, tmp_path), bank.world.federation
    assert fednode.verify(path, trust=trust, limits={"seconds": 10_000})
    with pytest.raises(LimitExceeded, match="seconds=1000"):
        fednode.verify(path, trust=trust, limits={"seconds": 1000})
    with pytest.raises(LimitExceeded, match="seconds=1000"):
        fednode.audit(path, trust=trust, rules=tmp_path / "rules.toml", limits={"seconds": 1000})


def test_a_page_names_the_limits_that_its_reader_needs(capped):
    write(owner(), capped.folder)
    capped(run, f"{READERS[1]} --limit memory=2G", code=0)
    assert "--limit memory=2G" in (capped.folder / "page.html").read_text()
