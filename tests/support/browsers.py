"""Debian's Chromium, which can reach nothing but loopback."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


# Not for the session: Playwright keeps an asyncio loop running, which other tests would meet.
@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    if path is None:
        pytest.skip("needs Chromium: bash .ci/install-chromium")
    with sync_playwright() as driver:
        started = driver.chromium.launch(executable_path=path, args=_OFFLINE)
        yield started
        started.close()
