"""A policy that uses every table, and what the tests of governance share."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Barrier

import pytest

import fednode
from fednode.admission.engines.base import Verdict
from fednode.admission.engines.languages import compile_predicate
from fednode.graph.kinds import ABSENT
from fednode.partition.partition import Partition
from tests.support import sites

POLICY = """\
[[rule]]
name = "large-wires"
when = 'node.name == "wire"'
require = 'fields.amount <= 1000 || approved'

[[rule]]
name = "no-pii-out"
when = 'node.name == "publish"'
require = '!("pii" in labels)'

[[rule]]
name = "within-limit"
when = 'node.name == "spend"'
require = 'has(state.limit) && fields.amount <= state.limit'

[[rule]]
name = "watched"
require = 'node.name != "risky"'
warn = true

[[gate]]
from = "default"
to = "payments"
require = 'node.actor == "agent"'

[[gate]]
from = "payments"
to = "default"

[[clear]]
label = "pii"
require = 'node.name == "redact"'

[[zone]]
name = "payments"
fan_out = 2
"""


@contextmanager
def governing(peer):
    try:
        yield peer.set_policy(POLICY)
    finally:
        peer.set_policy(sites.POLICY)


@pytest.fixture(autouse=True)
def policy(bank):
    with governing(bank) as node:
        yield node


def refusal(call, *args, by="large-wires", **options):
    """The call is refused by exactly that rule."""
    with pytest.raises(fednode.Refused) as raised:
        call(*args, **options)
    assert raised.value.rules == [by]
    return raised.value.refusal


def race(count, work):
    """What each of `count` threads returned, or the coded error that it raised."""
    start = Barrier(count)

    def racer(number):
        start.wait()
        try:
            return work(number)
        except fednode.FednodeError as error:
            return error

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(racer, range(count)))


class Rigged:
    """A predicate that reads what its source reads, and always gives one verdict."""

    def __init__(self, language, source, verdict):
        real = compile_predicate(language, source)
        self.engine, self.reads, self._verdict = real.engine, real.reads, verdict

    def evaluate(self, _variables):
        return self._verdict


YES, NO, GONE = Verdict(True), Verdict(False), Verdict(False, ABSENT)


@contextmanager
def open_rigged(directory, verdict):
    def partition(*args, **_):
        return Partition(*args[:6], compile=lambda *source: Rigged(*source, verdict))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fednode.peer.open.Partition", partition)
        peer = fednode.open(directory)
    with peer:
        yield peer
