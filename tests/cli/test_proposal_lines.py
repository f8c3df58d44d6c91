import io

import pytest

from fednode.cli.proposal_lines import read_batches
from fednode.errors import FednodeError


def read(data):
    return [one for batch in read_batches(io.BytesIO(data), "f") for one in batch.proposals]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"kind": "tool"', "not JSON"),
        (b"[\n", "JSON array"),
        (b"{}\r{}\r", "CR alone"),
        (b"[1]", "JSON object"),
        (b'{"kind": "a", "kind": "b"}', "kind"),
        (b'{"name": "\xfc"}', "UTF-8"),
        (b"[" * 100_000, "nested"),
        (b'{"fields": {"a": "!"}, "encodings": {"a": "base64"}}', "base64"),
    ],
    ids=range(8),
)
def test_a_line_that_cannot_be_read_is_named(lines, line, cause):
    with pytest.raises(FednodeError, match=f"f, line 2.*{cause}"):
        read(lines({}) + line)


def test_the_last_line_needs_no_newline(lines):
    data = lines({"key": "a"}, {"key": "b"})
    assert [one.key for one in read(data.rstrip())] == ["a", "b"]
