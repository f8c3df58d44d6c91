"""The S3 client leaves this to the kernel, so it takes 30 seconds that cannot be scaled down."""

import socket
from pathlib import Path

import pytest

from fednode.errors import ObjectsAway
from fednode.rpc import deadlines
from fednode.store.blobs.locations import bodies_at
from tests.support.s3 import set_aws


def test_an_upload_of_which_nothing_is_taken_fails(monkeypatch):
    pytest.importorskip("obstore")
    # Its size alone would allow it days.
    monkeypatch.setattr(deadlines, "SLOWEST_BYTES_A_SECOND", 1)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        endpoint = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        set_aws(monkeypatch, endpoint, AWS_ACCESS_KEY_ID="key", AWS_SECRET_ACCESS_KEY="secret")
        with pytest.raises(ObjectsAway):
            bodies_at("s3://bucket", Path(), "").put("name", bytes(4 * 2**20))
