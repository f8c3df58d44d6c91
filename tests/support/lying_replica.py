"""A server with one replica's keys and address, which lies to the other members."""

import threading
from collections import Counter
from contextlib import closing, contextmanager

from fednode.errors import FednodeError
from fednode.federation.transport import GrpcTransport
from fednode.peer.directory import LOG_KEY, WITNESS_KEY, PeerDirectory, read_signing_key
from fednode.rpc import methods, server
from fednode.rpc.client import TlsIdentity
from fednode.rpc.methods import Service
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.note import Note
from fednode.tlog.signing import cosign, sign_note
from fednode.v1 import peer_pb2 as rpc
from fednode.v1 import replica_pb2 as wire

FAR_FUTURE = 2**40


class LyingReplica(Service):
    def __init__(self, folder):
        self.directory = directory = PeerDirectory.load(folder)
        self.federation = directory.federation()
        self.entry = self.federation.entry(directory.config.prefix)
        self.log_key = read_signing_key(folder / LOG_KEY)
        self.witness_key = read_signing_key(folder / WITNESS_KEY)
        self.identity = directory.tls_key_pem(), directory.tls_certificate_pem()
        self.transport = GrpcTransport(lambda: self.identity)
        # How often it has answered each call, and the time that it puts in cosignatures.
        self.lies, self.seconds = Counter(), FAR_FUTURE
        self._counting = threading.Lock()

    @contextmanager
    def serving(self):
        credentials = server.mutual_tls(
            lambda: TlsIdentity(*self.identity), lambda: self.federation
        )
        binding = server.Binding(methods.PEER, self, lambda _context: None)
        listener = server.Listener(self.directory.config.listen, credentials, [binding])
        with closing(self.transport):
            try:
                yield self
            finally:
                listener.stop(0.0)

    def check_scope(self, caller, needs):
        pass

    def call(self, peer, request, reply):
        return self.transport.call(peer, request, reply, 30)

    def made_up_head(self, size, filler=b"x"):
        head = Checkpoint(self.entry.origin, size, filler * 32)
        return sign_note(Note(head.text), self.log_key).to_bytes()

    def true_head(self, size):
        """With the signatures of its siblings, who sign any size that they hold."""
        asked = wire.SignHeadRequest(size=size)
        others = [o for o in self.entry.servers if o.log_key != self.log_key.verifier]
        notes = [Note.parse(self.call(one, asked, wire.SignHeadResponse).note) for one in others]
        return Note(notes[0].text).with_lines(one.lines[0] for one in notes).to_bytes()

    def _count(self, call):
        with self._counting:
            self.lies[call] += 1
            return self.lies[call]

    def resolve(self, _caller, request):
        if self._count("resolve") % 2:
            return rpc.ResolveResponse(head=self.made_up_head(2**40), answered=len(request.ids))
        node = rpc.ProvenNode(header=b"made up")
        return rpc.ResolveResponse(head=self.made_up_head(1), nodes=[node], answered=1)

    def find_reply(self, _caller, _request):
        self._count("find_reply")
        return rpc.FindReplyResponse(reply=b"x" * 32)

    def prove(self, _caller, request):
        if self._count("prove") % 3 == 0:
            raise FednodeError("no proof from me")
        proofs = [rpc.ConsistencyProof(old_root=b"x" * 32) for _ in request.old_sizes]
        return rpc.ProveResponse(proofs=proofs, is_anchor=True)

    def last_seen(self, _caller, _request):
        self._count("last_seen")
        return rpc.LastSeenResponse()

    def witness(self, _caller, request):
        self._count("witness")
        note = Note.parse(request.anchor)
        line = cosign(note.text, self.witness_key, self.seconds)
        return rpc.WitnessResponse(cosigned=note.with_lines([line]).to_bytes())

    def gossip(self, _caller, _request):
        self._count("gossip")
        return rpc.GossipResponse()
