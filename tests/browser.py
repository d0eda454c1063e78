"""Headless Chromium, driven by Playwright."""

import shutil
from contextlib import closing, contextmanager

from tests.material import unavailable


@contextmanager
def chromium(*flags):
    """A browser. Playwright gives it flags of its own against traffic in the background."""
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("chromium is not on PATH")
    with sync_playwright() as playwright:
        arguments = ["--disable-gpu", "--disable-quic", *flags]
        browser = playwright.chromium.launch(executable_path=program, args=arguments)
        with closing(browser):
            yield browser


def drop(page, *paths):
    """Drop files or folders from the disk on a page, as a file manager does."""
    data = {"items": [], "files": [str(path.absolute()) for path in paths], "dragOperationsMask": 1}
    session = page.context.new_cdp_session(page)
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 300, "y": 300, "data": data})
