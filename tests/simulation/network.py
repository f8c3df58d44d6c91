"""A network in one thread, in which every choice comes from one seed."""

import hashlib
from collections import Counter
from contextlib import suppress
from functools import partial
from random import Random

from fednode.errors import FednodeError, NoAnswer
from fednode.graph.times import SECOND
from fednode.rpc.methods import method_for
from tests.simulation.host import Crash
from tests.support.trust import NOW


class Network:
    def __init__(self, seed):
        self.rng = Random(seed)
        self.time = NOW * SECOND
        self.hosts = {}
        # The chances that a request or a reply is lost, that a request arrives again later,
        # and that other work runs while a reply is on its way.
        self.loss = self.echo = self.overlap = 0.0
        self.linked = lambda caller, callee: True
        self.route = lambda caller, prefix, request: self.hosts[prefix]
        # Are told of each process that starts, and of each answer, even one that is then lost.
        self.started = lambda host: None
        self.answered = lambda callee, request, reply: None
        self.counts = Counter()
        self.trace = hashlib.sha256()
        self._pending = []
        self._overlapping = False

    def call(self, caller, prefix, request):
        self._carry(request)
        if not self.linked(caller.prefix, prefix):
            self._fail("cut", prefix)
        deliver = partial(self._deliver, caller.entry, self.route(caller, prefix, request), request)
        if self.chance(self.echo):
            self.counts["late request"] += 1
            self.later(deliver)
        if self.chance(self.loss):
            self._fail("lost request", prefix)
        reply = deliver()
        self._carry(reply)
        if not self._overlapping and self.chance(self.overlap):
            self._overlapping = True
            self.run_one()
            self._overlapping = False
        if self.chance(self.loss):
            self._fail("lost reply", prefix)
        return reply

    def chance(self, probability):
        return self.rng.random() < probability

    def later(self, task):
        self._pending.append(task)

    def run_one(self):
        if self._pending:
            self.attempt(self._pending.pop(self.rng.randrange(len(self._pending))))

    def drain(self, share=1.0):
        while self._pending and self.chance(share):
            self.run_one()

    def attempt(self, task):
        """Any other exception is a fault of the code under test."""
        with suppress(FednodeError, Crash):
            task()

    def _deliver(self, caller, callee, request):
        if callee.is_up:
            with suppress(Crash):
                reply = callee.answer(caller, method_for(request).handler, request)
                if callee.is_up:
                    self.answered(callee, request, reply)
                    return reply
        return self._fail("down", callee.prefix)

    def _carry(self, message):
        data = message.SerializeToString(deterministic=True)
        self.trace.update(data)
        self.counts["bytes"] += len(data)
        self.counts["messages"] += 1

    def _fail(self, why, prefix):
        self.counts[why] += 1
        raise NoAnswer(f"{prefix} did not answer")
