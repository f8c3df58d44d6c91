"""One served bank and vendor for all of the console's tests. Each keeps to its own `lineage`."""

import itertools
from contextlib import ExitStack

import pytest

from tests.support.browsers import browser  # noqa: F401
from tests.support.consoles import ConsoleClient, link_for
from tests.support.sites import lineage, running_site  # noqa: F401

POLICY = """\
[[label]]
name = "web"
when = 'node.name == "browse"'

[[rule]]
name = "large-wires"
when = 'node.name == "wire"'
require = 'fields.amount <= 1000 || approved'
reason = "A wire above 1,000 needs an approval."
"""

_numbers = itertools.count()


@pytest.fixture(scope="session")
def console_site(tmp_path_factory):
    with running_site(tmp_path_factory.mktemp("console"), "connect") as site:
        site.bank.set_policy(POLICY)
        yield site


@pytest.fixture
def token(console_site, tmp_path):
    def make(scope, actor="treasurer", **limits):
        out = tmp_path / f"{next(_numbers)}.token"
        console_site.bank.create_token(scope, actor, out=out, **limits)
        return out

    return make


@pytest.fixture
def client():
    """Signs in with a token file, and no browser."""
    with ExitStack() as stack:

        def sign_in(token):
            stack.callback((signed_in := ConsoleClient(token)).close)
            return signed_in

        yield sign_in


@pytest.fixture
def tab(browser):  # noqa: F811
    """Signs a new browser in with a token file. No script may fail, or break the page's policy."""
    faults = []

    def hear(message):
        if "Content Security Policy" in message.text:
            faults.append(message.text)

    with ExitStack() as stack:

        def sign_in(token, **context):
            page = stack.enter_context(browser.new_context(**context)).new_page()
            page.on("pageerror", lambda error: faults.append(str(error)))
            page.on("console", hear)
            page.goto(link_for(token))
            return page

        yield sign_in
    assert faults == []
