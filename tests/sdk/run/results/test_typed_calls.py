import dataclasses
import enum
import sys
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from pydantic import AnyUrl, BaseModel, Field, RootModel, SecretStr, field_validator

import fednode
from fednode.graph.fields.values import TYPES_FIELD, encode_fields
from tests.support.sites import rejected


@pytest.fixture
def bank(embedded):
    return embedded.bank


class Speed(enum.StrEnum):
    FAST = "fast"


class Pair(NamedTuple):
    day: date
    count: int


@dataclasses.dataclass
class Line:
    cents: int
    tags: tuple[str, ...] = ()

    def __post_init__(self):
        self.cents *= 100
        self.derived = True


class Invoice(BaseModel):
    total: Decimal = Field(alias="Total")
    lines: list[Line] = []
    memo: str = ""

    @field_validator("total")
    @classmethod
    def add_tax(cls, total):
        return total * 2


VALUES = [
    Decimal("1000.0000000000000001"),
    date(2026, 1, 2),
    datetime(2026, 1, 2, 3, 4, 5, 6, UTC),
    datetime(2026, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"), fold=1),
    [time(1, 2), timedelta(days=-1, seconds=5), ip_address("192.0.2.1"), AnyUrl("a://b.example")],
    UUID(int=1),
    Path("a/b"),
    Speed.FAST,
    {Speed.FAST: [Pair(date(2026, 1, 2), 1)], Decimal("1.0"): None},
    Line(3, ("a",)),
    Invoice(Total=Decimal("9.50"), lines=[Line(1)]),
    RootModel[dict[int, set[bytes]]]({1: {b"\xff"}}),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_typed_value_is_an_argument_and_resumes_as_itself(bank, lineage, value):
    ran = []

    @fednode.governed
    def echo(given):
        ran.append(given)
        return given

    for _ in range(2):
        with bank.run(lineage):
            got = echo(value)
            assert (type(got), repr(got)) == (type(value), repr(value))
    assert len(ran) == 1


def test_a_resumed_object_has_what_its_class_derives(bank, lineage):
    for _ in range(2):
        got = bank.run(lineage).call("tool", "bill", lambda: Invoice(Total=1, lines=[Line(1)]))
    assert got.lines[0].derived
    assert got.model_fields_set == {"total", "lines"}


def test_a_local_class_resumes(bank, lineage):
    for _ in range(2):

        @dataclasses.dataclass
        class Local:
            n: int

        assert bank.run(lineage).call("tool", "make", lambda: Local(1)) == Local(1)


@pytest.mark.parametrize("name", ["this:Zen", "subprocess:Popen"])
def test_a_recorded_name_imports_and_runs_nothing(bank, lineage, name):
    with bank.run(lineage).step("tool", "make") as step:
        step.output_encoded(encode_fields({"result": "x", TYPES_FIELD: {"shape": [name]}}))
    with rejected(bank, "not-resumable", name):
        bank.run(lineage).call("tool", "make", lambda: None)
    assert "this" not in sys.modules


def test_an_operators_result_takes_the_annotated_type(bank, lineage):
    def quote() -> dict[str, Decimal | None]:
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bank.run(lineage).call("tool", "quote", quote)
    bank.resolve(next(bank.query(lineage)), "ok", {"result": {"fee": "9.50"}})
    assert repr(bank.run(lineage).call("tool", "quote", quote)) == "{'fee': Decimal('9.50')}"


def test_a_rule_reads_a_decimal_and_a_reader_gets_its_digits(run):
    node = run.commit("tool", "wire", {"amount": Decimal("9.50")})
    assert repr(node.fields) == "{'amount': Decimal('9.50')}"
    assert node.to_json()["fields"] == {"amount": "9.50"}
    assert any(engine.endswith("+decimal") for engine in node.decision["engines"])
    for amount in ("1000.01", "1000.0000000000000001"):
        with pytest.raises(fednode.Refused):
            run.commit("tool", "wire", {"amount": Decimal(amount)})


def test_a_call_with_no_form_does_not_run(bank, run):
    with run, rejected(bank, "unencodable-field", "'payee'"):
        fednode.governed(name="pay")(lambda payee: pytest.fail("it ran"))(Line(1, (object(),)))


def test_a_result_with_a_secret_is_returned_and_not_stored(bank, lineage):
    key = [SecretStr("hunter2")]
    assert bank.run(lineage).call("tool", "mint", lambda: key) is key
    assert "hunter2" not in str([node.to_json() for node in bank.query(lineage)])
    with rejected(bank, "not-resumable"):
        bank.run(lineage).call("tool", "mint", lambda: key)


def mcp_error():
    types = pytest.importorskip("mcp.types")
    return types.CallToolResult(content=[types.TextContent(type="text", text="no")], isError=True)


def message_error():
    messages = pytest.importorskip("langchain_core.messages")
    return messages.ToolMessage("no", tool_call_id="1", status="error")


@pytest.mark.parametrize("make", [mcp_error, message_error, lambda: {"isError": True}])
def test_a_returned_error_is_failed_and_still_returned(bank, lineage, make):
    for _ in range(2):
        assert bank.run(lineage).call("tool", "ask", make) == make()
    (step,) = bank.query(lineage, kind="tool")
    assert step.outcome["status"] == "failed"
    # The name is stored, so the class must not move.
    failure = bank.get(step.outcome["ref"]).fields
    assert failure["error_type"] == "fednode.sdk.run.results.storing:ErrorResult"
