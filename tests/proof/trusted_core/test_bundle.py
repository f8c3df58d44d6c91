import io

import pytest

from fednode.errors import LimitExceeded, Malformed, NewerFormat
from fednode.proof import bundle
from fednode.proof.bundle import encode
from fednode.proof.trusted_core.framing import MAGIC, read_records
from fednode.v1 import bundle_pb2 as pb

RECORDS = [pb.Record(manifest=b"m" * size) for size in (1, 125, 126, 20_000)]
ONE = b"\x03\x0a\x01m"
END = b"\x04\x7a\x02\x08\x01"


class Trickle(io.BytesIO):
    def read(self, size):
        return super().read(min(size, 7))


@pytest.mark.parametrize("stream", [io.BytesIO, Trickle])
def test_records_come_back(stream):
    assert list(read_records(stream(b"".join(encode(RECORDS))))) == RECORDS


def test_the_bytes_are_as_documented():
    assert b"".join(encode(RECORDS[:1])) == b"fedproof/1\n" + ONE + END


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"PK\3\4", "does not start"),
        (b"\xef\xbb\xbf" + MAGIC + ONE + END, "BOM"),
        (b"fedproof/1\r\n" + ONE + END, "CRLF"),
        (MAGIC + ONE, "cut short"),
        (MAGIC + END, "has 0 records"),
        (MAGIC + ONE + END + b"\n", "after its end"),
        (MAGIC + b"\x00" + END, "empty"),
        (MAGIC + b"\x83\x00\x0a\x01m" + END, "padded"),
        (MAGIC + b"\x03\x72\x01m" + END, "unknown"),
        (MAGIC + b"\x05\x0a\x01m\x22\x00" + END, "repeated"),
        (MAGIC + b"\xff\xff\xff\x7f", "claims more"),
        (MAGIC + b"\xff" * 12, "claims more"),
    ],
)
def test_bad_framing_is_named(data, cause):
    with pytest.raises(Malformed, match=cause):
        list(read_records(io.BytesIO(data)))


def test_a_newer_format_is_not_called_damage():
    with pytest.raises(NewerFormat):
        list(read_records(io.BytesIO(b"fedproof/2\n" + ONE + END)))


def test_a_record_that_could_not_be_read_is_not_written(monkeypatch):
    monkeypatch.setattr(bundle, "MAX_RECORD_BYTES", 1000)
    with pytest.raises(LimitExceeded):
        list(encode(RECORDS))
