"""32 clients race for a cap while their peer is killed. Together they never pass it."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event

import pytest

import fednode
from fednode.daemon.local import LocalFederation
from tests.faults.test_failover import running
from tests.support.peers import BANK, configure, eventually
from tests.support.totals import cap, faults, pay, sums

CLIENTS, AMOUNT, LIMIT = 32, 3, 500


@pytest.mark.parametrize("way", ["sqlite", "postgresql", "postgresql-standby"])
def test_racing_clients_never_pass_a_cap(tmp_path, request, way):
    acknowledged, killed = [], Event()

    def spend(number):
        with fednode.connect(tmp_path / "token", retry_for=120) as peer:
            for turn in range(LIMIT):
                # Part of the cap is left to race for after the kill, however late that comes.
                if turn == 3:
                    killed.wait(120)
                try:
                    acknowledged.append(pay(peer, AMOUNT, f"{BANK}/race/{number}").ref)
                except fednode.Refused as refused:
                    return refused.rules
        return None

    with LocalFederation(tmp_path, [BANK]) as peers, ExitStack() as stack:
        folder = peers[BANK]
        configure(folder, "" if way == "sqlite" else request.getfixturevalue("postgres"))
        with fednode.open(folder) as bank:
            bank.set_policy(cap(f"totals.paid <= {LIMIT}"))
            bank.create_token("agent", "ada", out=tmp_path / "token")
        if way.endswith("standby"):
            folder = shutil.copytree(folder, tmp_path / "standby")
        peers.start(BANK)
        if way.endswith("standby"):
            command = ("-m", "fednode", "serve", "--standby", "-C", folder)
            assert "standing by" in stack.enter_context(running(*command)).stderr.readline()
        with ThreadPoolExecutor(CLIENTS) as pool:
            ends = pool.map(spend, range(CLIENTS))
            eventually(lambda: len(acknowledged) >= CLIENTS)
            peers.stop(BANK, kill=True)
            killed.set()
            if not way.endswith("standby"):
                peers.start(BANK)
            assert list(ends) == [["cap"]] * CLIENTS
        with fednode.connect(folder) as bank:
            stored = [node.ref for node in bank.query(f"{BANK}/race", kind="tool")]
            assert sums(bank) == {"": LIMIT // AMOUNT * AMOUNT}
        assert sorted(stored) == sorted(acknowledged)
        assert len(stored) == LIMIT // AMOUNT
        assert faults(folder) == []
