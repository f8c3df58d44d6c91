import dataclasses
import enum
from collections import OrderedDict
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, Field, PrivateAttr, SecretStr, create_model

import fednode
from fednode.graph.fields.argument_types import types_of, unmarked
from fednode.graph.fields.values import TYPES_FIELD
from fednode.integrations.common.call_values import arguments
from tests.support.governed import policy, refusal  # noqa: F401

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


@dataclasses.dataclass
class Box:
    held: object


@dataclasses.dataclass
class Token:
    account: str

    def get_secret_value(self):
        return "the same"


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
        (date(2030, 1, 2), "2030-01-02"),
        (str(UUID(int=1)), UUID(int=1)),
        ([Path("a")], ["a"]),
        (Speed.FAST, "fast"),
        (Decimal(5), 5),
        (Decimal("0.5"), 0.5),
        ({Decimal(5): 1}, {"5": 1}),
        ((1, 2), [1, 2]),
        ([(1,), [1]], [[1], (1,)]),
        ([(1,)] * 200, [(1,)] * 199 + [[1]]),
        (OrderedDict(a=1), {"a": 1}),
        (Box({1}), Box([1])),
        (Box(b"a"), Box("YQ==")),
        (Box({1: 0}), Box({"1": 0})),
        (Token("GOOD"), Token("OTHER")),
        (
            datetime(2030, 1, 2, tzinfo=ZoneInfo("Europe/Paris")),
            datetime(2030, 1, 2, tzinfo=timezone(timedelta(hours=1))),
        ),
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


def test_many_objects_take_few_marks():
    assert len(types_of({"rows": [(1, 2)] * 5000})["rows"]) == 101


@pytest.mark.parametrize(
    ("approved", "other"), [("2030-01-02", date(2030, 1, 2)), ((1,), [1]), (Path("a"), "a")]
)
def test_a_resumed_run_asks_once_more_for_another_type(bank, run, approved, other):
    sent = []

    def resume():
        return wire(bank.run(run.lineage, actor="agent"), other, sent)

    bank.approve(refusal(wire, run, approved, sent), actor="ada")
    bank.approve(refusal(resume), actor="ada")
    resume()
    resume()
    assert sent == [other]


def test_a_rebuilt_argument_with_named_parents_can_be_approved(bank, run):
    def commit(op):
        again = bank.run(run.lineage, actor="agent")
        return again.commit("tool", "wire", {"amount": 5000, "op": op}, parents=[])

    bank.approve(refusal(commit, (1,)), actor="ada")
    bank.approve(refusal(commit, [1]), actor="ada")
    assert commit([1]).kind == "tool"


@pytest.mark.parametrize(
    ("recorded", "given"),
    [
        ("fast", Speed.FAST),
        ([[1]] * 200, [(1,)] * 200),
        ("PIN", SecretStr("PIN")),
    ],
)
def test_an_approval_from_the_first_release_admits_what_it_stored_so(bank, run, recorded, given):
    sent, fields = [], unmarked({"amount": 5000, "op": recorded})
    bank.approve(refusal(run.commit, "tool", "wire", fields), actor="ada")
    for _ in range(2):
        wire(bank.run(run.lineage, actor="agent"), given, sent)
    assert sent == [given]


def test_a_secret_that_was_recorded_in_clear_admits_no_other(bank, run):
    bank.approve(refusal(wire, run, "PIN", []), actor="ada")
    with pytest.raises(fednode.Diverged):
        wire(bank.run(run.lineage, actor="agent"), SecretStr("OTHER"), [])
