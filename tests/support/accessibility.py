"""What axe-core finds wrong with a page, as it stands in the browser now."""

from pathlib import Path

import pytest

_AXE = Path(__file__).parents[2] / "build/axe/node_modules/axe-core/axe.min.js"
# With `preload`, axe would fetch the style sheets again, which a page's policy may forbid.
_RUN = """async () =>
  (await axe.run({ preload: false, resultTypes: ["violations"] })).violations.flatMap((rule) =>
    rule.nodes.map((node) => `${rule.id} at ${node.target}: ${node.failureSummary}`))"""


def violations(page):
    """A line for each element that breaks a rule."""
    if not _AXE.exists():
        pytest.skip("needs axe-core: bash .ci/install-axe")
    # No content security policy binds the debugger, as one would a script element.
    if not page.evaluate("'axe' in window"):
        page.evaluate(_AXE.read_text())
    return [" ".join(line.split()) for line in page.evaluate(_RUN)]
