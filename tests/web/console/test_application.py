from playwright.sync_api import expect

from fednode import Proposal


def test_a_page_follows_the_log(console_site, tab, token, lineage):
    page = tab(token("approver", lineage=lineage))
    console_site.bank.commit_many([Proposal("tool", lineage, "wire", fields={"amount": 5000})])
    expect(page.get_by_role("article")).to_contain_text("wire", timeout=30_000)


def test_a_page_forbids_framing(client, token):
    assert client(token("reader")).get("inbox").headers["X-Frame-Options"] == "DENY"
