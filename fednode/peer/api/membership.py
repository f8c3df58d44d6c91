"""The part of the API port that deals with forks, manifests and recovery."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from fednode.errors import NotFound
from fednode.federation import recovery
from fednode.federation.coordinator import Coordinator
from fednode.federation.status import members_of
from fednode.graph.names import check_name
from fednode.graph.user_input import typed_lineage
from fednode.partition import query
from fednode.partition.auth.caller import OPERATOR, Caller
from fednode.partition.restore import confirmation, lost_history
from fednode.proof import bundle
from fednode.trust.drafting import Draft
from fednode.trust.manifest import log_origin
from fednode.v1 import api_pb2 as api
from fednode.v1 import bundle_pb2

_A_PAGE = 1000


@dataclass
class MembershipCalls:
    coordinator: Coordinator
    # Checks a manifest file and installs it.
    install: Callable[[bytes], None]

    def list_members(
        self, caller: Caller, _request: api.ListMembersRequest
    ) -> api.ListMembersResponse:
        # An anchor's size counts every lineage.
        caller.check_lineage(self.coordinator.partition.prefix)
        return members_of(self.coordinator)

    def read_manifest(
        self, _caller: Caller, _request: api.ReadManifestRequest
    ) -> api.ReadManifestResponse:
        return api.ReadManifestResponse(file=self.coordinator.partition.federation.to_bytes())

    def join(self, _caller: Caller, request: api.JoinRequest) -> api.JoinResponse:
        self.install(request.manifest)
        return api.JoinResponse(version=self.coordinator.partition.federation.version)

    def vet(self, _caller: Caller, request: api.VetRequest) -> api.VetResponse:
        recovery.vet(self.coordinator, Draft.parse(request.manifest))
        return api.VetResponse()

    def hand_over(self, caller: Caller, request: api.HandOverRequest) -> api.HandOverResponse:
        partition = self.coordinator.partition
        self.coordinator.signer.check_may_commit()
        entry = partition.hand_over(request.prefix.removesuffix("/"), caller.actor)
        return api.HandOverResponse(node=query.get(partition.store, entry.header.ref, caller))

    def find_anchors(
        self, _caller: Caller, request: api.FindAnchorsRequest
    ) -> api.FindAnchorsResponse:
        coordinator, wanted = self.coordinator, set(request.partitions)
        owners = [one for one in coordinator.others if one.prefix in wanted]
        coordinator.world.fan_out([partial(coordinator.gossip.exchange, owner) for owner in owners])
        entries = filter(None, map(coordinator.partition.federation.entry, sorted(wanted)))
        anchors = filter(None, (coordinator.book.of(entry.origin).witnessed for entry in entries))
        return api.FindAnchorsResponse(notes=[one.vouched_note.to_bytes() for one in anchors])

    def export_fork(
        self, _caller: Caller, request: api.ExportForkRequest
    ) -> api.ExportForkResponse:
        federation = self.coordinator.partition.federation
        entry = federation.history.last_entries.get(request.partition)
        for generation in range(0 if entry is None else entry.generation, 0, -1):
            if proof := self.coordinator.forks.of(log_origin(request.partition, generation)):
                records = [bundle_pb2.Record(manifest=note) for note in federation.notes_after(1)]
                records.append(bundle_pb2.Record(fork=bundle_pb2.Fork.FromString(proof)))
                return api.ExportForkResponse(file=b"".join(bundle.encode(records)))
        raise NotFound(
            f"this peer has no fork proof for {request.partition!r:.200}",
            remedy="There is one only where `fednode status` says, or once said, forked.",
        )

    def find_final_head(
        self, _caller: Caller, request: api.FindFinalHeadRequest
    ) -> api.FindFinalHeadResponse:
        head = recovery.final_head(
            self.coordinator, unwitnessed=request.unwitnessed, declare_gap=request.declare_gap
        )
        gap = not self.coordinator.signer.holds(head)
        # Any later head of this generation would count for nothing.
        self.coordinator.signer.freeze(
            f"its recovery has begun, and ends this log at size {head.size}"
        )
        return api.FindFinalHeadResponse(
            head=head.text, gap=gap, manifest=self.coordinator.newest_manifest.to_bytes()
        )

    def release(self, caller: Caller, request: api.ReleaseRequest) -> api.ReleaseResponse:
        partition = self.coordinator.partition
        lineage = typed_lineage(request.lineage)
        caller.check_lineage(lineage)
        with partition.store.reading() as tables:
            lost_history.check_has_run(tables, lineage)
        self.coordinator.signer.check_may_commit()
        entry = partition.store.write(
            lambda transaction: lost_history.release(
                transaction, partition.events, lineage, caller.actor
            )
        )
        return api.ReleaseResponse(
            node=query.get(partition.store, entry.header.ref, Caller(caller.scope))
        )

    def list_revived(
        self, _caller: Caller, _request: api.ListRevivedRequest
    ) -> Iterator[api.ListRevivedResponse]:
        partition, signer = self.coordinator.partition, self.coordinator.signer
        signer.await_witnesses()
        because, frozen = partition.hold.because, bool(signer.frozen)
        rows = confirmation.revived(partition, is_frozen=frozen) if because else []
        yield api.ListRevivedResponse(
            because=because, frozen=frozen, needs_policy=partition.hold.needs_policy()
        )
        for start in range(0, len(rows), _A_PAGE):
            yield api.ListRevivedResponse(revived=rows[start : start + _A_PAGE])

    def confirm(self, _caller: Caller, request: api.ConfirmRequest) -> api.ConfirmResponse:
        by = check_name("actor", request.by or OPERATOR)
        coordinator = self.coordinator
        # Before it cosigns again, it learns from the others what it had cosigned.
        coordinator.world.fan_out(
            [partial(coordinator.gossip.exchange, peer) for peer in coordinator.others]
        )
        coordinator.signer.check_may_commit()
        return confirmation.confirm(coordinator.partition, request, by)
