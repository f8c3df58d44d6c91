"""`fednode serve` as a process: starting, stopping and what stands in its way."""

import signal
import socket
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import fednode
from fednode.daemon.local import LocalFederation
from fednode.errors import DirectoryBusy, Unreachable
from fednode.peer.directory import PeerDirectory
from fednode.trust.addresses import Address
from tests.support.peers import BANK, VENDOR, cli, eventually

STEP = fednode.Proposal("tool", f"{BANK}/run", "work")


@pytest.fixture
def alone(tmp_path):
    with LocalFederation(tmp_path, [BANK]) as peers:
        yield peers


def test_sigterm_drains_anchors_and_exits_0(tmp_path):
    acknowledged = []

    def work(bank):
        with suppress(Unreachable):
            while True:
                acknowledged.append(bank.commit(STEP).ref)

    with LocalFederation(tmp_path, [BANK, VENDOR]) as peers:
        peers.start(anchor_every=3600)
        with fednode.connect(peers[BANK]) as bank, ThreadPoolExecutor() as pool:
            workers = [pool.submit(work, bank) for _ in range(4)]
            try:
                eventually(lambda: len(acknowledged) > 20)
            finally:
                codes = peers.stop(BANK)
            for worker in workers:
                worker.result()
    assert codes == [0]
    assert "Traceback" not in peers.log(BANK).read_text()
    with fednode.open(peers[BANK]) as bank:
        assert {node.ref for node in bank.query(STEP.lineage)} >= set(acknowledged)
        status = bank.status()
    assert status["witnessed_size"] == status["size"]


def test_a_second_owner_is_told_who_holds_the_directory(alone):
    alone.start()
    process = alone.processes[BANK]
    error = cli("serve", "-C", alone[BANK], expect=2).err
    assert f"error[directory-busy]: process {process.pid} " in error
    with pytest.raises(DirectoryBusy):
        fednode.open(alone[BANK])
    assert stat.S_IMODE((alone[BANK] / "owner.token").stat().st_mode) == 0o600
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 0


def test_a_killed_peer_restarts_and_its_clients_carry_on(alone):
    alone.start()
    with fednode.connect(alone[BANK]) as bank:
        node = bank.commit(STEP)
        alone.stop(kill=True)
        alone.start()
        assert bank.get(node) == node


@pytest.mark.parametrize("setting", ["listen", "api"])
def test_a_busy_port_is_named(alone, setting):
    address = getattr(PeerDirectory.load(alone[BANK]).config, setting)
    with socket.create_server(Address.parse(address), reuse_port=True):
        done = cli("serve", "-C", alone[BANK], expect=2)
    assert f"error[port-busy]: cannot listen on {address}" in done.err
    assert done.out == ""


@pytest.mark.parametrize("seconds", ["0", "nan"])
def test_the_period_of_anchors_is_a_positive_number(alone, seconds):
    done = cli("serve", "-C", alone[BANK], "--anchor-every", seconds, expect=2)
    assert "--anchor-every" in done.err
