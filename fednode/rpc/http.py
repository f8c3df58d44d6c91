"""Calls outside the federation, each bounded in time and in size."""

from __future__ import annotations

import ssl
from collections.abc import Mapping
from functools import cache

import httpx

from fednode.errors import LimitExceeded, NoAnswer
from fednode.rpc.deadlines import Deadline
from fednode.trust.addresses import is_loopback

MAX_ANSWER_BYTES = 2**20


def request(
    url: str, body: bytes | None, seconds: float, headers: Mapping[str, str] | None = None
) -> tuple[int, bytes]:
    """Follows no redirect, so that nothing but the configured address is contacted."""
    answer = bytearray()
    deadline = Deadline(seconds)
    try:
        with (
            deadline,
            httpx.Client(
                timeout=seconds, verify=_tls(), trust_env=not is_loopback(httpx.URL(url).host)
            ) as client,
            client.stream(
                "GET" if body is None else "POST",
                url,
                content=body,
                # Nothing is unpacked, since a small answer could unpack to any size.
                headers={"Accept-Encoding": "identity", **(headers or {})},
                extensions={"trace": deadline.trace},
            ) as response,
        ):
            for chunk in response.iter_raw():
                answer += chunk
                if len(answer) > MAX_ANSWER_BYTES:
                    raise LimitExceeded(f"the answer is larger than {MAX_ANSWER_BYTES:,} bytes")
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
        if not deadline.has_passed:
            raise NoAnswer(f"no answer: {str(error) or type(error).__name__}") from None
    if deadline.has_passed:
        raise NoAnswer(f"no answer within {seconds:g} seconds")
    return response.status_code, bytes(answer)


@cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()
