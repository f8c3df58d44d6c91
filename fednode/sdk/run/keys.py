"""The keys that the SDK makes up."""

from __future__ import annotations

import hashlib

from fednode.graph.node import Node
from fednode.graph.proposal import MAX_KEY_CHARS
from fednode.graph.user_input import is_meant_as_ref


def derived_key(stem: str, suffix: str = "") -> str:
    """A valid key, whatever the names that went into it."""
    if len(stem) + len(suffix) > MAX_KEY_CHARS or is_meant_as_ref(stem):
        stem = f"~{hashlib.sha256(stem.encode()).hexdigest()}"
    return stem + suffix


def key_about(subject: Node, what: str) -> str:
    return derived_key(f"{subject.header.ref.id[:8].hex()}/{what}")
