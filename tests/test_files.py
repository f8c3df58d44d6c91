import os
import stat

import msgspec
import pytest

from fednode import file_writing, files, toml_files
from fednode.errors import BadFile, LimitExceeded


class Settings(msgspec.Struct, forbid_unknown_fields=True):
    prefix: str


READERS = [
    (files.read_json, '{\n"prefix": "a\\nb"\n}\n'),
    (toml_files.read_toml, 'prefix = """a\nb"""\n'),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


@pytest.mark.parametrize(("read", "text"), READERS)
def test_a_bom_crlf_and_blank_lines_change_nothing(path, read, text):
    path.write_bytes(f"\ufeff\n{text}\n\n".replace("\n", "\r\n").encode())
    assert read(path, Settings) == Settings("a\nb")


@pytest.mark.parametrize(
    ("read", "data", "cause"),
    [
        (files.read_json, b'{"prefix": "a", "prefx": 1}', "prefx"),
        (toml_files.read_toml, b'prefix = "a"\nprefx = 1', "prefx"),
        (toml_files.read_toml, b"\nprefix = ", "end of document"),
        (toml_files.read_toml, b"prefix = 1", "Expected `str`"),
        (toml_files.read_toml, b"prefix = " + b"9" * 5000, "digits"),
        (toml_files.read_toml, b"prefix = " + b"[" * 5000, "recursion|nested"),
        (files.read_json, b"", "truncated"),
        (files.read_json, "{}".encode("utf-16"), "not UTF-8"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named_with_its_fault(path, read, data, cause):
    path.write_bytes(data)
    with pytest.raises(BadFile, match=cause) as raised:
        read(path, Settings)
    assert str(path) in str(raised.value)


@pytest.mark.parametrize("name", ["missing", ".", "a\0b"])
def test_what_is_no_file_cannot_be_read(tmp_path, name):
    with pytest.raises(BadFile):
        files.read_bytes(tmp_path / name)


def test_the_size_limit_is_exact(path):
    path.write_bytes(b"1234")
    assert files.read_bytes(path, limit=4) == b"1234"
    with pytest.raises(LimitExceeded):
        files.read_bytes(path, limit=3)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path):
    file_writing.write_file(path, b"old")
    with pytest.raises(KeyboardInterrupt), file_writing.replacing(path) as stream:
        stream.write(b"half")
        raise KeyboardInterrupt
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], b"old")


@pytest.mark.parametrize("name", ["missing/file", "folder"])
def test_an_unwritable_path_is_a_coded_error(tmp_path, name):
    (tmp_path / "folder").mkdir()
    with pytest.raises(BadFile, match="cannot write"):
        file_writing.write_file(tmp_path / name, b"data")
    assert [item.name for item in tmp_path.iterdir()] == ["folder"]


@pytest.mark.parametrize(
    ("umask", "private", "mode"), [(0, True, 0o600), (0o22, False, 0o644), (0o77, False, 0o600)]
)
def test_a_file_is_never_more_open_than_asked(path, umask, private, mode):
    previous = os.umask(umask)
    try:
        file_writing.write_file(path, b"data", private=private)
    finally:
        os.umask(previous)
    assert stat.S_IMODE(path.stat().st_mode) == mode


def test_a_link_is_written_through(path):
    target = path.with_name("x" * 250)
    path.symlink_to(target)
    file_writing.write_file(path, b"new")
    assert path.is_symlink()
    assert target.read_bytes() == b"new"


def test_a_pipe_is_written_to_and_not_replaced(path):
    os.mkfifo(path)
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        file_writing.write_file(path, b"data")
        assert reader.read() == b"data"
    assert path.is_fifo()
