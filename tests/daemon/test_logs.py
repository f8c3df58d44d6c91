"""Canaries go in by every way that can fail, and none may come out in the log or the metrics."""

import json
import os

import pytest

import fednode
from fednode import errors
from fednode.peer.directory import init_directory
from fednode.rpc.credentials import AccessToken, read_credential
from tests.support.operations import scrape, served
from tests.support.peers import BANK, cli, eventually
from tests.support.ports import free_address

CANARY = "canary-4f9d"
RUN = f"{BANK}/run"

# Stands for faults that nobody has found yet: each exception quotes the value that it was given.
FAULTS = """
import logging, threading, warnings
from fednode.federation.coordinator import Coordinator
commit = Coordinator.commit
def faulty(self, proposals, caller):
    value = proposals[0].fields[0].value.decode()
    if proposals[0].name == "crash":
        thread = threading.Thread(target=int, args=[value])
        thread.start()
        thread.join()
        warnings.warn(value)
        logging.getLogger("library").error(f"cannot handle {value}")
        logging.getLogger("fednode.x").error("no %s\\nforged", KeyError(value))
        logging.getLogger("fednode.x").error("at %s", f"postgresql://u:{value}@h/d?password={value}")
        try:
            float(value)
        except ValueError as error:
            raise ExceptionGroup(value, [KeyError(value)]) from error
    return commit(self, proposals, caller)
Coordinator.commit = faulty
"""


def step(name, value=CANARY, **options):
    return fednode.Proposal("tool", RUN, name, fields={"account": value}, **options)


@pytest.mark.parametrize("log_format", ["json", "text"])
def test_no_value_or_secret_reaches_the_log(tmp_path, log_format):
    init_directory(tmp_path, BANK)
    log, address = tmp_path / "serve.log", free_address()
    settings = {
        "log_format": log_format,
        "log_level": "debug",
        "metrics_listen": address,
        "timestamps_authority": f"http://user:{CANARY}@{free_address()}/",
    }
    with served(tmp_path, FAULTS, **settings), fednode.connect(tmp_path) as owner:
        token_id = owner.create_token("agent", "clerk", out=tmp_path / "agent.token")
        with fednode.connect(tmp_path / "agent.token") as agent:
            agent.commit(step("fine", key="k"))
            with pytest.raises(errors.KeyConflict):
                agent.commit(step("fine", CANARY * 2, key="k"))
            with pytest.raises(fednode.Refused) as refused:
                agent.commit(step("cel", predicate='{"a": true}[fields.account]'))
            # The engine's detail quotes the value, and is for the caller alone.
            assert CANARY in refused.value.detail
            with pytest.raises(errors.FednodeError, match="failed inside"):
                agent.commit(step("crash"))
            owner.revoke_token(token_id)
            with pytest.raises(errors.Unauthenticated):
                agent.status()
        owner.anchor()
        eventually(lambda: "no timestamp" in log.read_text())
        metrics = scrape(address)
    text = log.read_text()
    tokens = [read_credential(tmp_path / f"{who}.token", AccessToken) for who in ("agent", "owner")]
    for secret in (CANARY, *(token.secret for token in tokens)):
        assert secret not in text + str(metrics)
    for useful in ("in faulty", "ExceptionGroup", "from ValueError", "was not caught", token_id):
        assert useful in text
    assert "\nforged" not in text
    if log_format == "json":
        rows = [json.loads(line) for line in text.splitlines()]
        assert all(row.keys() >= {"time", "level", "logger", "message"} for row in rows)
        assert any(row.get("code") == "key-conflict" for row in rows)


@pytest.mark.parametrize("log_format", ["json", "text"])
def test_a_store_that_is_away_does_not_show_its_password(tmp_path, log_format):
    pytest.importorskip("psycopg")
    init_directory(tmp_path, BANK)
    store = f"postgresql://user:{CANARY}@{free_address()}/db?sslpassword={CANARY}"
    variables = {"FEDNODE_STORE": store, "FEDNODE_LOG_FORMAT": log_format}
    done = cli("serve", "-C", tmp_path, expect=2, env=os.environ | variables)
    assert "database-away" in done.err
    assert CANARY not in done.err + done.out
