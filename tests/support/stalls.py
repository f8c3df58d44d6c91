"""Clients that stop reading or sending, and what that costs the peer."""

import queue
import re
from contextlib import contextmanager
from pathlib import Path

import grpc

from fednode.rpc import chunks, methods
from fednode.trust.certificate import TLS_NAME
from fednode.v1.chunk_pb2 import CallRequest

MIB = 2**20
# For tests that fill a bound with slow calls, and want them to stay.
NEVER_STALLED = "from fednode.rpc import load; load.STALLED_SECONDS = 3600"
_OPTIONS = [
    ("grpc.ssl_target_name_override", TLS_NAME),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
    # The window stays small, so an unread answer stays with the peer.
    ("grpc.http2.bdp_probe", 0),
]


class Staller:
    def __init__(self, channel, headers):
        self.channel, self.headers, self.calls = channel, headers, []
        self._gate = queue.SimpleQueue()

    def ask(self, request, *, in_chunks=True):
        """Opens a call, and reads none of its answer."""
        path, data = methods.method_for(request).path, request.SerializeToString()
        headers = [*self.headers, (methods.SIZE_HEADER, str(len(data)))]
        if in_chunks:
            headers.append((methods.METHOD_HEADER, path))
            path, (data,) = methods.CHUNKED_PATH, chunks.cut(data, CallRequest)
        return self.open(path, data, headers)

    def open(self, path, data, headers):
        self.calls.append(self.channel.unary_stream(path)(data, metadata=headers))
        return self.calls[-1]

    def withhold(self, path, *headers, first=()):
        """Opens a call, and sends no more of its request than `first`."""

        def parts():
            yield from first
            self._gate.get()

        send = self.channel.stream_stream(path)
        self.calls.append(send(parts(), metadata=[*self.headers, *headers]))
        return self.calls[-1]

    def ended(self):
        return [call for call in self.calls if call.done()]

    def hang_up(self):
        while self.calls:
            self.calls.pop().cancel()
            self._gate.put(None)


@contextmanager
def stalling(address, certificate, secret="", identity=(), options=()):
    credentials = grpc.ssl_channel_credentials(certificate, *identity)
    with grpc.secure_channel(address, credentials, [*options, *_OPTIONS]) as channel:
        staller = Staller(channel, [("authorization", f"Bearer {secret}")] if secret else [])
        try:
            yield staller
        finally:
            staller.hang_up()


def stalling_with(credential):
    return stalling(credential.address, credential.certificate.encode(), credential.secret)


def memory(pid, which="VmRSS"):
    """In bytes. VmHWM is the most that it has been."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(rf"{which}:\s*(\d+)", status)[1]) * 1024
