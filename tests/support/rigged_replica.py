"""`python -m tests.support.rigged_replica RIG serve ...`: a real replica that a test can steer.

In the folder RIG, `routes.json` sends its calls through relays, and a file named after a fault
turns that fault on. It adds a line to `done` whenever it commits one. It lists the packets in
`propose/` in its blocks, and copies those of clients to `seen/`.
"""

import json
import os
import signal
import sys
from functools import wraps
from pathlib import Path

from fednode.__main__ import main
from fednode.partition.commit import commit
from fednode.replication.federating.signer import QuorumSigner
from fednode.replication.ordering import engine_files
from fednode.replication.ordering.chain import Chain
from fednode.replication.ordering.pool import PacketPool
from fednode.replication.packets import SignedPacket
from fednode.replication.service import ReplicaService
from fednode.replication.sibling_service import SiblingService
from fednode.rpc.client import Connection
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.note import Note
from fednode.tlog.signing import sign_note
from fednode.v1 import replica_pb2 as wire
from tests.support.peers import BANK

RIG = Path(sys.argv.pop(1))
ROUTES = json.loads((RIG / "routes.json").read_text())
proposed_last, admitted_last = [], []


def commits(fault):
    if is_on := (RIG / fault).exists():
        with (RIG / "done").open("a") as done:
            print(fault, file=done)
    return is_on


def around(owner, name):
    def patch(wrapper):
        real = getattr(owner, name)
        setattr(owner, name, wraps(real)(lambda *given, **named: wrapper(real, *given, **named)))

    return patch


@around(engine_files, "peer_of")
def dial_engines_by_relay(real, replica):
    id, address = real(replica).split("@")
    return f"{id}@{ROUTES.get(address, address)}"


@around(Connection, "__init__")
def call_peers_by_relay(real, self, name, address, *rest, **named):
    real(self, name, ROUTES.get(address, address), *rest, **named)


@around(Chain, "answer")
def propose(real, self, request):
    is_own = proposed_last and request.process_proposal.txs == proposed_last
    if is_own and commits("dies-as-proposer"):
        os.kill(os.getpid(), signal.SIGKILL)
    response = real(self, request)
    if request.HasField("prepare_proposal"):
        listed = response.prepare_proposal.txs
        if commits("proposes"):
            extra = [SignedPacket(file.read_bytes()) for file in sorted(RIG.glob("propose/*"))]
            self._pool.spool.keep(extra, self.state.height + 1)
            listed.extend(one.id for one in extra if not self._pool.height_of(one.id) or replays())
        proposed_last[:] = listed
    return response


def replays():
    return (RIG / "replays").exists()


@around(PacketPool, "add")
def copy_packets(real, self, packet, **named):
    if (RIG / "seen").is_dir():
        (RIG / "seen" / packet.opened(BANK).method).write_bytes(packet.raw)
    real(self, packet, **named)


@around(SiblingService, "fetch_packets")
def withhold(real, self, caller, request):
    if commits(f"withholds-from-{caller.replica}"):
        return wire.FetchPacketsResponse()
    return real(self, caller, request)


@around(ReplicaService, "ask")
def answer_falsely(real, self, shown, request):
    is_commit = SignedPacket(request.packet).opened(BANK).method == "Commit"
    if is_commit and admitted_last and commits("says-admitted"):
        # At once, so before any honest replica.
        return admitted_last[0]
    response = real(self, shown, request)
    for at, page in enumerate(response.answer.pages):
        if is_commit and b"admitted" in page:
            admitted_last[:] = [response]
        if b"alice" in page and commits("alters-reads"):
            response.answer.pages[at] = page.replace(b"alice", b"mallo")
    return response


@around(QuorumSigner, "sign_own")
def sign_another_head(real, self, size):
    if not commits("signs-another-head"):
        return real(self, size)
    head = Checkpoint(self._partition.entry.origin, size, bytes(32))
    return sign_note(Note(head.text), self._own.key)


@around(commit, "decide")
def admit(real, case):
    ruling = real(case)
    if ruling.failures and commits("admits"):
        ruling.failures.clear()
    return ruling


main()
