"""A run's bundle for a browser: made, verified and summed up within one request.

Invariant: two bundles with the same `fingerprint` give away the same, but for which anchor proves
it. So a download is made afresh, and nothing is kept from its preview.
"""

from __future__ import annotations

import hashlib
import io
import re
import shlex
from dataclasses import dataclass
from typing import NamedTuple
from zipfile import ZIP_DEFLATED, ZipFile

from fednode.errors import LimitExceeded
from fednode.graph.names import delegated_lineage, is_under
from fednode.proof.trusted_core.findings import INSUFFICIENT
from fednode.proof.trusted_core.framing import read_records
from fednode.proof.verification_report import Report
from fednode.proof.verifier import verify_stream
from fednode.report.auditors_page import page_of, verify_command
from fednode.sdk.client.client import ask
from fednode.sdk.client.disclosure import choice_of
from fednode.sdk.client.disclosure_summary import Disclosed
from fednode.sdk.peer import Peer
from fednode.trust.federation import Federation
from fednode.v1 import api_pb2 as api
from fednode.v1 import bundle_pb2

MOST_NODES = 2000
MOST_BYTES = 16 * 2**20
MANIFEST_NAME = "federation.txt"


@dataclass(frozen=True)
class EvidenceChoice:
    lineage: str
    reveal: tuple[str, ...] = ()
    withhold: tuple[str, ...] = ()

    @property
    def stem(self) -> str:
        """Of its files' names. It is safe in a header, a folder and a shell."""
        return re.sub(r"[^A-Za-z0-9.]+", "-", self.lineage)[-80:].strip("-.") or "run"

    @property
    def bundle_name(self) -> str:
        return f"{self.stem}.fedproof"

    @property
    def required(self) -> list[tuple[str, str]]:
        return [("--expect", self.lineage)]

    @property
    def disclose_command(self) -> str:
        fields = [f"--reveal={name}" for name in self.reveal]
        fields += (f"--withhold={name}" for name in self.withhold)
        return shlex.join(["fednode", "disclose", self.lineage, *fields, "--out", self.bundle_name])

    @property
    def verify_command(self) -> str:
        return verify_command(self.bundle_name, MANIFEST_NAME, self.required)


class EvidenceFacts(NamedTuple):
    """For a template, whose values linger in reference cycles. So it holds no node's bytes."""

    fingerprint: str
    records: int
    size: int
    runs: list[str]
    verdict: str
    # The verdict is this process's, and an auditor's may have more extras.
    lacks_engine: bool
    findings: list[str]
    not_checked: list[str]
    decisions: int
    rechecked: int
    manifest_version: int
    manifest_digest: str


@dataclass(frozen=True)
class EvidenceBundle:
    choice: EvidenceChoice
    data: bytes
    manifest: Federation
    disclosed: Disclosed
    report: Report
    entries: list[bundle_pb2.Entry]
    fingerprint: str

    @classmethod
    def make(cls, peer: Peer, choice: EvidenceChoice) -> EvidenceBundle:
        """It anchors, if no anchor covers the run. Call `check_size` first."""
        fields = choice_of({"reveal": choice.reveal, "withhold": choice.withhold})
        request = api.DiscloseRequest(ask=api.Ask(targets=[choice.lineage]), fields=fields)
        copy = io.BytesIO()
        for said in peer.endpoint.stream(request, api.DiscloseResponse):
            copy.write(said.chunk)
            if copy.tell() > MOST_BYTES:
                raise LimitExceeded(f"its bundle would be larger than {MOST_BYTES >> 20} MiB")
        manifest, disclosed = Federation.parse(manifest_file(peer)), Disclosed.of(copy, said)
        data = copy.getvalue()
        report = verify_stream(io.BytesIO(data), manifest, expect=choice.lineage)
        records = list(read_records(io.BytesIO(data)))
        entries = [record.entry for record in records if record.HasField("entry")]
        fingerprint = _fingerprint(records, disclosed, report)
        return cls(choice, data, manifest, disclosed, report, entries, fingerprint)

    @property
    def manifest_digest(self) -> str:
        return hashlib.sha256(self.manifest.to_bytes()).hexdigest()

    def facts(self) -> EvidenceFacts:
        report = self.report
        return EvidenceFacts(
            fingerprint=self.fingerprint,
            records=len(self.entries),
            size=len(self.data),
            runs=self.disclosed.runs,
            verdict=report.verdict,
            lacks_engine=report.verdict == INSUFFICIENT
            and all(one.code == "engine" for one in report.findings),
            findings=[*dict.fromkeys(one.message for one in report.findings)],
            not_checked=[*dict.fromkeys(one.message for one in report.not_checked)],
            decisions=report.decisions,
            rechecked=report.rechecked,
            manifest_version=self.manifest.version,
            manifest_digest=self.manifest_digest,
        )

    def page(self, *, with_bundle: bool = False) -> bytes:
        """A bundle that is downloaded apart may have a later anchor, and so another digest."""
        name, digests = self.choice.bundle_name, {MANIFEST_NAME: self.manifest_digest}
        if with_bundle:
            digests = {name: hashlib.sha256(self.data).hexdigest(), **digests}
        return page_of(self.report, name, MANIFEST_NAME, self.choice.required, digests)

    def with_page(self) -> bytes:
        archive = io.BytesIO()
        with ZipFile(archive, "w", ZIP_DEFLATED) as files:
            files.writestr(self.choice.bundle_name, self.data)
            files.writestr(f"{self.choice.stem}.html", self.page(with_bundle=True))
        return archive.getvalue()


def check_size(peer: Peer, lineage: str, reach: str) -> None:
    """Work that it delegated within the partition goes with it, as far as `reach` covers that."""
    left, pending = MOST_NODES, [lineage]
    while pending:
        nodes = ask(peer, lineage=pending.pop(), headers_only=True, limit=left + 1)
        if (left := left - len(nodes)) < 0:
            raise LimitExceeded(f"it has more than {MOST_NODES:,} records")
        works = (
            delegated_lineage(peer.partition, node.header.ref.id)
            for node in nodes
            if node.header.core.delegation.to == peer.partition
        )
        pending += (one for one in works if is_under(one, reach) and not is_under(one, lineage))


def manifest_file(peer: Peer) -> bytes:
    return peer.endpoint.call(api.ReadManifestRequest(), api.ReadManifestResponse).file


def _fingerprint(records: list[bundle_pb2.Record], disclosed: Disclosed, report: Report) -> str:
    """Heads and their proofs are left out: on a busy peer they change with every other run."""
    findings = [(one.code, one.refs) for one in report.findings]
    digest = hashlib.sha256(repr((disclosed, report.verdict, findings)).encode())
    for record in records:
        if record.WhichOneof("record") in ("manifest", "entry", "history"):
            digest.update(hashlib.sha256(record.SerializeToString()).digest())
        for run in record.census.runs:
            digest.update(hashlib.sha256(run.SerializeToString()).digest())
    return digest.hexdigest()
