"""The drawing as a reader uses it, on a page like the demo's: by phone, mouse and keyboard."""

import pytest
from playwright.sync_api import expect

from fednode.report.page.render import render
from tests.support.accessibility import violations
from tests.support.browsers import browser  # noqa: F401
from tests.support.drawings import PHONE, clipped, is_in_sight
from tests.support.logs import RUN, Owner, check
from tests.support.trust import make_federation

RULE = "vendor-advice-needs-a-person"
POLICY = f"""\
[[rule]]
name = "{RULE}"
when = 'node.name == "wire"'
require = 'fields.amount <= 1000 || approved'
reason = "A wire above 1,000 needs the treasurer's word."
"""
CHOSEN = ".card[aria-current]"


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    world = make_federation("bank.example", "vendor.example", "third.example")
    bank, vendor = Owner(world, "bank.example"), Owner(world, "vendor.example")
    bank.set_policy(POLICY)
    plan = bank.outcome(bank.step("plan", kind="prompt"), fields={"answer": "Screen the payee"})
    order = bank.delegate("vendor.example", [plan], scope=["lookup-*"])
    result = bank.outcome(order, vendor.reply(order, [order]))
    small = bank.outcome(bank.step("wire", [result], fields={"amount": 900, "account": "DE89"}))
    refusal = bank.step("wire", [small], fields={"amount": 25000, "account": "DE89"})
    bank.outcome(bank.retry(refusal, bank.approve(refusal)))
    bank.anchor()
    vendor.anchor()
    found = check(world, bank.section(lineages=[RUN], withhold=["account"]), vendor.section())
    path = tmp_path_factory.mktemp("drawing") / "page.html"
    path.write_bytes(render(found, command="fednode verify", digests={}))
    return path.as_uri()


@pytest.fixture(scope="module")
def shared_page(browser):  # noqa: F811
    return browser.new_page()


@pytest.fixture
def page(shared_page, address):
    shared_page.goto("about:blank")
    shared_page.set_viewport_size({"width": 1280, "height": 720})
    shared_page.goto(address)
    yield shared_page
    assert shared_page.page_errors() == []


def on_a_phone(page):
    page.set_viewport_size(PHONE)
    expect(page.locator("#lanes")).to_be_hidden()


def test_on_a_phone_nothing_is_clipped_and_a_tapped_cards_details_are_on_screen(page):
    on_a_phone(page)
    expect(page.locator(".card.refusal .gist")).to_have_text(RULE)
    expect(page.locator(".card.reply .company")).to_have_text("vendor.example")
    for card in page.locator(".card").all():
        card.click()
        assert is_in_sight(card) and is_in_sight(page.locator("#panel"))
        assert card.locator(".title").inner_text() in page.inner_text("#detail h3")
        assert clipped(page) == []
    page.click("#close")
    expect(page.locator("#detail")).to_be_hidden()
    expect(page.locator(CHOSEN)).to_be_focused()


@pytest.mark.parametrize(
    ("typed", "status", "card", "marked"),
    [
        ("25,000", "1 of 2", "wire #7", "25000"),
        ("1000 needs", "1 of 4", "policy #0", "1,000"),
        ("wire #9", "1 of 1", "wire #9", "#9"),
        ("#1", "1 of 1", "plan #1", "#1"),
        ("lookup-*", "1 of 1", "#3", "lookup-*"),
        ("\u201cScreen the payee\u201d", "1 of 1", "plan #1", "payee"),
    ],
)
def test_search_finds_and_marks_what_a_reader_sees(page, typed, status, card, marked):
    page.fill("#search", typed)
    expect(page.locator("#matches")).to_have_text(status)
    assert card in page.get_attribute(CHOSEN, "title")
    marks = page.locator("#detail mark", has_text=marked).all()
    assert is_in_sight(page.locator(CHOSEN))
    expect(marks[0]).to_be_in_viewport()


@pytest.mark.parametrize("typed", ["()", '""', "wire #99"])
def test_what_matches_no_card_marks_none(page, typed):
    page.fill("#search", typed)
    expect(page.locator("#matches")).to_have_text("No match")
    assert page.locator("#panes mark").count() == 0


def test_each_word_on_a_card_or_in_its_details_finds_that_card(page):
    missed = page.evaluate("""() => graph.cards.flatMap((card) => {
      card.click();
      for (const link of document.querySelectorAll("#detail [data-card]")) link.hidden = true;
      const words = new Set(`${card.innerText} ${byId("detail").innerText}`.split(/\\s+/));
      return [...words].filter((word) => {
        byId("search").value = word;
        findMatches();
        return card.classList.contains("dim");
      });
    })""")
    assert missed == []


def test_next_and_previous_go_round_and_the_selection_stays_clear(page):
    expect(page.locator("#next")).to_be_disabled()
    page.fill("#search", "25,000")
    for button, status in [("#next", "2 of 2"), ("#next", "1 of 2"), ("#previous", "2 of 2")]:
        page.click(button)
        expect(page.locator("#matches")).to_have_text(status)
    page.click(".card.prompt")
    expect(page.locator("#matches")).to_have_text("2 matches")
    look = "(one) => ['opacity', 'color'].map((name) => getComputedStyle(one)[name])"
    assert page.locator(CHOSEN).evaluate(look) == page.locator("body").evaluate(look)
    assert page.locator(".card.reply").evaluate(look) != page.locator("body").evaluate(look)
    page.fill("#search", "rendering")
    page.click("#next")
    expect(page.locator("footer mark")).to_be_in_viewport()
    page.fill("#search", "")
    expect(page.locator("mark")).to_have_count(0)


def test_links_come_first_and_name_the_card_that_they_select(page):
    expect(page.locator("#matches")).to_have_text(f"{page.locator('.card').count()} cards")
    expect(page.locator("#legend")).to_contain_text("12 nodes make 9 cards")
    first = page.locator("#detail section").first
    expect(first).to_contain_text("rests onthe outcome of wire #5 at bank.example")
    followed = page.evaluate("""() => graph.cards.flatMap((card) => {
      const links = () => (card.click(), [...document.querySelectorAll("#detail .link")]);
      return links().map((_, number) => {
        const link = links()[number], named = link.textContent;
        link.click();
        return [named, document.querySelector(".card[aria-current]").title.split("\\n")[0]];
      });
    })""")
    assert len(followed) > 20 and all(named == chosen for named, chosen in followed)


@pytest.mark.parametrize("is_phone", [False, True])
def test_the_panel_leaves_the_legend_free_and_a_reload_keeps_the_selection(page, is_phone):
    page.click(".card.approval")
    page.click("a[href='#yourself']")
    if is_phone:
        on_a_phone(page)
    page.keyboard.press("End")
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    panel, legend = (page.locator(one).bounding_box() for one in ("#panel", "#legend"))
    assert panel["y"] + panel["height"] <= legend["y"]
    page.reload()
    expect(page.locator(CHOSEN)).to_contain_text("★ approval")
    expect(page.locator(CHOSEN)).to_be_in_viewport()


def test_the_keyboard_alone_reaches_a_match_its_details_and_a_link(page):
    press = page.keyboard.press
    press("/")
    page.keyboard.type("25,000")
    for key in ("Tab", "Tab", "Enter"):
        press(key)
    expect(page.locator("#matches")).to_have_text("2 of 2")
    for key in ("/", "ArrowDown", "Tab", "Tab"):
        press(key)
    expect(page.locator(":focus")).to_have_text("wire #5 at bank.example")
    press("Enter")
    expect(page.locator(".card:focus")).to_contain_text("amount: 900")
    press("Tab")
    press("Escape")
    expect(page.locator(CHOSEN)).to_be_focused()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_is_accessible(page, scheme):
    page.emulate_media(color_scheme=scheme)
    assert violations(page) == []
    on_a_phone(page)
    page.fill("#search", "25,000")
    page.click(".card.prompt")
    assert violations(page) == []
