"""`commit`, `query`, `get` and `policy set`, on a peer that is not served."""

import codecs
import os

import pytest

import fednode
from tests.support.peers import BANK, cli

POLICY = """\
[[rule]]
name = "small-amounts"
require = 'fields.amount <= 1000'
reason = "Too much."
"""


def stored(bank):
    with fednode.open(bank) as peer:
        return list(peer.query(f"{BANK}/run"))


def test_a_file_saved_on_windows_commits_the_same_nodes(bank, lines, tmp_path):
    clean = lines({"key": "a", "fields": {"city": "Zürich"}}, {"key": "b", "parents": ["a"]})
    first = cli("commit", "-", "-C", bank, "--json", stdin=clean).rows
    assert [(row["key"], row["kind"]) for row in first] == [("a", "tool"), ("b", "tool")]
    saved = tmp_path / "run.jsonl"
    saved.write_bytes(codecs.BOM_UTF8 + b"\r\n" + clean.replace(b"\n", b"\r\n \r\n"))
    assert cli("commit", saved, "-C", bank, "--json").rows == first
    rows = cli(
        "query", "--kind", "tool", "--json", env=os.environ | {"FEDNODE_DIR": str(bank)}
    ).rows
    assert [row["ref"] for row in rows] == [row["ref"] for row in first]
    assert (rows[0]["fields"], rows[1]["parents"]) == ({"city": "Zürich"}, [rows[0]["ref"]])
    at = rows[0]["index"] + 1
    assert cli("query", "--kind", "tool", "--at", at, "-C", bank, "--json").rows == rows[:1]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"parnets": []}, "did you mean 'parents'"),
        ({"parents": ["absent"]}, "unresolved-parent"),
        ({"lineage": f"{BANK}.evil/run"}, "lineage-not-owned"),
        ({"key": "a", "name": "other"}, "key-conflict"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_stored(bank, lines, row, cause):
    given = lines({"key": "a"}) + b"\n" + lines(row)
    done = cli("commit", "-", "-C", bank, "--json", stdin=given, expect=2)
    assert "standard input, line 3" in done.err
    assert cause in done.err
    assert (done.out, stored(bank)) == ("", [])


def test_an_empty_file_is_pointed_out(bank):
    done = cli("commit", "-", "-C", bank, "--json", stdin=b"\n")
    assert done.out == ""
    assert "has no proposal" in done.err


def test_a_refusal_is_stored_and_exits_1(bank, lines, tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text(POLICY, encoding="utf-8-sig", newline="\r\n")
    assert cli("policy", "set", policy, "-C", bank, "--json").json["kind"] == "policy"
    given = lines({"fields": {"amount": 5000}}, {"fields": {"amount": 5}})
    done = cli("commit", "-", "-C", bank, "--json", stdin=given, expect=1)
    assert [row["kind"] for row in done.rows] == ["refusal", "tool"]
    assert "Too much." in done.err
    assert [node.ref for node in stored(bank)] == [row["ref"] for row in done.rows]


def test_a_policy_that_does_not_compile_names_its_line(bank, tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text(POLICY.replace("<= 1000", "<="))
    error = cli("policy", "set", policy, "-C", bank, expect=2).err
    assert all(part in error for part in ("error[bad-policy]", "policy.toml", "line 3"))
    assert cli("status", "-C", bank, "--json").json["policy"] == ""


def test_what_users_wrote_cannot_drive_the_terminal(bank, lines):
    text = "a\x1b[2J\x9b\r\nb\u202e"
    row = {"name": f"Zürich {text}", "key": text, "fields": {"note": text}}
    committed = cli("commit", "-", "-C", bank, stdin=lines(row)).out
    (node,) = stored(bank)
    listed = cli("query", "--kind", "tool", "-C", bank).out
    missing = cli("commit", text, "-C", bank, expect=2).err
    for shown in (committed, listed, cli("get", node.ref, "-C", bank).out, missing):
        assert "[2J" in shown
        assert shown.replace("\n", "").isprintable()
    assert [shown.count("\n") for shown in (committed, listed, missing)] == [1, 1, 2]
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert "Z\\xfcrich" in cli("query", "-C", bank, env=ascii_only).out
