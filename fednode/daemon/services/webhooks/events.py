"""What a receiver is told. An event is made from headers alone, so it can hold no field."""

from __future__ import annotations

import hashlib

import msgspec

TEST = "webhook.test"


class WebhookEvent(msgspec.Struct, frozen=True, omit_defaults=True):
    id: str
    type: str
    time: int
    partition: str
    # The rest is for a step. The ref is its refusal's.
    ref: str = ""
    lineage: str = ""
    name: str = ""
    waiting: bool = False
    again: bool = False


def event_id(*parts: object) -> str:
    """The same for the same parts, on any host and after any restart."""
    return "msg_" + hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()[:32]
