"""Calls outside the federation. Their answers are signed, so HTTP's own security is optional."""

from __future__ import annotations

import time
from collections.abc import Mapping

import httpx

from fednode.errors import LimitExceeded, NoAnswer

MAX_ANSWER_BYTES = 2**20


def request(
    url: str, body: bytes | None, seconds: float, headers: Mapping[str, str] | None = None
) -> tuple[int, bytes]:
    """Follows no redirect, so that nothing but the configured address is contacted."""
    deadline = time.monotonic() + seconds
    method = "GET" if body is None else "POST"
    answer = bytearray()
    try:
        with httpx.stream(method, url, content=body, headers=headers, timeout=seconds) as response:
            for chunk in response.iter_bytes():
                answer += chunk
                if len(answer) > MAX_ANSWER_BYTES:
                    raise LimitExceeded(f"the answer is larger than {MAX_ANSWER_BYTES:,} bytes")
                if time.monotonic() > deadline:
                    raise NoAnswer("the answer did not arrive in time")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise NoAnswer(f"no answer: {error or type(error).__name__}") from None
    return response.status_code, bytes(answer)
