"""The limits on policies and their languages, at each limit and past it."""

import pytest

import fednode
from tests.limits.capped import MIB
from tests.support.peers import BANK


def rule(require="true", language="cel", name="a", more=""):
    return f"[[rule]]\nname = '{name}'\nlanguage = '{language}'\nrequire = '{require}'\n{more}\n"


def datalog(program):
    return rule(program, "datalog")


def module(decide="(i32.const 1)", pages=1, more=""):
    return f"""(module (@custom "fednode.reads" "fields.a") (memory (export "memory") {pages})
        (func (export "alloc") (param i32) (result i32) (i32.const 0))
        (func (export "decide") (param i32 i32) (result i32) {decide}) {more})"""


def wasm(text):
    return rule("a.wat", "wasm"), {"a.wat": text.encode()}


def tables(template):
    return lambda count: "".join(template.replace("#", str(number)) for number in range(count))


def set_policy(peer, policy):
    peer.set_policy(*([policy] if isinstance(policy, str) else policy))


# A policy of a given size, the largest size that is taken, and the words that refuse more.
POLICIES = {
    "bytes": (lambda n: "rule = []".ljust(n, "#"), MIB, "at most 1 MiB"),
    "rules": (tables(rule(name="r#")), 1024, "1,024 of [[rule]]"),
    "gates": (tables("[[gate]]\nfrom = 'a'\nto = 'z#'\n"), 1024, "1,024 of [[gate]]"),
    "clears": (tables("[[clear]]\nlabel = 'l#'\nrequire = 'true'\n"), 1024, "1,024 of [[clear]]"),
    "zones": (tables("[[zone]]\nname = 'z#'\nfan_out = 1\n"), 1024, "1,024 of [[zone]]"),
    "expression": (lambda n: rule("true".ljust(n)), 32_768, "at most 32,768 characters"),
    "nesting": (lambda n: rule("(" * n + "true" + ")" * n), 32, "limit: 32"),
    "name": (lambda n: rule(name="a" * n), 512, "limit is 512"),
    "reason": (lambda n: rule(more=f"reason = '{'a' * n}'"), 2000, "at most 2,000 characters"),
    "fan_out": (lambda n: f"[[zone]]\nname = 'a'\nfan_out = {n}", 1_000_000, "0 to 1,000,000"),
    "program": (lambda n: datalog("allow if true;".ljust(n)), 32_768, "at most 32,768 characters"),
    "statement": (
        lambda n: datalog("allow if " + "!" * (n % 2 == 0) + "false" + " || true" * ((n - 3) // 2)),
        256,
        "256 words and signs",
    ),
    "brackets": (lambda n: datalog(f"allow if {'(' * n}true{')' * n};"), 8, "at most 8 deep"),
    "module": (lambda n: wasm(module().ljust(n)), 4 * MIB, "at most 4 MiB"),
    "memory": (lambda n: wasm(module(pages=n)), 256, "memory limits"),
}


def set_policies(name):
    make, limit, _ = POLICIES[name]
    with fednode.open("bank") as peer:
        set_policy(peer, make(limit))
        for size in limit + 1, limit * 8:
            with pytest.raises(fednode.FednodeError) as raised:
                set_policy(peer, make(size))
            print(raised.value.code, raised.value)


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_is_taken_at_a_limit_and_refused_past_it(capped, name):
    refusals = capped(set_policies, name, code=0).split("bad-policy ")[1:]
    assert [POLICIES[name][2] in refusal for refusal in refusals] == [True, True], refusals


def chain(links):
    facts = "".join(f"next({n}, {n + 1});" for n in range(links))
    return datalog(f"{facts} at(0); at($b) <- at($a), next($a, $b); allow if at({links});")


def spin(turns):
    """Each turn costs five units of fuel."""
    step = "(br_if 0 (local.tee 0 (i32.sub (local.get 0) (i32.const 1))))"
    return wasm(module(f"(local.set 0 (i32.const {turns})) (loop {step}) (i32.const 1)"))


def recurse(depth):
    again = "(call $f (i32.sub (local.get 0) (i32.const 1)))"
    body = f"(if (result i32) (local.get 0) (then {again}) (else (i32.const 1)))"
    more = f"(func $f (param i32) (result i32) {body})"
    return wasm(module(f"(call $f (i32.const {depth}))", more=more))


def grow(pages):
    return wasm(module(f"(i32.ge_s (memory.grow (i32.const {pages - 1})) (i32.const 0))"))


JOIN = "allow if field($a, $b), field($c, $d), field($e, $f), $b + $d + $f == 0;"
# A policy and a step's fields, a size that is admitted and one that is not, the cause and words.
STEPS = {
    "passes": (
        lambda n: (rule("fields.a.all(x, x >= 0)"), {"a": list(range(n))}),
        (9_999, 10_000),
        ("budget", "9,999 passes"),
    ),
    "facts": (
        lambda n: (datalog("allow if field($a, 0);"), {f"f{k}": 0 for k in range(n)}),
        (999, 1000),
        ("budget", "1,000 facts"),
    ),
    "iterations": (lambda n: (chain(n), {}), (30, 33), ("budget", "32 iterations")),
    "joins": (
        lambda n: (datalog(JOIN), {f"f{k}": k for k in range(n)}),
        (10, 900),
        ("budget", "20,000,000 steps"),
    ),
    "fuel": (lambda n: (spin(n), {}), (9_999_000, 10_000_001), ("budget", "50,000,000 units")),
    "input": (
        lambda n: (wasm(module(pages=65)), {"a": "a" * (n - len('{"fields":{"a":""}}'))}),
        (4 * MIB, 4 * MIB + 1),
        ("budget", "over 4 MiB"),
    ),
    "growth": (lambda n: (grow(n), {}), (256, 257), ("", "")),
    "stack": (lambda n: (recurse(n), {}), (1000, 20_000), ("error", "stack exhausted")),
}


def judge(name):
    make, sizes, _ = STEPS[name]
    with fednode.open("bank") as peer:
        for size in sizes:
            policy, fields = make(size)
            set_policy(peer, policy)
            try:
                peer.commit(fednode.Proposal("tool", f"{BANK}/run", "work", fields=fields))
                print("admitted")
            except fednode.Refused as refused:
                (failure,) = refused.refusal.header.core.refusal.failures
                print(f"{failure.rule} [{failure.cause}]", refused.detail)


@pytest.mark.parametrize("name", STEPS)
def test_a_step_past_a_predicates_budget_is_refused(capped, name):
    cause, words = STEPS[name][2]
    printed = capped(judge, name, code=0)
    assert printed.startswith(f"admitted\na [{cause}]") and words in printed, printed
