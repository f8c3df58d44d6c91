"""Every fuzz target. Anything but a FednodeError out of a check is a failure."""

from collections.abc import Callable
from typing import NamedTuple

from fednode.errors import FednodeError
from fednode.v1 import node_pb2 as pb
from tests.fuzz import evidence, texts
from tests.fuzz.mutation import message_mutator, mutate_bundle, mutate_bytes, mutate_header


class Target(NamedTuple):
    seeds: Callable
    check: Callable
    mutate: Callable = mutate_bytes

    def run(self, data):
        try:
            self.check(data)
        except FednodeError as error:
            error.render()


TARGETS = {
    "note": Target(texts.notes, texts.check_note),
    "witness-request": Target(texts.witness_requests, texts.check_witness_request),
    "manifest": Target(texts.manifests, texts.check_manifest),
    "manifest-draft": Target(texts.versions, texts.check_version),
    "names": Target(texts.names, texts.check_names),
    "policy": Target(texts.policies, texts.check_policy),
    "parts": Target(evidence.records, evidence.check_counted_parts),
    "chunks": Target(evidence.chunk_streams, evidence.check_chunks),
    "header": Target(evidence.headers, evidence.check_header, mutate_header),
    "body": Target(evidence.bodies, evidence.check_body, message_mutator(pb.Body)),
    "bundle": Target(evidence.bundles, evidence.check_bundle, mutate_bundle),
    "signed-core": Target(evidence.cores, evidence.check_signed_core, message_mutator(pb.Core, 1)),
}
