"""Both verifiers take what a restored peer refuses, and what it admits afterwards."""

import pytest

import fednode
from fednode.partition.fsck.report import FsckReport
from fednode.peer.admin.backup import back_up
from fednode.peer.directory import init_directory
from tests.js.comparison import Case, agreed
from tests.support.peers import BANK

RUN = f"{BANK}/run"


def test_a_refusal_for_want_of_a_policy(node, tmp_path):
    directory, step = init_directory(tmp_path / "bank", BANK), fednode.Proposal("tool", RUN, "wire")
    fednode.open(directory.path).close()
    back_up(directory, tmp_path / "backup", FsckReport())
    with fednode.open(tmp_path / "backup") as bank:
        with pytest.raises(fednode.Refused):
            bank.commit(step)
        bank.set_policy("rule = []")
        bank.confirm()
        bank.commit(step)
        for name, target in (("run", RUN), ("all", BANK)):
            bank.disclose(target, out=tmp_path / name, reveal_all=True)
    pin = (directory.path / "federation.txt").read_bytes()
    cases = [Case(name, (tmp_path / name).read_bytes(), pin, (RUN,)) for name in ("run", "all")]
    for answer in agreed(node, tmp_path, cases).values():
        assert (answer["verdict"], answer["javascript"]["verdict"]) == ("verified", "verified")
