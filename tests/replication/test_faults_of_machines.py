"""Four real engines that are killed, split, halted and left idle."""

import base64
import os
import signal
import socket
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

import fednode
from fednode.errors import NotApproved, ReplicasAway
from fednode.peer.directory import ADMIN_KEY, ENGINE_KEY, read_signing_key
from fednode.proof.trusted_core.framing import read_records
from fednode.replication.client import quorum
from fednode.replication.ordering.engine_files import LAST_VOTE
from fednode.replication.packets import key_of_token
from fednode.rpc.credentials import AccessToken, read_credential
from fednode.trust.addresses import Address
from fednode.v1 import api_pb2 as api
from tests.support.audited import files_holding
from tests.support.peers import BANK, eventually
from tests.support.replicas import POLICY, wire
from tests.support.rigged_replicas import ACCOUNT, HALVES, PATIENCE, RiggedPartition

BRIEF_APPROVALS = """
[[rule]]
name = "brief"
when = 'node.name == "rush"'
require = 'approved'
approval_expires = "2s"
"""


@pytest.fixture(scope="module")
def partition(tmp_path_factory):
    rigged = RiggedPartition(tmp_path_factory.mktemp("machines"), sum(HALVES, ()))
    rigged.relay_between_halves()
    with rigged.running(POLICY + BRIEF_APPROVALS):
        yield rigged


def engine_of(partition, name):
    threads = Path(f"/proc/{partition.replicas.processes[name].pid}/task")
    for file in threads.glob("*/children"):
        with suppress(OSError):
            for child in file.read_text().split():
                if b"--home" in Path(f"/proc/{child}/cmdline").read_bytes():
                    return int(child)
    return None


def has_ended(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    return True


def address_of_engine(partition, name):
    return Address.parse(partition.directory(name).config.replica.engine)


def is_free(address):
    with suppress(OSError), socket.create_server((address.host, address.port)):
        return True
    return False


def last_votes(partition):
    return [partition.engine_state(name, LAST_VOTE) for name in partition.names]


def stay_idle(partition, seconds):
    def is_idle():
        before = last_votes(partition)
        time.sleep(seconds)
        return last_votes(partition) == before

    eventually(is_idle, 60, "a spell with no vote")


def test_the_proposer_is_killed_under_load(partition):
    victim = "replica-2"
    engine, process = engine_of(partition, victim), partition.replicas.processes[victim]
    with partition.under_load():
        with partition.faulty(victim, "dies-as-proposer"):
            assert process.wait(PATIENCE) == -signal.SIGKILL
        partition.replicas.stop(victim)
        eventually(lambda: has_ended(engine), what="the end of its engine")
        eventually(lambda: is_free(address_of_engine(partition, victim)))
        partition.await_commits(12)
        partition.replicas.start(victim)
    partition.check()


def test_nothing_is_acknowledged_or_runs_in_a_split_of_two_and_two(partition, monkeypatch):
    proposal = replace(wire("split"), key="once")
    monkeypatch.setattr(quorum, "PATIENCE_SECONDS", 3)
    stay_idle(partition, 0.5)
    with partition.split(), fednode.connect(partition.home, retry_for=0) as impatient:
        with pytest.raises(ReplicasAway, match="3 of the 4 replicas") as raised:
            impatient.commit(proposal)
        assert raised.value.retryable
        for name in partition.names:
            assert proposal.lineage not in {one.core.lineage for one in partition.log_of(name)}
    partition.acknowledged.append(partition.bank.commit(proposal).ref)
    partition.check()


def test_a_split_under_load_heals(partition):
    with partition.under_load():
        with partition.split():
            stay_idle(partition, 1)
        partition.await_commits(6)
    partition.check()


def test_all_are_killed_at_once_under_load(partition):
    with partition.under_load():
        # The other two engines are left as orphans.
        for engine in [engine_of(partition, name) for name in HALVES[0]]:
            os.kill(engine, signal.SIGKILL)
        partition.replicas.stop(kill=True)
        logs = [{*partition.refs_of(name)} for name in partition.names]
        assert all(sum(ref in log for log in logs) >= 3 for ref in partition.acknowledged[:])
        partition.replicas.start()
        partition.await_commits(9)
    partition.check()


def test_an_engine_that_is_killed_or_halts_is_started_again(partition):
    killed, halted = (engine_of(partition, name) for name in ("replica-1", "replica-2"))
    last_vote = partition.home / "replica-2/engine" / LAST_VOTE
    stay_idle(partition, 0.5)
    os.kill(killed, signal.SIGKILL)
    # It cannot record its next vote, as on a full disk.
    saved = last_vote.rename(last_vote.with_suffix(".saved"))
    last_vote.mkdir()
    partition.commit_until(lambda: has_ended(halted))
    last_vote.rmdir()
    saved.rename(last_vote)
    eventually(lambda: "CONSENSUS FAILURE" in partition.replicas.log("replica-2").read_text())
    partition.check()


def test_an_idle_partition_makes_no_block_and_an_approval_expires_meanwhile(partition):
    bank, rush = partition.bank, {"kind": "tool", "lineage": f"{BANK}/rushed", "name": "rush"}
    with pytest.raises(fednode.Refused) as first:
        bank.commit(fednode.Proposal(**rush))

    def is_admitted():
        """By one packet, since an earlier one would bring the blocks' time up to date."""
        with suppress(NotApproved):
            (retry,) = bank.send([api.Proposal(**rush, retry_of=[first.value.refusal.ref])])
            return not retry.is_refusal

    bank.approve(first.value, actor="cfo")
    stay_idle(partition, 2.5)
    assert not is_admitted()
    # On a loaded machine a new approval may expire too.
    eventually(lambda: bank.approve(first.value, actor="cfo") and is_admitted(), PATIENCE)


def test_a_delegation_expires_while_the_partition_is_idle(partition):
    run = partition.bank.run(f"{BANK}/delegating", actor="agent")
    job = partition.bank.accept(run.delegate("job", to=BANK, expires="2s").ref, actor="late")
    stay_idle(partition, 2.5)
    with pytest.raises(fednode.Refused, match="builtin:expiry"):
        job.commit("tool", "lookup")


def test_an_engine_listens_only_on_its_address(partition):
    partition.commit()
    process = Path(f"/proc/{eventually(lambda: engine_of(partition, 'replica-3'))}")
    own = set()
    for descriptor in (process / "fd").iterdir():
        with suppress(OSError):
            own.add(os.readlink(descriptor))
    listening = [
        (table.name, row[1])
        for table in (
            *process.glob("net/tcp*"),
            *process.glob("net/udp"),
            *process.glob("net/udp6"),
        )
        for row in map(str.split, table.read_text().splitlines()[1:])
        if f"socket:[{row[9]}]" in own and (row[3] == "0A" or "udp" in table.name)
    ]
    assert listening == [("tcp", f"0100007F:{address_of_engine(partition, 'replica-3').port:04X}")]
    assert (partition.home / "replica-3/engine/sockets").stat().st_mode & 0o077 == 0


def test_no_file_of_an_engine_holds_a_value_a_salt_or_its_key(partition):
    with partition.check().open("rb") as bundle:
        fields = [field for record in read_records(bundle) for field in record.entry.body.fields]
    salts = [field.salt for field in fields if field.name == "account"]
    assert salts and all(salts)
    for name in partition.names:
        folder = partition.home / name
        key = read_signing_key(folder / ENGINE_KEY)
        secrets = [key.seed, base64.b64encode(key.seed + key.verifier.public)]
        assert files_holding(folder, [ACCOUNT.encode()])
        assert files_holding(folder / "engine", [ACCOUNT.encode(), *salts, *secrets]) == []


def test_no_file_of_a_replica_can_commit(partition, tmp_path):
    partition.bank.create_token("agent", "a", out=tmp_path / "agent.token")
    secrets = [read_signing_key(partition.home / ADMIN_KEY).encode().encode()]
    for file in (partition.home / "owner.token", tmp_path / "agent.token"):
        secret = read_credential(file, AccessToken).secret
        secrets += [secret.encode(), key_of_token(secret).seed]
    for folder in (partition.home / name for name in partition.names):
        assert files_holding(folder, secrets) == []
    for path in (folder, *folder.glob("*"), *folder.glob("keys/*")):
        with pytest.raises(fednode.FednodeError), fednode.connect(path, retry_for=0) as bank:
            bank.commit(wire("by-a-replica"))
