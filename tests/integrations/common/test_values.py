import dataclasses
import enum
import json
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pytest
from pydantic import BaseModel, Field, SecretBytes, SecretStr, field_serializer

from fednode.errors import UnencodableField
from fednode.graph.fields.values import Unencodable, encode_fields
from fednode.integrations.common.call_values import arguments, result


class Speed(enum.StrEnum):
    FAST = "fast"


class Masked(BaseModel):
    account: str = ""
    pin: str | None = Field(None, exclude=True)

    @field_serializer("account")
    def mask(self, _account):
        return "***"


@dataclasses.dataclass
class Box:
    held: object


def stored(value):
    return encode_fields(arguments({"x": value}))[-1].value


def test_arguments_have_a_json_form():
    given = [date(2026, 1, 2), datetime(2026, 1, 2, tzinfo=UTC), UUID(int=1), Path("a/b")]
    assert json.loads(stored(Box([*given, Speed.FAST, {2, 1}, {1: b"a"}]))) == {
        "held": [
            *["2026-01-02", "2026-01-02T00:00:00Z", str(UUID(int=1)), "a/b"],
            *["fast", [1, 2], {"1": "YQ=="}],
        ]
    }


def test_a_decimal_keeps_its_digits():
    assert stored([Decimal("9.50"), Decimal("1E-20")]) == b"[9.50E-0,0.00000000000000000001E-0]"


@pytest.mark.parametrize(
    "make",
    [
        SecretStr,
        lambda text: SecretBytes(text.encode()),
        lambda text: Box([{"a": SecretStr(text)}]),
        lambda text: Masked(account=text),
        lambda text: Masked(pin=text),
    ],
)
def test_no_mask_makes_two_values_alike(make):
    assert stored(make("one")) == stored(make("one")) != stored(make("two"))


@pytest.mark.parametrize(
    "value",
    [object(), Box([len]), iter([1]), {1: 1, "1": 2}, Decimal("NaN"), {SecretStr("a"): 1}, Box],
    ids=lambda value: type(value).__name__,
)
def test_an_argument_with_no_form_is_named(value):
    with pytest.raises(UnencodableField, match="the argument 'payee' cannot be bound"):
        arguments({"amount": 1, "payee": value})


def test_a_result_that_lost_a_part_says_so():
    cycle = []
    cycle.append(cycle)
    assert result(Box(Speed.FAST)) == {"held": "fast"}
    assert isinstance(result(cycle), Unencodable)
    lossy = result([1, SecretStr("hunter2"), object()])
    assert isinstance(lossy, Unencodable)
    assert lossy == '[1,"<secret>","<builtins.object>"]'
