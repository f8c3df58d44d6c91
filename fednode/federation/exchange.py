"""Taking another partition's nodes as parents: asking their owner, and checking its proofs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from google.protobuf.message import Message

from fednode.errors import (
    BadProof,
    FednodeError,
    LimitExceeded,
    NotFound,
    Unreachable,
    UnresolvedParent,
)
from fednode.federation.call_limits import WaitingRoom
from fednode.federation.environment import M, World
from fednode.federation.peer_calls import Contacts
from fednode.federation.proving_head import ProvingHead
from fednode.federation.witness.first_seen import Sightings
from fednode.federation.witness.watcher import Watcher, size_of
from fednode.graph import kinds
from fednode.graph.commitments import check_opening
from fednode.graph.fields.values import BYTES, check_body_size, check_encoded
from fednode.graph.header import Header
from fednode.graph.limits.json_values import MAX_JSON_VALUES, has_too_many_values
from fednode.graph.refs import Ref
from fednode.partition.partition import Partition
from fednode.store.tables.foreign import ForeignNode
from fednode.store.transaction import Transaction
from fednode.tlog.inclusion import verify_inclusion
from fednode.tlog.merkle import leaf_hash
from fednode.trust.heads import VerifiedHead
from fednode.trust.manifest import PartitionEntry
from fednode.v1 import peer_pb2 as rpc

MAX_IDS_ASKED = 2000


def is_message_to(header: Header, partition: str) -> bool:
    """Only a delegation and its reply take their fields across, each to the one it addresses."""
    core = header.core
    if core.kind == kinds.REPLY:
        return header.under is not None and header.under.partition == partition
    return core.kind == kinds.DELEGATION and core.delegation.to == partition


class Exchange:
    def __init__(
        self,
        partition: Partition,
        watcher: Watcher,
        sightings: Sightings,
        contacts: Contacts,
        world: World,
    ) -> None:
        self._partition = partition
        self._watcher = watcher
        self._sightings = sightings
        self._contacts = contacts
        self._world = world
        self._room = WaitingRoom()

    def resolve(self, refs: set[Ref], last: ProvingHead | None = None) -> dict[Ref, ForeignNode]:
        """Evidence for each of these that is not stored yet. It must be written through `last`."""
        wanted: dict[str, list[Ref]] = defaultdict(list)
        with self._partition.store.reading() as tables:
            for ref in sorted(refs):
                if tables.foreign.entry(ref) is None:
                    wanted[ref.partition].append(ref)
        found: dict[Ref, ForeignNode] = {}
        for prefix, owned in wanted.items():
            owner, done = self._owner(prefix), 0
            while done < len(owned):
                if last is not None:
                    last.accept()
                # Another replica is asked if one's head is not accepted, so that cannot wait.
                later = None if owner.replicas else last
                batch = self._fetch(owner, owned[done : done + MAX_IDS_ASKED], later)
                found.update(batch)
                done += len(batch)
        return found

    def keep(self, nodes: Sequence[ForeignNode]) -> None:
        self._partition.store.write(lambda transaction: [*map(transaction.foreign.keep, nodes)])

    def find_reply(self, delegation: Header) -> Ref:
        owner = self._owner(delegation.core.delegation.to)
        request = rpc.FindReplyRequest(delegation=delegation.ref.id)
        said: Counter[bytes] = Counter()

        def ask(server: PartitionEntry) -> Ref:
            id = self._ask(server, request, rpc.FindReplyResponse).reply
            if len(id) not in (32, 64):
                raise no_reply_yet(delegation)
            said[id] += 1
            if said[id] <= owner.lying_replicas:
                raise Unreachable(f"only {server.name} knows of a reply to {delegation.ref}")
            return Ref(owner.prefix, id)

        return self._contacts.first_sound(owner, ask)

    def _ask(self, owner: PartitionEntry, request: Message, reply: type[M]) -> M:
        with self._room.seat(owner.prefix):
            return self._contacts.call(owner, request, reply, self._world.parent_deadline)

    def _owner(self, prefix: str) -> PartitionEntry:
        owner = self._partition.federation.entry(prefix)
        if owner is None:
            raise UnresolvedParent(f"{prefix} is no longer a partition of this federation")
        return owner

    def _fetch(
        self, owner: PartitionEntry, refs: Sequence[Ref], later: ProvingHead | None
    ) -> dict[Ref, ForeignNode]:
        """The first few of `refs`, and at least one."""
        self._watcher.check_undisputed(owner)
        return self._contacts.first_sound(owner, partial(self._fetch_from, owner, refs, later))

    def _fetch_from(
        self,
        owner: PartitionEntry,
        refs: Sequence[Ref],
        later: ProvingHead | None,
        server: PartitionEntry,
    ) -> dict[Ref, ForeignNode]:
        seen = self._watcher.seen(owner.origin)
        request = rpc.ResolveRequest(ids=[ref.id for ref in refs], seen=seen)
        reply = self._ask(server, request, rpc.ResolveResponse)
        with self._sighting_on_failure(reply.head):
            head, found = self._take(owner, refs, reply)

        def accept(along: Callable[[Transaction], None] | None) -> None:
            proofs = {(size_of(seen), head.size): reply.consistency}
            with self._sighting_on_failure(reply.head):
                self._watcher.accept(owner, head, proofs, along)

        if later is None:
            accept(None)
        else:
            later.waiting = accept
        return found

    @contextmanager
    def _sighting_on_failure(self, head: bytes) -> Iterator[None]:
        try:
            yield
        except FednodeError:
            # No node is taken, but a signed head has still been seen.
            with suppress(FednodeError):
                self._sightings.see_head(self._partition.federation.check_head(head))
            raise

    def _take(
        self, owner: PartitionEntry, refs: Sequence[Ref], reply: rpc.ResolveResponse
    ) -> tuple[VerifiedHead, dict[Ref, ForeignNode]]:
        if not reply.nodes:
            raise self._not_shared(refs[0])
        for node in reply.nodes:
            # No `BadProof`: the first release let an honest member commit such a node.
            if has_too_many_values([f.value for f in node.body.fields if f.encoding != BYTES]):
                raise LimitExceeded(
                    f"{owner.prefix} sent a message of more than {MAX_JSON_VALUES:,} JSON values",
                    remedy="Ask it to send the value as bytes, or in several messages.",
                )
        try:
            head = self._partition.federation.check_head(reply.head)
            found = self._checked(owner, head, reply)
        except FednodeError as error:
            raise BadProof(f"{owner.prefix} sent a node that fails its checks: {error}") from error
        answered = refs[: max(reply.answered, 1)]
        for ref in answered:
            if ref not in found:
                raise self._not_shared(ref)
        return head, {ref: found[ref] for ref in answered}

    def _not_shared(self, ref: Ref) -> UnresolvedParent:
        own = self._partition.prefix
        return UnresolvedParent(f"{ref.partition} has no node {ref} that it shares with {own}")

    def _checked(
        self, owner: PartitionEntry, head: VerifiedHead, reply: rpc.ResolveResponse
    ) -> dict[Ref, ForeignNode]:
        if head.origin != owner.origin:
            raise BadProof(f"its head is of {head.origin}")
        note = head.vouched_note.to_bytes()
        checked = (self.evidence(node, head, note) for node in reply.nodes)
        return {evidence.header.ref: evidence for evidence in checked}

    def evidence(self, node: rpc.ProvenNode, head: VerifiedHead, note: bytes) -> ForeignNode:
        """It rests on the manifest alone, and on nothing else that this peer has seen."""
        header = Header.parse(node.header)
        core, own = header.core, self._partition.prefix
        inclusion = list(node.inclusion)
        verify_inclusion(leaf_hash(header.ref.id), node.index, head.size, inclusion, head.root)
        may_hold = self._partition.federation.may_hold(head.partition, core.lineage)
        if core.partition != head.partition or not may_hold:
            raise BadProof(f"{header.ref} lies in {core.lineage}, which its log does not own")
        if own not in core.audience:
            raise BadProof(f"the audience of {header.ref} does not hold {own}")
        body = node.body if is_message_to(header, own) else None
        if body is not None:
            # No commitment covers them, and no erasure would reach a value that is hidden there.
            body.DiscardUnknownFields()
            check_opening(body, core.body)
            check_body_size(list(body.fields))
            if any(field.commitment for field in body.fields):
                raise BadProof(f"a field of the message {header.ref} is withheld, or was erased")
            check_encoded(body.fields)
        return ForeignNode(header, body, node.index, inclusion, head.origin, head.size, note)


def no_reply_yet(delegation: Header) -> NotFound:
    return NotFound(
        f"{delegation.core.delegation.to} has not replied to {delegation.ref}",
        remedy="Ask again later. With no reply, the delegate is still working or has crashed.",
    )
