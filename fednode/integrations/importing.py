"""Taking in what another system recorded. This is the one place that recognises a format."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fednode.errors import BadFile, InvalidInput, LimitExceeded
from fednode.files import StrPath, read_text, within_memory
from fednode.graph.limits.json_values import check_file_values
from fednode.integrations import cage
from fednode.integrations.cage import Imported
from fednode.integrations.otlp import importing as otlp
from fednode.sdk.client.client import Client

MAX_FILE_BYTES = 64 * 2**20

_WHAT_IS_READ = (
    'Give a CAGE attestation bundle in JSON: alone, or as {"bundle": ..., "topology": ...}. '
    "Or give OTLP traces in JSON: one request with `resourceSpans`, an array of them, or lines."
)


def import_file(
    peer: Client,
    path: StrPath,
    lineage: str,
    *,
    topology: StrPath | None = None,
    actor: str | None = None,
) -> Imported:
    """Imports OTLP traces or a CAGE bundle, as observed nodes.

    It stores all of the file or nothing. Repeating it changes nothing.
    """
    with _reading(path, _WHAT_IS_READ):
        text = read_text(path, MAX_FILE_BYTES)
        check_file_values(text, "an import")
        requests = otlp.requests_in(text)
    if requests is not None:
        if topology is not None:
            raise InvalidInput(f"{path} is OTLP, which has no topology", remedy="Leave it out.")
        with _reading(path, "Correct or remove that part. Nothing was imported."):
            spans = otlp.read_spans(requests)
        return otlp.import_spans(peer, spans, lineage, actor=actor)
    if cage.looks_like_bundle(_parsed(path, text, _WHAT_IS_READ)):
        declared = None
        if topology is not None:
            declared = read_text(topology)
            _parsed(topology, declared, "Give a CAGE topology in JSON.")
        return cage.import_bundle(peer, text, lineage, topology=declared, actor=actor)
    raise BadFile(f"{path} is in no format that can be imported", remedy=_WHAT_IS_READ)


def _parsed(path: StrPath, text: str, remedy: str) -> object:
    with _reading(path, remedy):
        return cage.parse(text)


@contextmanager
def _reading(path: StrPath, remedy: str) -> Iterator[None]:
    try:
        with within_memory(path):
            yield
    except LimitExceeded:
        raise
    except InvalidInput as error:
        raise BadFile(f"{path}: {error}", remedy=remedy) from None
