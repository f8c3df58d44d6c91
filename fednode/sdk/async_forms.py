"""The async forms of the package's own functions. They are apart so that `verify` loads no SDK."""

from __future__ import annotations

from fednode.proof.rerun.audit import audit
from fednode.proof.verifier import verify
from fednode.sdk import peer
from fednode.sdk.client.fetch import fetch
from fednode.sdk.concurrency import awaitable

aopen = awaitable(peer.open)
afetch = awaitable(fetch)
aaudit = awaitable(audit)
averify = awaitable(verify)
