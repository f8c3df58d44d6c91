from datetime import UTC, datetime

import pytest

from fednode.errors import InvalidInput, LimitExceeded
from fednode.graph import names, times, user_input
from fednode.graph.refs import Ref
from fednode.graph.user_input import is_meant_as_ref

HEX = "ab" * 32


def test_a_prefix_holds_whole_segments_only():
    assert names.is_under("bank.example/payments", "bank.example")
    assert names.is_under("bank.example", "bank.example")
    assert not names.is_under("bank.example.evil/payments", "bank.example")


@pytest.mark.parametrize(
    "prefix", ["", "Bank", "a/", "/a", "a//b", "a/_log", "a/delegated", "a:b", "a\n", "bänk", None]
)
def test_bad_prefixes(prefix):
    with pytest.raises(InvalidInput, match="prefix"):
        names.check_partition(prefix)


@pytest.mark.parametrize("lineage", ["", "a/", "a//b", "a/../b", "a/.", "a b", "a@b", "a\n", 7])
def test_bad_lineages(lineage):
    with pytest.raises(InvalidInput, match="lineage"):
        names.check_lineage(lineage)


@pytest.mark.parametrize("name", ["", None, 3, "a\0b", "\ud800"])
def test_bad_names(name):
    with pytest.raises(InvalidInput, match="an actor"):
        names.check_name("an actor", name)


@pytest.mark.parametrize(
    ("check", "longest", "more"),
    [
        (names.check_partition, "a" * 200, "a"),
        (names.check_partition, "/".join("a" * 16), "/a"),
        (names.check_lineage, "a" * 1024, "a"),
        (names.check_lineage, "/".join("a" * 32), "/a"),
        (lambda name: names.check_name("a name", name), "é" * 512, "é"),
    ],
    ids=range(5),
)
def test_limits_are_exact(check, longest, more):
    assert check(longest) == longest
    with pytest.raises(LimitExceeded):
        check(longest + more)


def test_the_largest_prefix_has_room_for_its_own_lineages():
    prefix = names.check_partition("/".join("a" * 15 + "b") + "b" * 169)
    assert names.is_delegated(
        names.check_lineage(names.delegated_lineage(prefix, bytes(64))), prefix
    )
    assert names.is_reserved(names.check_lineage(names.own_lineage(prefix, "policy")))


@pytest.mark.parametrize("text", [f"bank.example@sha256:{HEX}", f"a/eu@sha3-512:{HEX}{HEX}"])
def test_refs_read_back(text):
    ref = Ref.parse(f" {text}\r\n")
    assert str(ref) == text
    assert ref.link(ref.partition).partition == ""
    assert Ref.of(ref.link("other"), "other") == ref


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEX, "not a ref"),
        (None, "not a ref"),
        (f"bank@sha256:{HEX[:12]}", "12 hex digits"),
        (f"bank@sha3-512:{HEX}", "has 128"),
        (f"bank@md5:{HEX}", "not a hash algorithm"),
        (f"Bank@sha256:{HEX}", "prefix"),
    ],
)
def test_a_bad_ref_names_its_cause(text, cause):
    with pytest.raises(InvalidInput, match=cause):
        Ref.parse(text)


def test_a_cut_ref_is_not_taken_for_a_key():
    assert is_meant_as_ref("bank.example@sha256:ab")
    assert not is_meant_as_ref("mail:someone@bank.example")


@pytest.mark.parametrize(
    "when",
    [
        "2026-03-01",
        "2026-03-01T02:00:00+02:00",
        "1772323200",
        1772323200,
        datetime(2026, 3, 1, tzinfo=UTC),
    ],
)
def test_spellings_of_one_time(when):
    assert times.format_time(user_input.parse_time(when)) == "2026-03-01T00:00:00.000000Z"


@pytest.mark.parametrize("when", ["yesterday", "", float("nan"), float("inf"), None])
def test_bad_times(when):
    with pytest.raises(InvalidInput, match="not a time"):
        user_input.parse_time(when)


def test_durations_count_from_now_and_stay_printable():
    now = 1000 * times.SECOND
    assert user_input.parse_time_from("15m", now, ago=True) == 100 * times.SECOND
    assert times.format_time(user_input.parse_time_from("999999y", now)).startswith("9999-12-31")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("bank.example/", "bank.example"),
        (" bank.example/pay//\n", "bank.example/pay"),
        ("Bank.Example/Run-1/", "bank.example/Run-1"),
    ],
)
def test_a_typed_lineage_is_tidied(typed, meant):
    assert user_input.typed_lineage(typed) == meant


@pytest.mark.parametrize("typed", ["", "/", " ", "/bank.example", "a//b", "ban\u212a.example", 7])
def test_a_typed_lineage_is_still_checked(typed):
    with pytest.raises(InvalidInput, match="lineage"):
        user_input.typed_lineage(typed)
