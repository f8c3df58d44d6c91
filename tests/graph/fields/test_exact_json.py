"""Another program's JSON keeps every digit, on its way through a step and back."""

import pytest

import fednode
from fednode.errors import InvalidInput
from fednode.graph.fields.exact_json import exact_fields, read_json, write_json
from fednode.peer.directory import init_directory

TEXT = (
    b'{"big":123456789012345678901234567890,"cents":10.50,"half":0.5,"lone":"\\ud83d",'
    b'"long":[0.12345678901234567890123,{"e":1E3}]}'
)


def test_numbers_come_back_as_they_were_written(tmp_path):
    assert write_json(read_json(TEXT)) == TEXT
    assert write_json(read_json("[1e999999999]")) == b"[1e999999999]"
    with fednode.open(init_directory(tmp_path / "bank", "bank.example").path) as bank:
        bank.set_policy("[[rule]]\nname = 'sum'\nrequire = 'fields.cents * 2.0 == 21.0'")
        step = bank.run("bank.example/run").commit("tool", "pay", read_json(TEXT))
        stored = bank.get(step)
    assert write_json(exact_fields(stored)) == TEXT
    assert [one.name for one in stored.encoded_fields] == [*read_json(TEXT)]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"a":1,"a":2}', "twice"),
        (b"[NaN]", "NaN is not a number"),
        (b"[" * 100_000, "nested"),
        (b'"\xff"', "not UTF-8"),
        (b"1e" + b"9" * 30, "exponent"),
        (b"9" * 5000, "digits"),
    ],
    ids=lambda one: one if isinstance(one, str) else "",
)
def test_what_parsers_would_disagree_on_is_refused(data, cause):
    with pytest.raises(InvalidInput, match=cause):
        read_json(data)


def test_an_erasure_finds_a_number_however_it_was_spelt(tmp_path):
    long = "7654321.12345678901234567"
    erased = f"[987654321, 1.2345e+16, {long}]"
    copies = ["9.87654321E8", "[98765432.1e+1]", '"is -9.87654321E8."', "12345E12", f"[{long}]"]
    others = ["9.87654321E7", '"a98765432100e-2f"']
    with fednode.open(init_directory(tmp_path / "bank", "bank.example").path) as bank:
        run = bank.run("bank.example/run")
        first, *rest = (
            run.commit("tool", "pay", {"n": read_json(text)}) for text in (erased, *copies, *others)
        )
        bank.erase(first, ["n"], with_copies=True)
        kept = [bool(bank.get(one).fields) for one in rest]
    assert kept == [False] * len(copies) + [True] * len(others)
