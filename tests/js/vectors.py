"""What fednode makes of the input of each kind of case in docs/formats/vectors."""

import base64
import io
from pathlib import Path

from fednode.errors import BadProof, BadSignature, Malformed
from fednode.graph.commitments import body_commitment, field_commitment
from fednode.graph.envelope import envelope_of
from fednode.graph.hashing import algorithm_named
from fednode.graph.header import Header
from fednode.proof import census
from fednode.proof.trusted_core.census_proofs import RunSummary
from fednode.proof.verifier import verify_stream
from fednode.tlog.checkpoint import Checkpoint, cosigned_at
from fednode.tlog.keys import VerifierKey
from fednode.tlog.merkle import leaf_hash, root_of, verify_extends
from fednode.tlog.multiproof import verify_multi
from fednode.tlog.note import Note
from fednode.trust.federation import Federation
from fednode.v1 import node_pb2 as pb

FOLDER = Path(__file__).parents[2] / "docs/formats/vectors"

raw = bytes.fromhex


def bodies(algorithm, nonce, fields):
    hashing = algorithm_named(algorithm)
    opened = [pb.Field(**f | {"salt": raw(f["salt"]), "value": raw(f["value"])}) for f in fields]
    return {
        "fields": [field_commitment(field, hashing).hex() for field in opened],
        "body": body_commitment(pb.Body(nonce=raw(nonce), fields=opened), hashing).hex(),
    }


def headers(header):
    return str(Header.parse(raw(header)).ref)


def envelopes(header, parents):
    own, *others = (Header.parse(raw(one)) for one in (header, *parents))
    envelope = envelope_of(own.core, own.core_bytes, others)
    lists = {name: list(getattr(envelope, name)) for name in ("zones", "partitions", "labels")}
    return {"depth": envelope.depth, **lists, "history": envelope.history.hex()}


def roots(entries):
    return root_of([leaf_hash(raw(entry)) for entry in entries]).hex()


def holds(check, *arguments):
    try:
        check(*arguments)
    except BadProof:
        return False
    return True


def inclusions(head, entries, hashes):
    leaves = {entry["index"]: leaf_hash(raw(entry["id"])) for entry in entries}
    return holds(verify_multi, leaves, head["size"], [*map(raw, hashes)], raw(head["root"]))


def consistencies(earlier, later, hashes):
    trees = earlier["size"], later["size"], raw(earlier["root"]), raw(later["root"])
    return holds(verify_extends, *trees, [*map(raw, hashes)])


def censuses(partition, runs):
    summaries = {run["lineage"]: RunSummary(run["count"], raw(run["root"])) for run in runs}
    return census.update(None, census.EMPTY_CENSUS, partition, summaries)[0].hex()


def heads(note, log_key, witness_key):
    parsed = Note.parse(note.encode())
    head = Checkpoint.parse(parsed.text)
    return {
        "origin": head.origin,
        "size": head.size,
        "root": head.root.hex(),
        "signed": parsed.signed_by(VerifierKey.parse(log_key)),
        "cosigned_at": cosigned_at(parsed, VerifierKey.parse(witness_key)),
    }


def bundles(bundle, trust, **asked):
    stream = io.BytesIO(base64.b64decode(bundle))
    report = verify_stream(stream, Federation.read(FOLDER / trust), **asked)
    return {
        "verdict": report.verdict,
        "codes": sorted({finding.code for finding in report.findings}),
        "nodes": sorted(shown.ref for shown in report.nodes),
        "runs": list(report.runs),
    }


_KINDS = bodies, headers, envelopes, roots, inclusions, consistencies, censuses, heads, bundles
COMPUTE = {compute.__name__: compute for compute in _KINDS}


def output_of(kind, input):
    try:
        return COMPUTE[kind](**input)
    except (BadSignature, Malformed):
        return None
