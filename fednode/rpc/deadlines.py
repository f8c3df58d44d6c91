"""How long a transfer may take: a slow link gets through, and a trickle does not."""

from __future__ import annotations

SILENCE_SECONDS = 20.0
SLOWEST_BYTES_A_SECOND = 16 * 1024


def seconds_for(size: int) -> float:
    """By when so many bytes must have crossed."""
    return SILENCE_SECONDS + size / SLOWEST_BYTES_A_SECOND
