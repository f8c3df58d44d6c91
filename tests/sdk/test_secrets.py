import hashlib
import shutil
from types import SimpleNamespace

import pydantic
import pytest
from pydantic import BaseModel, Field, SecretStr

import fednode
from fednode.v1 import api_pb2 as api
from tests.support.peers import BANK, cli
from tests.support.sites import rejected

POLICY = '[[rule]]\nname = "ask"\nrequire = "approved"\nwhen = \'node.name == "pay"\'\n'
RUN = f"{BANK}/pay/1"


def pay(peer, account):
    with peer.run(RUN, actor="clerk"):
        call = fednode.governed(name="pay")(lambda to: to["account"].get_secret_value()[-1])
        return call({"account": SecretStr(account)})


def test_an_approval_admits_only_its_secret_also_from_a_copy_of_the_store(tmp_path):
    cli("init", tmp_path / "bank", "--prefix", BANK)
    with fednode.open(tmp_path / "bank") as peer:
        peer.set_policy(POLICY)
        with pytest.raises(fednode.Refused) as refused:
            pay(peer, "DE89-3704-1")
        peer.approve(refused.value.refusal, actor="boss")
    shutil.copytree(tmp_path / "bank", tmp_path / "copy")
    with fednode.open(tmp_path / "bank") as peer, pytest.raises(fednode.Diverged):
        pay(peer, "DE89-3704-2")
    with fednode.open(tmp_path / "copy") as peer:
        assert pay(peer, "DE89-3704-1") == "1"
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"fednode:secret:" in stored
    for trace in (b"DE89-3704", hashlib.sha256(b'False:"DE89-3704-1"').hexdigest().encode()):
        assert trace not in stored


def test_only_who_could_make_a_step_learns_its_digest(served, lineage, tmp_path):
    def digest(peer, **other):
        step = {"kind": "tool", "lineage": lineage, "name": "pay", "actor": "clerk"} | other
        return peer.commit(fednode.Proposal(**step, fields={"pin": SecretStr("1")})).fields["pin"]

    def token(scope, actor, under):
        served.bank.create_token(scope, actor, lineage=under, out=tmp_path / actor)
        return fednode.connect(tmp_path / actor)

    own = digest(served.bank)
    others = [{"lineage": f"{lineage}-b"}, {"actor": "other"}, {"name": "other"}]
    assert own not in [digest(served.bank, **other) for other in others]
    with token("agent", "clerk", lineage) as clerk:
        assert digest(clerk, actor=None) == own
    ask = api.DigestSecretsRequest(lineage=lineage, kind="tool", name="pay", hashes=[bytes(32)])
    for scope, actor, under in [("agent", "a", f"{lineage}-b"), ("approver", "b", lineage)]:
        with token(scope, actor, under) as peer, rejected(served.bank, "forbidden"):
            peer.endpoint.call(ask, api.DigestSecretsResponse)
    ask.actor = "clerk"
    with token("agent", "c", lineage) as peer, rejected(served.bank, "forbidden"):
        peer.endpoint.call(ask, api.DigestSecretsResponse)


def test_a_secret_cannot_be_queued(embedded, lineage):
    with rejected(embedded.bank, "unencodable-field", "'pin' holds a secret"):
        embedded.bank.run(lineage).enqueue("tool", "pay", {"pin": SecretStr("1")})


class Login(BaseModel):
    password: str = Field(exclude=True)


@pydantic.dataclasses.dataclass
class Card:
    password: str = Field(exclude=True)


@pytest.mark.parametrize("kind", [Login, Card])
def test_an_excluded_field_of_a_result_is_never_stored(embedded, lineage, kind):
    held = kind(password="hunter2")
    cycle = [held]
    cycle.append(cycle)
    run = embedded.bank.run(lineage)
    for value in (held, {"a": held}, [object(), held], SimpleNamespace(a=held), cycle):
        assert run.call("tool", "load", lambda value=value: value) is value
        list(run.call("tool", "stream", lambda value=value: iter([value])))
        with run.step("tool", "block") as step:
            step.output(value=value)
    stored = str([node.fields for node in embedded.bank.query(lineage)])
    assert "hunter2" not in stored
    assert "<secret>" in stored
