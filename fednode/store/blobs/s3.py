"""Objects in S3.

Invariant: the client always gets a key, even when it signs nothing. With none, it would look for
credentials at the instance metadata address, which nobody configured.
"""

from __future__ import annotations

import io
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from obstore import exceptions
from obstore.store import S3Store

from fednode.errors import (
    InvalidInput,
    Unauthenticated,
)
from fednode.graph.commitments import MAX_BODY_BYTES
from fednode.rpc import deadlines
from fednode.store.blobs.objects import Purpose
from fednode.tlog.tiles import CHECKPOINT
from fednode.trust.addresses import is_loopback

if TYPE_CHECKING:
    from obstore import GetOptions, GetResult, PutMode
    from obstore.store import ClientConfig, S3Config

_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_ENDPOINT = re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[\w./-]*)?", re.ASCII)
# It differs at each try, so one outage would be logged as a new problem every time.
_TIMING = re.compile(r" in [\d.]+\w?s\b.*?(?= - |$)")
# The smallest part that S3 takes.
_PART_BYTES = 5 * 2**20
_PARTS_AT_ONCE = 2
# A pack may end with a body of the largest size.
_MOST_SHELVED_BYTES = 2 * MAX_BODY_BYTES
_CHANGING = {"Content-Type": "text/plain; charset=utf-8", "Cache-Control": "no-cache"}
_IMMUTABLE = {
    "Content-Type": "application/octet-stream",
    "Cache-Control": "max-age=31536000, immutable",
}


def credentials(*, writing: bool) -> S3Config:
    key, secret = os.environ.get("AWS_ACCESS_KEY_ID"), os.environ.get("AWS_SECRET_ACCESS_KEY")
    if key and secret:
        if not re.fullmatch(r"[!-~]+", key + secret + os.environ.get("AWS_SESSION_TOKEN", "")):
            raise InvalidInput("an AWS credential has white space or is not ASCII")
        return {"access_key_id": key, "secret_access_key": secret}
    if writing or key or secret:
        raise Unauthenticated(
            "there are no credentials for S3",
            remedy="Set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
        )
    return {"skip_signature": True, "access_key_id": "unused", "secret_access_key": "unused"}


class S3Objects:
    def __init__(self, location: str, purpose: Purpose, *, writing: bool) -> None:
        self._purpose = purpose
        self.location = location.rstrip("/")
        bucket, _, prefix = self.location.removeprefix("s3://").partition("/")
        config = credentials(writing=writing)
        self._anonymous = "skip_signature" in config
        endpoint = next(filter(None, map(os.environ.get, _ENDPOINTS)), "")
        if endpoint and not _ENDPOINT.fullmatch(endpoint):
            raise InvalidInput("the S3 endpoint in the environment is not a plain http(s) URL")
        silence = timedelta(seconds=deadlines.SILENCE_SECONDS)
        self._options: ClientConfig = {"allow_http": endpoint.startswith("http://")}
        if is_loopback(urlsplit(endpoint).hostname or ""):
            # Only a proxy of our own, which nothing goes to, turns the environment's off.
            self._options |= {"proxy_url": endpoint, "proxy_excludes": "*,0.0.0.0/0,::/0"}
        self._new_client = partial(
            S3Store,
            bucket,
            prefix=prefix or None,
            config=config,
            retry_config={"max_retries": 2, "retry_timeout": silence},
        )
        self._senders: dict[int, S3Store] = {}
        with self._translating():
            self._fetcher = self._client(
                purpose.most_bytes or _MOST_SHELVED_BYTES, {"read_timeout": silence}
            )

    def get(self, name: str, start: int = 0, length: int | None = None) -> bytes | None:
        return self._versioned(name, {} if length is None else {"range": (start, start + length)})[
            0
        ]

    def put(self, name: str, data: bytes) -> None:
        with self._translating():
            self._sender(len(data)).put(
                name, io.BytesIO(data), chunk_size=_PART_BYTES, max_concurrency=_PARTS_AT_ONCE
            )

    def publish(self, name: str, data: bytes, *, replacing: bytes | None = None) -> bool:
        mode: PutMode = "create"
        if replacing is not None:
            held, tag = self._versioned(name, {})
            if held != replacing:
                return False
            mode = {"e_tag": tag}
        attributes = _CHANGING if name.rpartition("/")[2] == CHECKPOINT else _IMMUTABLE
        with self._translating():
            try:
                sender = self._sender(len(data))
                sender.put(name, data, mode=mode, attributes=attributes, use_multipart=False)
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                return False
        return True

    def delete(self, name: str) -> None:
        with self._translating(), suppress(FileNotFoundError, exceptions.NotFoundError):
            self._sender(0).delete(name)

    def _versioned(self, name: str, options: GetOptions) -> tuple[bytes | None, str | None]:
        with self._translating():
            try:
                result = self._fetcher.get(name, options=options)
            except (FileNotFoundError, exceptions.NotFoundError):
                return None, None
            except exceptions.PermissionDeniedError:
                # A bucket that may not be listed answers so for what it lacks.
                if self._anonymous:
                    return None, None
                raise
            meta = result.meta
            self._purpose.check_size(f"{self.location}/{name}", meta["size"])
            return _body(result), meta["e_tag"]

    def _client(self, size: int, options: ClientConfig) -> S3Store:
        whole = timedelta(seconds=deadlines.seconds_for(size))
        return self._new_client(client_options=self._options | options | {"timeout": whole})

    def _sender(self, size: int) -> S3Store:
        """It has no `read_timeout`, which runs on while a request's body is sent. Silence then is
        left to the kernel: the client sets TCP_USER_TIMEOUT to 30 seconds."""
        # A timeout belongs to a client, so sizes are rounded up to keep the clients few.
        size = min(1 << max(size - 1, 0).bit_length(), _PARTS_AT_ONCE * _PART_BYTES)
        size = max(size, deadlines.SLOWEST_BYTES_A_SECOND)
        if size not in self._senders:
            self._senders[size] = self._client(size, {})
        return self._senders[size]

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError):
            raise Unauthenticated(
                f"{self.location} refused these credentials",
                remedy="Use a key that may list the bucket, and get and put its objects.",
            ) from None
        except (exceptions.BaseError, OSError, ValueError) as error:
            cause = _TIMING.sub("", str(error).partition("\n")[0])
            raise self._purpose.bucket_away(
                f"{self.location} is out of reach: {cause:.300}",
                remedy="Check the bucket, AWS_REGION and AWS_ENDPOINT_URL.",
            ) from None


def _body(result: GetResult) -> bytes:
    began, data = time.monotonic(), io.BytesIO()
    for chunk in result.stream(min_chunk_size=1):
        data.write(chunk)
        if time.monotonic() - began > deadlines.seconds_for(data.tell()):
            raise TimeoutError("the object arrives too slowly")
    return data.getvalue()
