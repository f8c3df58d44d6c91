import json
import re
from pathlib import Path

import pytest

from fednode.errors import BadFile, InvalidInput
from fednode.peer.config import Config
from fednode.peer.config_variables import settings_of
from fednode.peer.directory import init_directory

FILED = Config(prefix="bank.example", listen="127.0.0.1:7400", api="127.0.0.1:7401")
SECRET = "hunter2"


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(more="", *, environment=True, **variables):
        (tmp_path / "fednode.toml").write_text(FILED.to_toml() + more)
        for name, value in variables.items():
            monkeypatch.setenv(f"FEDNODE_{name}", value)
        return Config.read(tmp_path / "fednode.toml", environment=environment)

    return read


def test_variables_override_keys_and_leave_the_rest_of_a_table(read, tmp_path):
    logs = [{"origin": "o", "vkey": init_directory(tmp_path / "p", "o.example").identity().log_key}]
    config = read(
        '[storage]\nobjects = "big"\ncold = "old"\n',
        STORE="postgresql://u:p%40@h/db\n",
        ANCHOR_EVERY="0.5",
        STORAGE_COLD="s3://bucket/cold",
        STORAGE_OBJECT_THRESHOLD="4096",
        METRICS_LISTEN="127.0.0.1:9464",
        PUBLISH_TO="a, s3://bucket/b",
        OTLP_HOSTS='["a.example"]',
        WITNESS_LOGS=json.dumps(logs),
    )
    assert (config.store, config.anchor_every) == ("postgresql://u:p%40@h/db", 0.5)
    storage = config.storage
    assert (storage.objects, storage.cold) == ("big", "s3://bucket/cold")
    assert storage.object_threshold == 4096
    assert config.metrics.listen == "127.0.0.1:9464"
    assert (config.publish.to, config.otlp.hosts) == (("a", "s3://bucket/b"), ("a.example",))
    assert config.witness.logs[0].origin == "o"


def test_the_file_can_be_read_alone(read):
    assert read(environment=False, API="127.0.0.1:1", ANCHOR_EVERY="never") == FILED


def test_an_empty_variable_is_unset(read):
    assert read('[storage]\ncold = "old"\n', STORAGE_COLD="").storage.cold == "old"


@pytest.mark.parametrize("setting", settings_of(Config), ids=lambda one: one.name)
@pytest.mark.parametrize("value", [f"x://u:{SECRET}@h/\x01{'y' * 300}", f"{SECRET}\x01\udcff"])
def test_a_bad_variable_is_named_and_never_quoted(read, setting, value):
    with pytest.raises(InvalidInput, match=f"^{setting.variable}") as raised:
        read(**{setting.variable.removeprefix("FEDNODE_"): value})
    assert SECRET not in raised.value.render()


@pytest.mark.parametrize("password", [f"a@{SECRET}", f"a/{SECRET}"])
def test_a_password_that_would_be_read_as_a_host_is_refused(read, password):
    with pytest.raises(InvalidInput, match="FEDNODE_STORE: .*stray") as raised:
        read(STORE=f"postgresql://user:{password}@127.0.0.1/db")
    assert SECRET not in raised.value.render()


def test_a_clash_names_the_variable_and_a_swap_is_none(read):
    with pytest.raises(BadFile, match="FEDNODE_API: listen and api both use"):
        read(API=FILED.listen)
    assert read(API=FILED.listen, LISTEN=FILED.api).listen == FILED.api


def test_the_docs_list_every_key_and_variable():
    page = (Path(__file__).parents[2] / "docs/reference/configuration.md").read_text()
    rows = set(re.findall(r"(?m)^\| `([a-z_.]+)` \| `(FEDNODE_\w+)`", page))
    assert rows == {(one.name, one.variable) for one in settings_of(Config)}
