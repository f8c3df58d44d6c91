import hashlib
import shutil

import pytest
from pydantic import SecretStr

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
