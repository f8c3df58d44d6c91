"""Taking in what another system recorded."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from fednode.errors import BadFile, InvalidInput, LimitExceeded
from fednode.files import StrPath, decode_text, read_text, within_memory
from fednode.integrations import cage
from fednode.integrations.cage import Imported
from fednode.integrations.otlp import files
from fednode.integrations.otlp import importing as otlp
from fednode.integrations.otlp.files.other_formats import WHAT_IS_READ
from fednode.sdk.client.client import Client


def import_file(
    peer: Client,
    path: StrPath,
    lineage: str,
    *,
    topology: StrPath | None = None,
    actor: str | None = None,
    progress: otlp.Progress = lambda *_: None,
) -> Imported:
    """Imports OpenTelemetry traces and logs, or a CAGE bundle, as observed nodes.

    It checks all of the file before it stores any. Repeating it changes nothing, or finishes an
    import that stopped. For traces the result has a `summary`, and `progress` gets a stage, how
    much of that is done, and its size.
    """
    bundle = bytearray()
    if (traces := files.read(path, partial(progress, otlp.READING), bundle)) is not None:
        if topology is not None:
            raise InvalidInput(f"{path} is OTLP, which has no topology", remedy="Leave it out.")
        return otlp.import_traces(peer, traces, lineage, actor, progress)
    text = decode_text(bytes(bundle), path)
    if cage.looks_like_bundle(_parsed(path, text, WHAT_IS_READ)):
        declared = None
        if topology is not None:
            declared = read_text(topology)
            _parsed(topology, declared, "Give a CAGE topology in JSON.")
        return cage.import_bundle(peer, text, lineage, topology=declared, actor=actor)
    raise BadFile(f"{path} is in no format that can be imported", remedy=WHAT_IS_READ)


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
