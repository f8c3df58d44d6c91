"""Whether enough replicas are ready. It takes no secret."""

from __future__ import annotations

from contextlib import ExitStack, closing

from fednode.replication.client.polling import ReplicaLine, poll_each
from fednode.rpc.credentials import Credential
from fednode.tlog.keys import liars_among


def ailment_of(credential: Credential, seconds: float) -> str:
    lines = [ReplicaLine(credential.partition, one, "") for one in credential.replicas]
    needed, ready, ailments = 2 * liars_among(len(lines)) + 1, 0, []
    with ExitStack() as stack:
        for line in lines:
            stack.enter_context(closing(line.connection))
        for line, ailment in poll_each(lines, lambda line: line.connection.ailment(seconds)):
            if ailment:
                ailments.append(f"{line.name}: {ailment!s:.200}")
            elif (ready := ready + 1) >= needed:
                return ""
    return f"{needed} replicas are needed, and {ready} are ready ({'; '.join(sorted(ailments))})"
