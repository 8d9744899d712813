"""Open a page in real Chromium: a file with the network off, or an address of our own server."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

HOSTILE = (
    "</script><img src=x onerror=alert(1)> \x1b[2J\x1b]0;x\x07 [bold red]x[/] {{7*7}} $\\frac$"
)


@contextmanager
def opened(target, width=1100):
    """The page, and a list of its console messages, errors, dialogs and requests to elsewhere."""
    names = ("chromium", "chromium-browser", "google-chrome")
    program = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, names)), None)
    is_served = isinstance(target, str)
    address = target if is_served else target.as_uri()
    own = (address.split("?")[0] if is_served else "file:", "data:")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        page = browser.new_page(offline=not is_served, viewport={"width": width, "height": 900})
        page.set_default_timeout(120_000)  # other tests keep the cores busy
        events = []
        for event in ("console", "pageerror", "dialog", "requestfailed"):
            page.on(event, lambda what: events.append(what))
        page.on("request", lambda r: r.url.startswith(own) or events.append(r))
        page.goto(address)
        yield page, events
        browser.close()
