"""What a reader can see of the drawing."""

PHONE = {"width": 390, "height": 760}

_CLIPPED = """() => [...document.querySelectorAll("body *:not(svg *, script, .unseen, .skip)")]
  .filter((one) => one.checkVisibility() && (
    one.getBoundingClientRect().right > document.documentElement.clientWidth + 0.5 ||
    (one.clientWidth > 0 && one.scrollWidth > one.clientWidth + 1) ||
    (one.matches(".card") && one.scrollHeight > one.clientHeight + 1)))
  .map((one) => one.outerHTML.slice(0, 80))"""
_IS_UNCOVERED = """(one) => {
  const { left, right, top, bottom } = one.getBoundingClientRect();
  return [[left + 9, top + 4], [right - 9, bottom - 4]]
    .every(([x, y]) => one.contains(document.elementFromPoint(x, y)));
}"""


def clipped(page):
    """The elements that pass the screen's edge, or that hide some of their text."""
    return page.evaluate(_CLIPPED)


def is_in_sight(locator):
    """Whole on the screen, with nothing over it."""
    return locator.evaluate(_IS_UNCOVERED)
