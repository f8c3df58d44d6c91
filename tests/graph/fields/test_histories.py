"""What passes as plain JSON is walked for no secret or class, so nothing else may pass."""

import enum
import json
from collections import OrderedDict
from decimal import Decimal
from functools import cached_property

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field, RootModel, SecretStr

from fednode.errors import LimitExceeded
from fednode.graph.fields.histories import (
    PlainList,
    each_holding,
    holding,
    items_in,
    measured,
    measured_form,
    plain_json,
    plain_size,
)
from fednode.graph.fields.json_forms import Former, to_text
from fednode.graph.fields.values import UNBOUND, encode_fields

CHAT = [{"role": "user", "content": [{"text": "Hello", "notes": [], "score": 0.5}]}] * 8
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
Colour = enum.StrEnum("Colour", "red")
CYCLE = []
CYCLE += [CYCLE, CYCLE]


VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner))


def stored(value):
    return encode_fields({"messages": value})[0].value


@given(VALUES)
def test_a_history_has_the_same_bytes_whichever_library_writes_it(value):
    assert stored(measured([*CHAT, value])) == stored([*CHAT, value])


def test_so_has_each_character_and_each_sort_of_number():
    characters = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x110000)]))
    for quick in (characters, {characters: 1}, 10**40, -(2**63) - 1, -0.0, 0.0001, 1e15):
        assert plain_json(measured([*CHAT, quick])) == stored([*CHAT, quick])
    for odd in ("\ud800", {"\udfff": 1}, 1e16, 1e-5, float("nan"), float("-inf")):
        assert stored(measured([*CHAT, odd])) == stored([*CHAT, odd])


@given(VALUES)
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


class Cached(Message):
    @cached_property
    def key(self):
        return "k"


class Counting(Former):
    walked = 0

    def form(self, value):
        self.walked += len(value)
        return super().form(value)


def test_models_of_plain_json_have_the_form_that_a_walk_gives_as_they_now_are():
    history = [*[Message()] * 8, last := Message(content=[{"n": 1}])]
    for number in (1, True, 1.0):
        last.content[0]["n"] = number
        assert type(form := measured_form(history, former := Counting(loose=True))) is PlainList
        assert json.dumps(form) == json.dumps(Former(loose=True).form(history)[0])
        assert not former.walked


@pytest.mark.parametrize(
    "odd",
    [
        *(Signed(key="k"), Signed(), Token(), RootModel[str]("a"), Message(content=Message())),
        *(Message(a={1: 2}), Message(extra=[1]), Message(content=Decimal("1.50")), CHAT[0], "text"),
        (cached := Cached(), cached.key)[0],
    ],
    ids=lambda odd: type(odd).__name__,
)
@pytest.mark.parametrize("at", [0, 77, 400])
def test_any_other_message_is_walked_with_only_its_neighbours(odd, at):
    history = [Message(content=str(number)) for number in range(400)]
    history.insert(at, odd)
    form = measured_form(history, former := Counting(loose=True))
    assert to_text(form) == to_text(Former(loose=True).form(history)[0])
    assert 0 < former.walked < 16


def test_a_history_that_contains_itself_is_refused():
    with pytest.raises(ValueError, match="contains itself"):
        measured_form([*CHAT, CYCLE] * 100, Former(loose=True))


def test_a_secret_that_is_also_a_dict_is_not_stored_as_one():
    class Credentials(dict):
        def get_secret_value(self):
            return dict(self)

    (field,) = encode_fields({"login": Credentials(password="hunter22")})
    assert field.encoding == UNBOUND and b"hunter22" not in field.value


@given(st.text(st.characters(), min_size=1).filter(lambda text: text not in json.dumps(CHAT)))
def test_a_text_is_found_in_whichever_message_has_it(text):
    history = [*CHAT * 9, {"content": f"<{text}>"}, *CHAT, {text: None}]
    changed = each_holding([text], lambda one: [one], measured(history))
    assert changed[72] == [history[72]] and changed[-1] == [history[-1]]


def test_only_those_messages_are_read():
    history, read = [*CHAT * 9, {"content": 'a\n"b"'}, *CHAT], []
    each_holding(['a\n"b', "absent"], read.append, measured(history))
    assert read == [history[72]]


def test_an_empty_text_is_in_each_and_a_large_message_is_searched_too():
    assert holding([""], [b"1", b"2"]) == [0, 1]
    assert holding(["ab", "cd"], [b'"x"', b'"%b"' % (b"ab" * 2**20)]) == [1]


def test_a_list_of_very_many_items_is_not_taken_apart():
    assert len(items_in(json.dumps([0] * 1000).encode())) == 1000
    assert items_in(json.dumps([0] * 2**19).encode()) is None


@pytest.mark.parametrize("part", ["x" * 2**20, {"x" * 2**20: 1}], ids=["text", "key"])
def test_a_large_part_that_is_held_many_times_is_refused_before_it_is_written(part):
    with pytest.raises(LimitExceeded):
        encode_fields({"many": [part] * 100})


def test_nor_is_it_written_to_be_searched(monkeypatch):
    monkeypatch.setattr("msgspec.json.encode", None)
    assert each_holding(["y"], len, measured(["x" * 2**20] * 100)) == [2**20] * 100


def test_plain_messages_count_towards_the_parts_that_a_value_may_have(monkeypatch):
    monkeypatch.setattr("fednode.graph.fields.json_forms._MOST_PARTS", 1000)
    history = [*[[0] * 9] * 99, (0,) * 8]
    assert measured_form(history, Former(loose=True)) == Former(loose=True).form(history)[0]
    for form in (measured_form, lambda value, former: former.form(value)):
        with pytest.raises(ValueError, match="parts"):
            form([*history, 0], Former(loose=True))


@pytest.mark.parametrize("look_up", [dict.__getitem__, lambda it, key: it.setdefault(key, {})])
def test_a_dict_whose_keys_are_attributes_is_not_asked_for_one(look_up):
    assert stored(type("Settings", (dict,), {"__getattr__": look_up})(a=1)) == b'{"a":1}'
