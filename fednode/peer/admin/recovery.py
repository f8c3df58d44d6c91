"""Drafting the manifest version that starts a log's next generation."""

from __future__ import annotations

from pathlib import Path

import msgspec

from fednode.errors import BadFile, BadManifest
from fednode.file_writing import write_file
from fednode.peer.directory import IDENTITY, PeerDirectory
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.keys import VerifierKey
from fednode.trust.drafting import draft_version
from fednode.trust.federation import Federation
from fednode.trust.manifest import log_origin


def check_draft_path(out: Path) -> None:
    """Before the log is ended, since that cannot be taken back."""
    if out.exists() or not out.parent.is_dir():
        raise BadFile(f"{out} exists, or its folder does not", remedy="Name a new file.")


def draft_recovery(
    directory: PeerDirectory, final: Checkpoint, out: Path, base: Federation | None = None
) -> int:
    """Returns the new generation. Its witnesses are those of the old one."""
    federation, identity = base or directory.federation(), directory.identity()
    entry = federation.entry(identity.prefix)
    if entry is None or entry.origin != final.origin:
        raise BadManifest(f"{final.origin} is not the log that this peer keeps")
    generation = entry.generation + 1
    key = VerifierKey.parse(identity.log_key)
    renamed = VerifierKey(log_origin(entry.prefix, generation), key.type, key.public)
    identity = msgspec.structs.replace(identity, generation=generation, log_key=str(renamed))
    draft = draft_version(
        federation,
        [identity],
        witnesses={entry.prefix: entry.witnesses},
        tolerated={entry.prefix: entry.tolerated},
        heads=[final],
    )
    write_file(out, draft.to_bytes())
    write_file(directory.path / IDENTITY, identity.to_bytes())
    return generation
