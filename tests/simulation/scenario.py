"""One seed's story: a storm of faults, then calm, in which everything must come right.

Five peers witness each other, so each has four witnesses, tolerates one liar and needs three.
A sixth has a link to only one of them.
"""

from dataclasses import replace
from functools import cache, partial
from itertools import combinations
from unittest.mock import patch

from fednode.federation.witness.overdue_anchors import lapse_warnings
from fednode.federation.witness.watcher import FORKED, OK, UNRECONCILED, checkpoint_of
from fednode.graph.times import SECOND
from fednode.tlog.keys import VerifierKey
from fednode.v1 import peer_pb2 as rpc
from tests.simulation.host import Host
from tests.simulation.liars import Face, Liar, Staller
from tests.simulation.network import Network
from tests.simulation.referee import Referee, Violation, require
from tests.support.trust import make_federation

CORE = SUSPECT, LIAR, RELAY, *_ = [f"{name}.example" for name in "abcde"]
FAR = "far.example"
# What the suspect does.
PLOTS = ("honest", "restored", "cloned", "equal", "proving", "withholding", "stalling")
STORM_STEPS = 50
CALM_ROUNDS = 15


@cache
def federations():
    """Three versions, and the parties."""
    witnesses = {prefix: [one for one in CORE if one != prefix] for prefix in CORE}
    witnesses[FAR] = [RELAY]
    worlds = [make_federation(*CORE, FAR, witnesses=witnesses, tolerated=dict.fromkeys(CORE, 1))]
    for port in (7500, 7600):
        moved = replace(worlds[-1][FAR], peer_address=f"127.0.0.1:{port}")
        worlds.append(worlds[-1].change(moved))
    return [world.federation for world in worlds], worlds[0].parties


def simulate(seed):
    try:
        # Six peers check the same signatures, and one real check of each says as much.
        verifies = cache(VerifierKey.verifies)
        with patch.object(VerifierKey, "verifies", verifies):
            return Scenario(seed).run()
    except Exception as error:
        error.add_note(f"Replay seed {seed} with: python -m tests.simulation.replay {seed}")
        raise


class Scenario:
    def __init__(self, seed):
        self.plot = PLOTS[seed % len(PLOTS)]
        self.net = net = Network(seed)
        self.rng = net.rng
        self.referee = referee = Referee()
        net.started, net.answered = referee.started, referee.answered
        net.linked, net.route = self._linked, self._route
        (first, *self.versions), parties = federations()
        for prefix, party in parties.items():
            if prefix == LIAR and net.chance(0.75):
                net.hosts[prefix] = Liar(net, party, first, referee.notes)
                referee.liars.add(prefix)
            else:
                net.hosts[prefix] = Host(net, party, first)
                if prefix != SUSPECT or self.plot == "honest":
                    referee.honest.append(net.hosts[prefix])
        self.island, self.offers = set(), []
        # Once the suspect has two histories: both, and which each peer is shown.
        self.twins, self.side = [], {}

    @property
    def hosts(self):
        return [*self.net.hosts.values(), *self.twins[1:]]

    @property
    def rule_keepers(self):
        return [host for host in self.hosts if not isinstance(host, Face)]

    def run(self):
        self._storm()
        self._calm()
        return self

    def _linked(self, caller, callee):
        if FAR in (caller, callee) and RELAY not in (caller, callee):
            return False
        return (caller in self.island) == (callee in self.island)

    def _route(self, caller, prefix, request):
        if prefix != SUSPECT or not self.twins:
            return self.net.hosts[prefix]
        if self.plot == "proving" and isinstance(request, rpc.ProveRequest):
            able = [face for face in self.twins if request.new_size in face.sizes]
            return self.rng.choice(able or self.twins)
        return self.side[caller.prefix]

    def _storm(self):
        net, rng = self.net, self.rng
        net.loss, net.echo, net.overlap = (rng.choice([0, 0.05, 0.2]) for _ in range(3))
        copy_at, turn_at = sorted(rng.sample(range(STORM_STEPS * 2 // 3), 2))
        moves = {self._write: 5, self._round: 5, self._adopt: 3, self._fault: 3, self._lie: 5}
        for step in range(STORM_STEPS):
            if step == copy_at:
                backup = net.hosts[SUSPECT].disk.image()
            if step == turn_at:
                self._turn(backup)
            net.time += rng.randrange(SECOND)
            (move,) = rng.choices(list(moves), list(moves.values()))
            host = rng.choice([*self.rule_keepers, net.hosts[SUSPECT]])
            if not host.is_up:
                host.restart()
            net.attempt(partial(move, host))
            net.drain(0.7)
            self._check_safety()

    def _turn(self, backup):
        suspect = self.net.hosts[SUSPECT]
        if self.plot == "restored":
            suspect.restart(backup)
        elif self.plot == "stalling":
            suspect.crash()
            staller = Staller(self.net, suspect.party, suspect.federation, suspect.disk.image())
            self.net.hosts[SUSPECT] = staller
            self.net.attempt(staller.hold_back)
        elif self.plot != "honest":
            make = partial(Host if self.plot == "cloned" else Face, self.net, suspect.party)
            suspect.crash()
            self.twins = [make(suspect.federation, suspect.disk.image()) for _ in range(2)]
            self.net.hosts[SUSPECT] = self.twins[0]
            watchers = self.rng.sample(CORE[2:], 3)
            self.side = {one: self.twins[at % 2] for at, one in enumerate([*watchers, LIAR, FAR])}
            if self.plot == "withholding":
                one, other = self.twins
                one.withheld, other.withheld = other.sizes, one.sizes

    def _write(self, host):
        if host.prefix == SUSPECT and self.twins:
            host = self.rng.choice(self.twins)
        if isinstance(host, Face):
            self._grow(host)
        elif host.is_up:
            self.offers.append(host.commit(share_with=[one for one in CORE if one != host.prefix]))
            if self.net.chance(0.6):
                host.coordinator.anchor_round()

    def _grow(self, face):
        """A withholding owner signs no size twice, since that alone is a proof."""
        self.offers.append(face.commit(share_with=CORE[1:]))
        while face.coordinator.partition.store.size + 1 in face.withheld:
            face.commit()
        face.coordinator.anchoring.anchor()

    def _round(self, host):
        coordinator = host.coordinator
        if not isinstance(host, Face):
            self.rng.choice(
                [coordinator.gossip_round, coordinator.evidence_round, coordinator.witness_round]
            )()

    def _adopt(self, host):
        foreign = [ref for ref in self.offers[-6:] if ref.partition != host.prefix]
        if foreign and not isinstance(host, Face):
            host.commit([str(self.rng.choice(foreign))])
            self.net.counts["foreign parent"] += 1

    def _fault(self, host):
        rng = self.rng
        fault = rng.choice(["restart", "restart", "crash", "power", "split", "heal", "skew"])
        self.net.counts[fault] += 1
        if fault == "split":
            self.island = set(rng.sample(CORE, rng.randint(1, 2)))
        elif fault == "heal":
            self.island = set()
        elif fault == "skew":
            host.skew = rng.randint(-3600, 3600) * SECOND
        elif fault == "restart":
            host.restart()
        elif isinstance(host, Face):
            return
        elif fault == "crash":
            host.crash()
        else:
            host.disk.commits_left = rng.randrange(3)

    def _lie(self, victim):
        rng, liar = self.rng, self.net.hosts[LIAR]
        if self.twins and self.plot != "cloned":
            face = rng.choice(self.twins)
            if self.net.chance(0.5) or not face.sizes:
                self._grow(face)
            for prefix in rng.sample(CORE[1:], 4):
                if self.side[prefix] is face or self.net.chance(0.3):
                    self.net.attempt(partial(face.show, self.net.hosts[prefix]))
        if isinstance(suspect := self.net.hosts[SUSPECT], Staller) and suspect.is_up:
            suspect.renew()
        if isinstance(liar, Liar) and victim.prefix != LIAR:
            liar.pester(victim)

    def _calm(self):
        net = self.net
        net.loss = net.echo = net.overlap = 0
        self.island = set()
        for host in self.hosts:
            host.disk.commits_left = None
            if not host.is_up:
                host.restart()
        newest = self.rng.choice(self.versions)
        self.rng.choice(self.referee.honest).install(newest.to_bytes())
        if self.twins and self.plot != "cloned":
            self._show_both_histories()
        if self.plot == "stalling":
            self._work_with_one_peer()
        for _ in range(CALM_ROUNDS):
            net.time += 10 * SECOND
            if self.plot == "stalling":
                net.hosts[SUSPECT].renew()
            for host in self.rule_keepers:
                coordinator = host.coordinator
                for work in (
                    coordinator.anchor_round,
                    coordinator.gossip_round,
                    coordinator.evidence_round,
                ):
                    net.attempt(work)
                    net.drain()
            self._check_safety()
            try:
                self._check_converged(newest)
            except Violation as violation:
                unmet = violation
            else:
                return
        raise unmet

    def _work_with_one_peer(self):
        """The other witnesses can learn of it only from that one."""
        self.net.time += 10 * SECOND
        taker = self.net.hosts[self.rng.choice(CORE[2:])]
        taker.commit([str(self.net.hosts[SUSPECT].commit(share_with=[taker.prefix]))])
        self.hidden_size = self.net.hosts[SUSPECT].coordinator.partition.store.size
        self._check_safety()

    def _show_both_histories(self):
        for face in self.twins:
            self._grow(face)
        shorter, longer = sorted(self.twins, key=lambda face: face.coordinator.partition.store.size)
        if self.plot == "equal":
            longer.commit()
            while (
                shorter.coordinator.partition.store.size < longer.coordinator.partition.store.size
            ):
                shorter.commit()
        else:
            self._grow(longer)
        for prefix in CORE[1:]:
            self.net.attempt(partial(self.side[prefix].show, self.net.hosts[prefix]))

    def _check_safety(self):
        self.referee.check_quorums(self.versions[0])
        self.referee.check_witnesses()
        self.referee.check_dates()
        self.referee.check_innocent()

    def _check_converged(self, manifest):
        honest = self.referee.honest
        for host in honest:
            version = host.coordinator.partition.federation.version
            require(version == manifest.version, f"{host.prefix} stays at version {version}")
            own = host.coordinator.book.of(host.entry.origin).witnessed
            size = host.coordinator.partition.store.size
            require((own.size if own else 0) == size, f"{host.prefix} gets no quorum")
            reported = {warning.split()[0] for warning in lapse_warnings(host.coordinator)}
            require(reported <= {SUSPECT}, f"{host.prefix} reports an owner that anchors")
            if self.plot == "stalling" and host.prefix != FAR:
                newest = host.coordinator.book.of(self.net.hosts[SUSPECT].entry.origin).newest
                told = newest is not None and newest.size >= self.hidden_size
                require(told and reported, f"{host.prefix} misses an owner that stops anchoring")
        for owner in self.net.hosts.values():
            books = [host.coordinator.book.of(owner.entry.origin) for host in honest]
            views = {
                tuple(one and (one.checkpoint, *one.cosigned.items()) for one in book)
                for book in books
            }
            require(len(views) == 1, f"the anchors of {owner.prefix} do not converge")
        self._check_suspect()

    def _check_suspect(self):
        suspect = self.net.hosts[SUSPECT]
        origin = suspect.entry.origin
        members = [host.coordinator for host in self.referee.honest]
        watching = [coordinator for coordinator in members if coordinator.watcher.seen(origin)]
        states = {coordinator.watcher.state(suspect.entry) for coordinator in watching}
        proofs = {coordinator.forks.of(origin) for coordinator in members}
        anchors = [one.checkpoint for one in members[0].book.of(origin) if one]
        heads = anchors + [
            checkpoint_of(coordinator.watcher.seen(origin)) for coordinator in watching
        ]
        self.outcome = FORKED if any(proofs) else UNRECONCILED if UNRECONCILED in states else OK
        if any(proofs) or self.plot in ("equal", "proving"):
            require(len(proofs) == 1 and any(proofs), "a fork is not proven to every peer")
        elif self.plot == "withholding":
            require(states == {UNRECONCILED}, "an owner that withholds a proof passes for ok")
        elif any(self.referee.conflict(*pair) for pair in combinations(heads, 2)):
            require(UNRECONCILED in states, "two histories go unnoticed")
        if self.plot in ("restored", "cloned"):
            for copy in self.twins or [suspect]:
                signer = copy.coordinator.signer
                fit = all(map(signer.holds, anchors)) and not any(proofs)
                require(fit or signer.frozen, "a copy that lacks its own anchor is not frozen")
        elif self.plot == "honest":
            summaries = {coordinator.rumours.summary() for coordinator in members}
            require(len(summaries) == 1, "gossip does not fall idle")
