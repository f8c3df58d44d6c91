"""`fednode erase`: its exit codes, its lists and its question."""

import json
import os
import pty
import subprocess
import sys

import pytest

import fednode
from tests.support.peers import BANK, cli

VALUE = "IBAN-OF-ERIKA"
RUN, OTHER = f"{BANK}/pay/r1", f"{BANK}/pay/r2"


@pytest.fixture
def copy(bank):
    with fednode.open(bank) as peer:
        peer.commit(fednode.Proposal("tool", RUN, "wire", fields={"account": VALUE, "n": 1}))
        return peer.commit(fednode.Proposal("tool", OTHER, "mail", fields={"text": f"to {VALUE}"}))


def open_fields(bank):
    with fednode.open(bank) as peer:
        return sorted(name for node in peer.query(f"{BANK}/pay") for name in node.fields)


def test_it_exits_3_until_the_copies_are_gone(bank, copy):
    command = ("erase", RUN, "--field", "account", "-C", bank)
    assert "Would erase account" in cli(*command, "--preview", expect=3).out
    listed = cli(*command, "--preview", "--with-copies").out
    assert f" in {RUN}\n" in listed and f" in {OTHER} (a copy, outside what you named)" in listed
    short = copy.ref.rpartition(":")[2][:8]
    listed = cli("erase", short, "--field", "text", "--preview", "-C", bank).out
    assert f"{copy.ref} in {OTHER}\n" in listed
    assert open_fields(bank) == ["account", "n", "text"]
    for _ in range(2):
        assert f"{copy.ref} in {OTHER}: the field text" in cli(*command, expect=3).out
    answer = cli(*command, "--with-copies", "--yes", "--json").json
    assert [(row["ref"], row["fields"]) for row in answer["erased"]] == [(copy.ref, ["text"])]
    assert (answer["complete"], open_fields(bank)) == (True, ["n"])
    assert "Too short or too common" in cli("erase", RUN, "--field", "n", "-C", bank).out


@pytest.mark.parametrize(
    "asked", [(RUN, "--field", "account", "--with-copies"), (BANK, "--all-fields")]
)
def test_with_no_terminal_it_lists_and_erases_nothing(bank, copy, asked):
    refused = cli("erase", *asked, "-C", bank, stdin=b"y\n", expect=2)
    assert f"Would erase text of {copy.ref} in {OTHER}" in refused.out
    assert "--yes" in refused.err
    assert cli("erase", *asked, "-C", bank, "--json", stdin=b"", expect=2).json["preview"]
    assert open_fields(bank) == ["account", "n", "text"]


@pytest.mark.parametrize(
    ("typed", "code", "left"), [(b"y\n", 0, 0), (b"\n", 2, 3), (b"\x04", 2, 3)]
)
def test_a_terminal_is_asked(bank, copy, typed, code, left):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, typed)
    command = [sys.executable, "-m", "fednode", "erase", BANK, "--all-fields", "--json", "-C", bank]
    done = subprocess.run(command, stdin=terminal, capture_output=True, text=True, timeout=120)
    os.close(keyboard)
    os.close(terminal)
    assert copy.ref in done.stderr
    assert "Erase 3 fields in 2 runs, for good? [y/N]" in done.stderr
    assert (done.returncode, len(open_fields(bank))) == (code, left)
    assert code or json.loads(done.stdout)["complete"]
