"""The tables that the lying owner's policies are made of, each also written in plain Python."""

from collections.abc import Callable
from typing import NamedTuple

from fednode.graph.times import SECOND
from tests.support.logs import COMMITTED_AT

BANK, VENDOR = "bank.example", "vendor.example"
DEADLINE = COMMITTED_AT + 10 * SECOND
TOPOLOGY = {
    "nodes": ["plan", "wire"],
    "parentEdges": {"plan": [], "wire": ["plan"]},
    "terminalNode": "wire",
}
OWN_PREDICATE = "fields.amount < 500"


class Table(NamedTuple):
    kind: str
    # The rule's name, the gate's two zones, the label, or the zone.
    key: object
    toml: str
    # Given a `Step` of lying_oracle, and whether an approval answers this rule.
    holds: Callable = lambda step, approved: True
    warn: bool = False
    fan_out: int = 0


def rule(name, require, holds, *, warn=False):
    """It is for wires."""
    toml = f"name = '{name}'\nwhen = \"node.name == 'wire'\"\nrequire = \"{require}\"\n"
    return Table(
        "rule",
        name,
        toml + "warn = true\n" * warn,
        lambda step, approved: step.core.name != "wire" or holds(step, approved),
        warn,
    )


def source_of(tables):
    return "# Drafted by Mallory.\n" + "".join(f"[[{one.kind}]]\n{one.toml}" for one in tables)


CAP = rule("cap", "fields.amount < 1000", lambda s, _: s.field("amount") < 1000)
LARGE = rule("large", "fields.amount < 100", lambda s, _: s.field("amount") < 100, warn=True)
SIGNED = rule(
    "signed", "approved || fields.amount < 100", lambda s, ok: ok or s.field("amount") < 100
)
SIGNED_TWICE = rule(
    "signed twice", "approved || fields.amount < 200", lambda s, ok: ok or s.field("amount") < 200
)
CLEAN = rule("clean", "!('tainted' in labels)", lambda s, _: "tainted" not in s.labels())
LOCAL = rule(
    "local", f"!('from:{VENDOR}' in labels)", lambda s, _: f"from:{VENDOR}" not in s.labels()
)
REVIEWED = rule("reviewed", "'reviewed' in labels", lambda s, _: "reviewed" in s.labels())
CHECKED = rule(
    "checked",
    "parents.exists(p, p.name == 'check' && p.outcome == 'ok')",
    lambda s, _: any(
        (p.outcome.step_name or p.name, p.outcome.status) == ("check", "ok") for p in s.parents()
    ),
)
INDOORS = rule(
    "indoors", f"!('{BANK}:web' in envelope.zones)", lambda s, _: "web" not in s.zones_behind()
)
LIMIT = rule(
    "limit", "fields.amount <= state.limit", lambda s, _: s.field("amount") <= s.state("limit")
)
THAWED = rule("thawed", "!('frozen' in state)", lambda s, _: s.state("frozen") is None)
ON_TIME = rule(
    "on time",
    "timestamp(node.time) < timestamp('2027-01-15T07:59:10Z')",
    lambda s, _: s.core.time < DEADLINE,
)
BY_TELLER = rule("by teller", "node.actor == 'teller'", lambda s, _: s.core.actor == "teller")
SMALL_LIMIT = Table(
    "rule",
    "small limit",
    "name = 'small limit'\nwhen = \"node.kind == 'mutation'\"\nrequire = 'fields.value < 1000'\n",
    lambda s, _: s.core.kind != "mutation" or s.field("value") < 1000,
)
# Its `when` reads a field, so the header alone does not tell whether it applies.
ABROAD = Table(
    "rule",
    "abroad",
    "name = 'abroad'\nwhen = 'has(fields.amount) && fields.amount > 500'\nrequire = 'false'\n",
    lambda s, _: not s.has("amount") or s.field("amount") <= 500,
)
UNRELATED = Table(
    "rule",
    "unrelated",
    "name = 'unrelated'\nwhen = \"node.name == 'never'\"\nrequire = 'false'\n",
)
TO_VAULT = Table(
    "gate",
    ("default", "vault"),
    "from = 'default'\nto = 'vault'\nrequire = 'fields.amount < 1000'\n",
    lambda s, _: s.field("amount") < 1000,
)
TO_WEB = Table("gate", ("default", "web"), "from = 'default'\nto = 'web'\n")
FROM_WEB = Table("gate", ("web", "default"), "from = 'web'\nto = 'default'\n")
CLEAR_TAINT = Table(
    "clear",
    "tainted",
    "label = 'tainted'\nrequire = \"node.actor == 'reviewer'\"\n",
    lambda s, _: s.core.actor == "reviewer",
)
ONE_DELEGATE = Table("zone", "default", "name = 'default'\nfan_out = 1\n", fan_out=1)
