"""Taking in what another system recorded. This is the one place that recognises a format."""

from __future__ import annotations

from fednode.errors import BadFile, InvalidInput
from fednode.files import StrPath, read_text
from fednode.integrations import cage
from fednode.integrations.cage import Imported
from fednode.sdk.client import Client

MAX_FILE_BYTES = 64 * 2**20

_WHAT_IS_READ = (
    'Give a CAGE attestation bundle in JSON: alone, or as {"bundle": ..., "topology": ...}.'
)


def import_file(
    peer: Client,
    path: StrPath,
    lineage: str,
    *,
    topology: StrPath | None = None,
    actor: str | None = None,
) -> Imported:
    """Stores all of the file as observed nodes, or nothing. Repeating it changes nothing."""
    text = read_text(path, MAX_FILE_BYTES)
    if cage.looks_like_bundle(_parsed(path, text, _WHAT_IS_READ)):
        declared = None
        if topology is not None:
            declared = read_text(topology)
            _parsed(topology, declared, "Give a CAGE topology in JSON.")
        return cage.import_bundle(peer, text, lineage, topology=declared, actor=actor)
    raise BadFile(f"{path} is in no format that can be imported", remedy=_WHAT_IS_READ)


def _parsed(path: StrPath, text: str, remedy: str) -> object:
    try:
        return cage.parse(text)
    except InvalidInput as error:
        raise BadFile(f"{path}: {error}", remedy=remedy) from None
