"""Serving one HTTP request as a gRPC call is served. It is authenticated before its body is read.

Its work is a blocking function of an SDK `Peer`, and runs on a thread of one of the API's lanes.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress

import trio
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from fednode.errors import FednodeError, InvalidInput
from fednode.rpc.handlers import drop_frames, note_answer
from fednode.rpc.load import ServedCall
from fednode.sdk.peer import Peer
from fednode.web.lane_endpoint import CallOver, LaneEndpoint, ServedApi
from fednode.web.request_body import PIECE_BYTES, RequestBody
from fednode.web.transport.server import log_failure

Work = Callable[[Peer, bytes], Response]
Failure = Callable[[FednodeError], Response]


class AuthenticatedRequest:
    def __init__(self, api: ServedApi, request: Request, method: str, failure: Failure) -> None:
        """It runs in the lane of the API's `method`, and `failure` words its errors."""
        self._api, self._method, self._failure = api, method, failure
        self._lane = api.lanes.of(method)
        self._body = RequestBody(request)
        self._call = ServedCall(self)
        self._loop = trio.lowlevel.current_trio_token()
        self._sending = trio.CancelScope()
        self._began = time.monotonic()
        self._is_sending = False
        self._is_active = True

    async def serve(self, identify: Callable[[], object], work: Work, send: Send) -> None:
        self._call.identify = identify
        try:
            self._api.lanes.check_may_enter(self._lane)
        except FednodeError as error:
            await self._send(self._turned_away(error), send)
            return
        done, answer = trio.Event(), self._lane.workers.submit(self._answer, work)
        answer.add_done_callback(lambda _: self._on_loop(done.set))
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._body.pump)
                await done.wait()
                nursery.cancel_scope.cancel()
            await self._send(answer.result(), send)
        finally:
            # A client that leaves cancels this task, but its thread goes on.
            self.cancel()
            answer.add_done_callback(self._forget)

    def is_active(self) -> bool:
        return self._is_active

    def cancel(self) -> None:
        """From any thread. A request that has no answer yet is still told why it ends."""
        self._is_active = False
        self._body.end()
        if self._is_sending:
            self._on_loop(self._sending.cancel)

    def _answer(self, work: Work) -> Response:
        try:
            return self._work(work)
        except CallOver as over:
            drop_frames(over.error)
            return self._failure(over.error)
        except FednodeError as error:
            return self._turned_away(error)
        except Exception as error:
            log_failure(error)
            inside = FednodeError("the peer failed inside", remedy="Read the peer's log.")
            return self._turned_away(inside)

    def _work(self, work: Work) -> Response:
        call, lane = self._call, self._lane
        call.check_wanted()
        endpoint = LaneEndpoint(self._api, call, lane)
        with lane.serving(call), ExitStack() as held:
            body = self._body.read(call, lane.requests, held)
            with lane.computing(call, is_first=True):
                response = work(Peer(endpoint), body)
                lane.answers.add(call, len(response.body))
        if response.status_code >= 400 and not endpoint.was_called:
            self._note(InvalidInput.code)
        return response

    def _turned_away(self, error: FednodeError) -> Response:
        self._note(error.code if self._is_active else "cancelled")
        drop_frames(error)
        return self._failure(error)

    def _note(self, code: str) -> None:
        """For a request that made no call of the API, each of which is noted on its own."""
        seconds = time.monotonic() - self._began
        note_answer(self._api.observe, self._method, code, seconds, self._call)

    async def _send(self, response: Response, send: Send) -> None:
        status, body = response.status_code, response.body
        self._is_sending = True
        with self._sending:
            self._call.begin_wait()
            await send(
                {"type": "http.response.start", "status": status, "headers": response.raw_headers}
            )
            for start in range(0, len(body) or 1, PIECE_BYTES):
                end = start + PIECE_BYTES
                piece, has_more = body[start:end], end < len(body)
                await send({"type": "http.response.body", "body": piece, "more_body": has_more})
                self._call.end_wait(PIECE_BYTES)
                self._call.begin_wait()
        self._is_sending = False

    def _forget(self, _: Future[Response]) -> None:
        self._lane.answers.leave(self._call)

    def _on_loop(self, action: Callable[[], None]) -> None:
        with suppress(trio.RunFinishedError):
            self._loop.run_sync_soon(action)
