"""A real replica is promoted under a peer whose URL names both servers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

import fednode
from fednode.daemon.local import LocalFederation
from fednode.errors import DatabaseAway, Fenced, Frozen
from fednode.partition.auth.caller import THE_OWNER
from fednode.peer import write_probe
from fednode.peer.directory import init_directory
from fednode.peer.directory_lock import COMMAND
from fednode.peer.open import OpenPeer
from tests.faults.load import (
    THRESHOLD,
    Told,
    make_tokens,
    proposal,
    under_load,
    witness_saw_one_history,
)
from tests.support.peers import BANK, VENDOR, configure, eventually
from tests.support.postgres import execute, new_server
from tests.support.sites import NEVER

WAITING = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"


@contextmanager
def replicated(mode):
    names = "walreceiver" if mode == "sync" else ""
    with (
        new_server(synchronous_standby_names=names) as primary,
        new_server(replica_of=primary) as replica,
    ):
        states = "SELECT sync_state FROM pg_stat_replication WHERE state = 'streaming'"
        eventually(lambda: execute(primary.url(), states) == [(mode,)])
        yield primary, replica


def url_of(*servers, query="?target_session_attrs=read-write"):
    hosts = ",".join(f"127.0.0.1:{server.port}" for server in servers)
    return f"postgresql://postgres@{hosts}/postgres{query}"


def cut_off(primary, replica):
    """The replica has all that was written so far, and gets nothing more."""
    ((written,),) = execute(primary.url(), "SELECT pg_current_wal_flush_lsn()")
    caught_up = "SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn"
    eventually(lambda: execute(replica.url(), caught_up, (written,))[0][0])
    replica.stop()


def fail_over(primary, replica):
    primary.crash()
    replica.start()
    replica.promote()


def test_promoting_a_synchronous_replica_under_load_loses_nothing(tmp_path):
    with replicated("sync") as servers, LocalFederation(tmp_path, [BANK, VENDOR]) as peers:
        primary, replica = servers
        configure(peers[BANK], url_of(*servers), objects="objects", object_threshold=THRESHOLD)
        tokens = make_tokens(peers[BANK])
        peers.start(anchor_every=0.1)
        with under_load(tokens, retry_for=60) as told:
            told.grows(20)
            eventually(lambda: told.heads)
            primary.crash()
            heads = len(told.heads)
            replica.promote()
            told.grows(20)
            eventually(lambda: len(told.heads) > heads + 1)
        witness_saw_one_history(peers[VENDOR], tokens)
        told.check(peers[BANK])
        with fednode.connect(tokens["agent"]) as bank:
            assert len(list(bank.query(kind="tool"))) == len(told.nodes)
            for key, (ref, fields) in told.nodes.items():
                assert bank.commit(proposal(key, len(fields["text"]))).ref == ref
        assert peers.stop(BANK) == [0]


def test_a_commit_that_no_replica_has_is_not_acknowledged_when_its_wait_is_cancelled(tmp_path):
    with replicated("sync") as (primary, replica), ThreadPoolExecutor() as threads:
        # With no attribute given, the replica is passed over all the same.
        configure(init_directory(tmp_path, BANK).path, url_of(replica, primary, query=""))
        with fednode.open(tmp_path) as peer:
            kept = peer.commit(proposal("kept", 1))
            cut_off(primary, replica)
            commit = threads.submit(peer.commit, proposal("in doubt", 1))
            ((backend,),) = eventually(lambda: execute(primary.url(), WAITING))
            execute(primary.url(), "SELECT pg_cancel_backend(%s)", (backend,))
            eventually(
                lambda: commit.done() or execute(primary.url(), WAITING) not in ([], [(backend,)])
            )
            fail_over(primary, replica)
            with pytest.raises(DatabaseAway):
                commit.result()
            resent = peer.commit(proposal("in doubt", 1))
            assert list(peer.query()) == [kept, resent]


def test_a_peer_stops_on_a_promoted_replica_that_was_behind(tmp_path):
    with replicated("async") as servers, LocalFederation(tmp_path, [BANK, VENDOR]) as peers:
        configure(peers[BANK], url_of(*servers))
        kept = Told()
        peers.start(anchor_every=NEVER)
        with fednode.connect(peers[BANK]) as bank:
            assert "no replica is synchronous" in bank.status()["sinks"][0]["problem"]
            step = proposal("kept", 1)
            kept.nodes[step.key] = (bank.commit(step).ref, step.fields)
            kept.heads.add(bank.anchor().note)
            cut_off(*servers)
            bank.commit(proposal("lost", 1))
            assert (last := bank.anchor()).witnessed
            fail_over(*servers)
            with pytest.raises(fednode.FednodeError):
                bank.commit(proposal("in its place", 1))
        assert peers.processes[BANK].wait(timeout=60) == 2
        assert "error[fenced]: the database has lost" in peers.log(BANK).read_text()

        # A supervisor starts it again, and only the witness remembers.
        peers.stop(BANK)
        peers.start(BANK, anchor_every=0.1)
        with fednode.connect(peers[BANK]) as bank, fednode.connect(peers[VENDOR]) as vendor:
            for attempt in (bank.anchor, lambda: bank.commit(proposal("in its place", 1))):
                with pytest.raises(Frozen):
                    attempt()
            assert [node.ref for node in bank.query(kind="tool")] == [kept.nodes["kept"][0]]
            (seen,) = vendor.status()["peers"]
            assert seen["state"] != "forked"
            assert seen["size"] == last.size
        kept.check(peers[BANK])


@pytest.mark.parametrize("lost", ["a revocation", "the peer's start"])
def test_a_loss_that_the_log_does_not_show_stops_the_peer_too(tmp_path, lost):
    with replicated("async") as servers:
        configure(init_directory(tmp_path, BANK).path, url_of(*servers))
        fednode.open(tmp_path).close()
        if lost == "the peer's start":
            cut_off(*servers)
        with fednode.open(tmp_path) as peer:
            token = peer.create_token("agent", "load", out=tmp_path / "token")
            if lost == "a revocation":
                cut_off(*servers)
            peer.revoke_token(token)
            fail_over(*servers)
            for attempt in (lambda: peer.commit(proposal("after", 1)), peer.anchor):
                with pytest.raises(Fenced, match="has lost"):
                    attempt()


def test_a_replica_that_lacks_only_write_probes_is_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(write_probe, "_PROBES_A_SYNC", 2)
    with replicated("async") as servers:
        configure(init_directory(tmp_path, BANK).path, url_of(*servers))
        with closing(OpenPeer(tmp_path, COMMAND)) as peer:
            probe, written = write_probe.WriteProbe(peer), []
            cut_off(*servers)
            for _ in range(2):
                probe.run()
                written += execute(
                    servers[0].url(), "SELECT count(*) FROM meta WHERE name = 'write probe'"
                )
            assert written == [(0,), (1,)]
            fail_over(*servers)
            probe.run()
            assert peer.coordinator.commit([proposal("after", 1).encode()], THE_OWNER)
