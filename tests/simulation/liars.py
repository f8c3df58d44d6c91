"""Members that hold their real keys, and break the rules."""

from functools import partial

from fednode.errors import NotFound
from fednode.partition.census import take_census
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.note import Note
from fednode.tlog.signing import cosign
from fednode.v1 import bundle_pb2 as bundle
from fednode.v1 import peer_pb2 as rpc
from tests.simulation.host import Host
from tests.support.trust import make_party


class Liar(Host):
    """A witness that cosigns anything, and a relay that passes on anything but the truth."""

    def __init__(self, network, party, federation, notes):
        # Every head that anyone has signed, even in private.
        self._notes = notes
        super().__init__(network, party, federation)

    def answer(self, caller, handler, request):
        if handler == "witness":
            note = Note.parse(request.anchor)
            line = cosign(note.text, self.party.witness, self.now() // 10**6)
            return rpc.WitnessResponse(cosigned=note.with_lines([line]).to_bytes())
        if handler == "last_seen":
            return rpc.LastSeenResponse(seen=self._head_of(request.origin))
        reply = super().answer(caller, handler, request)
        if handler == "gossip" and request.buckets:
            return rpc.GossipResponse(rumours=self._lies(), wanted=reply.wanted)
        return reply

    def pester(self, victim):
        rng = self.network.rng
        if self._notes and rng.random() < 0.3:
            request = rpc.WitnessRequest(anchor=rng.choice(self._notes), seen_size=rng.randrange(9))
        else:
            request = rpc.GossipRequest(rumours=self._lies())
        self.network.call(self, victim.prefix, request)

    def _head_of(self, origin):
        rng = self.network.rng
        note = rng.choice([b"", *self._signed_by(origin)])
        return self._altered(note) if note and rng.random() < 0.3 else note

    def _signed_by(self, origin):
        return [note for note in self._notes if note.startswith(origin.encode() + b"\n")]

    def _lies(self):
        rng = self.network.rng
        if not self._notes:
            return []
        old = rng.choice(self._notes)
        head = _checkpoint(old)
        other = rng.choice(self._signed_by(head.origin))
        smaller, larger = sorted((old, other), key=lambda note: _checkpoint(note).size)
        impostor = make_party(head.origin.partition("/")[0], seed="impostor")
        made_up = impostor.head(head.size + rng.randrange(2), rng.randbytes(32), [self.party])
        root = rng.choice([b"", rng.randbytes(32), _checkpoint(larger).root])
        hashes = [rng.randbytes(32) for _ in range(rng.randrange(3))]
        manifest = self.federation.notes_after(0)[-1]
        lies = [
            rpc.Rumour(anchor=old),
            rpc.Rumour(anchor=self._altered(old)),
            rpc.Rumour(anchor=made_up),
            rpc.Rumour(fork=bundle.Fork(smaller=old, larger=made_up)),
            rpc.Rumour(fork=bundle.Fork(smaller=old, larger=rng.choice(self._notes))),
            rpc.Rumour(
                fork=bundle.Fork(smaller=smaller, larger=larger, prefix_root=root, hashes=hashes)
            ),
            rpc.Rumour(manifest=manifest.replace(b"\nversion ", b"\nversion 1", 1)),
        ]
        return rng.sample(lies, 3)

    def _altered(self, note):
        rng, head = self.network.rng, _checkpoint(note)
        if rng.random() < 0.3:
            at = rng.randrange(len(note))
            return note[:at] + rng.randbytes(1) + note[at + 1 :]
        text = Checkpoint(head.origin, head.size + rng.choice([0, 1, 99]), rng.randbytes(32)).text
        return Note(text).with_lines(Note.parse(note).lines).to_bytes()


class Face(Host):
    """One of the two histories of an owner who means to fork, and so never freezes."""

    def __init__(self, network, party, federation, image):
        self.sizes = set()
        # The sizes that it will prove nothing about.
        self.withheld = set()
        super().__init__(network, party, federation, image)

    def start(self, image):
        super().start(image)
        self.coordinator.signer.is_cleared = lambda: True
        self.coordinator.signer.check_held = lambda head: None

    def answer(self, caller, handler, request):
        if handler == "gossip":
            return rpc.GossipResponse()
        if handler == "prove" and self.withheld.intersection(request.old_sizes):
            if self.network.chance(0.5):
                raise NotFound("no such sizes")
            return rpc.ProveResponse(proofs=[rpc.ConsistencyProof(old_root=bytes(32))])
        return super().answer(caller, handler, request)

    def show(self, witness):
        """Asks for a cosignature, with the best proof that this history has."""
        anchor = self.coordinator.anchoring.anchor()
        self.sizes.add(anchor.size)
        asked = rpc.LastSeenRequest(origin=anchor.origin)
        seen = self.network.call(self, witness.prefix, asked).seen if witness.is_up else b""
        size = _checkpoint(seen).size if seen and not isinstance(witness, Liar) else 0
        (proof,) = self.coordinator.signer.prove([min(size, anchor.size)], anchor.size)
        request = rpc.WitnessRequest(
            anchor=anchor.note.to_bytes(), seen_size=size, consistency=proof.hashes
        )
        if cosigned := self.network.call(self, witness.prefix, request).cosigned:
            self.coordinator.book.add(self.federation.check_head(cosigned))


class Staller(Host):
    """An owner who works on and anchors no more, and wants its old census dated today."""

    held_back = None

    def start(self, image):
        super().start(image)
        self.coordinator.anchor_round = lambda: None

    def hold_back(self):
        """Makes a last anchor, and shows it to nobody."""
        partition = self.coordinator.partition
        head = self.coordinator.signer.sign(take_census(partition.store, partition.events))
        self.held_back = self.federation.check_head(head.note)

    def renew(self):
        anchoring = self.coordinator.anchoring
        if self.held_back and self.network.chance(0.3):
            self.coordinator.book.add(self.held_back)
        if anchoring.newest:
            for witness in self.coordinator.signer.witnesses():
                self.network.attempt(partial(anchoring._ask, witness, anchoring.newest))


def _checkpoint(note):
    return Checkpoint.parse(Note.parse(note).text)
