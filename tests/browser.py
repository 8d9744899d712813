"""Open a page in real Chromium with the network off."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def opened(file, width=1100):
    """The page, and a list of its console messages, errors, dialogs and requests to elsewhere."""
    names = ("chromium", "chromium-browser", "google-chrome")
    program = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, names)), None)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        page = browser.new_page(offline=True, viewport={"width": width, "height": 900})
        events = []
        for event in ("console", "pageerror", "dialog", "requestfailed"):
            page.on(event, lambda what: events.append(what))
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or events.append(r))
        page.goto(file.as_uri())
        yield page, events
        browser.close()
