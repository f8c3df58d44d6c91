"""What passes as plain JSON is walked for no secret or class, so nothing else may pass."""

import enum
import json
from collections import OrderedDict
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field, RootModel, SecretStr

from fednode.errors import LimitExceeded
from fednode.graph.fields.json_forms import Former, PlainList, measured_form, plain_size
from fednode.graph.fields.values import encode_fields

CHAT = [{"role": "user", "content": [{"text": "Hello", "notes": [], "score": 0.5}]}] * 8
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
Colour = enum.StrEnum("Colour", "red")
CYCLE = []
CYCLE += [CYCLE, CYCLE]


@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)))
def test_json_is_plain_and_no_smaller_than_it_is_said_to_be(value):
    assert 0 < plain_size([*CHAT, value]) <= len(json.dumps([*CHAT, value], separators=",:"))


@pytest.mark.parametrize(
    "odd",
    [
        *(SecretStr("hunter2"), Colour.red, Decimal(1), b"", (), set(), OrderedDict(), CYCLE),
        *({1: "a"}, {None: 1}, {"a": 1, 2.5: 1}, {Colour.red: 1}, {(): 1}),
        json.loads("[" * 201 + "]" * 201),
    ],
    ids=lambda odd: type(odd).__name__,
)
def test_nothing_else_is_plain(odd):
    for value in ([*CHAT, odd], [*CHAT, {"content": [odd]}], dict.fromkeys("abcdefgh", odd)):
        assert not plain_size(value)


class Message(BaseModel, extra="allow"):
    content: object = "Hello"


class Signed(Message):
    key: str | None = Field(None, exclude=True)


class Token(Message):
    def get_secret_value(self):
        return self.content


def test_models_of_plain_json_have_the_form_that_a_walk_gives_as_they_now_are():
    history = [*CHAT, Message(extra=[1]), Signed(), last := Message(content=[{"n": 1}])]
    for number in (1, True, 1.0):
        last.content[0]["n"] = number
        assert type(form := measured_form(history)) is PlainList
        assert json.dumps(form) == json.dumps(Former(loose=True).form(history)[0])


@pytest.mark.parametrize(
    "odd",
    [Signed(key="k"), Token(), RootModel[str]("a"), Message(content=Message()), Message(a={1: 2})],
    ids=["excluded", "secret", "root", "nested", "key"],
)
def test_any_other_model_is_left_for_the_walk(odd):
    history = [*CHAT, odd]
    assert measured_form(history) is history


@pytest.mark.parametrize("part", ["x" * 2**20, {"x" * 2**20: 1}], ids=["text", "key"])
def test_a_large_part_that_is_held_many_times_is_refused_before_it_is_written(part):
    with pytest.raises(LimitExceeded):
        encode_fields({"many": [part] * 100})
