import json
import random
import tracemalloc

import pytest
from typer.testing import CliRunner

from fednode.cli.main import app
from fednode.errors import BadFile, NotFound
from fednode.proof.editing import merge, narrow
from fednode.proof.verifier import verify
from fednode.tlog.merkle import leaf_hash, memory_reader
from fednode.tlog.proving import multi_proof, narrowed_multi
from tests.support.logs import RUN, codes, to_bytes

OTHER = "bank.example/payments/merger"
POLICIES = "bank.example/_policy"


@pytest.fixture
def source(bank, vendor, tmp_path):
    bank.set_policy("")
    plan = bank.step("plan", fields={"note": "hello"})
    bank.step("hush", lineage=OTHER, fields={"target": "Initech"})
    bank.step("wire", [plan], fields={"amount": 900, "account": "DE02-1203"})
    vendor.step("unrelated")
    bank.anchor()
    vendor.anchor()
    sections = bank.section(lineages=["bank.example"]), vendor.section(lineages=["vendor.example"])
    (path := tmp_path / "all").write_bytes(to_bytes(*sections))
    return path


def test_narrowing_gives_what_the_owner_would_have(world, bank, source, tmp_path):
    edited = narrow(source, out := tmp_path / "out", keep=RUN, withhold="account")
    kept = [bank.log[0], *bank.runs[RUN]]
    own = bank.section(kept, lineages=[POLICIES, RUN], withhold=["account", "source"])
    assert out.read_bytes() == to_bytes(own)
    assert (edited.nodes, edited.dropped, edited.withheld) == (3, 2, ["account"])
    assert verify(out, trust=world.federation, expect=RUN)
    for gone in b"merger", b"Initech", b"DE02-1203", b"unrelated":
        assert gone not in out.read_bytes()


def test_a_ref_keeps_its_ancestry_and_no_census_proof(world, bank, source):
    ref = str(bank.runs[RUN][-1].ref)
    narrow(source, source, keep=[ref], withhold_all=True)
    assert codes(verify(source, trust=world.federation, expect=ref).findings) == {"rule-text"}
    report = verify(source, trust=world.federation, expect=ref, allow="rule-text")
    assert (report.verdict, report.listed) == ("verified", {})
    shown = [(node.name, node.fields) for node in report.nodes]
    assert shown == [("policy", {}), ("plan", {}), ("wire", {})]


def test_a_cited_node_of_another_run_loses_its_fields(world, bank, tmp_path):
    bank.set_policy("")
    bank.mutate("limit", "classified", lineage=OTHER)
    bank.set_policy("[[rule]]\nname='a'\nrequire='state.limit != \"\"'")
    bank.step("wire")
    bank.anchor()
    (path := tmp_path / "file").write_bytes(to_bytes(bank.section(lineages=["bank.example"])))
    assert narrow(path, path, keep=RUN).other_runs == [OTHER]
    assert b"classified" not in path.read_bytes()
    assert verify(path, trust=world.federation, expect=RUN)


def test_an_absence_follows_from_a_wider_list(world, source, tmp_path):
    for absent in "bank.example/payments/none", "bank.example/payments/none/deeper":
        assert narrow(source, source, keep=absent).unmatched == [absent]
        assert verify(source, trust=world.federation).absent == [absent]


def test_merging_unites_what_narrowing_parted(world, source, tmp_path):
    parts = [tmp_path / "a", tmp_path / "b"]
    narrow(source, parts[0], keep=RUN, withhold=["amount"])
    narrow(source, parts[1], keep=[RUN, OTHER], withhold=["account"])
    assert merge(parts, parts[0]).lineages == [OTHER, RUN]
    report = verify(parts[0], trust=world.federation, expect=[RUN, OTHER])
    assert report and not any(node.withheld for node in report.nodes if node.kind != "policy")


def test_a_failed_edit_writes_nothing(source, tmp_path):
    out, whole = tmp_path / "out", source.read_bytes()
    with pytest.raises(NotFound):
        narrow(source, out, keep="nobody.example")
    swapped = whole.replace(b"Initech", b"Initrod"), whole.replace(b"hush", b"hash")
    for damaged in b"", to_bytes(), whole[:-9], *swapped:
        source.write_bytes(damaged)
        with pytest.raises(BadFile, match="all cannot be edited"):
            narrow(source, out, keep=RUN)
        with pytest.raises(BadFile):
            merge([source], out)
    assert not out.exists()


def test_a_narrowed_proof_is_the_one_that_the_tree_gives():
    chance = random.Random(1)
    for size in range(1, 70):
        leaves = [leaf_hash(bytes([number])) for number in range(size)]
        read = memory_reader(leaves)
        held = chance.sample(range(size), chance.randint(1, size))
        kept = chance.sample(held, chance.randint(1, len(held)))
        known, proof = {index: leaves[index] for index in held}, multi_proof(held, size, read)
        assert narrowed_multi(known, size, proof, kept) == multi_proof(kept, size, read)


def test_bodies_are_streamed(bank, tmp_path):
    for number in range(20):
        bank.step("load", fields={"blob": bytes([number]) * 2**20})
    bank.anchor()
    (path := tmp_path / "large").write_bytes(to_bytes(bank.section()))
    tracemalloc.start()
    try:
        narrow(path, path, keep=RUN)
        merge([path], path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * 2**20 < path.stat().st_size


def test_the_commands(world, source, tmp_path):
    def run(*words):
        return CliRunner().invoke(app, list(map(str, words)))

    out, trust = tmp_path / "out", tmp_path / "trust"
    trust.write_bytes(world.federation.to_bytes())
    result = run("narrow", source, "--out", out, "--keep", RUN, "--withhold", "acount")
    assert "Did you mean 'account'?" in result.exception.remedy and not out.exists()
    result = run("narrow", source, "--out", out, "--keep", RUN, "--keep", "else.example")
    assert "kept 3 nodes, and dropped 2" in result.stdout
    assert "'else.example' matched nothing" in result.stderr
    assert out.stat().st_mode & 0o777 == 0o600
    asking = "verify", out, "--trust", trust, "--expect-runs", "bank.example"
    assert run(*asking).exit_code == 3
    assert json.loads(run("merge", out, source, "--out", out, "--json").stdout)["nodes"] == 5
    assert run(*asking, "--expect-absent", "bank.example/none").exit_code == 0
    assert run(*asking, "--expect-absent", RUN).exit_code == 3
    assert run(*asking, "--expect-governance", "bank.example@sha256:" + "0" * 64).exit_code == 3
