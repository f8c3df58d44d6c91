import pytest

from fednode.admission.policy import (
    DEFAULT_FAN_OUT,
    EMPTY_POLICY,
    MAX_POLICY_BYTES,
    MAX_TABLES,
    parse_policy,
)
from fednode.errors import BadPolicy

RULE = '[[rule]]\nname = "a"\nrequire = "true"\n'
FULL = """\
# [[rule]] in a comment
[[rule]]
name = "small"
when = 'node.name == "wire"'
require = '''
fields.amount <= 1000
  || approved'''
reason = '''Too
  large.'''
warn = true

[[gate]]
from = "default"
to = "payments"

[[clear]]
label = "pii"
require = "approved"

[[zone]]
name = "payments"
fan_out = 2
"""


def test_every_table_is_read():
    policy = parse_policy(FULL)
    (rule,) = policy.rules
    assert (rule.name, rule.reason, rule.warn) == ("small", "Too large.", True)
    assert rule.when.source == 'node.name == "wire"'
    gate = policy.gate_for("default", "payments")
    assert (gate.name, gate.require) == ("gate:default->payments", None)
    assert policy.gate_for("payments", "default") is None
    assert policy.clearance_for("pii").name == "clear:pii"
    assert policy.clearance_for("other") is None
    assert (policy.fan_out("payments"), policy.fan_out("default")) == (2, DEFAULT_FAN_OUT)


def test_a_bom_and_crlf_change_nothing():
    assert parse_policy("\ufeff\r\n\r\n" + FULL.replace("\n", "\r\n")) == parse_policy(FULL)
    assert parse_policy("\ufeff\n") == EMPTY_POLICY


def test_the_most_exact_gates_win():
    pairs = ["*->*", "a->*", "*->b", "a->c"]
    policy = parse_policy("".join(f"[[gate]]\nfrom='{p[0]}'\nto='{p[-1]}'\n" for p in pairs))

    def names(source, destination):
        return [gate.name.removeprefix("gate:") for gate in policy.gates_for(source, destination)]

    assert names("a", "c") == ["a->c"]
    assert names("x", "b") == ["*->b"]
    assert names("x", "y") == ["*->*"]
    assert names("a", "b") == ["*->b", "a->*"]


def test_a_wildcard_zone_sets_the_default_fan_out():
    policy = parse_policy('zone = [{name = "*", fan_out = 3}, {name = "a", fan_out = 0}]')
    assert (policy.fan_out("a"), policy.fan_out("b")) == (0, 3)


FAULTS = [
    (RULE + "reason = oops", 4, "not valid TOML"),
    (RULE + 'name = "b"\n', 4, "not valid TOML"),
    (RULE + 'when = """\ntrue\n\n', 4, "not valid TOML"),
    (RULE + "when = 'true\n\n\n", 4, "not valid TOML"),
    (RULE + "x = " + "[" * 5000 + "]" * 5000 + "\n\n", 4, "nested too deeply"),
    (RULE + "x = " + "9" * 5000 + "\n\n", 4, "too long"),
    (RULE + "a." * 100_000 + "a = 1", 4, "dotted parts"),
    (RULE + "\n[[rules]]\n", 5, "Did you mean 'rule'"),
    ("\nversion = 1\n", 2, "no table 'version'"),
    ('\n[rule]\nname = "a"\n', 2, "double brackets"),
    (RULE + '[[rule]]\nname = "b"\nrequires = "true"\n', 6, "Did you mean 'require'"),
    (RULE + "[rule.extra]\nx = 1\n", 4, "no key 'extra'"),
    (RULE + '"wh.en".x = 1\n', 4, "no key 'wh.en'"),
    (RULE + '\n[[ "rule" ]] # b\nname = "b"\n', 5, "has no `require`"),
    (RULE + "warn = 1\n", 4, "true or false"),
    (RULE + "when = true\n", 4, "text in quotes"),
    (RULE + "when = ''\n", 4, "does not compile"),
    (RULE + RULE, 5, "already a [[rule]]"),
    (RULE.replace('"a"', '"builtin:zone"'), 2, "reserved"),
    (RULE.replace('"a"', '"gate:a->b"'), 2, "reserved"),
    (RULE.replace('"a"', '""'), 2, "non-empty"),
    (RULE.replace('"a"', r'"\u001b[2J"'), 2, "control character"),
    (RULE + r'reason = "\u001b[2J"', 4, "control character"),
    (RULE + f'reason = "{"x" * 3000}"', 4, "at most"),
    (RULE + "# \ud800", 4, "UTF-8"),
    (RULE + "reason = '''\n[[rule]]\nwhen = 1\n'''\nwhen = 'node.knd == 1'\n", 8, "'knd'"),
    (RULE + 'reason = """a \\""" # "\n""""\nwhen = "nope"\n', 6, "not a variable"),
    (RULE + "when = '''\napproved &&\n  nope &&\n  true'''\n", 6, "not a variable"),
    (RULE + "when = '''approved &&\n  node.knd == 1\n'''\n", 5, "'knd'"),
    (RULE + 'when = "true &&\\n\\n nope"\n\n\n', 4, "not a variable"),
    ('rule = [\n{name = "a", require = "true"},\n{name = "b"},\n]', 3, "no `require`"),
    ('[[gate]]\nfrom = "a"\n', 1, "no `to`"),
    ('[[gate]]\nfrom = "a->b"\nto = "c"\n', 2, "'->'"),
    ('[[gate]]\nfrom = "a"\nto = "b"\n' * 2, 4, "already a gate"),
    ('[[clear]]\nlabel = "a"\n', 1, "no `require`"),
    ('[[clear]]\nlabel = "a"\nrequire = "true"\n' * 2, 5, "already a [[clear]]"),
    ('[[zone]]\nname = "a"\nfan_out = true\n', 3, "whole number"),
    ('[[zone]]\nname = "a"\nfan_out = -1\n', 3, "from 0"),
    ("[[zone]]\n" * (MAX_TABLES + 1), MAX_TABLES + 1, "at most"),
    (RULE + "#" * MAX_POLICY_BYTES, 4, "1 MiB"),
]


@pytest.mark.parametrize(("text", "line", "cause"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_a_fault_is_reported_at_its_line(text, line, cause):
    for variant in (text, "\ufeff" + text.replace("\n", "\r\n")):
        with pytest.raises(BadPolicy) as caught:
            parse_policy(variant)
        assert str(caught.value).startswith(f"line {line}: ")
        assert cause in str(caught.value)


def test_a_damaged_file_gives_only_bad_policy():
    places = []
    for at in range(len(FULL)):
        for damaged in (FULL[:at], *(FULL[:at] + c + FULL[at + 1 :] for c in ("", *"'\"[.\n"))):
            try:
                parse_policy(damaged)
            except BadPolicy as error:
                places.append(int(str(error).removeprefix("line ").partition(":")[0]))
    assert min(places) == 1
    assert max(places) <= FULL.count("\n") + 1
