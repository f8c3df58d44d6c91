"""A receiver's settings, its secrets and the test event."""

import json
import re
import ssl

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from fednode.errors import BadFile
from fednode.peer import certificates
from fednode.peer.config import Config
from tests import test_docs
from tests.support.peers import BANK, cli
from tests.support.webhook_receivers import URL_SECRET, WebhookReceiver

URL = f'url = "https://chat.example/{URL_SECRET}"\n'


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (f'url = "http://chat.example/{URL_SECRET}"', "must start with https"),
        (f'url = "https://chat.example:x/{URL_SECRET}"', "not valid"),
        (f'url_file = "https://chat.example/{URL_SECRET}"', "path of a file"),
        ("", "exactly one of"),
        (f'{URL}secret_variable = "whsec_{URL_SECRET}"', "name of a variable"),
        (f'{URL}events = ["step.waits"]', "step.waiting"),
        (f'{URL}format = "irc"', "mattermost"),
        (f'{URL}lineage = "payments"', "no run of this peer"),
        (f'{URL}[[webhooks.to]]\nname = "team"\n{URL}', "same name"),
    ],
)
def test_a_wrong_setting_is_named_and_no_secret_is_quoted(tmp_path, keys, message):
    path, config = tmp_path / "fednode.toml", Config(prefix=BANK, listen="a:1", api="a:2")
    path.write_text(f'{config.to_toml()}[[webhooks.to]]\nname = "team"\n{keys}\n')
    with pytest.raises(BadFile, match=message) as raised:
        Config.read(path)
    assert URL_SECRET not in raised.value.render()


def test_receivers_urls_and_secrets_from_variables(directory, receiver, monkeypatch):
    receiver.secret = "whsec_" + "A" * 32
    keys = {"url_variable": "HOOK", "secret_variable": "KEY", "lineage": f"{BANK}/pay"}
    monkeypatch.setenv("FEDNODE_WEBHOOKS_TO", json.dumps([{"name": "team", **keys}]))
    monkeypatch.setenv("HOOK", receiver.url)
    monkeypatch.setenv("KEY", "whsec_short")
    failed = cli("webhook", "test", "team", "-C", directory, expect=2).err
    assert "KEY does not hold" in failed and "short" not in failed
    monkeypatch.setenv("KEY", receiver.secret)
    cli("webhook", "test", "team", "-C", directory)
    assert receiver.heard() == [("webhook.test", None)]


def test_both_secrets_hold_until_a_rotation_is_finished(directory, receiver):
    receiver.add_to(directory)
    assert "exists" in cli("webhook", "secret", "team", "-C", directory, expect=2).err
    for finish in ([], ["--finish"]):
        cli("webhook", "rotate", "team", *finish, "-C", directory)
        cli("webhook", "test", "team", "-C", directory)
    path = directory / "keys/webhook-team.secret"
    old, new = Webhook(receiver.secret), Webhook(path.read_text().strip())
    during, after = ((body, headers) for headers, body, _ in receiver.attempts)
    assert old.verify(*during) == new.verify(*during)
    assert new.verify(*after)["type"] == "webhook.test"
    with pytest.raises(WebhookVerificationError):
        old.verify(*after)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_private_authority_is_trusted_only_when_named(directory):
    key, tls = certificates.new_tls_key(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    (directory / "ca.pem").write_bytes(pem := certificates.for_hosts(key, ["127.0.0.1"]))
    (directory / "server.pem").write_bytes(certificates.pem_of(key) + pem)
    tls.load_cert_chain(directory / "server.pem")
    with WebhookReceiver(tls) as receiver:
        receiver.add_to(directory, "public")
        receiver.add_to(directory, "private", ca_file="ca.pem")
        failed = cli("webhook", "test", "public", "-C", directory, expect=2).err
        assert "certificate verify failed" in failed and URL_SECRET not in failed
        cli("webhook", "test", "private", "-C", directory)
        assert receiver.heard() == [("webhook.test", None)]


def test_the_docs_reach_a_chat(directory, receiver, monkeypatch, tmp_path):
    bank = directory.rename(tmp_path / "bank")
    page = test_docs.page("how-to/operate/webhooks", "Reach a team's chat")
    with (bank / "fednode.toml").open("a") as config:
        config.write(re.search(r"(?s)```toml\n(.*?)```", page)[1])
    monkeypatch.setitem(test_docs.ENVIRONMENT, "CHAT_URL", receiver.url)
    assert "took the test event" in test_docs.follow(page, tmp_path)
    receiver.secret = (bank / "keys/webhook-treasury.secret").read_text().strip()
    assert receiver.taken()[0]["text"] == "This is a test of a fednode webhook."
