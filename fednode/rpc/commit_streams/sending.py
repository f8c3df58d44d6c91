"""A connection's streams of commits.

Invariant: a stream carries one commit at a time, so a slow commit holds up no other. gRPC keeps
threads inside its core while a stream is open, which a fork would tear, so none outlives one.
"""

from __future__ import annotations

import atexit
import math
import threading
import time
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any

import grpc

from fednode.processes import GRPC, Origin, in_children, never_free
from fednode.rpc import methods
from fednode.rpc.after_fork import grpc_pauses_before_forks
from fednode.v1.api_pb2 import CommitRequest, CommitResponse
from fednode.v1.stream_pb2 import StreamServiceCommitRequest, StreamServiceCommitResponse

Headers = tuple[tuple[str, str], ...]

_MOST_STREAMS = 4
# Its message adds a tag and a length.
_MOST_REQUEST_BYTES = methods.MOST_STREAMED_BYTES - 4
# After a peer has had no stream to give.
_SHUN_SECONDS = 10.0
_END_SECONDS = 1.0
# A timer for each commit would cost what the stream saves, so one thread looks this often.
_DEADLINE_TICK_SECONDS = 0.02
_THREAD_NAME = "fednode-stream"

_OPEN: set[_SentStream] = set()


class _SentStream:
    def __init__(self, channel: grpc.Channel, headers: Headers) -> None:
        self.route = channel, headers
        self.origin = Origin()
        self.is_busy = True
        self.has_answered = False
        self.ended = threading.Event()
        self._due: float | None = None
        self._requests: SimpleQueue[bytes | None] = SimpleQueue()
        send: Any = channel.stream_stream(methods.STREAM_PATH)
        self._call = send(self._feed(), None, headers)
        in_children(self._call, never_free)
        _OPEN.add(self)
        if not self._call.add_callback(self._on_last_event):
            self._release()

    def exchange(self, request: bytes, seconds: float | None) -> bytes | None:
        """None if the peer did not begin it."""
        if seconds is not None:
            is_watched, self._due = self._due is not None, time.monotonic() + seconds
            if not is_watched:
                threading.Thread(target=self._watch, name=_THREAD_NAME, daemon=True).start()
        self._requests.put(request)
        try:
            answer: bytes | None = next(self._call, None)
        except grpc.RpcError:
            if self._call.code() != grpc.StatusCode.UNIMPLEMENTED:
                raise
            return None
        finally:
            self._due = self._due and math.inf
        self.has_answered |= answer is not None
        return answer

    def cancel(self) -> None:
        self._call.cancel()

    def _watch(self) -> None:
        while not self.ended.wait(_DEADLINE_TICK_SECONDS):
            if time.monotonic() > (self._due or math.inf):
                self.cancel()

    def _feed(self) -> Iterator[bytes]:
        threading.current_thread().name = _THREAD_NAME
        yield from iter(self._requests.get, None)

    def _on_last_event(self) -> None:
        threading.current_thread().name = _THREAD_NAME
        self._release()

    def _release(self) -> None:
        self._requests.put(None)
        _OPEN.discard(self)
        self.ended.set()


class SentStreams:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[_SentStream] = []
        self._busy = 0
        self._shunned_until = 0.0

    def commit(
        self, channel: grpc.Channel, headers: Headers, request: CommitRequest, seconds: float | None
    ) -> CommitResponse | None:
        """Inside the gate `GRPC`. None if nothing was begun, and a call must do it."""
        if request.ByteSize() > _MOST_REQUEST_BYTES or not (stream := self._take(channel, headers)):
            return None
        answer = None
        try:
            answer = stream.exchange(
                StreamServiceCommitRequest(request=request).SerializeToString(), seconds
            )
        except BaseException:
            stream.cancel()
            raise
        finally:
            with self._lock:
                self._busy -= 1
                stream.is_busy = False
                if answer is not None:
                    self._idle.append(stream)
        if not stream.has_answered:
            self._shunned_until = time.monotonic() + _SHUN_SECONDS
        return None if answer is None else StreamServiceCommitResponse.FromString(answer).response

    def _take(self, channel: grpc.Channel, headers: Headers) -> _SentStream | None:
        with self._lock:
            while self._idle:
                stream = self._idle.pop()
                if stream.route == (channel, headers) and not stream.ended.is_set():
                    break
                stream.cancel()
            else:
                if not self._may_open():
                    return None
                stream = _SentStream(channel, headers)
            self._busy += 1
            stream.is_busy = True
            return stream

    def _may_open(self) -> bool:
        return (
            self._busy < _MOST_STREAMS
            and time.monotonic() >= self._shunned_until
            and not grpc_pauses_before_forks()
            # A program that is ending may start no thread.
            and threading.main_thread().is_alive()
        )


def _end_idle_streams() -> None:
    def seconds_left() -> float:
        return max(0.0, deadline - time.monotonic())

    deadline = time.monotonic() + _END_SECONDS
    ours = [stream for stream in _OPEN.copy() if stream.origin.is_here]
    idle = [stream for stream in ours if not stream.is_busy]
    for stream in idle:
        stream.cancel()
    for stream in idle:
        stream.ended.wait(seconds_left())
    # The threads of a busy stream would not end.
    if len(idle) == len(ours):
        for thread in threading.enumerate():
            if thread.name == _THREAD_NAME:
                thread.join(seconds_left())


GRPC.once_shut.append(_end_idle_streams)
atexit.register(_end_idle_streams)
