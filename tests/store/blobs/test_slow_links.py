"""A slow transfer arrives, and one that stalls or trickles ends. The limits are scaled down."""

import itertools
import threading
import time
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from fednode.errors import Unreachable
from fednode.rpc import deadlines
from fednode.store.blobs.locations import bodies_at, objects_at
from fednode.store.blobs.web import HttpObjects
from tests.support.s3 import set_aws

pytest.importorskip("obstore")

SILENCE, PAUSE, PIECES, PIECE = 1.0, 0.05, 32, 2**15
SIZE = PIECES * PIECE
START = b'HTTP/1.1 200 OK\r\nETag: "1"\r\nLast-Modified: Wed, 30 Dec 2026 00:00:00 GMT\r\n'
HEAD = START + b"Content-Length: %d\r\n\r\n" % SIZE


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        with suppress(OSError):
            for piece in self.server.answer():
                self.wfile.write(piece)
                if self.server.ended.wait(PAUSE):
                    return

    def do_PUT(self):
        left = int(self.headers["Content-Length"])
        while left and (piece := self.rfile.read(min(left, PIECE))):
            left -= len(piece)
            self.server.received += len(piece)
            time.sleep(PAUSE)
        self.do_GET()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(deadlines, "SILENCE_SECONDS", SILENCE)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.url, made.received = f"http://127.0.0.1:{made.server_port}", 0
        made.ended = threading.Event()
        set_aws(monkeypatch, made.url, AWS_ACCESS_KEY_ID="key", AWS_SECRET_ACCESS_KEY="secret")
        threading.Thread(target=made.serve_forever, args=(0.01,)).start()
        yield made
        made.ended.set()
        made.shutdown()


@pytest.fixture(params=["http", "published", "shelf"])
def fetch(request, server):
    return {
        "http": lambda: HttpObjects(server.url).get("name"),
        "published": lambda: objects_at("s3://bucket").get("name"),
        "shelf": lambda: bodies_at("s3://bucket", Path(), "").get("name"),
    }[request.param]


@pytest.fixture(params=["published", "shelf"])
def put(request, server):
    if request.param == "shelf":
        return partial(bodies_at("s3://bucket", Path(), "").put, "name")
    return partial(objects_at("s3://bucket", writing=True).publish, "name")


def test_a_download_may_outlast_the_silence(server, fetch):
    server.answer = lambda: [HEAD, *[bytes(PIECE)] * PIECES]
    assert fetch() == bytes(SIZE)


@pytest.mark.parametrize(
    ("start", "forever"),
    [(b"", b""), (HEAD + bytes(SIZE - 1), b""), (START + b"Slow: ", b"x"), (HEAD, b"x")],
    ids=["silent", "stalled", "trickling headers", "trickling body"],
)
def test_a_download_that_would_never_end_fails(server, fetch, start, forever):
    server.answer = lambda: itertools.chain([start], itertools.repeat(forever))
    with pytest.raises(Unreachable):
        fetch()


def test_a_trickle_that_states_no_length_is_not_taken_for_the_whole(server):
    server.answer = lambda: itertools.chain([START + b"\r\n"], itertools.repeat(b"x"))
    with pytest.raises(Unreachable, match="in time"):
        HttpObjects(server.url).get("name")


def test_an_upload_may_outlast_the_silence(server, put):
    server.answer = lambda: [START + b"Content-Length: 0\r\n\r\n"]
    put(bytes(SIZE))
    assert server.received == SIZE


def test_an_upload_that_is_never_answered_fails(server, put):
    server.answer = lambda: itertools.repeat(b"")
    with pytest.raises(Unreachable):
        put(b"small")
