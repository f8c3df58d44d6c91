import hashlib
import json
import shutil
from collections import OrderedDict
from types import SimpleNamespace

import pydantic
import pytest
from pydantic import BaseModel, Field, SecretStr

import fednode
from fednode.sdk.client import secret_fields, seen_secrets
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
    with rejected(embedded.bank, "unencodable-field", "'pin' contains a secret"):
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


PIN = 'hun"ter2'


def stored(peer, lineage):
    return b"".join(field.value for node in peer.query(lineage) for field in node.encoded_fields)


def test_a_secret_that_comes_back_as_text_is_masked_and_the_run_resumes(embedded, lineage):
    def login(pin):
        raise ValueError(f"wrong: {pin.get_secret_value()}, {json.dumps(PIN)}")

    def program():
        run = embedded.bank.run(lineage)
        with pytest.raises(ValueError, match="wrong") as failed:
            run.call("tool", "login", login, {"pin": SecretStr(PIN)})
        run.call("prompt", "ask", lambda text: None, {"text": f"It said {failed.value}"})
        said = [{"role": "user", "content": PIN}]
        run.call("tool", "sum-up", lambda said: None, {"said": said})
        return run

    run = program()
    assert run.call("tool", "echo", lambda: {"pin": PIN}) == {"pin": PIN}
    with run.step("tool", "block") as step:
        step.output(raw=PIN.encode(), other=SimpleNamespace(pin=PIN))
    assert step.outcome.fields["raw"] == "<holds a secret>"
    for _ in range(2):
        with pytest.raises(fednode.errors.NotResumable):
            program().call("tool", "echo", lambda: None)
        seen_secrets.forget(lineage)
    assert b"ter2" not in stored(embedded.bank, lineage)


def test_a_replayed_error_may_be_a_tools_argument(embedded, lineage):
    def login(pin):
        raise ValueError(f"wrong: {pin.get_secret_value()}")

    def tell(text):
        told.append(text)

    told = []
    for _ in range(2):
        run = embedded.bank.run(lineage)
        with pytest.raises(ValueError, match="wrong") as failed:
            run.call("tool", "login", login, {"pin": SecretStr(PIN)})
        run.call("tool", "tell", tell, {"text": str(failed.value)})
        seen_secrets.forget(lineage)
    assert told == [f"wrong: {PIN}"]


def test_a_masked_text_is_still_bound(embedded, lineage):
    run = embedded.bank.run(lineage)
    run.commit("tool", "login", {"pins": [SecretStr("first-pin"), SecretStr("other-pin")]})
    texts = [run.commit("prompt", "ask", {"t": t}).fields["t"] for t in ("first-pin", "other-pin")]
    assert texts[0] != texts[1]
    assert b"-pin" not in stored(embedded.bank, lineage)


def test_a_step_from_before_a_secret_was_seen_still_resumes(embedded, lineage):
    for _ in range(2):
        run = embedded.bank.run(lineage)
        run.call("prompt", "ask", lambda text: None, {"text": PIN})
        run.call("tool", "login", lambda pin: None, {"pin": SecretStr(PIN)})
    assert len(list(embedded.bank.query(lineage))) == 4


def test_a_secret_hides_no_argument_from_the_rules_and_stays_in_its_run(embedded, lineage):
    run = embedded.bank.run(lineage)
    run.commit("tool", "login", {"pin": SecretStr("evil.example"), "short": SecretStr("the")})
    mail, prompt = {"to": "a@evil.example"}, {"model": "evil.example", "text": "the end"}
    assert run.commit("tool", "mail", mail).fields == mail
    assert run.commit("prompt", "ask", prompt).fields == prompt
    assert embedded.bank.run(f"{lineage}-b").commit("prompt", "ask", mail).fields == mail


def test_a_returned_secret_is_masked_under_a_delegation_too(embedded, lineage):
    run = embedded.bank.run(lineage, actor="clerk")
    run.call("tool", "load", lambda: SecretStr(PIN))
    with embedded.bank.accept(run.delegate("help", delegate="helper").ref) as job:
        assert job.reply(text=PIN).fields["text"].startswith("fednode:secret:")


@pytest.mark.parametrize("said", ["It is {0}.", "{0}", "{0} or {0}!", 'a\n"{0}"\\'])
def test_a_new_process_learns_a_secret_from_its_history(served, lineage, said):
    secret = 'hun"ter\\2'
    history = [{"role": "assistant", "content": said.format(secret)}]
    run = served.bank.run(lineage, actor="clerk")
    run.commit("tool", "unlock", {"pin": SecretStr(secret)})
    first = run.commit("prompt", "ask", {"messages": history})
    seen_secrets.forget(lineage)
    other = {"role": "user", "content": said.format("no secret")}
    with run.step("prompt", "ask", {"messages": [*history, other]}) as step:
        step.output(answer=f"Again: {secret}")
    assert "hun" not in str([node.fields for node in served.bank.query(lineage)])
    assert step.fields["messages"] == [*first.fields["messages"], other]


def chat_in_another_process(bank, lineage, history):
    """What this process knew of the run is put back afterwards."""
    with pytest.MonkeyPatch.context() as patch:
        for memory in ("_RUNS", "_RECALLED"):
            patch.setattr(seen_secrets, memory, OrderedDict())
        run = bank.run(lineage)
        run.commit("tool", "unlock", {"pin": SecretStr(PIN)}, key="unlock")
        run.commit("prompt", "ask", {"messages": history}, key="there")


def test_a_process_learns_the_secrets_of_the_turns_that_another_took(served, lineage):
    history = [{"role": "user", "content": "Hello. " * 20}]
    served.bank.run(lineage).commit("prompt", "ask", {"messages": history}, key="first")
    history.append({"role": "assistant", "content": f"It is {PIN}."})
    chat_in_another_process(served.bank, lineage, history)
    served.bank.run(lineage).commit("prompt", "ask", {"messages": history}, key="third")
    assert PIN not in str([node.fields for node in served.bank.query(lineage)])


def test_a_secret_is_learnt_though_the_first_step_has_only_the_new_message(served, lineage):
    history = [{"role": "assistant", "content": f"It is {PIN}."}]
    chat_in_another_process(served.bank, lineage, history)
    run, new = served.bank.run(lineage), {"role": "user", "content": "Go on. " * 20}
    run.commit("prompt", "screen", {"messages": [new]}, key="screen")
    run.commit("prompt", "ask", {"messages": [*history, new]}, key="here")
    assert PIN not in str([node.fields for node in served.bank.query(lineage)])


def test_a_process_does_not_read_back_a_chat_that_it_alone_has_taken(served, lineage, monkeypatch):
    searched = []
    monkeypatch.setattr(secret_fields, "_recalled", lambda *given: searched.append(given))
    for turns in (1, 2, 3):
        run = served.bank.run(lineage)
        for _ in range(turns):
            run.commit("prompt", "ask", {"messages": [{"content": "Hi."}]})
    assert not searched
    chat_in_another_process(served.bank, lineage, [])
    for _ in range(2):
        run.commit("prompt", "more", {"messages": [{"content": "Hi."}]})
    assert len(searched) == 1


def test_however_many_texts_and_masks_came_after_it(served, lineage):
    said = [
        "hunter1",
        *map("text {}".format, range(21_000)),
        *map("hunter2 {}".format, range(1100)),
    ]
    history = [{"content": one} for one in said]
    run = served.bank.run(lineage, actor="clerk")
    run.commit("tool", "unlock", {"pins": [SecretStr("hunter1"), SecretStr("hunter2")]})
    run.commit("prompt", "ask", {"messages": history})
    seen_secrets.forget(lineage)
    assert "hunter" not in str(run.commit("prompt", "ask", {"messages": history}).fields)


def test_also_with_a_token_for_that_run_alone(served, lineage, tmp_path):
    served.bank.create_token("agent", "clerk", lineage=lineage, out=tmp_path / "token")
    history = [{"role": "assistant", "content": "It is hunter2."}]
    with fednode.connect(tmp_path / "token") as peer, peer.run(lineage) as run:
        run.commit("tool", "unlock", {"pin": SecretStr("hunter2")})
        run.commit("prompt", "ask", {"messages": history})
        seen_secrets.forget(lineage)
        assert "hunter" not in str(run.commit("prompt", "ask", {"messages": history}).fields)


@pytest.mark.parametrize("rows", [20, 2000])
def test_however_many_texts_outside_the_history_have_its_mask(served, lineage, rows):
    history = [{"role": "assistant", "content": "It is hunter2."}]
    run = served.bank.run(lineage, actor="clerk")
    log = [f"{row}: signed in with hunter2" for row in range(rows)]
    run.commit("tool", "unlock", {"pin": SecretStr("hunter2")})
    run.commit("prompt", "summarise", {"log": log})
    run.commit("prompt", "ask", {"messages": history})
    seen_secrets.forget(lineage)
    assert "hunter" not in str(run.commit("prompt", "ask", {"messages": history}).fields)
