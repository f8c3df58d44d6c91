"""All that a gateway asks with its own token: the log's size, and who the replicas are."""

from __future__ import annotations

import logging
import threading
import time

from fednode.errors import Closed, FednodeError
from fednode.replication.client.refreshing import refresh_token
from fednode.replication.gateway.directory import OWN_TOKEN, GatewayDirectory
from fednode.replication.gateway.relay import Relay
from fednode.v1 import api_pb2 as api

HEALTHY = "ok"

_FRESH_SECONDS = 0.5

_log = logging.getLogger(__name__)


class Lookout:
    def __init__(self, relay: Relay, directory: GatewayDirectory) -> None:
        self._relay, self._token = relay, directory.path / OWN_TOKEN
        self._kept_version = directory.token().manifest_version
        self._asking = threading.Lock()
        self._size, self._asked = 0, float("-inf")
        # Or the code of the error with which the last question failed.
        self.health = "starting"

    def look(self) -> None:
        """An idle gateway would otherwise miss that its replicas are replaced, one by one."""
        self.log_size()
        quorum, for_waits = self._relay.own.quorum, self._relay.for_waits.quorum
        if (version := quorum.manifest_version) > for_waits.manifest_version:
            for_waits.learn_roster()
        if version > self._kept_version:
            self._kept_version = version
            try:
                refresh_token(self._token)
            except FednodeError as error:
                _log.warning("run `fednode token refresh` on the gateway's token: %s", error)

    def log_size(self) -> int:
        """The last that was heard. It only says when to draw a page again, so it never raises."""
        if time.monotonic() - self._asked >= _FRESH_SECONDS and self._asking.acquire(False):
            try:
                self._ask()
            finally:
                self._asked = time.monotonic()
                self._asking.release()
        return self._size

    def _ask(self) -> None:
        try:
            self._size = self._relay.own.call(api.WaitRequest(), api.WaitResponse).size
        except FednodeError as error:
            if self.health != error.code and not isinstance(error, Closed):
                _log.warning("the gateway's own token gets no answer: %s", error)
            self.health = error.code
        else:
            if self.health != HEALTHY:
                _log.info("a quorum of the replicas answers")
            self.health = HEALTHY
