"""A served bank and vendor, and a JSON caller for each sort of token."""

import itertools
from contextlib import ExitStack, closing

import pytest

from tests.support.json_callers import JsonCaller
from tests.support.sites import lineage, running_site  # noqa: F401

POLICY = """\
[[rule]]
name = "large-wires"
when = 'node.name == "wire"'
require = 'fields.amount <= 1000 || approved'
reason = "A wire above 1,000 needs an approval."

[[rule]]
name = "no-mail-after-pii"
when = 'node.name == "mail"'
require = '!("pii" in labels)'
reason = "This run has read personal data."

[[rule]]
name = "no-secrets-abroad"
when = 'node.kind in ["delegation", "reply"]'
require = '!has(fields.secret)'

[[rule]]
name = "no-interns"
when = 'node.kind == "approval"'
require = 'node.actor != "intern"'

[[gate]]
from = "*"
to = "payments"
"""


@pytest.fixture(scope="session")
def json_site(tmp_path_factory):
    with running_site(tmp_path_factory.mktemp("json"), "connect") as site:
        site.bank.set_policy(POLICY)
        site.vendor.set_policy(POLICY)
        yield site


@pytest.fixture(scope="session")
def caller(json_site, tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("tokens"), itertools.count()
    with ExitStack() as stack:

        def make(scope, actor, *, at=json_site.bank, **limits):
            at.create_token(scope, actor, out=(out := folder / f"{next(numbers)}.token"), **limits)
            return stack.enter_context(closing(JsonCaller(out)))

        yield make


@pytest.fixture(scope="session")
def agent(caller):
    return caller("agent", "clerk")


@pytest.fixture(scope="session")
def approver(caller):
    return caller("approver", "treasurer")


@pytest.fixture(scope="session")
def vendor(caller, json_site):
    return caller("agent", "screener", at=json_site.vendor)
