"""From two empty folders to a federation, by the command line alone."""

import json
import subprocess
import sys
from contextlib import contextmanager

from tests.support.peers import BANK, VENDOR, cli, eventually


@contextmanager
def served(directory):
    command = [sys.executable, "-m", "fednode", "serve", "-C", directory, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert json.loads(process.stdout.readline())["ready"]
            yield
        finally:
            process.terminate()


def test_a_running_peer_joins_and_sees_the_other_come_and_go(tmp_path):
    bank, vendor, manifest = tmp_path / "bank", tmp_path / "vendor", tmp_path / "manifest.txt"
    assert cli("init", bank, "--prefix", BANK, "--json").json["partition"] == BANK
    cli("init", vendor, "--prefix", VENDOR, "--hash", "sha3-512")
    identities = [bank / "identity.json", vendor / "identity.json"]
    assert not cli("federation", "create", manifest, *identities, "--json").json["complete"]
    assert VENDOR in cli("federation", "sign", manifest, "-C", bank).out.splitlines()[-1]

    def states():
        peers = cli("status", "-C", bank, "--json", expect=None).json["peers"]
        return [(peer["partition"], peer["state"]) for peer in peers]

    with served(bank):
        assert VENDOR in cli("federation", "join", manifest, "-C", bank, expect=2).err
        assert cli("federation", "sign", manifest, "-C", vendor, "--json").json["complete"]
        for directory in (bank, vendor):
            cli("federation", "join", manifest, "-C", directory)
        assert states() == [(VENDOR, "unreachable")]
        with served(vendor):
            eventually(lambda: states() == [(VENDOR, "ok")])
            assert cli("status", "-C", vendor, "--json").json["peers"][0]["state"] == "ok"
        eventually(lambda: states() == [(VENDOR, "unreachable")])


def test_init_leaves_an_existing_peer_alone(bank):
    identity = (bank / "identity.json").read_bytes()
    assert cli("init", bank, "--prefix", VENDOR, expect=2).err.startswith("error[")
    assert (bank / "identity.json").read_bytes() == identity


def test_a_folder_that_is_no_peer_is_named(tmp_path):
    assert "error[not-a-peer]" in cli("status", "-C", tmp_path, expect=2).err


def test_a_count_of_liars_is_a_small_whole_number(bank, tmp_path):
    create = ("federation", "create", tmp_path / "manifest.txt", bank / "identity.json")
    for number in ("-1", "9" * 5000):
        assert "--tolerate" in cli(*create, "--tolerate", f"{BANK}={number}", expect=2).err
