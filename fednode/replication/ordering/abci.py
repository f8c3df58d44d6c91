"""The socket on which the engine asks its application, with length-prefixed messages."""

from __future__ import annotations

import logging
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from google.protobuf.message import DecodeError
from google.protobuf.proto import parse_length_prefixed, serialize_length_prefixed

from fednode.v1.abci_pb2 import AbciRequest, AbciResponse

_log = logging.getLogger(__name__)


class AbciServer:
    """The engine makes four connections, and stops when it loses one."""

    def __init__(self, path: Path, answer: Callable[[AbciRequest], AbciResponse]) -> None:
        self._answer = answer
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        self._listener.listen()
        self._serving: list[threading.Thread] = []
        self._accepting = threading.Thread(target=self._accept, name="fednode-abci", daemon=True)
        self._accepting.start()

    def close(self) -> None:
        """Once the engine has ended. The next must not begin while a request is still served."""
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._accepting.join()
        self._listener.close()
        for thread in self._serving:
            thread.join()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                link = self._listener.accept()[0]
                thread = threading.Thread(
                    target=self._serve, args=(link,), name="fednode-abci", daemon=True
                )
                self._serving.append(thread)
                thread.start()

    def _serve(self, link: socket.socket) -> None:
        # An engine that is killed may leave half a request.
        with (
            suppress(ConnectionError, ValueError, DecodeError),
            link,
            link.makefile("rwb") as stream,
        ):
            while request := parse_length_prefixed(AbciRequest, stream):  # type: ignore[arg-type]
                try:
                    response = self._answer(request)
                except Exception:
                    _log.exception("the engine's %s failed", request.WhichOneof("value"))
                    return
                serialize_length_prefixed(response, stream)  # type: ignore[arg-type]
                if request.HasField("flush"):
                    stream.flush()
