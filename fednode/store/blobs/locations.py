"""From a location, as settings and options give it, to its objects. Nothing is contacted yet."""

from __future__ import annotations

import os
import re
from pathlib import Path

from fednode import extras
from fednode.errors import BadFile, InvalidInput
from fednode.store.blobs.folder import FolderObjects
from fednode.store.blobs.objects import FOR_BODIES, FOR_LOGS, Objects, Purpose

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_S3 = re.compile(r"s3://[A-Za-z0-9][\w.-]*(/(?!\.\.?(/|$))[\w.=+-]+)*/?", re.ASCII)
_HTTP = re.compile(r"https?://[^/@?#\s]+(/[^?#\s]*)?")


def check_location(location: str, *, writing: bool) -> None:
    if not location or not location.isprintable():
        raise InvalidInput(f"{location!r:.200} is not a location")
    scheme = _SCHEME.match(location)
    if scheme and not (_S3.fullmatch(location) or (_HTTP.fullmatch(location) and not writing)):
        # The rest is not quoted, since it may hold a password.
        raise InvalidInput(
            f"cannot {'publish to' if writing else 'read from'} this {scheme[1]:.20} URL",
            remedy="Give a directory or s3://BUCKET/PREFIX, or for reading an http(s) URL. "
            "A URL takes no password or query.",
        )


def is_in_s3(location: str) -> bool:
    return location.startswith("s3://")


def objects_at(location: str, base: Path = Path(), *, writing: bool = False) -> Objects:
    """Where a log is published. A relative path starts from `base`."""
    check_location(location, writing=writing)
    if is_in_s3(location):
        return _bucket(location, FOR_LOGS, writing=writing)
    if _SCHEME.match(location):
        from fednode.store.blobs.web import HttpObjects

        return HttpObjects(location)
    folder = base / location
    if not writing and not os.path.isdir(folder):
        raise BadFile(f"{location} is not a directory", remedy="Name where the log is published.")
    return FolderObjects(folder, FOR_LOGS)


def bodies_at(location: str, base: Path, top: str) -> Objects:
    """Where bodies lie, all under the folder `top`."""
    if is_in_s3(location):
        return _bucket(location, FOR_BODIES, writing=True)
    return FolderObjects(base / location, FOR_BODIES, top)


def _bucket(location: str, purpose: Purpose, *, writing: bool) -> Objects:
    extras.require("s3", "S3")
    from fednode.store.blobs.s3 import S3Objects

    return S3Objects(location, purpose, writing=writing)
