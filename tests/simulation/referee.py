"""Sees every signature that is made, and judges by lists of ids, with no Merkle proof."""

from collections import defaultdict
from itertools import combinations, pairwise

from fednode.federation.witness.watcher import OK, checkpoint_of, size_of
from fednode.graph.times import SECOND
from fednode.tlog.checkpoint import cosigned_at
from fednode.tlog.note import Note


class Violation(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Violation(message)


class Referee:
    def __init__(self):
        # Hosts that neither lie nor were restored, and the prefixes of those that cosign anything.
        self.honest, self.liars = [], set()
        self.notes = []
        self._ids = {}
        self._cosigners = defaultdict(set)
        self._cosigned = defaultdict(list)
        self._watches = {}
        # By witness and log, each size that it has held, and when it first did by its own clock.
        self._first_held = defaultdict(dict)
        self._dated = []
        # When each head was first signed. By witness, each step's time and its lowest clock.
        self._signed_at = {}
        self._readings = defaultdict(list)
        self._skews = defaultdict(int)

    def started(self, host):
        signer = host.coordinator.signer
        sign = signer.sign

        def recorded(log):
            head = sign(log)
            if (checkpoint := checkpoint_of(head.note)) not in self._ids:
                self._ids[checkpoint] = host.ids()[: head.size]
                self._signed_at[checkpoint] = host.network.time
                self.notes.append(head.note)
            if hasattr(host, "sizes"):
                host.sizes.add(head.size)
            return head

        signer.sign = recorded

    def answered(self, witness, _request, reply):
        if reply.DESCRIPTOR.name != "WitnessResponse" or not reply.cosigned:
            return
        head = checkpoint_of(reply.cosigned)
        self._cosigners[head].add(witness.prefix)
        if witness in self.honest:
            self._cosigned[witness.prefix, head.origin].append(head)
            seconds = cosigned_at(Note.parse(reply.cosigned), witness.party.witness.verifier)
            self._dated.append((witness.prefix, head, seconds))

    def extends(self, later, earlier):
        return self._ids[later][: earlier.size] == self._ids[earlier]

    def conflict(self, one, other):
        return one.origin == other.origin and not (
            self.extends(one, other) or self.extends(other, one)
        )

    def check_quorums(self, federation):
        def has_quorum(head):
            owner = federation.entry(head.origin.partition("/")[0])
            signers = (self._cosigners[head] | self.liars).intersection(owner.witnesses)
            return len(signers) >= owner.quorum

        for one, other in combinations(filter(has_quorum, list(self._cosigners)), 2):
            require(not self.conflict(one, other), f"two histories of {one.origin} have a quorum")

    def check_witnesses(self):
        for (witness, origin), heads in self._cosigned.items():
            for earlier, later in pairwise(heads):
                require(self.extends(later, earlier), f"{witness} was rolled back on {origin}")
            del heads[:-1]
        for host in self.honest:
            for owner in host.coordinator.others:
                now = host.coordinator.watcher.seen(owner.origin)
                before = self._watches.get((host.prefix, owner.origin))
                if before and before != now:
                    kept = now and self.extends(checkpoint_of(now), checkpoint_of(before))
                    require(kept, f"{host.prefix} was rolled back on {owner.origin}")
                self._watches[host.prefix, owner.origin] = now

    def check_dates(self):
        """Cosignatures of this step, against what their witnesses held after the last one."""
        for host in self.honest:
            time, skew = host.network.time, min(host.skew, self._skews[host.prefix])
            self._readings[host.prefix].append((time, (time + skew) // SECOND))
            self._skews[host.prefix] = host.skew
        for witness, head, seconds in self._dated:
            existed = seconds >= self._earliest_date(witness, head)
            require(existed, f"{witness} dated an anchor of {head.origin} before it existed")
            for size, since in self._first_held[witness, head.origin].items():
                fresh = size > head.size and seconds > since
                require(not fresh, f"{witness} gave an old anchor of {head.origin} a new date")
        self._dated.clear()
        for host in self.honest:
            for owner in host.coordinator.others:
                newest = host.coordinator.book.of(owner.origin).newest
                seen = size_of(host.coordinator.watcher.seen(owner.origin))
                held = self._first_held[host.prefix, owner.origin]
                held.setdefault(max(seen, newest.size if newest else 0), host.now() // SECOND)

    def _earliest_date(self, witness, head):
        """The least that the witness's clock has read since a signed head first held that tree."""
        born = min(
            time
            for other, time in self._signed_at.items()
            if other.origin == head.origin and self.extends(other, head)
        )
        return min(seconds for time, seconds in self._readings[witness] if time >= born)

    def check_innocent(self):
        for host in self.honest:
            frozen = host.coordinator.signer.frozen
            require(not frozen, f"honest {host.prefix} is frozen: {frozen}")
            for owner in self.honest:
                state = host.coordinator.watcher.state(owner.entry)
                require(state == OK, f"{host.prefix} holds honest {owner.prefix} to be {state}")
