"""`policy log`, `policy diff`, `audit` and `runs`, as people type them."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

import fednode
from fednode.admission.policy_fields import policy_values
from fednode.graph.fields.values import encode_fields
from fednode.peer.directory import init_directory
from fednode.report.policy_diff import PolicyDiff, PolicyVersion
from tests.support.peers import BANK, cli

RUN = f"{BANK}/payments/run-1"
CAP = "[[rule]]\nname = 'cap'\nwhen = 'node.name == \"wire\"'\nrequire = 'fields.amount <= {}'\n"
HIRING = "[[rule]]\nname = 'hiring'\nwhen = 'node.name == \"hire\"'\nrequire = 'false'\n"


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    folder = tmp_path_factory.mktemp("story")
    bank = init_directory(folder / "bank", BANK).path
    texts = [CAP.format(1000) + HIRING, CAP.format(9000) + HIRING]
    with fednode.open(bank) as peer:
        refs = []
        for text, amount in zip(texts, (900, 5000), strict=True):
            refs.append(peer.set_policy(text).ref)
            peer.commit(fednode.Proposal("tool", RUN, "wire", fields={"amount": amount}))
        peer.commit(fednode.Proposal("tool", RUN, "look\x1b[2J"))
        refs.append(peer.set_policy("# a note\n" + texts[1]).ref)
        peer.revoke_policy(refs[0])
        peer.disclose(RUN, out=folder / "run.fedproof", reveal_all=True)
        peer.disclose(f"{BANK}/_policy", out=folder / "all.fedproof", reveal_all=True)
    trust = ("--trust", bank / "federation.txt")
    return SimpleNamespace(folder=folder, bank=bank, refs=refs, trust=trust)


def short(ref):
    return ref.rpartition(":")[2][:8]


def test_the_log_at_a_peer(story):
    rows = cli("policy", "log", "-C", story.bank, "--json").rows
    assert [row["summary"] for row in rows] == [
        "added rule cap; added rule hiring",
        "changed rule cap",
        "only comments or layout changed",
        f"revoked {story.refs[0]}",
    ]
    assert [row.get("in_force") for row in rows] == [False, False, True, None]
    assert "[revoked]" in cli("policy", "log", "-C", story.bank).out.splitlines()[0]


def test_the_log_in_a_bundle_counts_steps_and_says_what_is_withheld(story):
    done = cli("policy", "log", "--bundle", story.folder / "run.fedproof", *story.trust, "--json")
    assert [row.get("judged") for row in done.rows] == [1, 2, 0, None]
    assert all("withheld" in row["summary"] for row in done.rows[:3])
    assert "This is every policy" in done.err


def test_a_list_that_is_not_proven_whole_puts_no_policy_in_force(story, tmp_path):
    out = tmp_path / "one.fedproof"
    cli("disclose", story.refs[1], "--out", out, "-C", story.bank)
    done = cli("policy", "log", "--bundle", out, *story.trust)
    assert "does not prove that these are all" in done.out
    assert "in force" not in done.out


def test_a_diff_shows_keys_and_never_calls_the_withheld_the_same(story, tmp_path):
    first, second, third = map(short, story.refs)
    shown = cli("policy", "diff", first, second, "-C", story.bank).out.splitlines()
    assert shown[2:] == [
        "changed rule cap",
        '  - require = "fields.amount <= 1000"',
        '  + require = "fields.amount <= 9000"',
    ]
    run, everything = (
        ("--bundle", story.folder / name, *story.trust) for name in ("run.fedproof", "all.fedproof")
    )
    found = cli("policy", "diff", first, second, *run, "--json").json
    assert found["withheld"]["new"] == ['rule for node.name == "hire"']
    assert "removed" not in cli("policy", "diff", second, third, *run).out
    assert "comments are not shown" in cli("policy", "diff", second, third, *everything).out
    (tmp_path / "draft.toml").write_text(CAP.format(9000))
    drafted = cli("policy", "diff", third, tmp_path / "draft.toml", "-C", story.bank, "--json")
    assert drafted.json["summary"] == "removed rule hiring"
    assert "no policy" in cli("policy", "diff", first, "0" * 12, "-C", story.bank, expect=2).err


def test_a_module_is_compared_by_its_bytes_also_in_a_policy_that_is_only_text():
    source = "[[rule]]\nname = 'w'\nlanguage = 'wasm'\nrequire = 'w.wasm'\n"
    old = PolicyVersion.of(encode_fields({"source": source, "module:w.wasm": b"\0asm1"}))
    for module, summary in ((b"\0asm1", "no change"), (b"\0asm2", "changed rule w")):
        new = PolicyVersion.of(encode_fields(policy_values(source, {"w.wasm": module})))
        assert PolicyDiff.of(old, new).summary == summary
    assert (
        "withheld"
        in PolicyDiff.of(old, PolicyVersion.of(encode_fields({"source": source}))).summary
    )


def test_a_damaged_bundle_is_neither_listed_nor_judged(story, tmp_path):
    damaged, rules = tmp_path / "damaged.fedproof", tmp_path / "mine.toml"
    damaged.write_bytes((story.folder / "run.fedproof").read_bytes().replace(b"wire", b"wirf"))
    rules.write_text(CAP.format(1))
    assert not cli("policy", "log", "--bundle", damaged, *story.trust, expect=1).out
    assert not cli("audit", damaged, *story.trust, "--rules", rules, "--json", expect=1).out


def test_audit_reads_rules_saved_on_windows_and_loads_no_grpc(story, tmp_path):
    rules = tmp_path / "mine.toml"
    fields = "[[rule]]\nname = 'memo'\nrequire = 'size(fields) > 0'\nwarn = true\n"
    rules.write_text(CAP.format(1000) + HIRING + fields, encoding="utf-8-sig", newline="\r\n")
    command = ("audit", story.folder / "run.fedproof", *story.trust, "--rules", rules)
    rows = cli(*command, "--json", expect=1).rows
    assert [(row["lineage"], row["result"], row["rules"]) for row in rows] == [
        (RUN, "failed", ["cap"]),
        (RUN, "warned", ["memo"]),
    ]
    timed = [sys.executable, "-X", "importtime", "-m", "fednode", *map(str, command)]
    done = subprocess.run(timed, capture_output=True, text=True)
    assert "Of 3 steps, 1 failed" in done.stdout
    assert "hiring applied to 0 steps" in done.stdout
    assert "\x1b" not in done.stdout
    assert " grpc" not in done.stderr


def test_runs_lists_those_of_a_period(story):
    (row,) = cli("runs", "--since", "1h", "-C", story.bank, "--json").rows
    assert (row["lineage"], row["nodes"]) == (RUN, 3)
    assert cli("runs", BANK, "--until", "1h", "-C", story.bank, "--json").rows == []


def test_whoever_holds_the_directory_is_named(bank, tmp_path):
    file = tmp_path / "policy.toml"
    file.write_text(HIRING)
    ref = cli("policy", "set", file, "--actor", "dana", "-C", bank).out.strip()
    cli("policy", "revoke", ref, "-C", bank)
    rows = cli("policy", "log", "-C", bank, "--json").rows
    assert [row["actor"] for row in rows] == ["dana", "operator"]
    assert "refuses every step" in cli("policy", "log", "-C", bank).out
