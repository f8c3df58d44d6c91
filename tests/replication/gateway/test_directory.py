"""The commands that need no running replica."""

import json
import ssl

import pytest

from fednode.errors import FednodeError
from fednode.replication.gateway.directory import GatewayDirectory
from fednode.replication.layout import lay_out
from tests.support.peers import BANK, cli


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    lay_out(folder := tmp_path_factory.mktemp("home"), BANK)
    return folder


@pytest.fixture
def token(home, tmp_path):
    def copy(**changes):
        keys = json.loads((home / "owner.token").read_text()) | changes
        (path := tmp_path / "some.token").write_text(json.dumps(keys))
        return path

    return copy


@pytest.fixture
def made(token, tmp_path):
    return GatewayDirectory.create(tmp_path / "gateway", token(), None, None)


def test_a_token_gains_the_address_and_leaves_nothing_behind(token, tmp_path):
    folder, where = tmp_path / "gateway", ("--listen", "0.0.0.0:7443", "--advertise", "gw.example")
    assert "reader" in cli("gateway", "init", folder, "--token", token(), *where).err
    before = json.loads((path := token(secret="theirs" * 7)).read_text())
    cli("gateway", "add", path, "-C", folder)
    after = json.loads(path.read_text())
    ssl.create_default_context(cadata=after.pop("url_certificate"))
    assert after == before | {"url": "https://gw.example:7443"}
    assert not any(b"theirs" in one.read_bytes() for one in folder.rglob("*") if one.is_file())
    for private in path, folder / "gateway.token", folder / "keys/web.key":
        assert private.stat().st_mode & 0o077 == 0


def test_a_token_of_another_partition_is_not_led_to_it(made, token):
    before = (path := token(partition="vendor.example")).read_bytes()
    with pytest.raises(FednodeError, match=r"is for vendor\.example, and this gateway for bank"):
        made.add(path)
    assert path.read_bytes() == before


def test_init_refuses_what_could_not_work_and_overwrites_nothing(made, token, tmp_path):
    one = json.loads(token().read_text())["replicas"][0]
    single = token(replicas=[], address=one["address"], certificate=one["certificate"])
    with pytest.raises(FednodeError, match="needs no gateway"):
        GatewayDirectory.create(tmp_path / "new", single, None, None)
    with pytest.raises(FednodeError, match="every interface"):
        GatewayDirectory.create(tmp_path / "new", token(), "0.0.0.0:7443", None)
    assert not (tmp_path / "new").exists()
    with pytest.raises(FednodeError, match="is not empty"):
        GatewayDirectory.create(made.path, token(), None, None)
    assert GatewayDirectory.load(made.path) == made


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ('[otlp]\nlisten = "127.0.0.1:4317"', "OTLP does not work with replicas"),
        ('[[webhooks.to]]\nname = "chat"', "webhooks do not work with replicas"),
        ('[oidc]\nclient_id = "x"', "OpenID sign-in does not work with replicas"),
        ("lisen = 1", "unknown field `lisen`"),
        ('url = "http://gw.example"', "web.url is not https"),
        ('certificate = "absent.pem"', "web.certificate"),
    ],
)
def test_a_setting_that_cannot_work_is_named(made, more, words):
    with (made.path / "gateway.toml").open("a") as file:
        file.write(more)
    with pytest.raises(FednodeError, match=rf"gateway\.toml: .*{words}"):
        GatewayDirectory.load(made.path).web_access()


def test_a_token_with_no_url_says_to_run_a_gateway(home, token, tmp_path):
    call = b'{"hook_event_name":"PreToolUse","session_id":"s","tool_name":"t","tool_input":{}}'
    for way in ("--token", token()), ("-C", home):
        assert "fednode gateway add" in cli("hook", "codex", *way, stdin=call, expect=2).err
        for words in ("console",), ("hook", "install", "codex"):
            done = cli(*words, *way, expect=None, cwd=tmp_path)
            assert done.code and "fednode gateway add" in done.err


def test_a_gateway_that_is_not_served_blocks_a_call(made, token):
    made.add(path := token())
    call = b'{"hook_event_name":"PreToolUse","session_id":"s","tool_name":"t","tool_input":{}}'
    assert "gateway serve" in cli("hook", "codex", "--token", path, stdin=call, expect=2).err
    assert "gateway serve" in cli("console", "--token", path, expect=None).err
