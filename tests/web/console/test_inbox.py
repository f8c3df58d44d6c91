"""The inbox's pages, drawn for a caller of an embedded peer, with no browser and no socket."""

import html
import re
from contextlib import contextmanager
from decimal import Decimal
from urllib.parse import parse_qsl

import pytest
from pydantic import SecretStr
from starlette.datastructures import QueryParams

import fednode
from benchmarks.growth import BOUND
from benchmarks.shapes import store
from fednode import Proposal
from fednode.daemon.local import LocalFederation
from fednode.graph.fields.values import encode_fields
from fednode.partition.auth.caller import Caller
from fednode.report.why.explanation import explain_from_peer
from fednode.report.why.prose import in_words
from fednode.web.console.pages import inbox
from fednode.web.console.sign_in.sessions import BrowserSession
from fednode.web.console.visit import PageVisit
from fednode.web.console.waiting.shown_values import shown_value
from tests.cost.statements import rows_read
from tests.support.peers import BANK

RUN = f"{BANK}/pay/1"
POLICY = """\
[[total]]
name = "paid"
when = 'node.name == "spend"'
add = 'fields.amount'

[[rule]]
name = "ask"
when = 'node.name == "wire"'
require = 'approved'
reason = "A wire needs a person."

[[rule]]
name = "two"
when = 'node.name == "large"'
require = 'approved'
approvals = 2
approver = '"risk" in approver.roles'
approval_expires = "1h"

[[rule]]
name = "cap"
when = 'node.name == "spend"'
require = 'totals.paid <= 10000 || approved'

[[rule]]
name = "hard-cap"
when = 'node.name == "spend"'
require = 'totals.paid <= 100000'
reason = "The day's money is spent."

[[rule]]
name = "reads-every-step"
require = '!has(fields.banned)'

[[clear]]
label = "web"
require = 'true'
"""
ANN, BOB = (Caller("approver", name, roles=("risk",)) for name in ("ann", "bob"))


class Desk:
    def __init__(self, directory, peer):
        self.directory, self.peer = directory, peer

    def waiting(self, name="wire", fields=None, kind="tool", lineage=RUN, **more):
        proposal = Proposal(kind, lineage, name, fields=fields, **{"actor": "agent"} | more)
        return self.peer.commit_many([proposal])[0]

    @contextmanager
    def acting_as(self, caller):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("fednode.peer.embedded.THE_OWNER", caller)
            yield

    def open(self, address, caller=ANN, person="", **form):
        page, _, query = address.partition("?")
        method = "POST" if form else "GET"
        route = next(one for one in inbox.ROUTES if (one.method, one.page) == (method, page))
        session = BrowserSession(lambda: caller, person)
        asked = QueryParams(parse_qsl(query)), QueryParams(form)
        with self.acting_as(session.caller()):
            response = route.answer(PageVisit(self.peer, session.caller(), session, *asked))
        if target := response.headers.get("Location"):
            return self.open(target, caller, person)
        return response

    def read(self, address, *who, **form):
        return words(self.open(address, *who, **form))

    def answer(self, refusal, *who, answer="approve", seen="0", **form):
        return self.open(page_of(refusal), *who, answer=answer, seen=seen, **form)

    def size(self):
        return self.peer.status()["size"]


def page_of(refusal):
    return f"step?ref={refusal.ref}"


def words(response):
    text = re.sub(r"</?(span|bdi|strong|code|a|time)\b[^>]*>", "", response.body.decode())
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", text)).split())


def buttons(response):
    return re.findall(r'name="answer" value="(\w+)"', response.body.decode())


def indexes(response):
    return [*map(int, re.findall(r'<article[^>]* id="step-(\d+)"', response.body.decode()))]


@pytest.fixture
def desk(tmp_path):
    directory = LocalFederation(tmp_path, [BANK])[BANK]
    with fednode.open(directory) as peer:
        peer.set_policy(POLICY, warn=lambda _: None)
        yield Desk(directory, peer)


def test_values_that_differ_are_drawn_differently():
    values = [
        *(1000, "1000", 1000.0, Decimal("1000.00"), [1000], b"1000", 2**70, 2**70 + 1, -100),
        *(None, "null", True, "true", "", [], {}, {"": ""}, [[[[[["a", "b"]]]]]]),
        [[[[[['a", "b']]]]]],
        *("a b", "a  b", " a b", "a b ", "a\nb", "a\\nb", "a\n\nb", "a\u00a0b", "a\u3164b"),
        *("ab", "a\u200bb", "a\ufe0fb", "a\u202eb", "a\\u202eb", "aU+202Eb", "\u0430b", "\ud800"),
    ]

    def seen(shown):
        """Plain text shows only as ASCII ink, with its white space folded."""
        pieces = [(style, text.encode("ascii", "ignore")) for style, text in shown.pieces]
        if {style for style, _ in pieces} == {""}:
            pieces = b"".join(text for _, text in pieces).split()
        return repr((shown.sort, pieces, [(key, seen(part)) for key, part in shown.parts]))

    drawn = {seen(shown_value(encode_fields({"x": one})[0], 1000)) for one in values}
    assert len(drawn) == len(values)


def test_a_card_has_every_field_and_the_rule(desk):
    fields = {
        "amount": Decimal("12345678901234567890.10"),
        "code": "1000",
        "key": SecretStr("hunter2-hunter2"),
        "raw": b"\0a",
        "to": "<script>x</script>\u202e",
    }
    with pytest.raises(fednode.Refused):
        desk.peer.run(RUN, actor="agent").call("tool", "wire", dict, fields)
    page = desk.open("inbox")
    assert b"<script>x" not in page.body and b"hunter2" not in page.body
    for part in (
        "(1) Inbox",
        "agent wants to run wire",
        "amount 12345678901234567890.10 number code 1000 text",
        "a secret: only its digest is kept raw 00 61 bytes (2)",
        "<script>x</script>U+202E text",
        "A wire needs a person. Rule ask",
        "Approved by Nobody yet. Needs 1 approval, from any approver.",
        "Your approval would count. Lapses It waits with no end",
    ):
        assert part in words(page)


def test_what_is_cut_says_so_and_is_approved_only_where_it_is_whole(desk):
    long = desk.waiting(fields={"a": "x" * 3000 + "END", "z": 7})
    wide = desk.waiting(fields={f"f{n:02}": n for n in range(30)})
    huge = desk.waiting(fields={"a": "y" * 200_000})
    page = desk.open("inbox")
    assert buttons(page) == ["deny"] * 3 and "END" not in words(page)
    for part in ("cut short. See all of it z 7", "6 more fields are not", "short. Download all"):
        assert part in words(page)
    dense = desk.waiting(fields={"a": [1] * 500})
    assert "cut short" in desk.read(f"{page_of(dense)}&brief=1")
    assert "xEND" in desk.read(page_of(long)) and "f29 29" in desk.read(page_of(wide))
    assert buttons(desk.open(page_of(long))) == ["approve", "deny"]
    assert desk.open(f"step-field?ref={huge.ref}&name=a").body == b'"' + b"y" * 200_000 + b'"'


def test_a_card_has_all_else_that_an_approval_admits(desk):
    page = desk.waiting("browse", labels=["web", "pii"])
    terms = {"actor": "helper", "scope": ["look-*"], "expires": "2999-01-01T00:00:00Z"}
    desk.waiting(kind="delegation", record=terms, parents=[page], clears=["web"], zone="default")
    desk.waiting(kind="mutation", fields={"value": 5}, record={"field": "limit"}, zone="payments")
    text = desk.read("inbox")
    for part in (
        f"Delegates to helper at {BANK}",
        "steps named look-*",
        "Delegation ends 2999-01-01",
        "Clears the label web",
        "It follows something labelled “pii”, and a web page.",
        "Changes the governed field limit",
        "In the zone payments",
    ):
        assert part in text


def test_a_step_lapses_with_its_delegation(desk, monkeypatch):
    order = desk.peer.run(RUN, actor="boss").delegate("job", to=BANK, scope=["*"], expires="1h")
    with desk.peer.accept(order.ref, actor="agent") as job, pytest.raises(fednode.Refused) as held:
        job.commit("tool", "wire")
    refusal = held.value.refusal
    assert "It cannot run after" in desk.read(page_of(refusal))
    monkeypatch.setattr("fednode.web.console.waiting.card.time_ns", lambda: 2**62)
    page = desk.answer(refusal)
    assert "no approval can make it run" in words(page) and buttons(page) == ["deny"]


def test_a_total_shows_only_to_whoever_may_read_it(desk):
    desk.waiting("spend", {"amount": 9000}, lineage=f"{BANK}/other")
    desk.waiting("spend", {"amount": 2000})
    desk.waiting(lineage=f"{BANK}/other")
    assert "paid stood at 9,000 before this step, with 1,000 left" in desk.read("inbox")
    text = desk.read("inbox", Caller("approver", "ann", RUN))
    assert "its sum is not shown" in text and "9,000" not in text and "(1) Inbox" in text


def test_a_retry_that_a_cap_refused_is_not_shown_as_free_to_run(desk):
    def spend(lineage):
        run = desk.peer.run(lineage, actor="agent")
        return run.call("tool", "spend", dict, {"amount": 60000}, key="spend")

    held, confined = {}, Caller("approver", "ann", RUN)
    for lineage in (f"{BANK}/other", RUN):
        with pytest.raises(fednode.Refused) as refused:
            spend(lineage)
        held[lineage] = refused.value.refusal
    assert "Counts towards The total paid" in desk.read("inbox", confined)
    for refusal in held.values():
        desk.answer(refusal)
    *_, approval = desk.peer.query(RUN, kind="approval")
    desk.waiting("another", {"banned": 1}, parents=[approval])
    assert "The agent may now run it" in desk.read(page_of(held[RUN]))

    spend(f"{BANK}/other")
    with pytest.raises(fednode.Refused) as refused:
        spend(RUN)
    assert "It ran, and succeeded" in desk.read(page_of(held[f"{BANK}/other"]))
    page = desk.open(page_of(held[RUN]), confined)
    for part in ("Refused after approval", "but then refused by hard-cap", "money is spent"):
        assert part in words(page)
    assert "may now run" not in words(page) and buttons(page) == ["withdraw"]
    assert f'{refused.value.refusal.ref[-64:]}">See that refusal' in page.body.decode()


def test_an_admitted_retry_says_how_it_ended(desk):
    refusal = desk.waiting()
    retry = desk.waiting(parents=[desk.peer.approve(refusal, actor="ann")])
    page = desk.open(page_of(refusal))
    assert "No result is on record yet" in words(page) and b"data-unsettled" in page.body
    desk.waiting(kind="outcome", parents=[retry], record={"status": "failed"})
    page = desk.open(page_of(refusal))
    assert "It ran, and failed" in words(page) and b"data-unsettled" not in page.body


@pytest.mark.parametrize("roles", [("risk",), ()])
def test_a_confined_approver_reads_whether_they_count_and_no_policy(desk, roles):
    desk.waiting("large")
    text = desk.read("inbox", Caller("approver", "ann", RUN, roles=roles))
    assert "from those whom the rule two accepts" in text and "risk" not in text
    assert ("Your approval would count" in text) == bool(roles)
    assert ("The rule does not accept you" in text) != bool(roles)


def test_numbers_long_texts_and_notes_read_as_they_were_meant(desk):
    fields = {"a": 1e21, "b": 1e-7, "c": 1e300, "d": "one\n" + "x" * 108_000}
    page = desk.answer(desk.waiting(fields=fields), note="Checked \r\nthe invoice")
    for part in (f"a 1{'0' * 21}.0 number", "b 0.0000001 number", "c 1e+300", "of a long text"):
        assert part in words(page)
    assert b'class="value text" dir="ltr">one<span class="break">' in page.body
    assert b"Checked <br>the invoice" in page.body
    (stored,) = encode_fields({"x": '\u00e9\\"\x01' * 3})
    for most in range(len(stored.value)):
        shown = "".join(text for _, text in shown_value(stored, most).pieces)
        assert ('\u00e9\\"U+0001' * 3).startswith(shown)


def test_an_agent_cannot_pass_its_denial_off_as_a_persons(desk):
    other, own = (desk.waiting(fields={"amount": n}) for n in (1, 2))
    denial = desk.peer.deny(other, actor="cfo", note="Never.")
    with desk.acting_as(Caller("agent", "agent")):
        desk.waiting("denied-before", {"repeats": denial.ref}, "denial", parents=[own])
    answer = desk.peer.wait_for_answer(own, timeout=0)
    assert (answer.denied_by, answer.note) == ("agent", None)
    assert "Denied by agent" in desk.read(page_of(own))


def test_two_approvers_answer_with_notes(desk):
    refusal = desk.waiting("large")
    page = desk.answer(refusal, note="Checked\r\nthe invoice")
    assert buttons(page) == ["deny"]
    for part in ("1 more approval, from anyone with the role “risk”", "lasts 1 hour. One expires"):
        assert part in words(page)
    assert "The agent may now run it" in words(desk.answer(refusal, BOB, seen="1"))
    first, second = desk.peer.query(RUN, kind="approval")
    assert (first.fields, second.fields) == ({"note": "Checked\nthe invoice"}, {})
    desk.waiting("large", parents=[first])
    text = desk.read(page_of(second))
    assert "Approved, and admitted" in text and "the invoice" in text


@pytest.mark.parametrize(
    ("caller", "told", "offered"),
    [
        (Caller("reader", "eve"), "would need to sign in as an approver", []),
        (Caller("agent", "eve"), "would need to sign in as an approver", []),
        (Caller("approver", "eve"), "The rule does not accept you", ["deny"]),
        (Caller("approver", "agent", roles=("risk",)), "This is your own step", ["deny"]),
    ],
)
def test_whoever_cannot_approve_is_told_and_records_nothing(desk, caller, told, offered):
    refusal = desk.waiting("large")
    size, page = desk.size(), desk.open("inbox", caller)
    assert told in words(page) and buttons(page) == offered
    for answer in {"approve", "deny"} - {*offered}:
        assert desk.answer(refusal, caller, answer=answer).status_code == 403
    assert desk.size() == size


@pytest.mark.parametrize("first", ["approve", "deny"])
def test_an_answer_that_came_first_is_shown_and_not_repeated(desk, first):
    refusal = desk.waiting()
    desk.answer(refusal, answer=first, note="first note")
    size = desk.size()
    assert "was not repeated" in words(desk.answer(refusal, answer=first, note="first note"))
    for late in ("approve", "deny"):
        page = desk.answer(refusal, BOB, answer=late, note="late note")
        assert page.status_code == 200
        for part in ("by ann at", "first note", "yours was not recorded", "late note"):
            assert part in words(page)
    assert desk.size() == size


def test_an_approved_step_can_be_denied_until_it_runs(desk):
    refusal = desk.waiting()
    assert buttons(desk.answer(refusal)) == ["withdraw"]
    assert "Denied by bob" in words(desk.answer(refusal, BOB, answer="withdraw"))


def test_an_error_keeps_the_note(desk):
    refusal = desk.waiting()
    page = desk.answer(refusal, note="n" * 2001)
    assert page.status_code == 400 and "n" * 2001 in words(page)
    desk.peer.set_policy(f"{POLICY}[[rule]]\nname = 'no'\nrequire = 'node.kind != \"approval\"'")
    text = words(desk.answer(refusal, note="mine"))
    assert "Your approval was refused by no" in text and "mine" in text


def test_a_name_shows_only_if_its_person_signed_in_and_until_it_is_erased(desk, tmp_path):
    refusal, pseudonym = desk.waiting("large"), Caller("approver", "p-1", roles=("risk",))
    with desk.acting_as(BOB):
        desk.peer.approve(refusal, fields={"person": "The Director"}, note="by token")
        with pytest.raises(fednode.FednodeError, match="reserved"):
            desk.peer.approve(refusal, fields={"fednode:signed-in": b""})
    text = words(desk.answer(refusal, pseudonym, "Ada Lovelace", note="A private remark"))
    assert "Ada Lovelace signed in as p-1" in text and "The Director" not in text
    approval = [*desk.peer.query(RUN, kind="approval")][-1]
    retry = desk.waiting("large", parents=[approval])

    def verdict():
        bundle = tmp_path / f"{desk.size()}.fedproof"
        desk.peer.disclose(RUN, out=bundle)
        report = fednode.verify(bundle, trust=desk.directory / "federation.txt")
        assert not any({"person", "note"} & one.fields.keys() for one in report.nodes)
        assert {approval.ref, retry.ref} <= report.rechecked_refs
        return report.verdict

    assert verdict() == "verified"
    assert not desk.peer.erase(approval, ["person", "note"]).remaining
    text = desk.read(page_of(refusal))
    assert "p-1 at" in text and "Its note was erased" in text and "Ada" not in text
    assert verdict() == "verified"


def test_a_denial_of_several_refusals_has_its_note_and_name_once(desk):
    first, second = desk.waiting(), desk.waiting()
    desk.answer(first, ANN, "Ada Lovelace", answer="deny", note="Unknown payee")
    assert re.search("Denied by Ada Lovelace.*Unknown payee", desk.read(page_of(second)))
    held = [sorted(one.fields) for one in desk.peer.query(RUN, kind="denial")]
    assert held == [["note", "person"], ["repeats"]]


def test_a_denial_does_not_ask_for_each_refusal_of_that_name(desk, monkeypatch):
    wires = [Proposal("tool", RUN, "wire", fields={"n": n % 20}, actor="agent") for n in range(40)]
    first, *others = desk.peer.commit_many(wires)
    asked, get = [], desk.peer.get
    monkeypatch.setattr(desk.peer, "get", lambda ref: asked.append(ref) or get(ref))
    desk.peer.deny(first.ref, actor="ann")
    assert len(asked) <= 1
    denied = [one.parents[0] for one in desk.peer.query(RUN, kind="denial")]
    assert denied == [first.ref, others[19].ref]


def test_an_erased_field_is_named(desk):
    refusal = desk.waiting(fields={"payee": "Acme Tooling"})
    desk.peer.erase(refusal, ["payee"])
    page = desk.open(page_of(refusal))
    assert "payee erased" in words(page) and buttons(page) == []


def test_a_bad_link_or_filter_is_explained(desk):
    hidden, step = desk.waiting(lineage=f"{BANK}/other"), desk.waiting("plain")
    confined = Caller("approver", "ann", RUN)
    for ref in ("", "zz", hidden.ref, hidden.ref[-64:-52], step.ref):
        assert "No such step" in desk.read(f"step?ref={ref}", confined)
    for lineage in ("a b", f"{BANK}/other"):
        assert "cannot be narrowed like that" in desk.read(f"inbox?lineage={lineage}", confined)
    assert "To get started" in desk.read("inbox?start=x", confined)


def test_pages_reach_every_step_at_a_cost_that_does_not_grow(desk, monkeypatch):
    monkeypatch.setattr("fednode.partition.query._MOST_COUNTED", 50)
    waiting = []

    def work(size):
        last = store(desk.peer, [Proposal("tool", RUN, "old")] * size)[-1]
        held = Proposal("tool", RUN, "wire", [last], actor="agent")
        waiting.extend(one.index for one in desk.peer.commit_many([held] * size))
        costs = []
        for address in ("inbox", f"inbox?lineage={RUN}", "inbox?name=wire", "inbox?newest=1"):
            with rows_read() as read:
                page = desk.open(address)
            assert indexes(page) == (waiting[-10:] if "newest" in address else waiting[:20])
            costs.append(read.total())
        return costs

    small, large = work(70), work(700)
    # The newest are found by halving, which takes a little longer in a longer log.
    for before, after, bound in zip(small, large, (BOUND, BOUND, BOUND, 2), strict=True):
        assert after <= bound * before
    assert "(770) Inbox" in desk.read("inbox") and "(50+) Inbox" in desk.read("inbox?actor=agent")
    following = re.search(r'href="(.*?)" rel="next"', desk.open("inbox").body.decode())[1]
    assert indexes(desk.open(following)) == waiting[20:40]


def test_a_note_from_python_shows_in_the_console_and_in_why(desk):
    refusal = desk.waiting()
    with pytest.raises(fednode.FednodeError, match="other names"):
        desk.peer.approve(refusal, actor="ann", note="one", fields={"note": "two"})
    desk.peer.approve(refusal, actor="ann", note="Invoice checked")
    assert "Invoice checked" in desk.read(page_of(refusal))
    assert 'note: "Invoice checked"' in "".join(in_words(explain_from_peer(desk.peer, refusal.ref)))
