"""Calls outside the federation end, whatever the other side does."""

import itertools
import socket
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from fednode.errors import LimitExceeded, NoAnswer
from fednode.rpc.http import MAX_ANSWER_BYTES, request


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
