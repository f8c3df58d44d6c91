"""Giving evidence out: the operator's calls, and the auditor's."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from fednode.errors import FednodeError, InvalidInput
from fednode.federation.anchoring import for_disclosure
from fednode.federation.coordinator import Coordinator
from fednode.graph.header import Header
from fednode.graph.names import is_under
from fednode.graph.refs import Ref
from fednode.graph.times import SECOND, format_time
from fednode.graph.user_input import typed_lineage
from fednode.graph.validate import MAX_TIME
from fednode.partition import compaction, query
from fednode.partition.auth.caller import Caller
from fednode.partition.disclosure.named_sums import with_sums
from fednode.partition.disclosure.scope import Terms
from fednode.partition.disclosure.withheld_values import covered, under_grant
from fednode.proof import bundle
from fednode.proof.bundle_request import Ask, Only
from fednode.proof.redaction.withholding import Withholding
from fednode.rpc.credentials import Grant
from fednode.rpc.declarations import CallScope
from fednode.rpc.methods import Service
from fednode.store.tables.access import LoggedAccess
from fednode.store.tables.nodes import NodeEntry
from fednode.trust.certificate import der_to_pem
from fednode.v1 import api_pb2 as api
from fednode.v1 import bundle_pb2

DEFAULT_GRANT_LIFE = 30 * 86_400 * SECOND

_CHUNK_BYTES = 2**20
_MOST_TARGETS_LOGGED = 100
_LOG_PAGE = 100
_MOST_LISTED = 200


@dataclass
class EvidenceCalls:
    coordinator: Coordinator

    def disclose(
        self, caller: Caller, request: api.DiscloseRequest
    ) -> Iterator[api.DiscloseResponse]:
        reach = caller.lineage or self.coordinator.partition.prefix
        terms = Terms.of(reach, request.fields, reach)
        return pages_of(for_disclosure.disclose(self.coordinator, Ask.of(request.ask), terms))

    def create_grant(
        self, caller: Caller, request: api.CreateGrantRequest
    ) -> api.CreateGrantResponse:
        partition = self.coordinator.partition
        reach = caller.lineage or partition.prefix
        lineage, ref = request.lineage and typed_lineage(request.lineage), ""
        if request.ref:
            parsed = Ref.parse(request.ref)
            node = query.get(partition.store, parsed, caller)
            if not node.HasField("index"):
                raise InvalidInput(f"{parsed} is for {parsed.partition} to grant")
            lineage, ref = lineage or reach, str(parsed)
            if not is_under(Header.load(node.header).core.lineage, lineage):
                raise InvalidInput(f"{parsed} is not under {lineage:.200}")
        terms = Terms.of(lineage, request.fields, reach, ref, Only.of(request.only))
        self._check_may_change(caller, terms.lineage)
        partition.access.check_own(terms.lineage)
        with partition.store.reading() as tables:
            terms = with_sums(tables, terms, lambda: covered(tables, terms))
            withholding = under_grant(tables, terms, future_fields=request.future_fields)
        usual = min(self.coordinator.world.clock() + DEFAULT_GRANT_LIFE, caller.expires or MAX_TIME)
        expires = min(request.expires or usual, MAX_TIME)
        caller.check_outlasts(expires)
        secret, entry = partition.access.create_grant(terms, expires, caller.actor)
        self._anchor_for_grant()
        grant = Grant(
            **self._whereabouts(),
            secret=secret,
            lineage=terms.lineage,
            ref=str(entry.header.ref),
            expires=format_time(expires),
        )
        return api.CreateGrantResponse(
            file=grant.to_bytes(), ref=grant.ref, sums=sorted(terms.sums), **_said_of(withholding)
        )

    def read_access_log(
        self, _caller: Caller, _request: api.ReadAccessLogRequest
    ) -> Iterator[api.ReadAccessLogResponse]:
        partition, number = self.coordinator.partition, 0
        while True:
            page = api.ReadAccessLogResponse()
            with partition.store.reading() as tables:
                for number, access in tables.accesses.after(number, _LOG_PAGE):  # noqa: B020
                    grant = str(tables.nodes.at(access.grant).header.ref)
                    page.accesses.add(**access._asdict() | {"grant": grant, "number": number})
            if not page.accesses:
                return
            yield page

    def compact(self, caller: Caller, request: api.CompactRequest) -> api.CompactResponse:
        partition = self.coordinator.partition
        self.coordinator.signer.check_may_commit()
        before = min(request.before, MAX_TIME)
        moved = compaction.compact(partition.store, partition.events, before, caller.actor)
        return api.CompactResponse(
            nodes=moved.nodes, bytes=moved.size, records=map(str, moved.records)
        )

    def _anchor_for_grant(self) -> None:
        for_disclosure.prepare(self.coordinator)

    def _check_may_change(self, caller: Caller, lineage: str) -> None:
        caller.check_lineage(lineage)
        self.coordinator.signer.check_may_commit()

    def _whereabouts(self) -> dict[str, Any]:
        entry = self.coordinator.partition.entry
        certificate = der_to_pem(entry.certificate).decode()
        return {"partition": entry.prefix, "address": entry.api_address, "certificate": certificate}


class Auditor(NamedTuple):
    grant: NodeEntry
    client: str


@dataclass
class AuditService(Service):
    callers_have = CallScope.GRANT

    coordinator: Coordinator
    # Seconds that a fetch may wait for the next anchor.
    patience: float

    def fetch(self, auditor: Auditor, request: api.FetchRequest) -> Iterator[api.FetchResponse]:
        """Nothing leaves until the request is logged. A refused one is logged too."""
        try:
            terms = self.coordinator.partition.access.terms_of(auditor.grant)
            given = for_disclosure.fetch(
                self.coordinator, Ask.of(request.ask), terms, self.patience
            )
            # The grant may have ended during the wait for an anchor.
            self.coordinator.partition.access.terms_of(auditor.grant)
        except FednodeError as error:
            self._log(auditor, request.ask, 0, error.code)
            raise
        self._log(auditor, request.ask, len(given.shipment.positions), "")
        # Only the first message says what else there is to ask for.
        elsewhere = given.shipment.selection.histories.elsewhere
        more: dict[str, Any] = {"behind": given.behind, "elsewhere": map(str, elsewhere)}
        for chunk in _chunks(given.records):
            # It may end, or the peer freeze, while the auditor reads.
            self.coordinator.partition.access.terms_of(auditor.grant)
            yield api.FetchResponse(chunk=chunk, **more)
            more = {}

    def _log(self, auditor: Auditor, ask: api.Ask, nodes: int, error: str) -> None:
        targets = [target[:1024] for target in ask.targets[:_MOST_TARGETS_LOGGED]]
        asked = json.dumps({"targets": targets, "count": len(ask.targets), "show": ask.show[:20]})
        now = self.coordinator.world.clock()
        access = LoggedAccess(now, auditor.grant.position, auditor.client, asked, nodes, error)
        self._keep(auditor.grant.header.ref, access)

    def _keep(self, grant: Ref, access: LoggedAccess) -> None:
        self.coordinator.partition.store.write(lambda tables: tables.accesses.add(access))


def pages_of(given: for_disclosure.Disclosure) -> Iterator[api.DiscloseResponse]:
    unwitnessed, shipment = not given.witnessed, given.shipment
    for chunk in _chunks(given.records):
        yield api.DiscloseResponse(chunk=chunk, unwitnessed=unwitnessed)
    yield api.DiscloseResponse(
        unwitnessed=unwitnessed,
        **_said_of(shipment.withholding),
        lacking=_few(list(shipment.lacking)),
        other_runs=_few(shipment.other_runs),
    )


def _said_of(withholding: Withholding) -> dict[str, Any]:
    return {
        "withholds_copies": True,
        "copies": _few(sorted(withholding.copies)),
        "in_headers": _few(withholding.in_headers),
        "in_headers_from": sorted(withholding.in_headers_from),
        "unsought": sorted(withholding.unsought),
    }


def _few(lines: list[str]) -> list[str]:
    rest = len(lines) - _MOST_LISTED
    return [*lines[:_MOST_LISTED], f"and {rest:,} more"] if rest > 0 else lines


def _chunks(records: Iterable[bundle_pb2.Record]) -> Iterator[bytes]:
    pending = bytearray()
    for piece in bundle.encode(records):
        pending += piece
        while len(pending) >= _CHUNK_BYTES:
            yield bytes(pending[:_CHUNK_BYTES])
            del pending[:_CHUNK_BYTES]
    yield bytes(pending)
