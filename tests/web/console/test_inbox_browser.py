"""The inbox in a browser, while other people and agents act."""

import pytest
from playwright.sync_api import expect

from fednode import Proposal
from tests.support.accessibility import violations

expect.set_options(timeout=30_000)


@pytest.fixture
def bank(console_site):
    return console_site.bank


@pytest.fixture
def wire(bank, lineage):
    def held(amount):
        asked = Proposal("tool", lineage, "wire", fields={"amount": amount}, actor="agent")
        return bank.commit_many([asked])[0]

    return held


def card_of(page, refusal):
    return page.locator(f"#step-{refusal.index}")


def refresh(page):
    page.evaluate("dispatchEvent(new Event('live:refresh'))")


def test_nothing_moves_under_the_pointer_and_no_note_is_lost(bank, wire, tab, token, lineage):
    first, second = wire(2000), wire(3000)
    page = tab(token("approver", lineage=lineage), viewport={"width": 1280, "height": 1400})
    other, mine = card_of(page, first), card_of(page, second)
    other.get_by_role("textbox").fill("too late")
    mine.get_by_role("textbox").fill("half a no")
    approve = mine.get_by_role("button", name="Approve")
    approve.hover()
    place = approve.bounding_box()

    bank.deny(first, actor="risk", note="Unknown\npayee\n" * 5)
    third, fourth = wire(4000), wire(5000)
    refresh(page)
    expect(other).to_contain_text("Denied by risk")
    expect(page).to_have_title("(3) Inbox · fednode")
    expect(page.locator("#news")).to_contain_text("3 steps wait")
    expect(other.get_by_role("textbox")).to_have_value("too late")
    assert other.get_by_role("button").count() == 0
    assert approve.bounding_box() == pytest.approx(place, abs=1)
    assert violations(page) == []

    page.keyboard.type("te")
    page.mouse.dblclick(place["x"] + 9, place["y"] + 9)
    expect(mine).to_contain_text("The agent may now run it")
    (approval,) = bank.query(lineage, kind="approval")
    assert (approval.parents, approval.fields) == ([second.ref], {"note": "half a note"})
    assert [*bank.waiting(lineage)] == [third, fourth]


def test_an_answer_is_counted_and_followed_with_no_timer(bank, wire, tab, token, lineage):
    refusal = wire(2000)
    page = tab(token("approver", lineage=lineage))
    page.add_init_script("window.setTimeout = () => {}")
    page.reload()
    card = card_of(page, refusal)
    card.get_by_role("button", name="Approve").click()
    expect(page).to_have_title("Inbox · fednode")
    approvals = [*bank.query(lineage, kind="approval")]
    retry = bank.commit(
        Proposal("tool", lineage, "wire", approvals, {"amount": 2000}, actor="agent")
    )
    refresh(page)
    expect(card).to_contain_text("No result is on record yet")
    bank.commit(
        Proposal("outcome", lineage, "wire", [retry], record={"status": "ok"}, actor="agent")
    )
    refresh(page)
    expect(card).to_contain_text("It ran, and succeeded")


def test_a_button_that_has_just_appeared_takes_no_press(bank, wire, tab, token, lineage):
    page = tab(token("approver", lineage=lineage))
    assert violations(page) == []
    page.evaluate(
        """() => new MutationObserver(() => setTimeout(() => {
          window.fetch = (_, how) => new Promise(() => (window.sent ||= how?.method));
          document.querySelector("[value=approve]").click();
          document.body.dataset.pressed = window.sent ?? "ignored";
        })).observe(document.querySelector(".cards"), { childList: true })"""
    )
    wire(2000)
    refresh(page)
    expect(page.locator("body")).to_have_attribute("data-pressed", "ignored")


def test_a_phone_and_a_keyboard_are_enough(bank, wire, tab, token, lineage):
    refusal = wire(int("9" * 18))
    size = {"width": 390, "height": 700}
    page = tab(token("approver", lineage=lineage), viewport=size, color_scheme="dark")
    card = card_of(page, refusal)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert violations(page) == []
    for _ in range(30):
        if page.evaluate("document.activeElement.name") != "note":
            page.keyboard.press("Tab")
    page.keyboard.type("Far too much")

    page.route("**/step?*", lambda route: route.abort())
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(card.get_by_role("alert")).to_contain_text("It is safe to try again")
    page.unroute("**/step?*")
    page.goto(page.url.replace("inbox", f"step?ref={refusal.ref}"))
    expect(card.get_by_role("textbox")).to_have_value("Far too much")

    card.get_by_role("button", name="Deny").press("Enter")
    expect(card).to_contain_text("Denied by treasurer")
    expect(card).to_be_focused()
    assert bank.wait_for_answer(refusal, timeout=0).note == "Far too much"
    assert violations(page) == []
