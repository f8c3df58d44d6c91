"""A policy is stored in parts that say what its text says, less its comments."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fednode.admission.engines.comments import module_without_comments, text_without_comments
from fednode.admission.engines.languages import compile_predicate
from fednode.admission.policy_fields import PolicyFields, policy_values
from fednode.errors import BadPolicy
from fednode.graph.fields.values import encode_fields
from fednode.v1 import node_pb2 as pb

SOURCE = """\
# note: the watch-list
[[rule]]
name = "limit"  # note
when = '''node.name == "wire" // note: only wires
  && node.kind == "tool"'''
require = 'fields.url != "https://x.example" // note'

[[gate]]
from = "default"
to = "payments"
language = "wasm"
require = "note/gate.wat"

[[clear]]
label = "pii"
language = "datalog"
require = 'allow if true; // note'

[[zone]]
name = "payments"
fan_out = 2
"""
MODULES = {"note/gate.wat": b'(module ;; note\n (; a (; note ;) note ;) (data "(; ;; "))'}


def test_the_parts_hold_no_comment_and_their_names_are_numbers():
    values = policy_values(SOURCE, MODULES)
    assert values.pop("source") == SOURCE
    assert "note" not in repr(values)
    assert values == {
        "fednode:selectors": [
            {"table": "rule", "when": 'node.name == "wire" \n  && node.kind == "tool"'},
            {"table": "gate", "from": "default", "to": "payments"},
            {"table": "clear", "label": "pii"},
            {"table": "zone", "name": "payments"},
        ],
        "fednode:table/0": {"name": "limit", "require": 'fields.url != "https://x.example" '},
        "fednode:table/1": {"language": "wasm", "require": "0.wasm"},
        "fednode:table/2": {"language": "datalog", "require": "allow if true; "},
        "fednode:table/3": {"fan_out": 2},
        "fednode:module/0": b'(module  \n   (data "(; ;; "))',
    }


def test_a_binary_module_stays_as_it_is():
    assert module_without_comments(b"\0asm;;(;") == b"\0asm;;(;"


PIECES = st.lists(st.sampled_from(["//", "/", "a", " ", "\\\\", "\\'", '\\"', "'", '"', "\n"]))


@given(
    PIECES, st.sampled_from(["'", '"', "'''", '"""']), st.sampled_from(["", "r", "R", "b", "bR"])
)
def test_a_string_is_never_taken_for_a_comment(pieces, quote, prefix):
    literal = f"{prefix}{quote}{''.join(pieces)}{quote}"
    source = f"// it's a note\nsize({literal}) == fields.n // \"note\n"
    try:
        whole = compile_predicate("cel", source.encode())
    except BadPolicy:
        return
    bare = text_without_comments("cel", source)
    assert "note" not in bare
    stripped = compile_predicate("cel", bare.encode())
    for variables in ({"fields": {"n": n}} for n in range(2 * len(pieces) + 1)):
        assert stripped.evaluate(variables) == whole.evaluate(variables)


@pytest.mark.parametrize(
    "parts",
    [
        {"fednode:selectors": {}},
        {"fednode:selectors": [{"table": "from-the-future"}], "fednode:table/0": {}},
        {"fednode:selectors": [{"table": "rule"}]},
        {"fednode:selectors": [{"table": "rule", "name": "a"}], "fednode:table/0": {}},
        {
            "fednode:selectors": [{"table": "rule"}],
            "fednode:table/0": {"name": "a", "require": "true", "when": "false"},
        },
    ],
)
def test_parts_that_do_not_fit_are_no_policy(parts):
    with pytest.raises(BadPolicy):
        PolicyFields(pb.Body(fields=encode_fields(parts))).compiled()
