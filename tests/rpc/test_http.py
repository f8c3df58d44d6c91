"""Calls outside the federation end, whatever the other side does."""

import gzip
import itertools
import socket
import threading
import time
import tracemalloc
from contextlib import contextmanager, suppress

import pytest

from fednode.errors import LimitExceeded, NoAnswer
from fednode.rpc.http import MAX_ANSWER_BYTES, request
from fednode.store.blobs.locations import objects_at


@contextmanager
def answering(pieces):
    def answer():
        with listener.accept()[0] as connection, suppress(OSError):
            connection.recv(2**16)
            for piece in pieces:
                connection.sendall(piece)
                time.sleep(0.01)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=answer, daemon=True)
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        thread.join()


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nSlow: ", b"HTTP/1.1 200 OK\r\n\r\n"])
def test_a_trickle_is_cut_off(start):
    with (
        answering(itertools.chain([start], itertools.repeat(b"x"))) as url,
        pytest.raises(NoAnswer, match="within"),
    ):
        request(url, None, 0.3)


def test_a_large_answer_is_refused():
    pieces = [b"HTTP/1.1 200 OK\r\n\r\n", bytes(MAX_ANSWER_BYTES + 1)]
    with answering(pieces) as url, pytest.raises(LimitExceeded):
        request(url, None, 30)


def test_a_redirect_is_not_followed():
    with answering([b"HTTP/1.1 302 Found\r\nLocation: /other\r\n\r\n"]) as url:
        assert request(url, None, 30) == (302, b"")


PACKED = b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n"
READERS = {
    "a call": lambda url: request(url, None, 30)[1],
    "a tile": lambda url: objects_at(url).get("tile"),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_gzip_bomb_is_refused_before_it_is_unpacked(read):
    with answering([PACKED + gzip.compress(b"small", mtime=0)]) as url:
        assert read(url) == b"small"
    bomb = gzip.compress(bytes(64 * MAX_ANSWER_BYTES))
    tracemalloc.start()
    try:
        with answering([PACKED + bomb]) as url, pytest.raises(LimitExceeded):
            read(url)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * MAX_ANSWER_BYTES


@pytest.mark.parametrize("packed", [gzip.compress(b"small", mtime=0)[:-4], b"no gzip"])
def test_a_broken_gzip_stream_is_no_answer(packed):
    with answering([PACKED + packed]) as url, pytest.raises(NoAnswer):
        request(url, None, 30)
