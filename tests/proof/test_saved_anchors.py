"""An anchor's file gives one result, whatever an editor or a mail program did to it."""

import codecs

import pytest

from fednode.errors import BadFile, Malformed
from fednode.proof.anchors import read_anchor
from fednode.trust.federation import Federation
from tests.support.logs import check, codes, to_bytes
from tests.support.peers import cli

SAVED = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "bom": lambda data: codecs.BOM_UTF8 + data,
    "no final newline": lambda data: data.rstrip(),
    "blank lines": lambda data: b"\n" + data.replace(b"\n", b"\n\n"),
    "no blank line": lambda data: data.replace(b"\n\n", b"\n"),
    "indented": lambda data: b"\t" + data.replace(b"\n", b" \n  "),
}


@pytest.fixture
def files(world, bank, tmp_path):
    bank.step("wire")
    bank.anchor()
    (tmp_path / "anchor").write_bytes(bank.head())
    (tmp_path / "trust").write_bytes(world.federation.to_bytes())
    return tmp_path / "anchor", tmp_path / "trust"


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_saved_anchor_reads_as_the_signed_one(world, bank, files, save):
    anchor, trust = files
    command = "anchor", "verify", anchor, "--since", anchor, "--trust", trust, "--json"
    clean = cli(*command).json
    for file in files:
        file.write_bytes(save(file.read_bytes()))
    assert read_anchor(anchor) == bank.head()
    assert Federation.read(trust).to_bytes() == world.federation.to_bytes()
    assert cli(*command).json == clean


@pytest.mark.parametrize("change", [(b"\n2\n", b"\n3\n"), (b"\n2\n", b"\n")])
def test_an_altered_anchor_stays_invalid(bank, files, change):
    anchor, trust = files
    anchor.write_bytes(SAVED["crlf"](bank.head().replace(*change)))
    shown = cli("anchor", "verify", anchor, "--trust", trust, "--json", expect=1).json
    assert shown["verdict"] == "invalid"


def test_another_kind_of_file_is_named(bank, files):
    anchor, _ = files
    for data, error, message in (
        (to_bytes(bank.section()), BadFile, "is a bundle"),
        (bank.head().decode().encode("utf-16"), BadFile, "not UTF-8"),
        (b"hello\r\n", Malformed, "no signatures"),
    ):
        anchor.write_bytes(data)
        with pytest.raises(error, match=f"{anchor}.*{message}"):
            read_anchor(anchor)


def test_a_head_inside_a_bundle_must_be_exact(world, bank, files):
    report = check(world, bank.section(note=SAVED["crlf"](bank.head())))
    assert (report.verdict, codes(report.findings)) == ("invalid", {"head"})
