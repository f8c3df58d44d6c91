"""A peer whose settings need an extra that is missing does not start, or stand by."""

import sys
import tomllib
from pathlib import Path

import pytest

from fednode import extras
from fednode.daemon.serve import serve
from fednode.errors import MissingExtra
from fednode.peer.directory import init_directory
from tests.support.peers import BANK


@pytest.mark.parametrize(
    ("table", "setting", "module", "extra"),
    [
        ("storage", 'objects = "s3://bucket/objects"', "obstore", "s3"),
        ("storage", 'cold = "s3://bucket/cold"', "obstore", "s3"),
        ("publish", 'to = ["public", "s3://bucket/logs"]', "obstore", "s3"),
        ("timestamps", 'authority = "http://127.0.0.1:1/"', "pyhanko_certvalidator", "timestamps"),
    ],
)
def test_a_missing_extra_is_named_before_the_store_is_opened(
    tmp_path, monkeypatch, table, setting, module, extra
):
    with (init_directory(tmp_path, BANK).path / "fednode.toml").open("a") as settings:
        settings.write(f"[{table}]\n{setting}\n")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtra, match=rf"\[{table}\] needs the extra fednode\[{extra}\]"):
        serve(tmp_path, print, standby=True)
    assert not (tmp_path / "store.sqlite").exists()


def test_a_library_that_lacks_a_name_is_not_said_to_be_absent():
    with (
        pytest.raises(MissingExtra, match=r"too old or broken: cannot import name 'Client'"),
        extras.importing("mcp", "governing MCP"),
    ):
        from tomllib import Client  # noqa: F401


def test_every_extra_can_be_checked_for():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert set(extras.MODULES) == set(project["optional-dependencies"]) - {"dev"}
