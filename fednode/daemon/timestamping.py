"""Getting RFC 3161 timestamps for anchors."""

from __future__ import annotations

import trio

from fednode.daemon.peer import OpenPeer


async def run(
    peer: OpenPeer, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
) -> None:
    task_status.started()
