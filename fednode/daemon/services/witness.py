"""Serving as a witness over HTTP, where fednode.toml asks for it."""

from __future__ import annotations

import trio

from fednode.errors import BadFile, InvalidInput
from fednode.federation.witness.guest_logs import GuestLogs
from fednode.files import CONFIG
from fednode.peer.open import OpenPeer
from fednode.trust.addresses import Address
from fednode.web.transport.sockets import listen


async def run(
    peer: OpenPeer, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
) -> None:
    config, path = peer.directory.config.witness, peer.directory.path / CONFIG
    if not config.listen:
        task_status.started()
        return
    # Its libraries are slow to load.
    from fednode.daemon.services import witness_http

    try:
        guests = GuestLogs(peer.coordinator, config.keys_by_origin())
    except InvalidInput as error:
        raise BadFile(f"{path}: witness.logs: {error}", remedy=error.remedy) from None
    with listen(Address.parse(config.listen)) as listener:
        task_status.started()
        await witness_http.serve(guests, listener)
