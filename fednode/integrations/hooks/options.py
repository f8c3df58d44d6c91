"""The arguments of `fednode hook HOST`, read without a library that is slow to load."""

from __future__ import annotations

import os
from typing import NamedTuple

from fednode.integrations.hooks.blocked import Blocked
from fednode.integrations.hooks.hosts import HOSTS, Host

TIMEOUT_SECONDS = 20
MOST_SECONDS = 86_400
_USAGE = (
    f"Use: fednode hook {'|'.join(HOSTS)} [-C DIR | --token FILE] [--lineage L] [--wait SECONDS] "
    "[--timeout SECONDS]"
)


class HookOptions(NamedTuple):
    host: Host
    directory: str
    token: str | None
    lineage: str | None
    wait: float
    timeout: float

    def arguments(self) -> list[str]:
        """They name the same peer from any folder."""
        words = [self.host.name, "--token" if self.token else "-C"]
        words.append(os.path.abspath(self.token or self.directory))
        if self.lineage:
            words += ["--lineage", self.lineage]
        if self.wait:
            words += ["--wait", f"{self.wait:g}"]
        if self.timeout != TIMEOUT_SECONDS:
            words += ["--timeout", f"{self.timeout:g}"]
        return words


def parse(arguments: list[str]) -> HookOptions:
    given: dict[str, str] = {}
    names, words = [], iter(arguments)
    for word in words:
        option, is_joined, value = word.partition("=")
        if option in ("-C", "--token", "--lineage", "--wait", "--timeout"):
            given[option] = value if is_joined else next(words, "")
            if not given[option]:
                raise Blocked(f"{option} needs a value. {_USAGE}")
        elif word != "--json":
            names.append(word)
    if len(names) != 1 or names[0] not in HOSTS:
        raise Blocked(f"cannot use the arguments {' '.join(names)!r:.200}. {_USAGE}")
    return HookOptions(
        HOSTS[names[0]],
        given.get("-C") or os.environ.get("FEDNODE_DIR") or ".",
        given.get("--token"),
        given.get("--lineage"),
        _seconds("--wait", given.get("--wait", "0")),
        _seconds("--timeout", given.get("--timeout", str(TIMEOUT_SECONDS))),
    )


def _seconds(option: str, text: str) -> float:
    try:
        if 0 <= (seconds := float(text)) <= MOST_SECONDS:
            return seconds
    except ValueError:
        pass
    raise Blocked(f"{option} takes seconds, from 0 to {MOST_SECONDS}. {_USAGE}")
