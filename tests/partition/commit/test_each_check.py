"""One case for each check on the commit path, with a partition in memory."""

import random

import pytest

from fednode import Proposal
from fednode.admission import state
from fednode.errors import (
    AcrossGap,
    AlreadyRecorded,
    ApprovalOutdated,
    Erased,
    Forbidden,
    InvalidInput,
    KeyConflict,
    Lapsed,
    NotApproved,
    UnresolvedParent,
)
from fednode.graph.body import withholding
from fednode.graph.hashing import SHA256
from fednode.graph.header import Header
from fednode.graph.names import delegated_lineage
from fednode.graph.times import SECOND
from fednode.partition.auth.caller import AGENT, OPERATOR, THE_OWNER, Caller
from fednode.partition.erasure.erasing import ErasureOrder, erase
from fednode.partition.partition import Partition
from fednode.partition.restore.lost_history import begin_generation
from fednode.store.store import Store
from fednode.store.tables.foreign import ForeignNode
from fednode.structure.topology.topology import topology_digest
from fednode.v1 import node_pb2 as pb
from tests.simulation.host import Disk
from tests.support.logs import COMMITTED_AT, RUN, Owner
from tests.support.peers import BANK, VENDOR
from tests.support.trust import make_federation

PII = f"{BANK}:pii"
OTHER = f"{RUN}-other"
TOPOLOGY = {"nodes": ["wire"], "parentEdges": {}, "terminalNode": "wire"}
CLEARS = 'clear = [{label = "pii", require = "true"}, {label = "web", require = "true"}]'
NEEDS_APPROVAL = """[[rule]]\nname = "r"\nrequire = 'node.name != "wire" || approved'"""


class Bank:
    """It takes whatever the vendor has recorded as proven."""

    def __init__(self, world):
        self.now = COMMITTED_AT
        self.vendor = Owner(world, VENDOR)
        self.store = Store(Disk(), BANK, "sha256")
        self.partition = Partition(
            BANK, SHA256, self.store, world.federation, lambda: self.now, random.Random(0).randbytes
        )

    def commit(self, kind, name, *parents, lineage=RUN, by=THE_OWNER, retry_of=(), **options):
        refs = [str(parent.ref) for parent in parents] or None
        proposal = Proposal(kind, lineage, name, refs, **{"actor": "agent"} | options).encode()
        proposal.retry_of.extend(str(refusal.ref) for refusal in retry_of)
        (receipt,) = self.partition.commit([proposal], by, self._evidence)
        return receipt.entry.header

    def set_policy(self, source):
        self.partition.set_policy(source, {}, "ada")
        return self.partition.current_policy().header

    def bind(self, *parents, **options):
        name, fields = topology_digest(TOPOLOGY), {"topology": TOPOLOGY}
        return self.commit("binding", name, *parents, fields=fields, **options)

    def _evidence(self, refs):
        vendor, origin = self.vendor, f"{VENDOR}/_log/1"
        return {
            ref: ForeignNode(vendor.headers[ref], vendor.bodies[ref], 0, [], origin, 1, b"")
            for ref in refs
        }


@pytest.fixture(scope="module")
def world():
    return make_federation(BANK, VENDOR)


@pytest.fixture
def bank(world):
    bank = Bank(world)
    yield bank
    bank.store.close()


def with_labels(vendor, node, labels):
    envelope = pb.Envelope()
    envelope.CopyFrom(node.envelope)
    envelope.labels[:] = labels
    forged = Header.seal(node.core, node.core_bytes, envelope)
    return vendor.append(forged, vendor.bodies[node.ref])


def test_a_reply_cannot_launder_the_labels_of_its_delegation(bank):
    order = bank.commit("delegation", "screen", labels=["pii"], record={"to": VENDOR})
    honest = bank.vendor.reply(order, [order])
    laundered = with_labels(bank.vendor, honest, [])
    assert PII in bank.commit("tool", "use", honest).envelope.labels
    with pytest.raises(InvalidInput, match="lacks labels that its delegation carried"):
        bank.commit("tool", "publish", laundered, lineage=OTHER)
    assert PII in bank.commit("outcome", "screen", order, laundered).envelope.labels


def test_a_reply_need_keep_only_the_labels_of_this_partition(bank):
    advice = bank.vendor.step("advice", labels=["theirs"], audience=[BANK])
    order = bank.commit("delegation", "screen", advice, record={"to": VENDOR})
    ours = [label for label in order.envelope.labels if label.startswith(f"{BANK}:")]
    reply = with_labels(bank.vendor, bank.vendor.reply(order, [order]), ours)
    assert bank.commit("tool", "use", reply).core.kind == "tool"


def test_only_the_reply_to_a_delegation_of_ours_is_held_to_its_labels(bank):
    vendor = bank.vendor
    order = bank.commit("delegation", "screen", labels=["pii"], record={"to": VENDOR})
    work = with_labels(vendor, vendor.step("look", [order], under=order), [])
    unknown = Owner(vendor.world, BANK).delegate(VENDOR)
    for parent in (work, vendor.reply(unknown, [unknown])):
        assert bank.commit("tool", "use", parent, lineage=OTHER).core.kind == "tool"


def test_an_outcome_has_the_fields_of_its_reply(bank):
    order = bank.commit("delegation", "screen", record={"to": VENDOR})
    reply = bank.vendor.reply(order, [order], fields={"verdict": "hit"})
    aside = bank.commit("tool", "wait")
    with pytest.raises(InvalidInput, match="differ from those of its reply"):
        bank.commit("outcome", "screen", order, aside, reply, fields={"verdict": "clear"})
    done = bank.commit("outcome", "screen", order, aside, reply, fields={"verdict": "hit"})
    assert done.core.outcome.status == "ok"


@pytest.mark.parametrize("held", ["nothing", "commitments"])
def test_a_reply_whose_fields_are_gone_cannot_be_received(bank, held):
    order = bank.commit("delegation", "screen", record={"to": VENDOR})
    reply = bank.vendor.reply(order, [order], fields={"verdict": "hit"})
    closed = withholding(bank.vendor.bodies[reply.ref], SHA256, lambda _: False)
    bank.vendor.bodies[reply.ref] = closed if held == "commitments" else None
    with pytest.raises(Erased, match="cannot be received"):
        bank.commit("outcome", "screen", order, reply)


def test_a_token_cannot_name_a_parent_outside_its_lineage(bank):
    secret = bank.commit("tool", "read", lineage=OTHER)
    with pytest.raises(UnresolvedParent):
        bank.commit("tool", "use", secret, by=Caller(AGENT, lineage=RUN))


def test_a_mutation_keeps_the_policy_that_it_names_and_can_be_sent_again(bank):
    old = bank.set_policy(CLEARS)
    bank.set_policy(NEEDS_APPROVAL)
    change = {"fields": {"value": 1}, "key": "k"}
    first = bank.commit("mutation", "limit", **change)
    assert bank.commit("mutation", "limit", **change).ref == first.ref
    with pytest.raises(KeyConflict, match="mutation"):
        bank.commit("mutation", "limit", record={"policy": str(old.ref)}, **change)
    stale = bank.commit("mutation", "other", fields={"value": 1}, record={"policy": str(old.ref)})
    assert [one.rule for one in stale.core.refusal.failures] == ["builtin:policy"]


@pytest.mark.parametrize(("expires", "late"), [(None, False), (60, False), (60, True)])
def test_queued_work_can_be_claimed_until_its_delegation_expires(bank, expires, late):
    order = bank.commit("delegation", "job", record={"expires": expires and f"{expires}s"})
    inside = {"lineage": delegated_lineage(BANK, order.ref.id)}
    step = bank.commit("tool", "work", order, queued=True, **inside)
    bank.now += 60 * SECOND + late
    if late:
        with pytest.raises(Lapsed, match="expired"):
            bank.commit("dispatch", "work", step, **inside)
    else:
        assert bank.commit("dispatch", "work", step, **inside).core.kind == "dispatch"


def test_queued_work_lapses_with_the_reply_and_its_run_is_never_closed(bank):
    order = bank.commit("delegation", "job")
    inside = {"lineage": delegated_lineage(BANK, order.ref.id)}
    step = bank.commit("tool", "work", order, queued=True, **inside)
    with pytest.raises(InvalidInput, match="ends with its reply"):
        bank.commit("close", "close", **inside)
    bank.commit("reply", "job", order, **inside)
    with pytest.raises(Lapsed, match="answered"):
        bank.commit("dispatch", "work", step, **inside)


def test_a_claim_needs_a_queued_step_and_a_policy_that_stands(bank):
    policy = bank.set_policy(CLEARS)
    with pytest.raises(InvalidInput, match="not queued"):
        bank.commit("dispatch", "work", bank.commit("tool", "work"))
    step = bank.commit("tool", "work", queued=True)
    bank.partition.revoke(policy.ref, "policy", "ada")
    with pytest.raises(Lapsed, match="revoked") as raised:
        bank.commit("dispatch", "work", step)
    assert raised.value.cause == Lapsed.POLICY_REVOKED


def test_a_run_is_closed_once(bank):
    bank.commit("close", "close")
    with pytest.raises(AlreadyRecorded, match="was closed"):
        bank.commit("close", "close")


@pytest.mark.parametrize(
    ("scope", "options", "error"),
    [
        (AGENT, {"actor": "other"}, Forbidden),
        (AGENT, {"record": {"resolved": True}}, Forbidden),
        (AGENT, {"record": {"status": "retry"}}, Forbidden),
        (OPERATOR, {}, InvalidInput),
    ],
)
def test_an_outcome_is_its_runners_or_is_marked_as_an_operators(bank, scope, options, error):
    step = bank.commit("tool", "wire")
    with pytest.raises(error):
        bank.commit("outcome", "wire", step, by=Caller(scope), **options)


def test_a_binding_has_no_parent_and_no_node_before_it(bank):
    plan = bank.commit("tool", "plan")
    with pytest.raises(InvalidInput, match="first node"):
        bank.bind()
    with pytest.raises(InvalidInput, match="first node"):
        bank.bind(plan, lineage=OTHER)


def test_an_observed_node_is_no_way_round_a_gate(bank):
    order, plan = bank.commit("delegation", "job"), bank.commit("tool", "plan")
    seen = bank.commit("tool", "seen", lineage=OTHER, observed=True)
    bank.commit("close", "close", lineage=OTHER)
    bank.bind(lineage=f"{RUN}-bound")
    for parents, options, saying in [
        ([], {"lineage": OTHER}, "closed or bound"),
        ([], {"lineage": f"{RUN}-bound"}, "closed or bound"),
        ([], {"under": str(order.ref)}, "under a delegation"),
        ([], {"lineage": delegated_lineage(BANK, order.ref.id)}, "under a delegation"),
        ([plan], {"zone": "vault"}, "its zone"),
    ]:
        with pytest.raises(InvalidInput, match=saying):
            bank.commit("tool", "seen", *parents, observed=True, **options)
    other = bank.commit("delegation", "other")
    with pytest.raises(InvalidInput, match="under a delegation"):
        bank.commit("tool", "seen", order, other, lineage=f"{RUN}-new", observed=True)
    assert bank.commit("outcome", "seen", seen, lineage=OTHER, observed=True).core.observed


def test_an_approval_is_found_only_for_a_refusal_of_this_run(bank):
    bank.set_policy(NEEDS_APPROVAL)
    refusal = bank.commit("tool", "wire")
    bank.commit("approval", "ok", refusal, actor="cfo")
    unknown = Owner(bank.vendor.world, BANK).step("wire")
    for lineage, named in (OTHER, refusal), (RUN, unknown):
        with pytest.raises(NotApproved):
            bank.commit("tool", "wire", lineage=lineage, retry_of=[named])
    assert bank.commit("tool", "wire", retry_of=[refusal]).core.kind == "tool"
    with pytest.raises(NotApproved):
        bank.commit("tool", "wire", retry_of=[refusal])


@pytest.mark.parametrize(
    ("name", "options"),
    [("other", {}), ("wire", {"lineage": OTHER}), ("wire", {"fields": {"n": 2}})],
)
def test_only_the_retry_takes_the_salts_of_a_refusal(bank, name, options):
    bank.set_policy(NEEDS_APPROVAL)
    refusal = bank.commit("tool", "wire", fields={"n": 1})
    approval = bank.commit("approval", "ok", refusal, actor="cfo")
    step = bank.commit("tool", name, approval, **{"fields": {"n": 1}} | options)
    assert step.core.body != refusal.core.body


def held(bank):
    """The labels that the run's next step is given."""
    return set(bank.commit("tool", "probe").envelope.labels)


def cleared(bank, label, *parents, **options):
    step = bank.commit("tool", "redact", *parents, clears=[label], run_labels=False, **options)
    assert step.core.kind == "tool"
    bank.commit("outcome", "redact", step, **options)


def test_a_run_holds_the_labels_of_unrelated_steps_but_not_of_a_refusal(bank):
    bank.set_policy(NEEDS_APPROVAL)
    for name, label in ("read", "pii"), ("read", "web"), ("wire", "refused"):
        bank.commit("tool", name, labels=[label], run_labels=False)
    assert held(bank) == {PII, f"{BANK}:web"}


def test_a_clear_that_has_not_ended_frees_nothing(bank):
    bank.set_policy(CLEARS)
    read = bank.commit("tool", "read", labels=["pii"])
    bank.commit("tool", "redact", read, clears=["pii"], labels=["web"])
    cleared(bank, "web")
    assert PII in held(bank)


def test_a_clear_frees_every_carrier_that_it_descends_from(bank):
    bank.set_policy(CLEARS)
    read = bank.commit("tool", "read", labels=["pii"])
    cleared(bank, "pii", bank.commit("tool", "think", read))
    assert held(bank) == set()


def test_nothing_in_another_run_frees_this_one(bank):
    bank.set_policy(CLEARS)
    read = bank.commit("tool", "read", labels=["pii"])
    bank.commit("tool", "copy", read, lineage=OTHER)
    cleared(bank, "pii", read, lineage=OTHER)
    cleared(bank, "web")
    assert held(bank) == {PII}


def test_a_step_that_cannot_take_the_carrier_takes_only_our_labels(bank):
    bank.commit("tool", "read", bank.vendor.step("advice", labels=["theirs"], audience=[BANK]))
    order = bank.commit("delegation", "job")
    assert (order.parents, order.core.labels) == ([], [f"from:{VENDOR}"])


def test_a_carrier_is_no_parent_where_it_would_change_a_zone_or_an_authority(bank):
    order = bank.commit("delegation", "job")
    inside = {"lineage": delegated_lineage(BANK, order.ref.id)}
    bank.commit("tool", "read", order, labels=["pii"], **inside)
    assert bank.commit("tool", "orphan", **inside).parents == []
    vault = bank.commit("tool", "plan", zone="vault")
    bank.commit("tool", "read", labels=["pii"], run_labels=False)
    jump = bank.commit("tool", "jump", vault, zone="default", run_labels=True)
    assert jump.parents == [vault.ref]


def test_a_step_keeps_room_for_an_approval_among_its_parents(bank, monkeypatch):
    monkeypatch.setattr("fednode.partition.commit.run_labels.MAX_PARENTS", 2)
    plan = bank.commit("tool", "plan")
    bank.commit("tool", "read", labels=["pii"])
    step = bank.commit("tool", "use", plan, run_labels=True)
    assert (step.parents, step.core.labels) == ([plan.ref], ["pii"])


def test_a_resend_may_lack_only_what_the_peer_could_have_added(bank):
    elsewhere = bank.commit("tool", "read", labels=["pii"], lineage=OTHER)
    plan = bank.commit("tool", "plan")
    bank.commit("tool", "first", labels=["pii"], key="first")
    with pytest.raises(KeyConflict, match="labels"):
        bank.commit("tool", "first", key="first")
    second = bank.commit("tool", "second", key="second")
    assert bank.commit("tool", "second", key="second").ref == second.ref
    with pytest.raises(KeyConflict, match="parents"):
        bank.commit("tool", "second", plan, key="second", run_labels=True)
    bank.commit("tool", "third", elsewhere, key="third", run_labels=True)
    with pytest.raises(KeyConflict, match="parents"):
        bank.commit("tool", "third", key="third")


def test_an_approval_does_not_cover_a_label_that_came_later(bank):
    bank.set_policy(NEEDS_APPROVAL)
    refusal = bank.commit("tool", "wire")
    bank.commit("approval", "ok", refusal, actor="cfo")
    bank.commit("tool", "read", labels=["pii"])
    with pytest.raises(ApprovalOutdated, match="pii"):
        bank.commit("tool", "wire", retry_of=[refusal])


def test_a_step_that_chose_its_own_labels_is_resent_and_retried_as_it_was(bank):
    bank.set_policy(NEEDS_APPROVAL)
    refusal = bank.commit("tool", "wire", run_labels=False)
    bank.commit("tool", "read", labels=["pii"])
    assert bank.commit("approval", "ok", refusal, actor="cfo", run_labels=True).parents == [
        refusal.ref
    ]
    assert bank.commit("tool", "wire", retry_of=[refusal], run_labels=False).core.kind == "tool"
    bank.commit("tool", "mail", labels=["web"], key="k", run_labels=False)
    with pytest.raises(KeyConflict, match=r"differs in: labels$"):
        bank.commit("tool", "mail", key="k", run_labels=False)


def test_a_retry_is_given_the_labels_that_its_refusal_was_given(bank):
    bank.set_policy(NEEDS_APPROVAL)
    bank.commit("tool", "read", labels=["pii"])
    refusal = bank.commit("delegation", "wire")
    bank.commit("approval", "ok", refusal, actor="cfo")
    retry = bank.commit("delegation", "wire", retry_of=[refusal])
    assert (retry.core.kind, retry.core.labels) == ("delegation", ["pii"])


def test_a_clear_names_each_carrier_once(bank):
    bank.set_policy(CLEARS)
    read = bank.commit("tool", "read", labels=["pii"])
    assert bank.commit("tool", "redact", clears=["pii"]).parents == [read.ref]
    assert bank.commit("tool", "redact", read, clears=["pii"], run_labels=True).parents == [
        read.ref
    ]


def test_the_first_node_of_a_log_is_a_local_parent_and_a_carrier(bank):
    read = bank.commit("tool", "read", labels=["pii"])
    bank.set_policy(CLEARS)
    assert bank.commit("tool", "use", read).core.parents[0].partition == ""
    bank.commit("outcome", "redact", bank.commit("tool", "redact", clears=["pii"]))
    assert held(bank) == set()


def test_a_run_that_began_before_a_loss_takes_no_step(bank):
    bank.commit("tool", "plan")
    bank.store.write(lambda tables: begin_generation(tables, bank.partition.events, 2, gap=True))
    with pytest.raises(AcrossGap):
        bank.commit("tool", "wire")


def test_a_queued_step_with_an_erased_field_cannot_be_claimed(bank):
    step = bank.commit("tool", "mail", fields={"to": "Ada Lovelace"}, queued=True)
    erase(bank.store, bank.partition.events, ErasureOrder(step.ref, ["to"]), THE_OWNER)
    with pytest.raises(Lapsed, match="was erased"):
        bank.commit("dispatch", "mail", step)


def test_the_stored_marks_are_what_a_reader_of_the_headers_finds_current(bank):
    first = bank.set_policy(CLEARS)
    revocation = bank.partition.revoke(first.ref, "policy", "ada").header
    bank.set_policy(NEEDS_APPROVAL)
    prior = bank.commit("mutation", "limit", fields={"value": 1})
    limit = bank.commit("mutation", "limit", fields={"value": 2}, record={"prior": str(prior.ref)})
    refusal = bank.commit("tool", "wire")
    approval = bank.commit("approval", "ok", refusal, actor="cfo")
    retry = bank.commit("tool", "wire", retry_of=[refusal])
    # With no rule to refuse it, a second retry is admitted, and the first stays the spender.
    bank.set_policy(CLEARS)
    assert bank.commit("tool", "wire", approval).core.kind == "tool"
    policy = bank.set_policy(NEEDS_APPROVAL)
    order = bank.commit("delegation", "job")
    job = delegated_lineage(BANK, order.ref.id)
    holder = bank.commit("tool", "work", order, lineage=job)
    reply = bank.commit("reply", "job", holder, lineage=job)
    binding = bank.bind(lineage=OTHER)

    current = state.Current()
    with bank.store.reading() as tables:
        log = [tables.nodes.at(position).header for position in range(bank.store.size)]
        marks = {role: tables.nodes.marks(role) for role in state.ROLES}
    for header in log:
        current.add(header, header.parents, {one.ref: one for one in log}.get)
    expected = {
        (state.POLICY, ""): policy,
        (state.REVOCATION, first.ref.id.hex()): revocation,
        (state.STATE, "limit"): limit,
        (state.SPENT, approval.ref.id.hex()): retry,
        (state.HOLDER, job): holder,
        (state.CLOSED, job): reply,
        (state.BINDING, OTHER): binding,
    }
    ids = {slot: header.ref.id for slot, header in expected.items()}
    assert {
        (role, name): log[at].ref.id for role in marks for name, at in marks[role].items()
    } == ids
    assert {
        (role, name): current.id_of(role, name) for role in marks for name in current.names(role)
    } == ids
