"""Small named objects in a directory, in S3 or behind HTTP.

Invariant: a write is atomic and conditional, so of two writers that race, one learns that it lost.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Protocol

from fednode.errors import BadFile, InvalidInput, LimitExceeded, NoAnswer, StorageFailure
from fednode.files import lock_file, make_folder, read_bytes, write_file
from fednode.rpc import deadlines
from fednode.trust.addresses import is_loopback

MAX_OBJECT_BYTES = 2**20

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_S3 = re.compile(r"s3://[A-Za-z0-9][\w.-]*(/(?!\.\.?(/|$))[\w.=+-]+)*/?", re.ASCII)
_HTTP = re.compile(r"https?://[^/@?#\s]+(/[^?#\s]*)?")


class Objects(Protocol):
    location: str

    def get(self, name: str) -> bytes | None:
        """None if there is no such object."""

    def put(self, name: str, data: bytes, *, replacing: bytes | None = None) -> bool:
        """Writes only over `replacing`, and says whether it did. None is for an immutable object
        or a first version: there must be nothing by that name."""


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


def objects_at(location: str, base: Path = Path(), *, writing: bool = False) -> Objects:
    """Contacts nothing yet. A relative path starts from `base`."""
    check_location(location, writing=writing)
    if location.startswith("s3://"):
        from fednode.store.blobs.s3 import S3Objects

        return S3Objects(location, writing=writing)
    if _SCHEME.match(location):
        return HttpObjects(location)
    folder = base / location
    if not writing and not os.path.isdir(folder):
        raise BadFile(f"{location} is not a directory", remedy="Name where the log is published.")
    return DirectoryObjects(folder)


class DirectoryObjects:
    def __init__(self, root: Path) -> None:
        self.location = str(root)
        self._root = root

    def get(self, name: str) -> bytes | None:
        try:
            return read_bytes(self._root / name, MAX_OBJECT_BYTES)
        except BadFile as error:
            if isinstance(error.__cause__, FileNotFoundError):
                return None
            raise

    def put(self, name: str, data: bytes, *, replacing: bytes | None = None) -> bool:
        path = self._root / name
        try:
            make_folder(path.parent)
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                lock_file(folder)
                if self.get(name) != replacing:
                    # Its writer may have died between the rename and the sync.
                    os.fsync(folder)
                    return False
                write_file(path, data)
                return True
            finally:
                os.close(folder)
        except OSError as error:
            raise StorageFailure(
                f"cannot write {path}: {error.strerror}",
                remedy="Check that the location is writable and has space.",
            ) from error


class HttpObjects:
    """Follows no redirect, so that nothing but the given address is contacted."""

    def __init__(self, location: str) -> None:
        self.location = location.rstrip("/")

    def get(self, name: str) -> bytes | None:
        import httpx

        url, data = f"{self.location}/{name}", bytearray()
        remedy = "Check the URL, and that its server is up."
        deadline = deadlines.Deadline(deadlines.seconds_for(0))
        try:
            with (
                httpx.Client(
                    timeout=deadlines.SILENCE_SECONDS,
                    verify=httpx.create_ssl_context(),
                    trust_env=not is_loopback(httpx.URL(url).host),
                ) as client,
                deadline,
                client.stream("GET", url, extensions={"trace": deadline.trace}) as response,
            ):
                # A bucket that may not be listed answers 403 for what it lacks.
                if response.status_code in (403, 404, 410):
                    return None
                if response.status_code != 200:
                    raise NoAnswer(f"{url} answered {response.status_code}", remedy=remedy)
                for chunk in response.iter_bytes():
                    data += chunk
                    check_object_size(url, len(data))
                    deadline.seconds = deadlines.seconds_for(len(data))
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            if not deadline.has_passed:
                raise NoAnswer(f"no answer from {url}: {error!r:.200}", remedy=remedy) from None
        # Also with no error, since a cut looks like the end of a body that states no length.
        if deadline.has_passed:
            raise NoAnswer(f"{url} did not arrive in time", remedy=remedy)
        return bytes(data)

    def put(self, name: str, data: bytes, *, replacing: bytes | None = None) -> bool:
        raise InvalidInput(f"{self.location} can only be read")


def check_object_size(name: str, size: int) -> None:
    if size > MAX_OBJECT_BYTES:
        raise LimitExceeded(f"{name} is larger than {MAX_OBJECT_BYTES:,} bytes")
