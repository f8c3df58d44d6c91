"""One peer in its federation: the parts, and the rounds that keep them up to date."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial

from fednode.errors import BadManifest, Untrusted
from fednode.federation.anchoring.anchoring import Anchoring
from fednode.federation.anchoring.foreign_parents import ParentBacking, drop_disowned
from fednode.federation.anchoring.newest import AnchorBook
from fednode.federation.anchoring.signer import HeadSigner
from fednode.federation.background_errors import LAST_SEEN
from fednode.federation.environment import World
from fednode.federation.exchange import Exchange
from fednode.federation.gossip import Gossip, Rumours
from fednode.federation.peer_calls import Contacts
from fednode.federation.proving_head import ProvingHead
from fednode.federation.witness.cosign import Witness
from fednode.federation.witness.first_seen import ENDED, Sightings
from fednode.federation.witness.watcher import Forks, Watcher, size_of
from fednode.partition.auth.caller import Caller
from fednode.partition.commit.commit import Receipt
from fednode.partition.partition import Partition
from fednode.proof.forks import fork_proof
from fednode.proof.trusted_core.continuity import final_heads
from fednode.trust.federation import Federation
from fednode.trust.heads import VerifiedHead
from fednode.trust.manifest import PartitionEntry
from fednode.v1 import api_pb2 as api
from fednode.v1 import peer_pb2 as rpc

# All that an honest relay offers of one log: two anchors, and the two heads of a dispute.
_HEADS_A_RELAY = 4
# How long a head from an exchange waits for an anchor to cover it, before it is gossiped.
_SPREAD_AFTER_SECONDS = 2


class Coordinator:
    def __init__(
        self, partition: Partition, world: World, install: Callable[[bytes], None] | None = None
    ) -> None:
        """`install` keeps a manifest file that gossip brought, and then calls `join`."""
        self.partition = partition
        self.world = world
        self._install = install or (lambda data: self.join(Federation.parse(data)))
        self._heard = partition.federation
        self.contacts = contacts = Contacts(world)
        self.troubles = contacts.troubles
        self.rumours = Rumours()
        self.forks = Forks(partition, self.rumours)
        self.signer = self._new_signer()
        self.sightings = sightings = Sightings(partition.store, world.clock)
        self.watcher = Watcher(partition, self.forks, contacts, sightings)
        self.witness = Witness(partition, self.watcher, contacts, world)
        self.book = AnchorBook(partition, self.rumours, self.forks, sightings)
        self.anchoring = self._new_anchoring()
        self.exchange = self._new_exchange()
        self._backing = ParentBacking(partition, contacts)
        self.gossip = Gossip(self.rumours, self.learn, contacts, world)
        # By name, what last went wrong with each sink outside the federation, or nothing.
        self.sinks: dict[str, str] = {}
        # By log and by relay, heads that are older than the newest and may be of another history.
        self._hearsay: dict[str, dict[str, tuple[VerifiedHead, ...]]] = {}
        self.signer.ask_outside = self._outside_questions
        self.signer.on_stranger = self._own_up
        self._check_own_anchor()
        self._follow_manifest()
        self._align_sightings(self.others)
        # A crash may have come between keeping the proof and freezing.
        if self.forks.of(partition.entry.origin):
            self.signer.freeze(f"{partition.entry.origin} has signed two histories")

    def _new_signer(self) -> HeadSigner:
        return HeadSigner(self.partition, self.contacts, self.world)

    def _new_anchoring(self) -> Anchoring:
        return Anchoring(self.partition, self.signer, self.book, self.contacts, self.world)

    def _new_exchange(self) -> Exchange:
        return Exchange(self.partition, self.watcher, self.sightings, self.contacts, self.world)

    def commit(self, proposals: Sequence[api.Proposal], caller: Caller) -> list[Receipt]:
        self.signer.check_may_commit()
        with closing(ProvingHead(self.partition.store)) as head:
            resolve = partial(self.exchange.resolve, last=head)
            return self.partition.commit(proposals, caller, resolve, head.write)

    def join(self, federation: Federation) -> None:
        before = self.partition.federation
        origin = self.partition.entry.origin
        self.partition.join(federation)
        if self._heard.text_of(federation.version) != federation.text_of(federation.version):
            self._heard = federation
        if self.partition.entry.origin != origin:
            self._begin_generation()
            self.signer.start_log()
        self._follow_manifest()
        self.book.reload()
        for owner in self.others:
            if federation.recorded_heads(owner.origin) != before.recorded_heads(owner.origin):
                drop_disowned(owner.origin, federation, self.partition.store)
                self._align_sightings([owner])

    def anchor_round(self) -> None:
        if self.anchoring.is_behind:
            self.anchoring.anchor()
        self.witness_round()

    def witness_round(self) -> None:
        """Brings witnesses that were away up to date."""
        self.signer.ask_witnesses(patient=True)
        if self.anchoring.newest is not None:
            self.anchoring.collect(patient=True)

    def gossip_round(self) -> None:
        self.gossip.round(self.others)

    def evidence_round(self) -> None:
        """Joins what gossip brought to what this peer has seen for itself."""
        for owner in self.others:
            self._spread_seen(owner)
        due = [
            owner
            for owner in self.others
            if self.watcher.seen(owner.origin) and self.contacts.is_due(owner.prefix)
        ]
        self._with_each(due, self._reconcile)
        for origin in (owner.origin for owner in self.others):
            for side, head in enumerate(self.watcher.contested(origin)):
                rumour = rpc.Rumour(anchor=head) if head else None
                self.rumours.put(f"contested {side} {origin}", rumour)

    def back_foreign_parents(self) -> None:
        """Before a disclosure: asks the owners in reach for the anchors that it would lack."""

        def refresh(owner: PartitionEntry) -> None:
            self.gossip.exchange(owner)
            self._reconcile(owner)

        owners = self._backing.wanting(self.others)
        self._with_each([one for one in owners if self.contacts.is_due(one.prefix)], refresh)

    def _with_each(
        self, owners: Sequence[PartitionEntry], compare: Callable[[PartitionEntry], None]
    ) -> None:
        attempt = partial(self.troubles.attempt, "comparing heads")
        self.world.fan_out([partial(attempt, one.prefix, partial(compare, one)) for one in owners])

    def _spread_seen(self, owner: PartitionEntry) -> None:
        """Or a quorum that took no part in an exchange would go on renewing an older anchor."""
        seen, newest = self.watcher.seen(owner.origin), self.book.of(owner.origin).newest
        told = 0 if newest is None else newest.size
        if (
            owner.witnesses
            and size_of(seen) > told
            and self.sightings.seconds_beyond(owner.origin, told) >= _SPREAD_AFTER_SECONDS
        ):
            with suppress(Untrusted):
                self.book.add(self.partition.federation.check_head(seen))

    def _align_sightings(self, owners: Sequence[PartitionEntry]) -> None:
        for owner in owners:
            newest = self.book.of(owner.origin).newest
            seen = size_of(self.watcher.seen(owner.origin))
            self.sightings.align(owner.origin, seen, [owner.log_key])
            if newest is not None:
                self.sightings.bar(owner.origin, newest.size, owner.log_key)

    def _see_recorded_heads(self, unjoined: Federation) -> None:
        """A joined version stops cosignatures below its heads. One that is only heard must too."""
        for owner in self.others:
            entry = unjoined.entry(owner.prefix)
            goes_on = entry is not None and entry.origin == owner.origin
            for head in unjoined.recorded_heads(owner.origin)[-1:]:
                self.sightings.bar(owner.origin, head.size if goes_on else ENDED, owner.log_key)

    def _reconcile(self, owner: PartitionEntry) -> None:
        self.watcher.settle(owner)
        newest, witnessed = self.book.of(owner.origin)
        for anchor in (witnessed, newest):
            if anchor is not None:
                self.watcher.accept(owner, anchor, {})
        for heads in list(self._hearsay.pop(owner.origin, {}).values()):
            for head in heads:
                self.watcher.accept(owner, head, {})
        if witnessed:
            self._backing.back_with(witnessed, owner)

    def learn(self, rumour: rpc.Rumour, relay: str) -> None:
        federation = self.partition.federation
        if rumour.manifest:
            self._learn_manifest(rumour.manifest)
        elif rumour.HasField("fork"):
            fork = self.forks.add(rumour.fork)
            if fork.larger.origin == self.partition.entry.origin:
                self.signer.freeze(str(fork))
        elif rumour.anchor:
            head = federation.check_head(rumour.anchor)
            if head.origin == self.partition.entry.origin:
                self.signer.check_held(head)
                # A relay cannot tell an anchor from a head that was signed for an exchange.
                if not self.partition.ends_in_census(head.size):
                    return
            self.book.add(head)
            newest = self.book.of(head.origin).newest
            if newest is not None and head.size < newest.size and self.watcher.seen(head.origin):
                by_relay = self._hearsay.setdefault(head.origin, {})
                by_relay[relay] = (*by_relay.get(relay, ()), head)[-_HEADS_A_RELAY:]

    @property
    def newest_manifest(self) -> Federation:
        """It is ahead of the one in force if this directory lacks the keys to join it."""
        return max(self.partition.federation, self._heard, key=lambda one: one.version)

    def _learn_manifest(self, note: bytes) -> None:
        later = self._heard = self.newest_manifest.extended([note])
        if later.version > self.partition.federation.version:
            try:
                self._install(later.to_bytes())
            except BadManifest:
                self._see_recorded_heads(later)
                entry = later.entry(self.partition.prefix)
                if entry is not None and entry.log_key != self.partition.entry.log_key:
                    self.signer.freeze(
                        f"version {later.version} of the manifest has a log key or generation "
                        "that this copy lacks, so it is an old one"
                    )
                raise

    def _check_own_anchor(self) -> None:
        """New heads rest on stored tree hashes, so a flipped one would be signed as a fork."""
        newest = self.anchoring.newest
        if newest is not None and not self.signer.holds(newest.checkpoint):
            self.signer.freeze(
                f"its store is damaged, and no longer gives its anchor of size {newest.size}"
            )

    def _own_up(self, stranger: VerifiedHead) -> None:
        """If this copy has signed past the other's head, only it can prove the fork."""
        ours = self.anchoring.newest
        if ours is not None and ours.size >= stranger.size:
            (proof,) = self.signer.prove([stranger.size], ours.size)
            notes = (head.vouched_note.to_bytes() for head in (stranger, ours))
            self.forks.add(fork_proof(next(notes), next(notes), proof.old_root, proof.hashes))

    def _outside_questions(self) -> list[Callable[[], None]]:
        outside = self.anchoring.outside
        silent = [one for one in outside.listed() if one.name not in self.signer.seen_by]
        attempt = partial(self.troubles.attempt, LAST_SEEN)
        return [partial(attempt, one.name, partial(outside.ask_last_seen, one)) for one in silent]

    def _follow_manifest(self) -> None:
        federation = self.partition.federation
        entries = federation.current.partitions
        self.others = [entries[one] for one in sorted(entries) if one != self.partition.prefix]
        for version, note in enumerate(federation.notes_after(1), 2):
            # Peers may hold other signatures of one version, so only its text names it.
            text = federation.text_of(version)
            self.rumours.put(f"manifest {version}", rpc.Rumour(manifest=note), named_by=text)
        self._begin_generation()

    def _begin_generation(self) -> None:
        partition, generation = self.partition, self.partition.entry.generation
        if generation > 1:
            ends = final_heads(partition.federation, partition.prefix, generation)
            gap = not self.signer.holds(ends[-1]) if ends else False
            partition.hold.begin_generation(generation, gap=gap)
