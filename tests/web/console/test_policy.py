"""The policy's pages. They have a peer of their own, since they change its policy."""

import html
import itertools
import re

import pytest

import fednode
from fednode import Proposal
from fednode.daemon.local import LocalFederation
from fednode.web.console.pages import policy as pages
from tests.support.accessibility import violations
from tests.support.peers import BANK
from tests.support.sites import NEVER

POLICY = """\
# Agreed with <b>the treasury</b>.
[[rule]]
name = "daily-cap"
when = 'node.name == "wire"'
require = 'totals.paid <= 10000 || approved'
reason = "Wires above 10,000 a day need two treasurers."
approvals = 2
approver = '"treasurer" in approver.roles'
approval_expires = "1h"

[[rule]]
name = "<i>known</i>\u202epayees"
when = 'node.name == "wire"'
require = 'fields.to != "stranger"'

[[total]]
name = "paid"
when = 'node.name == "wire"'
add = "fields.amount"
per = "actor"

[[total]]
name = "mails"
when = 'node.name == "mail"'
window = "day"

[[total]]
name = "steps"
per = "run"

[[total]]
name = "all-wires"
when = 'node.name == "wire"'

[[label]]
name = "web"
when = 'node.name == "browse"'

[[gate]]
from = "*"
to = "vault"

[[clear]]
label = "web"
require = "approved"

[[zone]]
name = "*"
fan_out = 8
"""
PAGES = ["policy", "policy-source", "policy-history", "policy-totals", "policy-refusals"]
OURS = f"{BANK}/ours"

_numbers = itertools.count()


def wire(run, actor, amount, to="supplier"):
    return Proposal("tool", run, "wire", fields={"amount": amount, "to": to}, actor=actor)


def words(answer):
    assert answer.status_code == 200, answer.text
    main = answer.text.partition("<main")[2].partition(">")[2]
    spaced = re.sub("</(t[dh]|dt|span)>", " ", main)
    return " ".join(html.unescape(re.sub(r"<.*?>", "", spaced)).split())


def following(answer):
    link = re.search(r'href="([^"]*)" rel="next"', answer.text)
    return link and html.unescape(link[1])


def every_page(visitor, page):
    while page:
        yield words(answer := visitor.get(page))
        page = following(answer)


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    with LocalFederation(tmp_path_factory.mktemp("policy"), [BANK]) as peers:
        peers.start(BANK, anchor_every=NEVER)
        with fednode.connect(peers[BANK]) as peer:
            yield peer


@pytest.fixture
def token(bank, tmp_path):
    def make(scope, **limits):
        bank.create_token(scope, "dana", out=(out := tmp_path / f"{next(_numbers)}"), **limits)
        return out

    return make


@pytest.fixture(scope="module")
def worked(bank):
    bank.set_policy(POLICY.replace("10000", "5000").replace("fan_out = 8", "fan_out = 4"))
    bank.set_policy(POLICY, actor="carol")
    bank.commit_many(
        [
            wire(f"{OURS}/1", "payer", 2500.5),
            wire(f"{OURS}/1", "payer", 9000),
            wire(OURS, "payroll", 10000),
            wire(f"{OURS}-not", "refunds", 20000, "stranger"),
            *(Proposal("tool", f"{OURS}-not/{number:02}", "look") for number in range(60)),
        ]
    )
    bank.erase(bank.commit(wire(f"{BANK}/theirs", "forgotten", 7654)), ["amount"])


@pytest.fixture
def busy(bank, worked):
    bank.set_policy(POLICY, actor="carol")


# It comes first, since nothing takes a peer back to no policy.
def test_empty_pages_say_how_to_get_started(token, client):
    operator = client(token("operator"))
    for page in PAGES:
        assert "To get started" in words(operator.get(page))


def test_rules_and_source_stay_text(busy, token, client):
    reader = client(token("reader"))
    rules, source = reader.get("policy"), reader.get("policy-source")
    for part in ("In force Set by carol on", "Takes 2 approvals", "From any zone to vault"):
        assert part in words(rules)
    assert "Requires totals.paid <= 10000 || approved" in words(rules)
    assert "# Agreed with <b>the treasury</b>." in words(source)
    for answer in (rules, source, reader.get("policy-history"), reader.get("policy-refusals")):
        assert "<i>known</i>" in words(answer)
        assert "<i>" not in answer.text
        assert "\u202e" not in answer.text


def test_totals_stand_against_their_caps(busy, token, client):
    operator = client(token("operator"))
    shown = words(operator.get("policy-totals"))
    assert shown.count("caps it at") == 1
    assert "daily-cap caps it at 10,000, unless a step is approved" in shown
    for row in ("payer 2,500.5 25%", "payroll 10,000 At the cap", "forgotten Erased", "All runs 3"):
        assert row in shown
    assert "7,654" not in shown
    first, second = every_page(operator, "policy-totals?name=steps")
    assert re.findall(r"ours-not/(\d+)", first + second) == [f"{n:02}" for n in range(60)]


def test_sums_are_only_for_operators(busy, token, client):
    for scope in ("reader", "approver", "agent"):
        shown = words(client(token(scope)).get("policy-totals"))
        assert "you need a token of the scope operator" in shown
        assert "2,500" not in shown


def test_refusals_are_counted_by_rule(busy, token, client):
    reader = client(token("reader"))
    for period in pages.PERIODS:
        answer = reader.get(f"policy-refusals?period={period}")
        assert re.search(r"All refusals 2 .* daily-cap 2 .*payees 1 ", words(answer))
        for chart in answer.text.split("<svg")[1:]:
            drawn = re.findall(r"<title>(.*?): (\d+) ", chart)
            rows = re.findall(r'"row">(.*?)</th><td.*?>(\d+)<', chart)
            assert len(rows) == pages.PERIODS[period].last
            assert drawn == [row for row in rows[::-1] if row[1] != "0"] != []


def test_a_confined_token_sees_only_its_own(bank, busy, token, client):
    confined = token("operator", lineage=OURS)
    visitor = client(confined)
    ref = bank.set_policy(POLICY).ref
    for page in (*PAGES[:3], f"policy?ref={ref}", f"policy-source?ref={ref}"):
        shown = words(visitor.get(page))
        assert "you need a token that is not confined" in shown
        assert "daily-cap" not in shown
    totals = words(visitor.get("policy-totals"))
    assert f"{OURS} 1 {OURS}/1 1" in totals
    for page in ("", "?name=paid", "?name=all-wires", "?name=steps&start=a"):
        shown = words(visitor.get(f"policy-totals{page}"))
        assert not re.search("ours-not|theirs|payer|10,000|All runs", shown)
    refusals = words(visitor.get("policy-refusals"))
    assert "All refusals 1 " in refusals
    assert "payees" not in refusals
    with fednode.connect(confined) as peer:
        assert sum(one.refusals for one in peer.count_refusals(BANK)) == 1
        with pytest.raises(fednode.errors.Forbidden):
            peer.count_refusals(f"{BANK}/theirs")


@pytest.mark.parametrize(
    ("page", "status"),
    [
        ("policy?skip=-1", 400),
        ("policy?skip=999", 200),
        ("policy?ref=x", 400),
        ("policy-history?upto=99999999", 400),
        ("policy-history?upto=0", 200),
        ("policy-totals?name=none", 404),
        ("policy-refusals?period=ever", 400),
    ],
)
def test_a_mistyped_address_is_no_fault(busy, token, client, page, status):
    assert client(token("operator")).get(page).status_code == status


@pytest.mark.parametrize(("width", "scheme"), [(390, "dark"), (1280, "light")])
def test_in_a_browser(busy, token, tab, width, scheme):
    page = tab(token("operator"), viewport={"width": width, "height": 800}, color_scheme=scheme)

    def use(target):
        """By keyboard alone on the narrow screen, and by mouse on the wide."""
        if width > 390:
            return target.click()
        for _ in range(40):
            page.keyboard.press("Tab")
            if target.evaluate("one => one === document.activeElement"):
                return page.keyboard.press("Enter")
        pytest.fail(f"Tab never reaches {target}")

    for name in ("Policy", "Read the source", "History", "Totals", "See every run", "Refusals"):
        with page.expect_navigation():
            use(page.get_by_role("link", name=name, exact=True))
        if name == "Refusals":
            use(page.locator("summary").first)
            assert page.get_by_role("row").count() == 8
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert violations(page) == []


def test_a_revoked_policy_is_not_shown_as_in_force(bank, busy, token, client):
    operator = client(token("operator"))
    bank.revoke_policy(bank.set_policy(POLICY), actor="erin")
    for page in PAGES[:4]:
        shown = words(operator.get(page))
        assert "No policy is in force" in shown
        assert "revoked by erin" in shown
        assert not re.search("In force|caps it at", shown)


def test_no_erasure_takes_a_policy_away(bank, busy):
    """So no page has words for one that is erased."""
    with pytest.raises(fednode.errors.InvalidInput, match="stay whole"):
        bank.erase(bank.set_policy(POLICY), ["source"])


def test_history_is_paged_as_differences(bank, worked, token, client):
    reader = client(token("reader"))
    made = [
        bank.set_policy(f"[[rule]]\nname = 'r'\nrequire = 'fields.n < {number}'")
        for number in range(13)
    ]
    # A whole page of these lies between the policy in force and the end of the list.
    for policy in made[:12]:
        bank.revoke_policy(policy)
    assert "In force" in words(reader.get("policy"))
    shown = " ".join(every_page(reader, "policy-history"))
    changes = re.findall(r"Before fields.n < (\d+) After fields.n < (\d+)", shown)
    assert changes == [(str(number - 1), str(number)) for number in range(12, 0, -1)]
    assert shown.count("In force") == 1
    assert "Removed rule daily-cap" in shown
    assert re.search("earlier policy.* and revoked", words(reader.get(f"policy?ref={made[0].ref}")))


def test_a_long_policy_is_paged_and_its_changes_are_cut(bank, token, client):
    reader = client(token("reader"))
    rules = (f"[[rule]]\r\nname = 'rule-{n}'\r\n\trequire = 'true'\r\n" for n in range(60))
    policy = bank.set_policy("".join(rules))
    shown = " ".join(every_page(reader, "policy"))
    assert re.findall(r"rule-(\d+)", shown) == list(map(str, range(60)))
    assert "\\" not in words(reader.get("policy-source"))
    assert "rule-59" not in words(reader.get("policy-history"))
    assert "rule-59" in words(reader.get(f"policy-history?upto={policy.index}&whole=1"))
