import dataclasses
import enum
from functools import cached_property

import pytest
from pydantic import BaseModel, Field, PrivateAttr, create_model

import fednode
from fednode.graph.classes import types_of, unmarked
from fednode.graph.values import TYPES_FIELD
from fednode.sdk.values import arguments
from tests.sdk.governed import policy, refusal  # noqa: F401

Credit, Debit = (create_model(name, amount=(int, ...)) for name in ("Credit", "Debit"))
Speed, Mode = enum.StrEnum("Speed", ["FAST"]), enum.StrEnum("Mode", ["FAST"])


class Patch(BaseModel):
    name: str = ""
    limit: int | None = None


class Account(BaseModel):
    inner: object = Field(None, exclude=True)
    _iban: object = PrivateAttr(None)

    @cached_property
    def cached(self):
        return object()


@dataclasses.dataclass
class Payee:
    iban: dataclasses.InitVar[str]

    def __post_init__(self, iban):
        self._iban = iban


def account(iban):
    made = Account()
    made._iban = iban
    return made


def wire(run, op, sent):
    return run.call("tool", "wire", lambda amount, op: sent.append(op), {"amount": 5000, "op": op})


@pytest.mark.parametrize("formed", [dict, arguments])
@pytest.mark.parametrize(
    ("approved", "other"),
    [
        (Credit(amount=5), Debit(amount=5)),
        ({"k": [Credit(amount=5)]}, {"k": [{"amount": 5}]}),
        (Speed.FAST, Mode.FAST),
        ({Speed.FAST: 1}, {Mode.FAST: 1}),
        (account("GOOD"), account("OTHER")),
        (account(Speed.FAST), account(Mode.FAST)),
        (Account(inner=Credit(amount=5)), Account(inner=Debit(amount=5))),
        (Payee("GOOD"), Payee("OTHER")),
        (Patch(name="n"), Patch(name="n", limit=None)),
    ],
)
def test_an_approval_admits_no_look_alike(bank, run, formed, approved, other):
    def commit(op):
        return run.commit("tool", "wire", formed({"amount": 5000, "op": op}))

    bank.approve(refusal(commit, approved), actor="ada")
    refusal(commit, other)
    assert b"GOOD" not in b"".join(one.value for one in commit(approved).encoded_fields)


def test_an_approver_sees_the_classes_beside_plain_fields(bank, run):
    refusal(wire, run, {"key": Patch(name="n")}, [])
    (waiting,) = bank.waiting(run.lineage)
    assert waiting.fields["op"] == {"key": {"name": "n", "limit": None}}
    assert waiting.to_json()["types"] == {"op": [{"at": "0", "class": "Patch", "unset": ["limit"]}]}


def test_what_cannot_be_bound_is_refused_by_name(run):
    with pytest.raises(fednode.FednodeError, match=r"'op' cannot be bound: in Account\._iban"):
        wire(run, account(object()), [])
    with pytest.raises(fednode.FednodeError, match="reserved"):
        run.commit("tool", "read", {TYPES_FIELD: {}})


def test_plain_json_and_caches_leave_no_mark(run):
    assert [one.name for one in run.commit("tool", "read", {"a": [{}]}).encoded_fields] == ["a"]
    used = Account()
    assert used.cached
    assert types_of({"op": used}) == types_of({"op": Account()})


def test_a_rebuilt_argument_needs_its_own_approval_and_runs_once(bank, run):
    sent, rebuilt = [], Patch(name="n", limit=None)

    def resume(op):
        return wire(bank.run(run.lineage, actor="agent"), op, sent)

    bank.approve(refusal(wire, run, Patch(name="n"), sent), actor="ada")
    again = refusal(resume, rebuilt)
    refusal(resume, rebuilt)
    bank.approve(again, actor="ada")
    resume(rebuilt)
    resume(rebuilt)
    assert sent == [rebuilt]


def test_a_rebuilt_argument_does_not_repeat_an_approved_call(bank, run):
    sent = []
    bank.approve(refusal(wire, run, account("GOOD"), sent), actor="ada")
    wire(bank.run(run.lineage, actor="agent"), account("GOOD"), sent)
    wire(bank.run(run.lineage, actor="agent"), Account(), sent)
    assert len(sent) == 1


def test_an_enum_resumes_a_step_that_has_its_plain_value(bank, run):
    sent, fields = [], unmarked({"amount": 5000, "op": "fast"})
    bank.approve(refusal(run.commit, "tool", "wire", fields), actor="ada")
    wire(bank.run(run.lineage, actor="agent"), Speed.FAST, sent)
    assert sent == [Speed.FAST]
