"""What a replica answers to auditors. Nothing leaves until the shared access log has its row."""

from __future__ import annotations

from dataclasses import dataclass

from fednode.graph.refs import Ref
from fednode.peer.api.evidence import AuditService
from fednode.replication.execution import accesses
from fednode.replication.execution.results import Results
from fednode.replication.own_requests import OwnRequests
from fednode.store.tables.access import LoggedAccess


@dataclass
class ReplicaAuditService(AuditService):
    own: OwnRequests
    results: Results

    def _keep(self, grant: Ref, access: LoggedAccess) -> None:
        request = accesses.request_for(grant, access)
        if access.error and self.coordinator.signer.frozen:
            # Frozen replicas make no block, and a wait would hide why the auditor is refused.
            self.own.send(accesses.ACCESS, request)
        else:
            self.own.carry_out("logging this request", accesses.ACCESS, request, self.results)
