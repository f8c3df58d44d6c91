from __future__ import annotations

from fednode.web.console.visit import PageRoute

ROUTES: list[PageRoute] = []
