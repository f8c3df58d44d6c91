"""Writes the HTML report, with the command and the digests that let its reader check it."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path

from fednode.file_writing import write_file
from fednode.files import opened
from fednode.proof.verification_report import Report
from fednode.report.auditors_page import page_of


def write_page(
    found: Report,
    out: Path,
    bundle: Path,
    trust: Path,
    required: Sequence[tuple[str, str]],
    options: Sequence[str] = (),
) -> None:
    # A pipe cannot be read again.
    digests = {path.name: _sha256(path) for path in (bundle, trust) if path.is_file()}
    page = page_of(found, bundle.name, trust.name, required, digests, options)
    write_file(out, page, private=True)


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with opened(path) as stream:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
